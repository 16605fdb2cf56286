"""CSV and TSV files, with whatever separator and encoding they were saved in."""

import codecs
import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from fedtail.data.read.tables.cells import HEAD_ROWS, Cells, Row, find_header, from_rows
from fedtail.errors import FedtailError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_SEPARATORS = ",;\t|"
_LONGEST_CELL = 1 << 30


def read_text(raw: bytes, where: str, names: Sequence[str], encoding: str | None) -> Cells:
    """`names` are columns that the header should have. They tell it from a title."""
    chosen = encoding or _encoding(raw)
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    try:
        separator = _separator(raw, chosen, where, names)
        cells = from_rows(_rows(raw, chosen, separator, where), where, names, separator)
    except (UnicodeError, LookupError) as error:
        raise FedtailError(
            f"Cannot read {where} as {chosen} ({error}). Save it as UTF-8, or name its encoding "
            "with --set data.encoding=NAME."
        ) from None
    if chosen == "cp1252" and not encoding:
        notice = (
            "The file is not UTF-8, so it was read as Windows-1252. data.encoding sets another."
        )
        return replace(cells, notices=[notice, *cells.notices])
    return cells


def _encoding(raw: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if raw.startswith(mark):
            return encoding
    if b"\0" in raw[:2]:
        return "utf-16-le" if raw[0] else "utf-16-be"
    try:
        raw.isascii() or raw.decode()
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"


def _separator(raw: bytes, encoding: str, where: str, names: Sequence[str]) -> str:
    """The one under which the header has the most of `names`, and the rows agree with it."""

    def merit(separator: str) -> tuple[int, bool, float, int]:
        rows = (row for row in _rows(raw, encoding, separator, None) if any(map(str.strip, row[1])))
        if not (head := list(islice(rows, HEAD_ROWS))):
            return 0, False, 0, 0
        at, found = find_header(head, names)
        widths = [len(cells) for _, cells in head[at:]]
        return found, widths[0] > 1, widths.count(widths[0]) / len(widths), widths[0]

    if b"\0\0\0\0" in raw[:4096] or raw.startswith(b"PK\3\4"):
        raise FedtailError(f"{where} is not a text file. Give it the ending of its real format.")
    best = max(_SEPARATORS, key=merit)
    return " " if not merit(best)[1] and merit(" ")[0] > merit(best)[0] else best


def _rows(raw: bytes, encoding: str, separator: str, where: str | None) -> Iterator[Row]:
    """Each record and the line that it starts on. Without `where`, quotes are not checked."""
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
        if len(lines) > 1 and where is not None:
            try:
                next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
            except csv.Error:
                raise FedtailError(f"{where}, row {number}: a quote is never closed.") from None
        yield number, cells
        number += len(lines)
        lines.clear()
