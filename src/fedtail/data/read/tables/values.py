"""Words and typing errors in a column of numbers or dates.

`Don't know`, `Refused`, `not done`, `#DIV/0!` and similar words count as empty cells. So do up to
ten other words in a column, if each occurs more than once. In a column that has such words, a word
that occurs once is also empty. A notice counts these cells, and `data.map` can give a word a value
instead.

A typing error such as `3O`, or a single unexplained word, is refused. Correct the cell, or list it
in `data.missing` or `data.map`.
"""

import unicodedata
from dataclasses import replace
from decimal import ROUND_FLOOR, Context

import numpy as np

from fedtail.config.schema import Data
from fedtail.data import limits, names
from fedtail.data.dataset import Array, Column
from fedtail.data.read.tables.cells import Cells, Field, refuse
from fedtail.data.read.tables.columns import FEW_VALUES, kind_of, missing_in, profile
from fedtail.data.read.tables.dates import (
    date_order,
    has_short_years,
    middle_day,
    partial_dates_in,
    to_days,
)
from fedtail.data.read.tables.measurements import measurements_in, to_measurements
from fedtail.data.read.tables.numbers import likely_values
from fedtail.data.read.tables.value_labels import codes_if_known
from fedtail.data.read.tables.words import BLANK, FALSE, TRUE, words_for_gaps
from fedtail.data.subgroups import are_codes, holds_codes
from fedtail.errors import listing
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
    if column.type == "boolean":
        values, notices = _read_booleans(field, missing, column)
        return values[field.codes], column, notices

    if column.type == "date":
        order = options.date_order or date_order(cells, name, column.date_order)
        column = replace(column, date_order=order)
        values, notices = _read_dates(field, missing, column)
    else:
        values, notices = _read_numbers(cells, name, missing, column, options)
    values[missing] = np.nan
    unread = np.isnan(values) & ~missing
    if unread.any():
        unread &= ~field.among(BLANK)
        gaps = _words_as_gaps(field, unread, values, column)
        notices += _notice(field, gaps, column, "words, which count as empty cells", doubtful=True)
        unread &= ~gaps
    _check_values(cells, name, values, unread, column)
    return values[field.codes], column, notices


def _read_numbers(
    cells: Cells, name: str, missing: Array, column: Column, options: Data
) -> tuple[Array, list[Notice]]:
    """Return the number that each text gives, or NaN, and notices."""
    field = cells.fields[name]
    values = to_measurements(cells, name, options.decimal, column.unit)
    unread = np.isnan(values) & ~missing
    if unread.any():
        # A lone letter among numbers is more likely a slip than a yes or a no.
        values[unread & field.among(word for word in TRUE if len(word) > 1)] = 1
        values[unread & field.among(word for word in FALSE if len(word) > 1)] = 0
    found = measurements_in(field, column.unit)
    censored = (found.side != 0) & ~np.isnan(values) & ~missing
    what = "limits with < or >, which are read as values just beyond the limit"
    notices = _notice(field, censored, column, what)
    if found.unit is not None and found.has_unit.any():
        what = "a unit, and only the number is read"
        notices += _notice(field, found.has_unit, column, what, doubtful=column.unit is None)
    return values, notices


def _read_dates(field: Field, missing: Array, column: Column) -> tuple[Array, list[Notice]]:
    """Return the days since 1970 that each text gives, or NaN, and notices."""
    values = to_days(field, column.date_order)
    partial = partial_dates_in(field) & ~missing
    values[partial] = list(map(middle_day, field.texts.filter(partial).to_pylist()))
    notices = _notice(field, partial, column, "a year or month alone, which counts as its middle")
    if has_short_years(field):
        notices.append(Notice(f"In {column.name!r}, two-digit years were read as 1930 to 2029."))
    return values, notices


def _read_booleans(field: Field, missing: Array, column: Column) -> tuple[Array, list[Notice]]:
    """Return 1, 0 or NaN for each text, and a notice of those that are neither yes nor no."""
    values = likely_values(field)
    # Where the code 1 means no, a plain 0 shows that the file uses other codes than the model's.
    has_other_codes = column.value_labels.get("1", "").lower() in FALSE
    is_plain = np.isin(values, (0, 1)) & (not has_other_codes)
    is_yes, is_no = field.among(TRUE), field.among(FALSE)
    others = ~(is_plain | is_yes | is_no | missing | field.among(BLANK))
    values[is_yes] = 1
    values[is_no] = 0
    values[missing] = np.nan
    if column.text_only and np.isfinite(values[others]).any():
        what = "values other than yes and no, which training never saw and which count as numbers"
    else:
        values[others] = np.nan
        what = "categories that training never saw, which count as empty cells"
    return values, _notice(field, others, column, what, doubtful=True)


