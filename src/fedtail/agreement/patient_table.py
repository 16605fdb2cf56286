"""The table of baseline characteristics, from sums and with its small cells hidden.

It gives the rows, the patients where there are ids, and each input's mean and standard deviation or
its counts, with its share of missing values. It describes the first 100 inputs, and 20 categories
of each. List a coded column under `data.categorical` to get its counts.

- `patients` describes all rows, and each of up to 10 classes that have at least five patients.
- `patients-by-site` describes up to 50 sites. Under secure aggregation the server has no such
  table, and each site's own report has its column.
- `patients-by-split` compares training and test rows, if the test rows were not drawn at random.
- `flow` counts the rows that were read, left out for each reason, trained on and tested on.

A hidden cell shows a range, such as `290–294 (98–100%)`, which leaves each small cell at least two
possible values. Means are hidden in the same way. The scores by subgroup and the model's shares of
categories keep these cells hidden. Class counts by site are exact elsewhere in the report. A run
with `--epsilon`, or with a site that sets `min_count`, has no such table.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NotRequired

import numpy as np
from typing_extensions import TypedDict

from fedtail.data.dataset import Array, Column
from fedtail.data.limits import FEWEST_PATIENTS
from fedtail.data.small_cells import (
    Ranges,
    is_small,
    merged,
    overall_ranges,
    ranges_by_group,
    with_cover,
)
from fedtail.data.variables import Variable, VariableKind, VariableSums

#: Past so many, the rarest classes or categories of a variable join its other values.
_MOST_NAMED = 20
_DECIMALS_OF_A_CONSTANT = 2
#: A deviation below this share of a variable's range comes from rounding in the sums.
_ROUNDING_ERROR = 1e-5

#: What a column's rows have in common. The one column of `all` comes first.
Division = Literal["all", "side", "outcome", "site"]
#: A number of rows, or for a hidden cell the least and the most that it can be.
Count = int | list[int]


class PatientGroup(TypedDict):
    """One column of the table."""

    by: Division
    name: str
    rows: int
    patients: int


class Characteristic(TypedDict):
    """One input or outcome. Its lists of counts and means have an entry for each column."""

    name: str
    kind: VariableKind
    #: The rows with each class or category, or with each number that is counted by itself.
    named: dict[str, list[Count]]
    #: The rows with any other value, and those with none.
    other: list[Count]
    missing: list[Count]
    #: The mean and standard deviation of the other values, or None where they are hidden.
    means: NotRequired[list[list[float] | None]]
    #: If some values lay beyond a range, and count as its ends: that range.
    limits: NotRequired[list[float]]
    unit: NotRequired[str]


class PatientTable(TypedDict):
    groups: list[PatientGroup]
    characteristics: list[Characteristic]
    #: The inputs and labels beyond those that it has room for.
    not_described: int


@dataclass(frozen=True)
class _Columns:
    """The groups that the table shows, by their places among the summed ones."""

    places: list[int]
    #: For each division but `all`, its groups' places among the shown ones.
    divisions: dict[Division, list[int]]


def patient_table(
    variables: Sequence[Variable],
    columns: Sequence[Column],
    classes: Sequence[str],
    groups: Sequence[tuple[Division, str]],
    sums: VariableSums,
) -> PatientTable:
    """Return the table of these variables, which were summed over these groups."""
    counts = sums.counts.round().astype(np.int64)
    patients = sums.patients.round().astype(np.int64)
    rows = counts[0, : variables[0].levels].sum(axis=0)
    shown = _shown_columns([by for by, _ in groups], rows, patients)
    ends = np.cumsum([variable.levels for variable in variables])
    by_variable = np.split(counts[..., shown.places], ends[:-1], axis=1)
    moments = iter(sums.moments[..., shown.places])

    characteristics = []
    for variable, counted in zip(variables, by_variable, strict=True):
        described = _counted(variable, counted, shown)
        if variable.kind == "label":
            described["name"] = classes[variable.position]
        elif variable.kind != "outcome":
            described["name"] = columns[variable.position].name
            if unit := columns[variable.position].unit:
                described["unit"] = unit
        if variable.limits is not None:
            summed = next(moments)
            described["means"] = _means(summed, counted[:, -2], variable.limits, shown)
            if summed[2, 0] >= 0.5:
                described["limits"] = list(variable.limits)
        characteristics.append(described)
    outcomes = len(classes) if variables[0].kind == "label" else 1
    return {
        "groups": [
            {"by": by, "name": name, "rows": int(rows[at]), "patients": int(patients[at])}
            for at, (by, name) in enumerate(groups)
            if at in shown.places
        ],
        "characteristics": characteristics,
        "not_described": outcomes + len(columns) - len(variables),
    }


def _shown_columns(divided_by: Sequence[Division], rows: Array, patients: Array) -> _Columns:
    """Return the divisions that have two groups with rows. That by outcome needs no small class."""
    shown = _Columns([0], {})
    for division in dict.fromkeys(divided_by[1:]):
        places = [at for at, by in enumerate(divided_by) if by == division and rows[at]]
        has_small_class = division == "outcome" and is_small(patients[places]).any()
        if len(places) > 1 and not has_small_class:
            start = len(shown.places)
            shown.divisions[division] = list(range(start, start + len(places)))
            shown.places.extend(places)
    return shown


def _counted(variable: Variable, counted: Array, shown: _Columns) -> Characteristic:
    """Return a variable's counts, given its rows and patients as (those two, level, column)."""
    names = [*variable.names, *(f"{value:.15g}" for value in variable.values)]
    if len(names) > _MOST_NAMED:
        names, counted = _with_commonest(names, counted)
    rows, patients = counted
    overall = overall_ranges(rows[:, 0], patients[:, 0])
    ranges = [Ranges(overall.low[:, None], overall.high[:, None])]
    for places in shown.divisions.values():
        ranges.append(ranges_by_group(rows[:, places], patients[:, places], overall))
    lows = np.hstack([part.low for part in ranges]).tolist()
    highs = np.hstack([part.high for part in ranges]).tolist()
    *named, other, missing = (list(map(_count, *ends)) for ends in zip(lows, highs, strict=True))
    return {
        "name": "",
        "kind": variable.kind,
        "named": dict(zip(names, named, strict=True)),
        "other": other,
        "missing": missing,
    }


