"""The outcomes by subgroup as a shared file may hold them: with no count of under five patients.

A subgroup is a value of one of the patients' own columns. So its cases are hidden by the rule of
the table of patients: where they are one to four, and where subtraction from the totals would give
such a count away. Subgroups of which every count would be hidden are joined, as "F or (empty)".
Otherwise a hidden class has `null` for its counts in that subgroup, and no scores there. Where
patients repeat, five patients stand for as many rows as five have on average.

Counts by site are not hidden. They hold no value of any input, one case at a site is usual for a
rare class, and real sites send them only at the level of disclosure "by site".
"""

from collections.abc import Mapping, Sequence
from typing import NotRequired, cast

import numpy as np
from typing_extensions import TypedDict

from fedtail.data.dataset import Array
from fedtail.data.limits import FEWEST_PATIENTS
from fedtail.data.small_cells import hidden_cells, is_small, with_cover
from fedtail.scoring.evidence import ScoreEvidence
from fedtail.scoring.scores import OutcomeCounts, SubgroupCounts

#: A title names up to this many joined subgroups.
_MOST_NAMED = 4


class SharedCounts(TypedDict):
    """One subgroup's `OutcomeCounts`, with None for each hidden class."""

    support: list[int | None]
    answered: list[int | None]
    hits: list[int | None]
    others: NotRequired[list[int | None]]
    unknown: NotRequired[list[int | None]]
    #: Its number of samples. Counts that lack this have nothing hidden yet.
    samples: NotRequired[int]
    #: If it is several subgroups together: their titles.
    joins: NotRequired[list[str]]


#: By column, and then by its value or range.
SharedSubgroups = dict[str, dict[str, SharedCounts]]


def shared_subgroups(
    exact: Mapping[str, Mapping[str, SubgroupCounts]], evidence: ScoreEvidence | None
) -> SharedSubgroups:
    """Return what may be shared of each column's counts. `evidence` tells of repeated patients."""
    shared = {}
    for column, by_title in exact.items():
        counts = {title: OutcomeCounts.from_plain(plain) for title, plain in by_title.items()}
        rarest = int(np.sum([part.support for part in counts.values()], axis=0).argmin())
        fewest = FEWEST_PATIENTS if evidence is None else evidence.class_risks(rarest).fewest
        shared[column] = _without_small_cells(counts, fewest)
    return shared


def visible_counts(shared: SharedCounts) -> OutcomeCounts:
    """Return counts from which the rates of the classes that are shown come out right.

    A hidden class has no samples. Its samples go into one more class at the end, or with several
    labels among those where the label is unknown.
    """
    plain = cast(dict[str, list[int | None]], shared)
    names = [name for name in SubgroupCounts.__annotations__ if name in shared]
    counts = {name: np.array([count or 0 for count in plain[name]]) for name in names}
    if "unknown" in counts:
        counts["unknown"] = shared["samples"] - counts["support"] - counts["others"]
    elif None in shared["support"]:
        counts["support"] = np.append(counts["support"], shared["samples"] - sum(counts["support"]))
    size = len(counts["support"])
    return OutcomeCounts(**{name: np.pad(c, (0, size - len(c))) for name, c in counts.items()})


def _without_small_cells(
    counts: Mapping[str, OutcomeCounts], fewest: int
) -> dict[str, SharedCounts]:
    """Return one column's subgroups. `fewest` is about how many samples five patients have."""

    def patients(samples: Array) -> Array:
        found: Array = np.where(samples > 0, (samples * FEWEST_PATIENTS // fewest).clip(1), 0)
        return found

    def summed(titles: Sequence[str]) -> OutcomeCounts:
        return OutcomeCounts(*np.sum([counts[title].stacked() for title in titles], axis=0))

    def hidden_in(groups: Sequence[Sequence[str]]) -> Array:
        """Return which classes to hide, as (group, class). A lone group tells only the totals."""
        stacked = np.stack([summed(titles).stacked() for titles in groups])
        cases, _, _, *other_marks = patients(stacked).transpose(1, 0, 2)
        if len(groups) == 1:
            return np.zeros(cases.shape, bool)
        if not other_marks:
            return hidden_cells(cases)
        by_label = np.stack([cases, *other_marks], axis=2).transpose(1, 0, 2)
        return np.column_stack([hidden_cells(table).any(axis=1) for table in by_label])

    sizes = patients(np.array([round(part.samples) for part in counts.values()]))
    groups = _joined([[title] for title in counts], with_cover(is_small(sizes), sizes))
    groups = _joined(groups, np.asarray(hidden_in(groups).all(axis=1)))
    return {
        _title(titles): _shared(summed(titles), is_hidden, titles)
        for titles, is_hidden in zip(groups, hidden_in(groups), strict=True)
    }


def _joined(groups: list[list[str]], is_chosen: Array) -> list[list[str]]:
    """Return the groups of titles, with the chosen ones as one at the end."""
    kept = [titles for titles, chosen in zip(groups, is_chosen, strict=True) if not chosen]
    together = [title for at in np.flatnonzero(is_chosen) for title in groups[at]]
    return [*kept, together] if together else kept


def _title(titles: Sequence[str]) -> str:
    if len(titles) > _MOST_NAMED:
        return f"{len(titles)} subgroups together"
    return " or ".join(titles)


def _shared(counts: OutcomeCounts, is_hidden: Array, titles: Sequence[str]) -> SharedCounts:
    by_field = {
        name: [None if hidden else count for count, hidden in zip(row, is_hidden, strict=True)]
        for name, row in cast(dict[str, list[int]], counts.plain()).items()
    }
    shared = cast(SharedCounts, {**by_field, "samples": round(counts.samples)})
    if len(titles) > 1:
        shared["joins"] = list(titles)
    return shared
