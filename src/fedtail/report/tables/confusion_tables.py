"""Recall, precision and false alarms with their intervals, by class and by site."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from fedtail.analysis.run_facts import FinishedRun
from fedtail.report.tables.table import (
    MANY_CLASSES,
    NOTHING,
    TITLES,
    Table,
    amount,
    count,
    percent,
    with_interval,
)
from fedtail.scoring.confusion import StoredConfusion, from_stored, outcome_counts
from fedtail.scoring.intervals import mean_share
from fedtail.scoring.scores import AreasUnderRoc, OutcomeCounts
from fedtail.store.summary import ConfusionCounts

_RATES = ["Recall", "Precision", "False alarms"]
_INTERVALS = "Brackets give 95% intervals, which take the test samples to be independent."
_FALSE_ALARMS = "False alarms are the share of other classes' samples that were given the class."
_MOST_SITES = 40


@dataclass(frozen=True)
class Confusions:
    """What a model's confusion counts say of each class, overall and at each site."""

    classes: Sequence[str]
    #: Many, Medium and Few, each with its classes from the commonest on.
    groups: Mapping[str, Sequence[str]]
    overall: OutcomeCounts
    sites: Mapping[str, OutcomeCounts]

    @classmethod
    def of(
        cls, classes: Sequence[str], groups: Mapping[str, Sequence[str]], counts: ConfusionCounts
    ) -> Self:
        """Return what stored counts say."""

        def by_class(stored: StoredConfusion) -> OutcomeCounts:
            return outcome_counts(from_stored(stored, len(classes)))

        sites = {site: by_class(stored) for site, stored in counts["clients"].items()}
        return cls(classes, groups, by_class(counts["all"]), sites)

    @classmethod
    def of_run(cls, run: FinishedRun) -> Self:
        """Return the final model's counts on test data."""
        groups = run.summary["partition"]["groups"]
        return cls.of(run.summary["classes"], groups, run.test_confusion)

    def ranked(self, *groups: str) -> list[int]:
        """Return the labels in these groups, or else in all, from the commonest on."""
        label_of = {name: label for label, name in enumerate(self.classes)}
        return [label_of[name] for group in groups or self.groups for name in self.groups[group]]


def class_table(confusions: Confusions, areas: AreasUnderRoc | None = None) -> Table:
    """Return each class's rates over all sites, with its area under the ROC curve if given."""
    counts = confusions.overall
    header = ["Class", "Group", "Samples", *_RATES]
    if areas:
        header.append("AUC")
    rows = []
    for group in confusions.groups:
        for label in confusions.ranked(group):
            name = confusions.classes[label]
            row = [name, TITLES[group], amount(counts.support[label]), *_rates(counts, [label])]
            if areas:
                row.append(percent(areas["per_class"][name]))
            rows.append(row)
    title = "By class (%)"
    if len(rows) > MANY_CLASSES:
        title = "By class, rarest first (%)"
        rows.reverse()
    return Table("classes", title, header, rows, [f"{_INTERVALS} {_FALSE_ALARMS}"], names=2)


def site_table(confusions: Confusions) -> Table:
    """Return the sites from the worst on, so that a long list never hides one that fails."""
    rows = [_site_row(confusions, "All sites", confusions.overall)]
    for site in _worst_sites(confusions):
        rows.append(_site_row(confusions, site, confusions.sites[site]))
    notes = [
        "Each figure is a mean over the classes that the site has, so recall is balanced accuracy."
    ]
    if len(confusions.sites) > _MOST_SITES:
        notes.append(f"The worst {_MOST_SITES} of {count(len(confusions.sites), 'site')}.")
    header = ["Site", "Weakest class", "Samples", *_RATES]
    return Table("sites", "By site (%)", header, rows, notes, names=2)


def site_class_table(confusions: Confusions) -> Table:
    """Return the rates of each class that a site has, or that its samples were taken for."""
    rows = []
    for site in _worst_sites(confusions):
        counts = confusions.sites[site]
        for label in confusions.ranked():
            if counts.support[label] or counts.answered[label]:
                samples = amount(counts.support[label])
                rows.append([site, confusions.classes[label], samples, *_rates(counts, [label])])
    header = ["Site", "Class", "Samples", *_RATES]
    return Table("sites-by-class", "By site and class (%)", header, rows, names=2)


def balanced_accuracy(counts: OutcomeCounts) -> float | None:
    """Return the mean recall of the classes that have samples, or None if none has."""
    recall = mean_share(zip(counts.hits.tolist(), counts.support.tolist(), strict=True))
    return None if recall is None else recall[0]


def _site_row(confusions: Confusions, site: str, counts: OutcomeCounts) -> list[str]:
    """Return a site's weakest class, its samples, and its mean rates over the classes it has."""
    present = [label for label in confusions.ranked() if counts.support[label]]
    # Of equally weak classes, the rarest is named.
    weakest = min(reversed(present), key=lambda label: counts.hits[label] / counts.support[label])
    found = f"{counts.hits[weakest]:,.0f}/{counts.support[weakest]:,.0f}"
    weakest_class = f"{confusions.classes[weakest]} ({found})"
    return [site, weakest_class, amount(counts.support.sum()), *_rates(counts, present)]


def _worst_sites(confusions: Confusions) -> list[str]:
    """Return the sites that fit a table, by rising balanced accuracy and then by its interval."""

    def recall_with_interval(site: str) -> tuple[float, ...]:
        counts = confusions.sites[site]
        return mean_share(zip(counts.hits, counts.support, strict=True)) or ()

    return sorted(confusions.sites, key=recall_with_interval)[:_MOST_SITES]


def _rates(counts: OutcomeCounts, labels: list[int]) -> list[str]:
    """Return the cells of recall, precision and false alarms, as means over these classes."""
    false_alarms = counts.answered - counts.hits
    other_samples = counts.support.sum() - counts.support
    cells: list[str] = []
    for events, trials in (
        (counts.hits, counts.support),
        (counts.hits, counts.answered),
        (false_alarms, other_samples),
    ):
        rate = mean_share(zip(events[labels].tolist(), trials[labels].tolist(), strict=True))
        cells.append(NOTHING if rate is None else with_interval(*rate))
    return cells
