"""Hiding the cells of a table that under five patients are in, also from subtraction.

A table has a row for each level of one variable, and a column for each group of patients. A reader
knows each group's size, and sees each level's total over the groups. So a small cell is hidden
with others, which make a rectangle that has a cell of five patients or more in each of its rows
and columns. Every count then becomes a range, which has one value where the cell is shown.
"""

from dataclasses import dataclass

import numpy as np

from fedtail.data.dataset import Array
from fedtail.data.limits import FEWEST_PATIENTS

_LARGEST_SMALL = FEWEST_PATIENTS - 1


@dataclass(frozen=True)
class Ranges:
    """All that may be told of some counts of rows: the least and the most that each can be."""

    low: Array
    high: Array


def is_small(patients: Array) -> Array:
    """Return which cells have some patients, but too few to be shown."""
    small: Array = (patients > 0) & (patients < FEWEST_PATIENTS)
    return small


def with_cover(is_hidden: Array, patients: Array) -> Array:
    """Return the hidden cells of one line, with as many more as its total needs.

    Subtraction gives the hidden cells' sum. So unless they are empty, one of them must have five
    patients, and the smallest such cell is added. If the line has none, all of it is hidden.
    """
    if not is_small(patients[is_hidden].max(initial=0)):
        return is_hidden
    large = np.flatnonzero(patients >= FEWEST_PATIENTS)
    if not len(large):
        return np.ones_like(is_hidden)
    covered = is_hidden.copy()
    covered[large[patients[large].argmin()]] = True
    return covered


def overall_ranges(rows: Array, patients: Array) -> Ranges:
    """Return what may be told of each level's rows, given those and its patients."""
    is_hidden = with_cover(is_small(patients), patients)
    low, high = np.where(is_hidden, 0, rows), np.where(is_hidden, rows.sum(), rows)
    # Beside a cell of exactly five, "under five" could leave a small cell only one value.
    has_room = rows[is_hidden].max(initial=0) > FEWEST_PATIENTS
    if has_room and not _has_many_rows(rows, patients):
        high[is_hidden & (rows < FEWEST_PATIENTS)] = _LARGEST_SMALL
    return _narrowed(Ranges(low, high), Ranges(rows.sum(), rows.sum()), axis=0)


def merged(rows: Array, patients: Array) -> tuple[Array, Array]:
    """Return the rows and patients of several levels as one level.

    A patient may be at several of them, so only the largest count of patients is sure.
    """
    return rows.sum(axis=0, keepdims=True), patients.max(axis=0, keepdims=True, initial=0)


def ranges_by_group(rows: Array, patients: Array, overall: Ranges) -> Ranges:
    """Return what may be told of the rows in each (level, group), beside their `overall_ranges`.

    The levels that are hidden overall count as one, so that the groups tell no more of them.
    """
    is_hidden = overall.low < overall.high
    if not is_hidden.any():
        return _ranges_given_totals(rows, patients)
    rows_as_one, patients_as_one = merged(rows[is_hidden], patients[is_hidden])
    found = _ranges_given_totals(
        np.vstack([rows[~is_hidden], rows_as_one]),
        np.vstack([patients[~is_hidden], patients_as_one]),
    )
    low, high = np.zeros_like(rows), np.zeros_like(rows) + overall.high[:, None]
    low[~is_hidden], high[~is_hidden] = found.low[:-1], found.high[:-1]
    as_one = Ranges(found.low[-1], found.high[-1])
    apart = _narrowed(Ranges(low[is_hidden], high[is_hidden]), as_one, axis=0)
    low[is_hidden], high[is_hidden] = apart.low, apart.high
    return Ranges(low, high)


def _ranges_given_totals(rows: Array, patients: Array) -> Ranges:
    """Return the ranges of a table whose totals are all shown."""
    if not is_small(patients).any():
        return Ranges(rows, rows)
    is_hidden = hidden_cells(patients)
    sizes, totals = rows.sum(axis=0), rows.sum(axis=1, keepdims=True)
    ranges = Ranges(np.where(is_hidden, 0, rows), np.where(is_hidden, sizes, rows))
    if _may_say_under_five(rows, patients, is_hidden):
        ranges.high[is_hidden & (rows < FEWEST_PATIENTS)] = _LARGEST_SMALL
        ranges.low[is_hidden & (rows >= FEWEST_PATIENTS)] = FEWEST_PATIENTS
    # Two passes give ranges that are of use to a reader. They need not be the narrowest.
    for _ in range(2):
        ranges = _narrowed(ranges, Ranges(totals, totals), axis=1)
        ranges = _narrowed(ranges, Ranges(sizes, sizes), axis=0)
    return ranges


def hidden_cells(patients: Array) -> Array:
    """Return which cells to hide in a table of (level, group) whose totals are all shown."""
    small = is_small(patients)
    levels, groups = np.asarray(small.any(axis=1)), np.asarray(small.any(axis=0))
    while True:
        size = levels.sum() + groups.sum()
        for level in np.flatnonzero(levels):
            groups = with_cover(groups, patients[level])
        for group in np.flatnonzero(groups):
            levels = with_cover(levels, patients[:, group])
        if levels.sum() + groups.sum() == size:
            return np.outer(levels, groups)


def _has_many_rows(rows: Array, patients: Array) -> bool:
    """Return whether a small cell has five rows or more, which a narrow range would give away."""
    return bool((is_small(patients) & (rows >= FEWEST_PATIENTS)).any())


def _may_say_under_five(rows: Array, patients: Array, is_hidden: Array) -> bool:
    """Return whether a reader who learns which cells are under five can work out none of them."""
    if _has_many_rows(rows, patients):
        return False
    can_rise = is_hidden & (rows != _LARGEST_SMALL)
    can_fall = is_hidden & ~np.isin(rows, (0, 1, FEWEST_PATIENTS))
    return all(
        _can_move(level, group, can_rise, can_fall) or _can_move(level, group, can_fall, can_rise)
        for level, group in np.argwhere(is_small(patients))
    )


def _can_move(level: int, group: int, this_way: Array, other_way: Array) -> bool:
    """Return whether a cell can change by one, with three others that keep all totals the same."""
    opposite_corners = np.outer(other_way[:, group], other_way[level]) & this_way
    opposite_corners[level] = opposite_corners[:, group] = False
    return bool(this_way[level, group] and opposite_corners.any())


def _narrowed(cells: Ranges, totals: Ranges, axis: int) -> Ranges:
    """Return the ranges that follow from the cells' totals along one axis."""
    others_at_most = cells.high.sum(axis=axis, keepdims=True) - cells.high
    others_at_least = cells.low.sum(axis=axis, keepdims=True) - cells.low
    return Ranges(
        np.maximum(cells.low, totals.low - others_at_most),
        np.minimum(cells.high, totals.high - others_at_least),
    )
