"""The variables that a table of patients describes, and their sums over groups of rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedtail.data.dataset import Array, Dataset, Form
from fedtail.data.names import positions
from fedtail.data.patients.ids import NO_ID
from fedtail.data.patients.rare_text import patients_with
from fedtail.data.preprocessing import SCALE_THAT_HIDES, Preprocessing
from fedtail.data.targets import NO, UNKNOWN, YES, Target

#: A table describes the first so many inputs, and as many of several labels.
MOST_VARIABLES = 100
#: Where set-up found no range for a number, it reaches so many standard deviations from the mean.
_REACH = 10

VariableKind = Literal["outcome", "label", "category", "boolean", "binary", "number", "date"]


@dataclass(frozen=True)
class Variable:
    """An input or an outcome. Its levels are those that it names, then all others, then empty."""

    kind: VariableKind
    #: Its place among the table's columns, or among several labels.
    position: int
    #: The classes or categories that it names, or else the numbers.
    names: tuple[str, ...] = ()
    values: tuple[float, ...] = ()
    #: If its other values have a mean: the range beyond which a value counts as that range's end,
    #: so that no one's extreme value shows in a mean.
    limits: tuple[float, float] | None = None

    @property
    def levels(self) -> int:
        return len(self.names) + len(self.values) + 2


@dataclass(frozen=True)
class Grouping:
    """One way to divide some rows: each row's group, and the number of groups."""

    groups: Array
    count: int


@dataclass(frozen=True)
class VariableSums:
    """Sums over the rows of each group. The last axis has the groups of all groupings in turn."""

    #: The patients in each group.
    patients: Array
    #: The rows and then the patients at each level, for one variable after another.
    counts: Array
    #: For each variable with `limits`, over its other values scaled from 0 to 1 between those:
    #: their sum, the sum of their squares, and the number that lay beyond.
    moments: Array


class _Patients:
    """Counts the patients among some rows. Only rows that may share a patient need sorting."""

    def __init__(self, dataset: Dataset, rows: Array) -> None:
        self._dataset, self._rows = dataset, rows
        self._may_share = self._repeating = np.zeros(0, np.int64)
        if dataset.patients is not None:
            ids = dataset.patients[rows]
            _, patient, visits = np.unique(ids, return_inverse=True, return_counts=True)
            self._may_share = np.flatnonzero(visits[patient] > 1)
            self._repeating = self._may_share[ids[self._may_share] != NO_ID]

    def fewest_in(self, cells: Array, rows_by_cell: Array) -> Array:
        """Return the fewest patients that each cell can have, given each row's cell."""
        patients = rows_by_cell - self._repeats(self._may_share, cells, len(rows_by_cell))
        fewest: Array = np.maximum(patients, rows_by_cell > 0)
        return fewest

    def in_groups(self, by: Grouping) -> Array:
        """Return each group's patients, where a row with no id is a patient of its own."""
        rows = np.bincount(by.groups, minlength=by.count)
        patients: Array = rows - self._repeats(self._repeating, by.groups, by.count)
        return patients

    def _repeats(self, among: Array, cells: Array, size: int) -> Array:
        """Return each cell's rows beyond the first of each patient, among some of the rows."""
        patients = patients_with(self._dataset, self._rows[among], cells[among], size)
        repeats: Array = np.bincount(cells[among], minlength=size) - patients
        return repeats


def variables_of(form: Form, scaling: Preprocessing, target: Target) -> list[Variable]:
    """Return the outcomes and then the inputs, of samples that are read in this form."""
    outcomes = [Variable("outcome", 0, names=tuple(target.classes))]
    if target.multi_label:
        labels = range(min(len(target), MOST_VARIABLES))
        outcomes = [Variable("label", label, values=(YES, NO)) for label in labels]
    inputs = range(min(len(form.columns), MOST_VARIABLES))
    return [*outcomes, *(_input(scaling, position) for position in inputs)]


def _input(scaling: Preprocessing, position: int) -> Variable:
    column = scaling.columns[position]
    mean, scale = scaling.mean[position], scaling.scale[position]
    if column.categories is not None:
        return Variable("category", position, names=tuple(filter(None, column.categories)))
    if (mean, scale) == (0, 1):
        kind: VariableKind = "boolean" if column.type == "boolean" else "binary"
        return Variable(kind, position, values=(1, 0))
    # This is the variance of a column of 1 and 2, whose mean would give its counts away.
    if math.isclose(scale**2, (mean - 1) * (2 - mean), rel_tol=1e-6):
        return Variable("binary", position, values=(2, 1))
    limits = scaling.ranges[position] if scaling.ranges else None
    if limits is None and scale != SCALE_THAT_HIDES:
        limits = mean - _REACH * scale, mean + _REACH * scale
    marks = tuple(mark for at, mark, _ in scaling.stand_ins if at == position)
    kind = "date" if column.type == "date" else "number"
    return Variable(kind, position, values=marks, limits=limits)


def sum_variables(
    variables: Sequence[Variable],
    dataset: Dataset,
    rows: Array,
    labels: Array,
    groupings: Sequence[Grouping],
) -> VariableSums:
    """Return the sums over these rows, whose `labels` go by the agreed classes."""
    counts, moments = [], []
    patients = _Patients(dataset, rows)
    for variable in variables:
        if variable.kind in ("outcome", "label"):
            cells = labels if labels.ndim == 1 else labels[:, variable.position]
        else:
            cells = dataset.inputs[rows, variable.position]
        levels = _levels(variable, dataset, cells)
        by_grouping = [_counts(patients, levels, variable.levels, by) for by in groupings]
        counts.append(np.concatenate(by_grouping, axis=-1))
        if variable.limits is not None:
            moments.append(
                _moments(cells, levels == variable.levels - 2, variable.limits, groupings)
            )
    groups = sum(by.count for by in groupings)
    return VariableSums(
        patients=np.concatenate([patients.in_groups(by) for by in groupings]),
        counts=np.concatenate(counts, axis=1),
        moments=np.reshape(moments, (len(moments), 3, groups)),
    )


def _levels(variable: Variable, dataset: Dataset, cells: Array) -> Array:
    """Return the level of each of a variable's cells."""
    other, empty = variable.levels - 2, variable.levels - 1
    if variable.kind == "outcome":
        return cells
    if variable.kind == "category":
        categories = dataset.columns[variable.position].categories or ()
        # A name that is not found has the position -1, which picks the last entry.
        level_at = np.array([*range(other), empty, other])
        return level_at[positions(categories, [*variable.names, ""])][cells.astype(np.int64)]
    is_empty = cells == UNKNOWN if variable.kind == "label" else np.isnan(cells)
    levels = np.where(is_empty, empty, other)
    for level, value in enumerate(variable.values):
        levels[cells == value] = level
    return levels


def _counts(patients: _Patients, levels: Array, level_count: int, by: Grouping) -> Array:
    """Return the rows and the patients in each (level, group)."""
    cells, size = levels * by.count + by.groups, level_count * by.count
    rows = np.bincount(cells, minlength=size)
    return np.reshape([rows, patients.fewest_in(cells, rows)], (2, level_count, by.count))


def _moments(
    cells: Array, is_summed: Array, limits: tuple[float, float], groupings: Sequence[Grouping]
) -> Array:
    low, high = limits
    values = np.where(is_summed, cells, low)
    scaled = (values.clip(low, high) - low) / (high - low or 1)
    terms = scaled, scaled**2, (values < low) | (values > high)
    return np.hstack([[np.bincount(by.groups, t, by.count) for t in terms] for by in groupings])
