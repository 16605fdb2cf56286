"""A private run's workbooks and JSON Lines, read so that no record can fail the reading.

A workbook's header is its first row that names the label. Cells beyond the header are passed over.

JSON Lines have no header, so the schema and the options name the columns, and one that no record
has is empty. A line that is no JSON object is left out. A list or an object counts as empty.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa

from fedtail.data import names
from fedtail.data.patients.headers import names_patient_id
from fedtail.data.read.reading import Reading
from fedtail.data.read.tables.cells import Cells, Field, named_cells
from fedtail.data.read.tables.frames import stored_number, with_numbers
from fedtail.data.read.tables.workbook import sheet_rows
from fedtail.errors import FedtailError, listing
from fedtail.events import Notice


def spellings_of(column: str, reading: Reading) -> list[str]:
    """Return a column's name, and the names that the options rename to it."""
    renames = [mend for mend in reading.options.mends if mend.option == "rename"]
    return [column, *(mend.column for mend in renames if names.Finder([column])(mend.value))]


def cells_of(
    where: str,
    header: Sequence[str],
    records: Mapping[int, Sequence[str]],
    separator: str | None = None,
) -> Cells:
    """Return the table of some records, given by line. One with no cells is left out."""
    kept = {number: cells for number, cells in records.items() if cells}
    fields = [
        Field.of(pa.array([cells[index] for cells in kept.values()], pa.string()))
        for index in range(len(header))
    ]
    table = named_cells(where, np.array(list(kept), np.int64), header, fields, separator)
    misfits = [number for number in records if number not in kept]
    if not misfits:
        return table
    notice = Notice(f"Left out the lines that do not fit the header: {listing(misfits, 8)}.")
    return replace(table, notices=[*table.notices, notice])


def workbook_cells(raw: bytes, where: str, reading: Reading) -> Cells:
    """Return the rows below a workbook's header."""
    label = reading.options.label or ""
    spellings = spellings_of(label, reading)
    rows, numbers = sheet_rows(raw, where, [*spellings, *_columns(reading)], reading.options)
    keys = set(map(names.column_key, spellings))
    for position, (_, header) in enumerate(rows):
        if len(header) > 1 and keys & set(map(names.column_key, header)):
            below = rows[position + 1 :]
            records = {number: row + [""] * len(header) for number, row in below if any(row)}
            return _with_numbers(cells_of(where, header, records), numbers)
    raise FedtailError(
        f"{where} has no header with the column {label!r}, which a private run needs."
    )


def json_cells(lines: Iterable[str], where: str, reading: Reading) -> Cells:
    """Return the records of JSON Lines under the columns that the run needs."""
    options = reading.options
    by_line = {at: _json_record(line) for at, line in enumerate(lines, start=1) if line.strip()}
    ids = sorted({name for record in by_line.values() for name in record if names_patient_id(name)})
    wanted = [options.label, options.named_group, *_columns(reading), *ids]
    header = list({names.column_key(name): name for name in reversed(wanted) if name}.values())
    keys = [list(map(names.column_key, spellings_of(name, reading))) for name in header]

    records: dict[int, list[str]] = {}
    numbers = {}
    for number, record in by_line.items():
        records[number] = []
        if not record:  # A line with no cells is left out, with a notice.
            continue
        by_key = {names.column_key(name): value for name, value in record.items()}
        for spellings in keys:
            value = next((by_key[key] for key in spellings if key in by_key), None)
            text = "" if value is None or isinstance(value, list | dict) else _whole_text(value)
            records[number].append(text)
            stored = stored_number(value)
            if stored is not None:
                numbers[text] = stored
    return _with_numbers(cells_of(where, header, records), numbers)


def _columns(reading: Reading) -> list[str]:
    assert reading.form is not None
    return [column.name for column in reading.form.columns]


def _json_record(line: str) -> dict[str, object]:
    """Return a line's object, or an empty one if it holds none."""
    with suppress(ValueError, RecursionError):
        record = json.loads(line)
        if isinstance(record, dict):
            return {_whole_text(name): value for name, value in record.items()}
    return {}


def _whole_text(value: object) -> str:
    """Return a value as text, with a question mark for any half of a character."""
    return str(value).encode(errors="replace").decode()


def _with_numbers(table: Cells, numbers: Mapping[str, float]) -> Cells:
    fields = {name: with_numbers(field, numbers) for name, field in table.fields.items()}
    return replace(table, fields=fields)
