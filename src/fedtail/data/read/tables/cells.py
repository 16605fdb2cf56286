"""A table as text, before anything is made of it. Every kind of table file becomes one."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedtail.data import limits
from fedtail.data.dataset import Array
from fedtail.data.names import Finder, column_key, key
from fedtail.errors import FedtailError, listing, unknown

#: A row's number in its file, and its cells.
Row = tuple[int, list[str]]
#: Rows that are searched for the header.
HEAD_ROWS = 100
_CHUNK_CELLS = 1 << 19
_TOTALS = ("total", "totals", "grand total", "sum")


@dataclass(frozen=True)
class Field:
    """One column. Cell i holds `texts[codes[i]]`, and every text is in use."""

    codes: Array
    texts: Any
    #: What the parsers have worked out about the texts.
    known: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, cells: Any) -> "Field":
        trimmed = pc.utf8_trim_whitespace(pc.fill_null(cells, "")).cast(pa.large_string())
        whole = trimmed.combine_chunks() if isinstance(trimmed, pa.ChunkedArray) else trimmed
        encoded = whole.dictionary_encode()
        return cls(encoded.indices.to_numpy(), encoded.dictionary)

    @cached_property
    def counts(self) -> Array:
        return np.bincount(self.codes, minlength=len(self.texts))

    def among(self, spellings: Iterable[str]) -> Array:
        """Which texts are one of these, in any letter case."""
        wanted = pa.array([text.lower() for text in spellings], self.texts.type)
        return mask(pc.is_in(pc.utf8_lower(self.texts), wanted))

    def cells(self) -> list[str]:
        return list(self.texts.take(self.codes).to_pylist())


def mask(flags: Any) -> Array:
    return np.array(flags.to_numpy(zero_copy_only=False), bool)


def matching(texts: Any, pattern: str) -> Array:
    return mask(pc.match_substring_regex(texts, f"^(?:{pattern})$"))


@dataclass(frozen=True)
class Cells:
    #: The file, for messages.
    where: str
    #: Each row's number in that file.
    rows: Array
    fields: dict[str, Field]
    #: What separates a text file's cells. Empty where the file's numbers are typed.
    separator: str = ""
    notices: Sequence[str] = ()

    @cached_property
    def find(self) -> Finder:
        return Finder(self.fields)

    def require(self, name: str, role: str) -> str:
        """The file's own spelling of a column that must be there."""
        if (found := self.find(name)) is None:
            headless = all(text.replace(".", "").isdigit() for text in list(self.fields)[:3])
            hint = " The first row should name the columns." if headless else ""
            raise FedtailError(f"{self.where}: {unknown(role, name, self.fields)}{hint}")
        return found

    def example(self, name: str, texts: Array) -> str:
        """The start of a message about the first cell that holds one of the marked texts."""
        own = self.fields[name]
        at = int(texts[own.codes].argmax())
        return f"{self.where}, row {self.rows[at]}: {own.texts[own.codes[at]].as_py()[:80]!r}"

    def without(self, left_out: Array, reason: str) -> "Cells":
        """The other rows, with a notice of why these are gone."""
        if not left_out.any():
            return self
        kept, noun = ~left_out, "row" if left_out.sum() == 1 else "rows"
        fields = {
            name: Field.of(own.texts.take(own.codes[kept])) for name, own in self.fields.items()
        }
        numbers = listing(self.rows[left_out], 5)
        notice = f"Left out {left_out.sum():,} {noun} {reason} ({noun} {numbers})."
        return replace(self, rows=self.rows[kept], fields=fields, notices=[*self.notices, notice])


def named_fields(header: Sequence[str], fields: Iterable[Field], where: str) -> dict[str, Field]:
    """Columns by name. One with no name is called as pandas would call it, or dropped if empty."""
    names = [name.strip() for name in header]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise FedtailError(f"{where} has more than one column named {repeated[0]!r}.")
    return {
        name or f"Unnamed: {index}": own
        for index, (name, own) in enumerate(zip(names, fields, strict=True))
        if name or not own.among([""]).all()
    }


