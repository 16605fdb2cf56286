"""Recall, precision and false alarms with their intervals, by class, site and subgroup."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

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
from fedtail.scoring.evidence import measures_by_group
from fedtail.scoring.intervals import mean_share
from fedtail.scoring.scores import (
    GROUP_MEANS,
    ClassScores,
    OutcomeCounts,
    Rate,
    headline_by_class,
)
from fedtail.scoring.subgroup_counts import SharedSubgroups, shared_subgroups, visible_counts
from fedtail.scoring.subgroup_scores import SubgroupScores, without_hidden
from fedtail.store.summary import ConfusionCounts

_RATES: dict[Rate, str] = {
    "recall": "Recall",
    "precision": "Precision",
    "false_alarms": "False alarms",
}
_LABEL_RATES: dict[Rate, str] = {
    "recall": "Sensitivity",
    "specificity": "Specificity",
    "precision": "PPV",
}
_TWO_CLASS_RATES: dict[Rate, str] = {
    "recall": "Sensitivity",
    "specificity": "Specificity",
    "precision": "PPV",
    "clearance": "NPV",
}
_MEANING_OF_RATES = (
    "Recall is sensitivity, and precision is the positive predictive value. False alarms are the "
    "share of the other classes' samples for which this class was predicted."
)
_UNKNOWN = "PPV is the positive predictive value. A label is scored only where it is known."
_JOINED = (
    "Subgroups are joined where one has under five cases or non-cases, or subtraction would give "
    "such a count away."
)
_HIDDEN = (
    "In a subgroup, a class is left out if it has under five cases, or subtraction would give such "
    "a count away. Subgroups with no class left are joined."
)
_MOST_SITES = 40


@dataclass(frozen=True)
class Confusions:
    """What a model's counts say of each class: overall, at each site, and in each subgroup."""

    classes: Sequence[str]
    #: Many, Medium and Few, each with its classes from the commonest on.
    groups: Mapping[str, Sequence[str]]
    overall: OutcomeCounts
    sites: Mapping[str, OutcomeCounts]
    #: The classes' other scores, where they are known.
    per_class: Mapping[str, ClassScores]
    #: By column, and then by its value or range.
    subgroups: Mapping[str, Mapping[str, OutcomeCounts]]
    subgroup_scores: Mapping[str, SubgroupScores] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        classes: Sequence[str],
        groups: Mapping[str, Sequence[str]],
        counts: ConfusionCounts,
        per_class: Mapping[str, ClassScores] | None = None,
        subgroups: SharedSubgroups | None = None,
    ) -> Self:
        """Return what stored counts say."""

        def by_class(stored: StoredConfusion) -> OutcomeCounts:
            return outcome_counts(from_stored(stored, len(classes)))

        sites = {site: by_class(stored) for site, stored in counts["clients"].items()}
        by_column = {
            column: {title: visible_counts(shared) for title, shared in parts.items()}
            for column, parts in (subgroups or {}).items()
        }
        return cls(classes, groups, by_class(counts["all"]), sites, per_class or {}, by_column)

    @classmethod
    def of_run(cls, run: FinishedRun) -> Self:
        """Return the final model's counts on test data."""
        summary = run.summary
        classes, groups = summary["classes"], summary["partition"]["groups"]
        subgroups: dict[str, Any] = summary.get("subgroups", {})
        if any("samples" not in part for parts in subgroups.values() for part in parts.values()):
            subgroups = shared_subgroups(subgroups, run.evidence)
        found = cls.of(classes, groups, run.test_confusion, run.per_class, subgroups)
        scores = without_hidden(summary.get("subgroup_scores", {}), subgroups, classes)
        return replace(found, subgroup_scores=scores)

    @property
    def multi_label(self) -> bool:
        return self.overall.multi_label

    @property
    def rates(self) -> dict[Rate, str]:
        """Return the rates that tables give, with their titles."""
        return _LABEL_RATES if self.multi_label else _RATES

    @property
    def noun(self) -> str:
        return "label" if self.multi_label else "class"

    @property
    def positive(self) -> int | None:
        """Return the label of the rarer class, if there are just two."""
        return self.ranked()[-1] if len(self.classes) == 2 and not self.multi_label else None

    @property
    def name_title(self) -> str:
        """Return the title of a column of the classes' names."""
        return self.noun.capitalize() if self.positive is None else "Outcome"

    @property
    def shown_labels(self) -> list[int]:
        """Return the rarer of two classes, or else the classes from the commonest on that fit."""
        if self.positive is not None:
            return [self.positive]
        return self.ranked()[-MANY_CLASSES:]

    def titled(self, title: str) -> str:
        """Return the title of a table of the `shown_labels`."""
        if len(self.classes) > MANY_CLASSES:
            return f"{title}: the rarest {MANY_CLASSES} classes"
        return title

    @property
    def intervals_basis(self) -> str:
        """Return what the intervals take into account, in words that follow "they"."""
        if any("design_effects" in scores for scores in self.per_class.values()):
            return "allow for any repeated patients and folds"
        return "assume independent observations"

    @property
    def intervals_note(self) -> str:
        return f"Brackets give 95% intervals, which {self.intervals_basis}."

    def share(
        self, counts: OutcomeCounts, rate: Rate, labels: Sequence[int]
    ) -> tuple[float, float, float] | None:
        """Return a rate's mean over these classes, with its interval. Groups make that wider."""
        events, trials = counts.rate(rate)
        worth = []
        for label in labels:
            effect = 1.0
            if self.per_class:
                effects = self.per_class[self.classes[label]].get("design_effects", {})
                effect = min(effects.get(rate, 1.0), max(trials[label], 1.0))
            worth.append((float(events[label] / effect), float(trials[label] / effect)))
        return mean_share(worth)

    def ranked(self, *groups: str) -> list[int]:
        """Return the labels in these groups, or else in all, from the commonest on."""
        label_of = {name: label for label, name in enumerate(self.classes)}
        return [label_of[name] for group in groups or self.groups for name in self.groups[group]]


