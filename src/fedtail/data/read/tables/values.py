"""From a column's text to the numbers that a model is given."""

import unicodedata
from dataclasses import replace
from decimal import ROUND_FLOOR, Context

import numpy as np

from fedtail.config.schema import Data
from fedtail.data import limits, names
from fedtail.data.dataset import Array, Column
from fedtail.data.read.tables.cells import Cells, Field
from fedtail.data.read.tables.columns import BLANK, FALSE, TRUE, missing_in
from fedtail.data.read.tables.dates import date_order, dates_in, has_short_years, to_days
from fedtail.data.read.tables.numbers import numbers_in, to_numbers
from fedtail.data.subgroups import holds_codes
from fedtail.errors import FedtailError, listing
from fedtail.events import Notice, NoticeKind

_LARGEST = 1e100
_FOUR_DIGITS = Context(prec=4, rounding=ROUND_FLOOR)


def read_column(cells: Cells, column: Column, options: Data) -> tuple[Array, Column, list[Notice]]:
    """Return the values, the column with this file's categories or order of dates, and notices."""
    name = cells.find(column.name)
    if name is None:
        if column.categories is None:
            return np.full(len(cells.rows), np.nan), column, []
        return np.zeros(len(cells.rows)), replace(column, categories=[""]), []
    field = cells.fields[name]
    missing = missing_in(field, options)
    if column.categories is not None:
        return _read_categories(field, missing, column, options)

    notices = []
    if column.type == "date":
        order = options.date_order or date_order(cells, name, column.date_order)
        values = to_days(field, order)
        column = replace(column, date_order=order)
        if has_short_years(field):
            notices.append(
                Notice(f"In {column.name!r}, two-digit years were read as 1930 to 2029.")
            )
    else:
        values = to_numbers(cells, name, options.decimal)
        if (np.isnan(values) & ~missing).any():
            # A lone letter among numbers is more likely a slip than a yes or a no.
            shortest = 1 if column.type == "boolean" else 2
            values[field.among(word for word in TRUE if len(word) >= shortest)] = 1
            values[field.among(word for word in FALSE if len(word) >= shortest)] = 0
    values[missing] = np.nan
    if column.type == "boolean":
        others = np.isnan(values) & ~missing & ~field.among(BLANK)
        notices += _notice_of_other_words(field, others, column.name)
        missing = missing | others
    _check_values(cells, name, values, missing, "date" if column.type == "date" else "number")
    return values[field.codes], column, notices


def subgroup_values(cells: Cells, column: str, options: Data) -> Array:
    """Return each cell as text: a number rounded down to four digits, or a date's year."""
    name = cells.require(column, "subgroup column")
    field = cells.fields[name]
    missing = missing_in(field, options)
    filled = ~(missing | field.among(BLANK))
    is_coded = field.is_category or holds_codes(column, options) or not filled.any()
    if not is_coded and numbers_in(field).either[filled].all():
        numbers = to_numbers(cells, name, options.decimal).tolist()
        texts = [f"{float(_FOUR_DIGITS.create_decimal(repr(n))):.12g}" for n in numbers]
        missing = ~(filled & np.isfinite(numbers))
    elif not is_coded and dates_in(field)[filled].all():
        days = to_days(field, options.date_order or date_order(cells, name, None))
        texts = np.floor(days).astype("datetime64[D]").astype("datetime64[Y]").astype(str).tolist()
        missing = ~filled
    else:
        texts = field.texts.to_pylist()
    values: Array = np.where(missing, "", texts)[field.codes]
    return values


def free_text(cells: Cells, name: str, options: Data) -> Array:
    """Return each cell's text, with one kind of line ending. A mark of emptiness gives none."""
    field = cells.fields[name]
    too_long = field.lengths > limits.TEXT_CHARACTERS
    if too_long.any():
        length = int(field.lengths[too_long][0])
        limits.check(length, limits.TEXT_CHARACTERS, "characters", cells.example(name, too_long))
    written = ("\n".join(text.splitlines()) for text in field.texts.to_pylist())
    texts = np.array([unicodedata.normalize("NFC", text) for text in written], object)
    texts[missing_in(field, options)] = ""
    by_row: Array = texts[field.codes]
    return by_row


def _read_categories(
    field: Field, missing: Array, column: Column, options: Data
) -> tuple[Array, Column, list[Notice]]:
    """Return what `read_column` does, for categories. Empty cells are a category too."""
    texts = np.where(missing, "", field.texts.to_numpy(zero_copy_only=False)).tolist()
    codes, categories, merged = names.encode(field.codes, texts, bool(options.exact_names))
    notices = merged_notice(merged, column.name)
    marks = field.texts.filter(missing).to_pylist()
    if len(marks) > 1:
        quoted = " and ".join(map(repr, sorted(marks)))
        text = f"In {column.name!r}, {quoted} all count as missing. data.missing sets the marks."
        notices.append(Notice(text))
    return codes.astype(np.float64), replace(column, categories=categories), notices


def _notice_of_other_words(field: Field, others: Array, name: str) -> list[Notice]:
    """Return a notice of the words in a column that held only yes and no in training, if any."""
    if not others.any():
        return []
    words = listing(map(repr, field.texts.filter(others).to_pylist()), 5)
    text = (
        f"{name!r} has categories that training never saw, in {field.counts[others].sum():,} of "
        f"the rows: {words}. They count as empty cells."
    )
    return [Notice(text, NoticeKind.DOUBTFUL_CELLS)]


def _check_values(cells: Cells, name: str, values: Array, missing: Array, noun: str) -> None:
    """Refuse a column with a cell that could not be read, or that is infinite."""
    unread = np.isnan(values) & ~missing
    if unread.any():
        unread &= ~cells.fields[name].among(BLANK)
    if unread.any():
        raise FedtailError(
            f"{cells.example(name, unread)} in the {noun} column {name!r} is not a {noun}. Correct "
            "the cell, or see the options --ignore, data.missing and data.categorical."
        )
    infinite = np.abs(values) > _LARGEST
    if infinite.any():
        raise FedtailError(
            f"{cells.example(name, infinite)} in the number column {name!r} is infinite. Correct "
            "the cell or leave it empty."
        )


def merged_notice(merged: list[str], column: str) -> list[Notice]:
    """Return a notice of the spellings that were taken as one name, if there are any."""
    if not merged:
        return []
    text = f"In {column!r}, read {listing(merged, 5)}. data.exact_names=true keeps them apart."
    return [Notice(text)]
