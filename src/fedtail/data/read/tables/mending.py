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
from fedtail.data.read.tables.measurements import NO_UNIT, to_measurements
from fedtail.data.read.tables.value_labels import with_labels_of
from fedtail.errors import FedtailError, listing, unknown
from fedtail.events import Notice, NoticeKind


def mended(cells: Cells, reading: Reading) -> Cells:
    """Return the table with a model's value labels, and every mend that applies to its rows."""
    mends = reading.options.mends
    for mend in mends:
        if mend.option == "rename":
            cells = _renamed(cells, mend, reading)
    if reading.form is not None:
        labels = {column.name: column.value_labels for column in reading.form.columns}
        cells = with_labels_of(cells, labels)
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
    declared_missing = dict(cells.declared_missing)
    for name, column_mends in by_column.items():
        fields[name], erased, idle = _mended_column(cells, name, column_mends, sites, reading)
        declared_missing[name] = np.union1d(declared_missing.get(name, []), cells.rows[erased])
        if idle and reading.form is None:
            values = listing(f"{mend.old or mend.value!r} at {mend.site}" for mend in idle)
            idle_sites = listing(dict.fromkeys(mend.site for mend in idle))
            text = f"A correction for {idle_sites} fits no cell of {name!r}."
            with_cells = f"No cell of {name!r} holds {values}, so none was changed."
            notices.append(Notice(text, with_cells=with_cells))
    return replace(cells, fields=fields, notices=notices, declared_missing=declared_missing)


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
        f"Rows from {listing(sites)} were corrected for training. The new rows do not say "
        "their site, so those corrections were not applied. Add the client column to apply them."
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
    cells: Cells, name: str, mends: Sequence[Mend], sites: Field | None, reading: Reading
) -> tuple[Field, Array, list[Mend]]:
    """Return a mended column, which cells became missing, and the mends that found no cell.

    Each cell is changed by the first mend that fits it, so that two values can swap. Only a mend
    for one site is expected to find a cell.
    """
    field = cells.fields[name]
    texts: list[str] = field.texts.to_pylist()
    values = [field.stored_numbers()]
    codes = field.codes.astype(np.int64)
    untouched = np.ones(len(codes), bool)
    erased = np.zeros(len(codes), bool)
    idle = []
    for mend in mends:
        fits, new_texts, new_values = _outcome(cells, name, mend, reading)
        applies = _rows_at(mend.site, sites, len(codes))
        changed = applies & untouched & fits[field.codes]
        if mend.site and mend.option != "rescale" and applies.any() and not changed.any():
            idle.append(mend)
        if mend.option == "missing":
            erased |= changed
        codes[changed] += len(texts)
        untouched &= ~changed
        texts += new_texts
        values.append(new_values)
    return field.changed(codes, texts, np.concatenate(values)), erased, idle


def _outcome(
    cells: Cells, name: str, mend: Mend, reading: Reading
) -> tuple[Array, list[str], Array]:
    """Return which of a column's texts a mend fits, and the text and number that each becomes."""
    field, options = cells.fields[name], reading.options
    count = len(field.texts)
    if mend.option == "missing":
        return marked(field, [mend.value], options), [""] * count, np.full(count, np.nan)
    if mend.option == "map":
        old = names.key(mend.old)
        fits = np.array([names.key(text) == old for text in field.texts.to_pylist()], bool)
        if old in field.labels:
            fits |= field.among([field.labels[old]])
        return fits, [mend.value] * count, np.full(count, np.nan)

    factor, offset = mend.scaling
    unit = NO_UNIT if reading.each_alone else None
    values = to_measurements(cells, name, options.decimal, unit) * factor + offset
    missing = missing_in(field, options)
    fits = np.isfinite(values) & ~missing
    if not (fits.any() or missing.all() or reading.each_alone):
        raise FedtailError(f"For data.rescale: {name!r} in {cells.where} holds no numbers.")
    # Fifteen digits drop the rounding error of the product.
    texts = [f"{value:.15g}" for value in values.tolist()]
    return fits, texts, np.array(texts, np.float64)