def _words_as_gaps(field: Field, unread: Array, values: Array, column: Column) -> Array:
    """Return which of the unread texts are words that stand for no value, such as "Don't know"."""
    no_answers, others = words_for_gaps(field, unread, must_repeat=not column.has_words)
    if np.isnan(values).all() and not column.has_words:
        return no_answers  # Words alone are more likely another column under the same name.
    gaps: Array = no_answers | others
    return gaps


def _notice(
    field: Field, marked: Array, column: Column, what: str, doubtful: bool = False
) -> list[Notice]:
    """Return a notice of how many of a column's cells have the marked texts, if any do."""
    if not marked.any():
        return []
    start = f"In {field.counts[marked].sum():,} of the rows, {column.name!r} has {what}"
    kind = NoticeKind.DOUBTFUL_CELLS if doubtful else NoticeKind.CAUTION
    return [Notice(f"{start}.", kind, with_cells=f"{start}: {field.quoted(marked)}.")]


def _check_values(cells: Cells, name: str, values: Array, unread: Array, column: Column) -> None:
    """Refuse a column with cells that could not be read, or that are infinite."""
    field = cells.fields[name]
    noun = column.type
    problems = []
    if unread.any():
        expected = noun if column.unit is None else f"{noun} in {column.unit}"
        problem = f"{cells.example(name, unread)} in the {noun} column {name!r} is not a {expected}"
        rows = cells.rows[unread[field.codes]]
        if len(rows) > 1:
            problem += f" (rows {listing(rows, 8)} have {field.quoted(unread)})"
        problems.append(
            f"{problem}. Correct it, or see the options data.missing, data.map, data.categorical "
            "and --ignore."
        )
    infinite = np.abs(values) > _LARGEST
    if infinite.any():
        problems.append(
            f"{cells.example(name, infinite)} in the number column {name!r} is infinite. Correct "
            "the cell or leave it empty."
        )
    refuse(problems)


def subgroup_values(cells: Cells, column: str, options: Data) -> Array:
    """Return each cell as text: a code, a date's year, or a number rounded down to four digits."""
    name = cells.require(column, "subgroup column")
    field = cells.fields[name]
    counts = profile(field, options)
    kind = kind_of(counts)
    is_coded = counts.typed or counts.padded or holds_codes(column, options)
    if is_coded or kind not in ("number", "date"):
        texts: Array = np.where(missing_in(field, options), "", field.texts.to_pylist())
        return np.asarray(texts[field.codes])

    values, _, _ = read_column(cells, Column(name, type=kind, has_words=counts.blank > 0), options)
    numbers, places = np.unique(values, return_inverse=True)
    if kind == "date":
        years = np.floor(numbers).astype("datetime64[D]").astype("datetime64[Y]")
        written = years.astype(str).tolist()
    elif are_codes(numbers[~np.isnan(numbers)], counts.numbers):
        written = [f"{number:.16g}" for number in numbers.tolist()]
    else:
        written = [f"{float(_FOUR_DIGITS.create_decimal(repr(n))):.12g}" for n in numbers.tolist()]
    return np.asarray(np.where(np.isnan(numbers), "", written)[places])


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
    if field.labels and not column.text_only:
        texts = codes_if_known(texts, field.labels, column.categories or ())
    codes, categories, merged = names.encode(field.codes, texts, bool(options.exact_names))
    notices = merged_notice(merged, column.name)
    marks = field.texts.filter(missing).unique().to_pylist()
    if len(marks) > 1:
        quoted = " and ".join(map(repr, sorted(marks)))
        end = "all count as missing. To choose the marks for a missing value, set data.missing."
        text = f"In {column.name!r}, {len(marks)} marks {end}"
        notices.append(Notice(text, with_cells=f"In {column.name!r}, {quoted} {end}"))
    if len(categories) > FEW_VALUES / 2 and measurements_in(field).has_suffix[~missing].all():
        what = "numbers with different units, which count as categories"
        notices += _notice(field, ~missing, column, what)
    return codes.astype(np.float64), replace(column, categories=categories), notices


def merged_notice(merged: list[str], column: str) -> list[Notice]:
    """Return a notice of the spellings that were taken as one name, if there are any."""
    if not merged:
        return []
    advice = "data.exact_names=true keeps them apart."
    text = f"In {column!r}, some spellings were read as one name. {advice}"
    return [Notice(text, with_cells=f"In {column!r}, read {listing(merged, 5)}. {advice}")]
