"""CSV and TSV files.

The separator can be a comma, a semicolon, a tab or a bar, and any line ending is read. UTF-8,
UTF-16 and Windows-1252 are detected, with or without a byte-order mark. Other code pages cannot be
told from Windows-1252, so they need `--set data.encoding=NAME`. So does a very short file with
control characters.
"""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import chardet

from fedtail.data.read.tables.cells import Cells
from fedtail.data.read.tables.clean_csv import read_if_clean
from fedtail.data.read.tables.header import (
    HEAD_ROWS,
    HeaderClues,
    Row,
    find_header,
    first_row_of_data,
)
from fedtail.data.read.tables.rows import from_rows
from fedtail.errors import FedtailError
from fedtail.events import Notice

#: Other code pages cannot be told from Windows-1252 by a few letters, so they must be named.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_ARROW_ENCODINGS = ("ascii", "utf-8", "utf-8-sig")
SEPARATORS = ",;\t|"
LONGEST_CELL = 1 << 30


def read_text(raw: bytes, where: str, clues: HeaderClues, encoding: str | None) -> Cells:
    """Return a text file's table."""
    chosen = encoding or _encoding(raw)
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    try:
        separator = _separator(raw, chosen, where, clues)
        cells = None
        if chosen in _ARROW_ENCODINGS:
            cells = read_if_clean(raw, _head(raw, chosen, separator), where, clues, separator)
        if cells is None:
            cells = from_rows(_rows(raw, chosen, separator, where), where, clues, separator)
    except (UnicodeError, LookupError) as error:
        raise FedtailError(
            f"Cannot read {where} as {chosen} ({error}). Save it as UTF-8, or name its encoding "
            "with --set data.encoding=NAME."
        ) from None
    if chosen == "cp1252" and not encoding:
        notice = Notice(
            "The file is not UTF-8, so it was read as Windows-1252. data.encoding sets another."
        )
        return replace(cells, notices=[notice, *cells.notices])
    return cells


def _encoding(raw: bytes) -> str:
    """Return the encoding of a whole file. What is not text is left to fail as UTF-8."""
    detected = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=_ENCODINGS)
    return codecs.lookup(detected["encoding"] or "utf-8").name


def _separator(raw: bytes, encoding: str, where: str, clues: HeaderClues) -> str:
    """Return the separator that finds most names in the header and that suits the rows."""
    if b"\0\0\0\0" in raw[:4096] or raw.startswith(b"PK\3\4"):
        raise FedtailError(f"{where} is not a text file. Give it the ending of its real format.")
    merits = {separator: _merit(raw, encoding, separator, clues) for separator in SEPARATORS}
    best = max(merits, key=merits.__getitem__)
    if merits[best].splits_header:
        return best
    spaces = _merit(raw, encoding, " ", clues)
    if spaces.names_found > merits[best].names_found:
        return " "
    is_grid = spaces.splits_header and spaces.agreement == 1
    if is_grid and first_row_of_data(_head(raw, encoding, " "), clues) is not None:
        return " "
    return best


class _Merit(NamedTuple):
    """How well a separator fits a file, with what matters most first."""

    names_found: int
    splits_header: bool
    #: The share of the rows that are as wide as the header.
    agreement: float
    width: int


def _merit(raw: bytes, encoding: str, separator: str, clues: HeaderClues) -> _Merit:
    """Return how well a separator fits the first rows."""
    head = _head(raw, encoding, separator)
    if not head:
        return _Merit(0, False, 0, 0)
    position, names_found = find_header(head, clues.names)
    widths = [len(cells) for _, cells in head[position:]]
    width = widths[0]
    return _Merit(names_found, width > 1, widths.count(width) / len(widths), width)


def _head(raw: bytes, encoding: str, separator: str) -> list[Row]:
    """Return the first rows that are not empty."""
    rows = (row for row in _rows(raw, encoding, separator, None) if any(map(str.strip, row[1])))
    return list(islice(rows, HEAD_ROWS))


def _rows(raw: bytes, encoding: str, separator: str, where: str | None) -> Iterator[Row]:
    """Yield each record and the line that it starts on. Without `where`, quotes are not checked."""
    lines: list[str] = []

    def recorded() -> Iterator[str]:
        stream = io.TextIOWrapper(io.BytesIO(raw), encoding, newline="")
        first = stream.readline().lstrip("\ufeff")
        # Excel's way to name the separator is not a row.
        lines.append("\n" if re.fullmatch(r'"?sep=."?\s*', first) else first)
        yield lines[0]
        for line in stream:
            lines.append(line)
            yield line

    number = 1
    for cells in csv.reader(recorded(), delimiter=separator, skipinitialspace=True):
        if separator == " " and cells and not cells[-1]:
            cells.pop()
        if len(lines) > 1 and where is not None:
            try:
                next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
            except csv.Error:
                raise FedtailError(f"{where}, row {number}: a quote is never closed.") from None
        yield number, cells
        number += len(lines)
        lines.clear()