def outcome_tables(confusions: Confusions, every_class: bool = True) -> list[Table]:
    """Return the rates by class, by site and by subgroup, as far as there are any."""
    by_class = class_tables(confusions, every_class)
    return [*by_class, *site_tables(confusions), *subgroup_tables(confusions)]


def class_tables(confusions: Confusions, every_class: bool = True) -> list[Table]:
    """Return the rates by class. Those of two classes are the first row of `site_tables`."""
    tables = [group_table(confusions)] if confusions.multi_label else []
    if confusions.positive is None and (every_class or len(confusions.classes) <= MANY_CLASSES):
        tables.append(class_table(confusions))
    return tables


def two_by_two_table(confusions: Confusions, label: int) -> Table:
    """Return the cases and non-cases of one of two classes, by what was predicted for them."""
    counts = confusions.overall
    found, missed = counts.hits[label], counts.support[label] - counts.hits[label]
    cleared, false_positives = counts.hits[1 - label], counts.answered[label] - found
    by_prediction = {
        confusions.classes[label]: (found, false_positives),
        confusions.classes[1 - label]: (missed, cleared),
    }
    rows = [[name, *map(amount, pair), amount(sum(pair))] for name, pair in by_prediction.items()]
    header = ["Predicted", "Cases", "Non-cases", "All"]
    return Table("two-by-two", "The model's own predictions against the outcome", header, rows)


def site_tables(confusions: Confusions) -> list[Table]:
    """Return the rates overall and at each site."""
    if confusions.positive is not None:
        sites = {site: confusions.sites[site] for site in _worst_sites(confusions)}
        return [_two_class_table(confusions, "sites", "Site", sites)]
    return [site_table(confusions)] if confusions.sites else []


def subgroup_tables(confusions: Confusions) -> list[Table]:
    """Return the rates in each subgroup, with a table for each column that makes subgroups."""
    tables = []
    for number, (column, parts) in enumerate(confusions.subgroups.items(), start=1):
        key = f"subgroups-{number}-{column}"
        if confusions.positive is None:
            tables.append(_parts_table(confusions, key, column, parts, [_HIDDEN]))
        else:
            table = _two_class_table(confusions, key, column, parts)
            tables.append(replace(table, notes=[_JOINED]))
    return tables


def group_table(confusions: Confusions) -> Table:
    """Return the means over the labels in Many, Medium and Few, and over all of them."""
    members = {group: confusions.ranked(group) for group in confusions.groups}
    by_group = measures_by_group(confusions.per_class, members)
    rows = []
    for group in GROUP_MEANS:
        labels = members.get(group, confusions.ranked())
        if labels:
            areas = [percent(by_group[measure][group]) for measure in ("auroc", "auprc")]
            rates = _rates(confusions, confusions.overall, labels, ["recall", "specificity"])
            title = TITLES[group] if group in members else "All"
            rows.append([title, amount(len(labels)), *areas, *rates])
    header = ["Group", "Labels", "AUROC", "AUPRC", "Sensitivity", "Specificity"]
    return Table("groups", "Means over labels (%)", header, rows)


def class_table(confusions: Confusions) -> Table:
    """Return each class's rates over all sites."""
    counts = confusions.overall
    header = [confusions.noun.capitalize(), "Group", _cases(confusions), *confusions.rates.values()]
    rows = []
    for group in confusions.groups:
        for label in confusions.ranked(group):
            rates = _rates(confusions, counts, [label])
            name = confusions.classes[label]
            rows.append([name, TITLES[group], amount(counts.support[label]), *rates])
    title = f"By {confusions.noun} (%)"
    if len(rows) > MANY_CLASSES:
        title = f"By {confusions.noun}, rarest first (%)"
        rows.reverse()
    meanings = _UNKNOWN if confusions.multi_label else _MEANING_OF_RATES
    notes = [f"{confusions.intervals_note} {meanings}"]
    return Table("classes", title, header, rows, notes, names=2)