def find_header(head: Sequence[Row], names: Iterable[str]) -> tuple[int, int]:
    """The position of the header among the first rows, and how many of `names` it has."""
    wanted = set(map(column_key, names))
    filled = [_filled(cells) for _, cells in head]
    least = max(min(2, max(filled)), max(filled) / 2)
    found = [
        len(wanted.intersection(map(column_key, cells))) if count >= least else -1
        for count, (_, cells) in zip(filled, head, strict=True)
    ]
    return found.index(max(found)), max(found)


def from_rows(rows: Iterator[Row], where: str, names: Iterable[str], separator: str = "") -> Cells:
    """The table under the header that has `names`. Titles, notes and empty rows are skipped."""
    rows = (row for row in rows if any(map(str.strip, row[1])))
    if not (head := list(islice(rows, HEAD_ROWS))):
        raise FedtailError(f"{where} is empty.")
    at, _ = find_header(head, names)
    header, body = head[at][1], head[at + 1 :]
    # A sheet's rows end at their last value, so a later one may be longer than the header.
    width = max(len(cells) for _, cells in head[at:]) if not separator else len(header)
    limits.check(width, limits.COLUMNS, "columns", where)
    if separator and _lacks_index_name(header, body):
        header, width = ["", *header], width + 1
    header = [*header, *[""] * (width - len(header))]

    skipped = (
        [number for number, _ in head[:at]] if any(_filled(c) > 2 for _, c in head[:at]) else []
    )
    notes: list[int] = []
    numbers: list[int] = []
    columns: list[list[Any]] = [[] for _ in header]
    records = _records(chain(body, rows), header, where, not separator, notes)
    while chunk := list(islice(records, max(1, _CHUNK_CELLS // width))):
        numbers += [number for number, _ in chunk]
        for column, cells in zip(
            columns, zip(*(own for _, own in chunk), strict=True), strict=True
        ):
            column.append(pa.array(cells, pa.string()))
    fields = (Field.of(pa.chunked_array(columns.pop(0), pa.string())) for _ in header)
    found = {"what stands above the header": skipped, "notes, totals or repeated headers": notes}
    notices = [f"Skipped {what} (row {listing(own, 5)})." for what, own in found.items() if own]
    return Cells(where, np.array(numbers), named_fields(header, fields, where), separator, notices)


def _records(
    rows: Iterator[Row], header: list[str], where: str, ragged: bool, notes: list[int]
) -> Iterator[Row]:
    """The rows that hold data, at the header's width. Others' numbers are added to `notes`."""
    width = len(header)
    held: list[Row] = []  # Rows that are a footer if no data follows them.
    for row in rows:
        number, cells = row
        if cells == header or (len(cells) == 1 < width and cells[0].startswith("#")):
            notes.append(number)
        elif _may_be_footer(cells, width):
            held.append(row)
        elif len(cells) == width and not held:
            yield row
        else:
            yield from (_fitted(own, width, where, ragged) for own in (*held, row))
            held.clear()
    notes += [number for number, _ in held]


def _fitted(row: Row, width: int, where: str, ragged: bool) -> Row:
    number, cells = row
    if _filled(cells[width:]) or (len(cells) < width and not ragged):
        raise FedtailError(
            f"{where}, row {number}: {len(cells)} cells, where the header has {width}."
        )
    return number, [*cells[:width], *[""] * (width - len(cells))]


def _may_be_footer(cells: list[str], width: int) -> bool:
    first = cells[0]
    if first[:1] in "TtGgSs" and width > 2 and key(first) in _TOTALS:
        return _filled(cells) < width
    alone = (width > 2 or len(cells) < width) and not any(cells[1:])
    return alone and " " in first.strip()


def _lacks_index_name(header: list[str], body: Sequence[Row]) -> bool:
    """R writes row names under no header cell at all."""
    longer = bool(body) and all(len(cells) == len(header) + 1 for _, cells in body)
    counted = all(cells[0].isdigit() for _, cells in body)
    distinct = len({cells[0] for _, cells in body}) == len(body) > 2
    return longer and counted and distinct and any(cells[-1] for _, cells in body)


def _filled(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
