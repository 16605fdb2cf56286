"""A label that is given as several columns of 0 and 1, as `--label A,B,C` or `--label 'dx_*'`."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa

from fedtail.data.dataset import Array
from fedtail.data.read.tables.cells import Cells, Field, matching
from fedtail.data.read.tables.columns import FALSE, MISSING, TRUE
from fedtail.errors import FedtailError, listing


def with_one_label_column(cells: Cells, label: str) -> Cells:
    """Return the table with a column `label` in place of those that it lists, if it lists any.

    The class is the name of the column that has the 1. A row with none has no label.
    """
    if cells.find(label) is not None or not ("," in label or "*" in label):
        return cells
    listed = []
    for item in map(str.strip, label.split(",")):
        pattern = ".*".join(map(re.escape, item.split("*")))
        fitting = [name for name in cells.fields if re.fullmatch(pattern, name)]
        listed += fitting or [cells.require(item, "label column")]
    names = list(dict.fromkeys(listed))
    marks = np.stack([_ones(cells, name) for name in names], axis=1)
    several = np.flatnonzero(marks.sum(axis=1) > 1)
    if len(several):
        both = listing(np.array(names, object)[marks[several[0]]])
        raise FedtailError(
            f"{cells.where}, row {cells.rows[several[0]]}: {both} are all marked, and fedtail "
            "needs one class a row."
        )
    chosen = np.where(marks.any(axis=1), marks.argmax(axis=1), len(names))
    fields = {name: field for name, field in cells.fields.items() if name not in names}
    fields[label] = Field.of(pa.array([*names, ""]).take(chosen))
    return replace(cells, fields=fields)


def _ones(cells: Cells, name: str) -> Array:
    """Return which rows have a 1 or a yes. The others must have a 0, a no or nothing."""
    field = cells.fields[name]
    ones = matching(field.texts, r"1([.,]0*)?") | field.among(TRUE)
    zeros = matching(field.texts, r"0([.,]0*)?") | field.among(["", *FALSE, *MISSING])
    if not (ones | zeros).all():
        raise FedtailError(
            f"{cells.example(name, ~(ones | zeros))} in the label column {name!r} is not 0 or 1."
        )
    marked: Array = ones[field.codes]
    return marked
