"""Carrying out `data.rename`, `data.missing`, `data.map` and `data.rescale` on a table's cells."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from fedtail.config.mends import Mend
from fedtail.config.schema import Data
from fedtail.data import names
from fedtail.data.dataset import Array
from fedtail.data.read.reading import Reading
from fedtail.data.read.tables.cells import Cells, Field
from fedtail.data.read.tables.columns import marked, missing_in
from fedtail.data.read.tables.numbers import to_numbers
from fedtail.errors import FedtailError, listing, unknown
from fedtail.events import Notice, NoticeKind

_DIGITS = 15


def mended(cells: Cells, reading: Reading) -> Cells:
    """Return the table with every mend that applies to it, or to some of its rows."""
    options = reading.options
    mends = options.mends
    if not mends:
        return cells
    for mend in mends:
        if mend.option == "rename":
            cells = _renamed(cells, mend, reading)
    sites = _sites(cells, reading)
    notices = list(cells.notices)
    if sites is None and reading.form is not None:
        notices += _notice_of_unknown_site(mends)

    by_column: dict[str, list[Mend]] = {}
    for mend in mends:
        name = cells.find(mend.column)
        if name is not None and mend.option != "rename":
            by_column.setdefault(name, []).append(mend)
    fields = dict(cells.fields)
    for name, column_mends in by_column.items():
        fields[name], idle = _mended_column(cells, name, column_mends, sites, options)
        if idle and reading.form is None:
            values = listing(f"{mend.old or mend.value!r} at {mend.site}" for mend in idle)
            notices.append(Notice(f"No cell of {name!r} holds {values}, so none was changed."))
    return replace(cells, fields=fields, notices=notices)


def check_mends(mends: Iterable[Mend], columns: Iterable[str], sites: Iterable[str]) -> None:
    """Refuse a mend whose column or site is nowhere. `columns` have been renamed."""
    known_columns, known_sites = list(dict.fromkeys(columns)), list(sites)
    find = names.Finder(known_columns)
    for mend in mends:
        name = mend.value if mend.option == "rename" else mend.column
        if find(name) is None:
            problem = unknown("column", mend.column, known_columns)
            raise FedtailError(f"For data.{mend.option}: {problem}")
        if mend.site is not None and names.positions([mend.site], known_sites) == [-1]:
            raise FedtailError(f"For data.{mend.option}: {unknown('site', mend.site, known_sites)}")


def refuse_mends(options: Data, source: object) -> None:
    """Refuse any mends, for data that has no named columns."""
    for mend in options.mends:
        raise FedtailError(
            f"data.{mend.option} names a column of a table file or a DataFrame, and {source} is "
            "neither. Leave it out."
        )


def _renamed(cells: Cells, mend: Mend, reading: Reading) -> Cells:
    old = cells.find(mend.column)
    if old is None:
        return cells
    if mend.site is not None:
        if reading.site is None and reading.form is None:
            raise FedtailError(
                f"{cells.where} has one header for all sites, so leave @{mend.site} out of "
                "data.rename."
            )
        if reading.site is not None and names.key(reading.site) != names.key(mend.site):
            return cells
    taken = cells.find(mend.value)
    if taken not in (None, old):
        if reading.form is not None:
            return cells
        raise FedtailError(
            f"{cells.where} has a column {taken!r}, so {old!r} cannot take that name."
        )
    fields = {mend.value if name == old else name: field for name, field in cells.fields.items()}
    return replace(cells, fields=fields)


def _sites(cells: Cells, reading: Reading) -> Field | None:
    """Return each row's site, if that is known."""
    column = cells.find(reading.options.client_column or "")
    if column is not None:
        return cells.fields[column]
    if reading.site is None:
        return None
    return Field(np.zeros(len(cells.rows), np.int64), pa.array([reading.site]))


def _notice_of_unknown_site(mends: Sequence[Mend]) -> list[Notice]:
    sites = sorted({mend.site for mend in mends if mend.site and mend.option != "rename"})
    if not sites:
        return []
    text = (
        f"Rows from {listing(sites)} were mended for training. These rows do not say their site, "
        "so they were taken as they are."
    )
    return [Notice(text, NoticeKind.DOUBTFUL_CELLS)]


def _rows_at(site: str | None, sites: Field | None, rows: int) -> Array:
    """Return which rows a mend for this site, or for all, applies to."""
    if site is None or sites is None:
        return np.full(rows, site is None)
    is_site = [names.key(text) == names.key(site) for text in sites.texts.to_pylist()]
    at_site: Array = np.array(is_site, bool)[sites.codes]
    return at_site


def _mended_column(
    cells: Cells, name: str, mends: Sequence[Mend], sites: Field | None, options: Data
) -> tuple[Field, list[Mend]]:
    """Return a mended column, and the mends for one site that found none of their cells there.

    Each cell is changed by the first mend that fits it, so that two values can swap.
    """
    field = cells.fields[name]
    texts: list[str] = field.texts.to_pylist()
    original = list(texts)
    codes = field.codes.astype(np.int64)
    untouched = np.ones(len(codes), bool)
    idle = []
    for mend in mends:
        if mend.option == "missing":
            fits, new = marked(field, [mend.value], options), [""] * len(original)
        elif mend.option == "map":
            fits = np.array([names.key(text) == names.key(mend.old) for text in original], bool)
            new = [mend.value] * len(original)
        else:
            fits, new = _rescaled(cells, name, mend, options)
        applies = _rows_at(mend.site, sites, len(codes))
        changed = applies & untouched & fits[field.codes]
        if mend.site is not None and applies.any() and not changed.any():
            idle.append(mend)
        codes[changed] += len(texts)
        untouched &= ~changed
        texts += new
    column = Field.of(pa.array(texts, pa.large_string()).take(codes), field.is_category)
    return column, [mend for mend in idle if mend.option != "rescale"]


def _rescaled(cells: Cells, name: str, mend: Mend, options: Data) -> tuple[Array, list[str]]:
    """Return which of a column's texts are numbers, and each as text after rescaling."""
    factor, offset = mend.scaling
    values = to_numbers(cells, name, options.decimal) * factor + offset
    fits = np.isfinite(values) & ~missing_in(cells.fields[name], options)
    if len(cells.rows) and not fits.any() and not missing_in(cells.fields[name], options).all():
        raise FedtailError(f"For data.rescale: {name!r} in {cells.where} holds no numbers.")
    return fits, [_without_decimal_mark(value) for value in np.where(fits, values, 0).tolist()]


def _without_decimal_mark(value: float) -> str:
    """Return a number as 125e-2, which reads the same whichever decimal mark the file has."""
    digits, _, exponent = f"{value:.{_DIGITS - 1}e}".replace(".", "").partition("e")
    return f"{digits}e{int(exponent) - _DIGITS + 1}"