def _with_commonest(names: Sequence[str], counted: Array) -> tuple[list[str], Array]:
    """Return the commonest names, and the counts in which the rest have joined the other values."""
    by_size = np.argsort(-counted[0, : len(names), 0], kind="stable")
    kept = np.sort(by_size[:_MOST_NAMED])
    other = np.stack(merged(*counted[:, [*by_size[_MOST_NAMED:], len(names)]]))
    joined = np.concatenate([counted[:, kept], other, counted[:, -1:]], axis=1)
    return [names[at] for at in kept], joined


def _count(low: int, high: int) -> Count:
    if low == high and not is_small(np.array(low)):
        return low
    return [0, FEWEST_PATIENTS - 1] if high < FEWEST_PATIENTS else [low, high]


def _means(
    moments: Array, counted: Array, limits: tuple[float, float], shown: _Columns
) -> list[list[float] | None]:
    """Return each column's mean and deviation, given the rows and patients with a value."""
    rows, patients = counted
    is_hidden = is_small(patients)
    for places in shown.divisions.values():
        is_hidden[places] = with_cover(is_hidden[places], patients[places])
    # The model file has the training rows' mean, so the mean of all would give that of the rest.
    if not rows[0] or is_hidden[[0, *shown.divisions.get("side", [])]].any():
        return [None] * len(rows)
    (low, high), (sums, squares, _) = limits, moments
    scaled_means = sums / rows.clip(1)
    means = low + (high - low) * scaled_means
    scatter = (squares - sums * scaled_means).clip(0)
    deviations = (high - low) * np.sqrt(scatter / (rows - 1).clip(1))
    deviations[deviations < _ROUNDING_ERROR * (high - low)] = 0
    # More digits than a paper prints would let a reader solve for the hidden counts.
    decimals = decimals_for(deviations[0])
    rounded = np.stack([means, deviations], axis=1).round(decimals).tolist()
    is_shown = (rows > 0) & ~is_hidden
    return [pair if show else None for pair, show in zip(rounded, is_shown, strict=True)]


def decimals_for(deviation: float) -> int:
    """Return the decimals of a mean whose values have this standard deviation: 1 from 3 to 30."""
    if not deviation:
        return _DECIMALS_OF_A_CONSTANT
    return max(0, 1 - math.floor(math.log10(deviation / 3)))
