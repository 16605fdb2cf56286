"""From a column's text to the numbers that a model is given."""

from dataclasses import replace

import numpy as np

from fedtail.config.schema import Data
from fedtail.data import names
from fedtail.data.dataset import Array, Column
from fedtail.data.read.tables.cells import Cells
from fedtail.data.read.tables.columns import BLANK, FALSE, TRUE, missing_in
from fedtail.data.read.tables.dates import date_order, has_short_years, to_days
from fedtail.data.read.tables.numbers import to_numbers
from fedtail.errors import FedtailError, listing

_LARGEST = 1e100


def read_column(cells: Cells, column: Column, options: Data) -> tuple[Array, Column, list[str]]:
    """The values, the column with this file's own categories or order of dates, and notices."""
    if (name := cells.find(column.name)) is None:
        if column.categories is None:
            return np.full(len(cells.rows), np.nan), column, []
        return np.zeros(len(cells.rows)), replace(column, categories=[""]), []
    field, notices = cells.fields[name], []
    missing = missing_in(field, options)
    if column.categories is not None:
        texts = np.where(missing, "", field.texts.to_numpy(zero_copy_only=False)).tolist()
        codes, categories, merged = names.encode(field.codes, texts, bool(options.exact_names))
        notices = merged_notice(merged, column.name)
        if (marks := field.texts.filter(missing).to_pylist()) and len(marks) > 1:
            notices.append(
                f"In {column.name!r}, {' and '.join(map(repr, sorted(marks)))} all count as "
                "missing. data.missing sets the marks."
            )
        return codes.astype(np.float64), replace(column, categories=categories), notices

    if column.type == "date":
        order = options.date_order or date_order(cells, name, column.date_order)
        values, column = to_days(field, order), replace(column, date_order=order)
        if has_short_years(field):
            notices.append(f"In {column.name!r}, two-digit years were read as 1930 to 2029.")
    else:
        values = to_numbers(cells, name, options.decimal)
        if (np.isnan(values) & ~missing).any():
            # A lone letter among numbers is more likely a slip than a yes or a no.
            words = slice(None if column.type == "boolean" else 2)
            values[field.among(TRUE[words])], values[field.among(FALSE[words])] = 1, 0
    values[missing] = np.nan
    noun = "date" if column.type == "date" else "number"
    if (unread := np.isnan(values) & ~missing).any() and (
        unread := unread & ~field.among(BLANK)
    ).any():
        raise FedtailError(
            f"{cells.example(name, unread)} in the {noun} column {name!r} is not a {noun}. Correct "
            "the cell, or see the options --ignore, data.missing and data.categorical."
        )
    if (infinite := np.abs(values) > _LARGEST).any():
        raise FedtailError(
            f"{cells.example(name, infinite)} in the number column {name!r} is infinite. Correct "
            "the cell or leave it empty."
        )
    return values[field.codes], column, notices


def merged_notice(merged: list[str], column: str) -> list[str]:
    if not merged:
        return []
    return [f"In {column!r}, read {listing(merged, 5)}. data.exact_names=true keeps them apart."]
