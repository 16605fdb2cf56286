"""Recall, precision and false alarms with their intervals, by class and by site."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedtail.data.dataset import Array
from fedtail.report.tables.table import (
    MANY_CLASSES,
    NOTHING,
    TITLES,
    Table,
    count,
    percent,
    with_interval,
)
from fedtail.scoring.intervals import mean_share

_RATES = ["Recall", "Precision", "False alarms"]
_INTERVALS = "Brackets give 95% intervals, which take the test samples to be independent."
_FALSE_ALARMS = "False alarms are the share of other classes' samples that were given the class."
_MOST_SITES = 40


@dataclass(frozen=True)
class Confusions:
    """A model's confusion counts, with true classes as rows."""

    classes: Sequence[str]
    #: Many, Medium and Few, each with its classes from the commonest on.
    groups: Mapping[str, Sequence[str]]
    overall: Array
    sites: Mapping[str, Array]

    @classmethod
    def of(cls, classes: Sequence[str], groups: Any, counts: Mapping[str, Any]) -> "Confusions":
        sites = {name: np.array(own) for name, own in counts["clients"].items()}
        return cls(classes, groups, np.array(counts["all"]), sites)

    @classmethod
    def of_run(cls, summary: Mapping[str, Any]) -> "Confusions":
        groups = summary["partition"]["groups"]
        return cls.of(summary["classes"], groups, summary["confusion"]["test"])

    def ranked(self, *groups: str) -> list[int]:
        position = {name: index for index, name in enumerate(self.classes)}
        return [position[name] for group in groups or self.groups for name in self.groups[group]]


def class_table(found: Confusions, areas: Mapping[str, float | None] | None = None) -> Table:
    rates, rows = _rates(found.overall), []
    for group in found.groups:
        for at in found.ranked(group):
            name = found.classes[at]
            row = [name, TITLES[group], f"{rates[0, at, 1]:,.0f}", *_cells(rates[:, [at]])]
            rows.append(row + ([percent(areas[name])] if areas else []))
    header = ["Class", "Group", "Samples", *_RATES, *["AUC"] * bool(areas)]
    title = "By class (%)"
    if len(rows) > MANY_CLASSES:
        title, rows = "By class, rarest first (%)", rows[::-1]
    return Table("classes", title, header, rows, [f"{_INTERVALS} {_FALSE_ALARMS}"], names=2)


def site_table(found: Confusions) -> Table:
    """The sites from the worst on, so that a long list never hides one that fails."""
    rows = []
    for name, confusion in [("All sites", found.overall), *_worst_first(found)]:
        rates = _rates(confusion)
        present = [at for at in found.ranked() if rates[0, at, 1]]
        weakest = min(reversed(present), key=lambda at: rates[0, at, 0] / rates[0, at, 1])
        right, all_ = rates[0, weakest]
        rows.append(
            [
                name,
                f"{found.classes[weakest]} ({right:,.0f}/{all_:,.0f})",
                f"{confusion.sum():,.0f}",
                *_cells(rates[:, present]),
            ]
        )
    notes = [
        "Each figure is a mean over the classes that the site has, so recall is balanced accuracy."
    ]
    if len(found.sites) > _MOST_SITES:
        notes.append(f"The worst {_MOST_SITES} of {count(len(found.sites), 'site')}.")
    return Table(
        "sites", "By site (%)", ["Site", "Weakest class", "Samples", *_RATES], rows, notes, names=2
    )


def site_class_table(found: Confusions) -> Table:
    rows = [
        [site, found.classes[at], f"{rates[0, at, 1]:,.0f}", *_cells(rates[:, [at]])]
        for site, confusion in _worst_first(found)
        for rates in [_rates(confusion)]
        for at in found.ranked()
        if rates[0, at, 1] or rates[1, at, 1]
    ]
    return Table(
        "sites-by-class",
        "By site and class (%)",
        ["Site", "Class", "Samples", *_RATES],
        rows,
        names=2,
    )


def _worst_first(found: Confusions) -> list[tuple[str, Array]]:
    ranked = sorted(found.sites.items(), key=lambda site: mean_share(_rates(site[1])[0]) or ())
    return ranked[:_MOST_SITES]


def _rates(confusion: Array) -> Array:
    """Hits and trials, as (rate, class, 2)."""
    right, support, chosen = np.diag(confusion), confusion.sum(axis=1), confusion.sum(axis=0)
    pairs = [(right, support), (right, chosen), (chosen - right, support.sum() - support)]
    return np.array(pairs, float).transpose(0, 2, 1)


def _cells(rates: Array) -> list[str]:
    means = (mean_share(own.tolist()) for own in rates)
    return [with_interval(*own) if own else NOTHING for own in means]