def site_table(confusions: Confusions) -> Table:
    """Return the sites from the worst on, so that a long list never hides one that fails."""
    sites = {site: confusions.sites[site] for site in _worst_sites(confusions)}
    return _parts_table(confusions, "sites", "Site", sites, _sites_left_out(confusions))


def _parts_table(
    confusions: Confusions,
    key: str,
    what: str,
    parts: Mapping[str, OutcomeCounts],
    notes: list[str],
) -> Table:
    """Return the mean rates of all samples, and then of each site or subgroup."""
    everyone = "All sites" if key == "sites" else "All"
    rows = [_part_row(confusions, everyone, confusions.overall)]
    rows += [_part_row(confusions, name, counts) for name, counts in parts.items()]
    means = (
        "Each rate is a mean over the classes, so Recall here is balanced accuracy. The weakest "
        "class is the one with the lowest recall, shown with its cases found and its cases in all."
    )
    if confusions.multi_label:
        means = "Each figure is a mean over the labels that have cases in that row."
    header = [what, f"Weakest {confusions.noun}", "Samples", *confusions.rates.values()]
    title = "By site (%)" if key == "sites" else f"By {what} (%)"
    return Table(key, title, header, rows, [means, *notes], names=2)


def _two_class_table(
    confusions: Confusions, key: str, what: str, parts: Mapping[str, OutcomeCounts]
) -> Table:
    """Return sensitivity, specificity and the predictive values, overall and in each part."""
    label = confusions.positive
    assert label is not None
    name = confusions.classes[label]
    rows = []
    for title, counts in (("All", confusions.overall), *parts.items()):
        cases, others = amount(counts.support[label]), amount(counts.support[1 - label])
        rows.append([title, cases, others, *_rates(confusions, counts, [label], _TWO_CLASS_RATES)])
    header = [what if parts else "", "Cases", "Non-cases", *_TWO_CLASS_RATES.values()]
    title = f"Sensitivity and specificity for {name}"
    if key != "sites":
        return Table(key, f"{title}, by {what} (%)", header, rows)
    note = (
        f"{confusions.intervals_note} The positive and negative predictive values (PPV, NPV) hold "
        "only at the prevalence of that line."
    )
    title += ", by site (%)" if parts else " (%)"
    return Table(key, title, header, rows, [note, *_sites_left_out(confusions)])


def _sites_left_out(confusions: Confusions) -> list[str]:
    if len(confusions.sites) <= _MOST_SITES:
        return []
    return [f"The worst {_MOST_SITES} of {count(len(confusions.sites), 'site')}."]


def site_class_table(confusions: Confusions) -> Table:
    """Return the rates of each class that a site has, or that its samples were taken for."""
    rows = []
    for site in _worst_sites(confusions):
        counts = confusions.sites[site]
        for label in confusions.ranked():
            if counts.support[label] or counts.answered[label]:
                samples = amount(counts.support[label])
                rows.append(
                    [site, confusions.classes[label], samples, *_rates(confusions, counts, [label])]
                )
    header = ["Site", confusions.noun.capitalize(), _cases(confusions), *confusions.rates.values()]
    return Table("sites-by-class", f"By site and {confusions.noun} (%)", header, rows, names=2)


def balanced_accuracy(counts: OutcomeCounts) -> float | None:
    """Return the mean headline of the classes that have samples, or None if none has."""
    scored = [score for score in headline_by_class(counts) if score is not None]
    return sum(scored) / len(scored) if scored else None


def _part_row(confusions: Confusions, name: str, counts: OutcomeCounts) -> list[str]:
    """Return some samples' weakest class, their number, and mean rates over their classes."""
    present = [label for label in confusions.ranked() if counts.support[label]]
    rates = _rates(confusions, counts, present)
    if not present:
        return [name, NOTHING, amount(counts.samples), *rates]
    # Of equally weak classes, the rarest is named.
    weakest = min(reversed(present), key=lambda label: counts.hits[label] / counts.support[label])
    found = f"{counts.hits[weakest]:,.0f}/{counts.support[weakest]:,.0f}"
    weakest_class = f"{confusions.classes[weakest]} ({found})"
    return [name, weakest_class, amount(counts.samples), *rates]


def _cases(confusions: Confusions) -> str:
    return "Cases" if confusions.multi_label else "Samples"


def _worst_sites(confusions: Confusions) -> list[str]:
    """Return the sites that fit a table, by rising balanced accuracy and then by its interval."""

    def recall_with_interval(site: str) -> tuple[float, ...]:
        counts = confusions.sites[site]
        return mean_share(zip(counts.hits, counts.support, strict=True)) or ()

    return sorted(confusions.sites, key=recall_with_interval)[:_MOST_SITES]


def _rates(
    confusions: Confusions, counts: OutcomeCounts, labels: list[int], rates: Iterable[Rate] = ()
) -> list[str]:
    """Return a cell for each rate, as its mean over these classes."""
    shares = (confusions.share(counts, rate, labels) for rate in rates or confusions.rates)
    return [NOTHING if share is None else with_interval(*share) for share in shares]
