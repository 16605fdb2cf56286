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
from fedtail.events import Notice, NoticeKind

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
        """Return the field that holds an Arrow column's texts, trimmed."""
        trimmed = pc.utf8_trim_whitespace(pc.fill_null(cells, "")).cast(pa.large_string())
        whole = trimmed.combine_chunks() if isinstance(trimmed, pa.ChunkedArray) else trimmed
        encoded = whole.dictionary_encode()
        return cls(encoded.indices.to_numpy(), encoded.dictionary)

    @cached_property
    def counts(self) -> Array:
        return np.bincount(self.codes, minlength=len(self.texts))

    def among(self, spellings: Iterable[str]) -> Array:
        """Return which texts are one of these, in any letter case."""
        lowered = pa.array([text.lower() for text in spellings], self.texts.type)
        return mask(pc.is_in(pc.utf8_lower(self.texts), lowered))

    def cells(self) -> list[str]:
        """Return the text of every cell."""
        return list(self.texts.take(self.codes).to_pylist())


def mask(flags: Any) -> Array:
    """Return Arrow's booleans as a NumPy array."""
    return np.array(flags.to_numpy(zero_copy_only=False), bool)


def matching(texts: Any, pattern: str) -> Array:
    """Return which texts match a pattern as a whole."""
    return mask(pc.match_substring_regex(texts, f"^(?:{pattern})$"))


@dataclass(frozen=True)
class Cells:
    """A table's columns of text, by name."""

    #: The file, for messages.
    where: str
    #: Each row's number in that file.
    rows: Array
    fields: dict[str, Field]
    #: What separates a text file's cells. None where the file's numbers are typed.
    separator: str | None = None
    notices: Sequence[Notice] = ()

    @cached_property
    def find(self) -> Finder:
        return Finder(self.fields)

    def require(self, name: str, role: str) -> str:
        """Return the file's own spelling of a column that must be there."""
        found = self.find(name)
        if found is not None:
            return found
        message = f"{self.where}: {unknown(role, name, self.fields)}"
        if all(text.replace(".", "").isdigit() for text in list(self.fields)[:3]):
            message += " The first row should name the columns."
        raise FedtailError(message)

    def example(self, name: str, texts: Array) -> str:
        """Return the start of a message about the first cell with one of the marked texts."""
        column = self.fields[name]
        first = int(texts[column.codes].argmax())
        text = column.texts[column.codes[first]].as_py()
        return f"{self.where}, row {self.rows[first]}: {text[:80]!r}"

    def without(self, left_out: Array, reason: str) -> "Cells":
        """Return the other rows, with a notice of why these are gone."""
        if not left_out.any():
            return self
        kept = ~left_out
        fields = {
            name: Field.of(column.texts.take(column.codes[kept]))
            for name, column in self.fields.items()
        }
        noun = "row" if left_out.sum() == 1 else "rows"
        numbers = listing(self.rows[left_out], 5)
        notice = Notice(f"Left out {left_out.sum():,} {noun} {reason} ({noun} {numbers}).")
        return replace(self, rows=self.rows[kept], fields=fields, notices=[*self.notices, notice])


def named_fields(header: Sequence[str], fields: Iterable[Field], where: str) -> dict[str, Field]:
    """Return columns by name. A nameless one is called as pandas calls it, or dropped if empty."""
    names = [name.strip() for name in header]
    repeated = [name for name, count in Counter(names).items() if name and count > 1]
    if repeated:
        raise FedtailError(f"{where} has more than one column named {repeated[0]!r}.")
    named = {}
    for index, (name, column) in enumerate(zip(names, fields, strict=True)):
        if name:
            named[name] = column
        elif not column.among([""]).all():
            named[f"Unnamed: {index}"] = column
    return named


def find_header(head: Sequence[Row], names: Iterable[str]) -> tuple[int, int]:
    """Return the position of the header among the first rows, and how many of `names` it has."""
    keys = set(map(column_key, names))
    filled = [_filled(cells) for _, cells in head]
    least = max(min(2, max(filled)), max(filled) / 2)
    matches = [
        len(keys.intersection(map(column_key, cells))) if count >= least else -1
        for count, (_, cells) in zip(filled, head, strict=True)
    ]
    most = max(matches)
    return matches.index(most), most


def from_rows(
    rows: Iterator[Row], where: str, names: Iterable[str], separator: str | None = None
) -> Cells:
    """Return the table under the header that has `names`, without titles, notes and empty rows."""
    rows = (row for row in rows if any(map(str.strip, row[1])))
    head = list(islice(rows, HEAD_ROWS))
    if not head:
        raise FedtailError(f"{where} is empty.")
    position, _ = find_header(head, names)
    above = head[:position]
    _, header = head[position]
    body = head[position + 1 :]

    # A sheet's rows end at their last value, so a later one may be longer than the header.
    ragged = separator is None
    width = max(len(cells) for _, cells in head[position:]) if ragged else len(header)
    limits.check(width, limits.COLUMNS, "columns", where)
    if ragged:
        header = _padded(header, width)
    elif _lacks_index_name(header, body):
        header = ["", *header]

    notes: list[int] = []
    records = _records(chain(body, rows), header, where, ragged, notes)
    numbers, fields = _by_column(records, len(header))
    notices = []
    if any(_filled(cells) > 2 for _, cells in above):
        notices.append(_skipped("what stands above the header", [number for number, _ in above]))
    if notes:
        notices.append(_skipped("notes, totals or repeated headers", notes))
    return Cells(where, numbers, named_fields(header, fields, where), separator, notices)


def _by_column(records: Iterator[Row], width: int) -> tuple[Array, list[Field]]:
    """Return the rows' numbers and their columns. Only a chunk is Python text at any time."""
    numbers: list[int] = []
    columns: list[list[Any]] = [[] for _ in range(width)]
    while chunk := list(islice(records, max(1, _CHUNK_CELLS // width))):
        numbers += [number for number, _ in chunk]
        transposed = zip(*(cells for _, cells in chunk), strict=True)
        for column, cells in zip(columns, transposed, strict=True):
            column.append(pa.array(cells, pa.string()))
    fields = []
    for column in columns:
        fields.append(Field.of(pa.chunked_array(column, pa.string())))
        column.clear()  # Frees the text, now that it is encoded.
    return np.array(numbers), fields


def _skipped(what: str, rows: Sequence[int]) -> Notice:
    return Notice(f"Skipped {what} (row {listing(rows, 5)}).", NoticeKind.SKIPPED_FILES)


def _padded(cells: list[str], width: int) -> list[str]:
    return cells + [""] * (width - len(cells))


def _records(
    rows: Iterator[Row], header: list[str], where: str, ragged: bool, notes: list[int]
) -> Iterator[Row]:
    """Yield the rows that hold data, at the header's width. Others' numbers go to `notes`."""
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
            yield from (_fitted(kept, width, where, ragged) for kept in (*held, row))
            held.clear()
    notes += [number for number, _ in held]


def _fitted(row: Row, width: int, where: str, ragged: bool) -> Row:
    """Return a row at the header's width. Only a `ragged` table's rows may be short."""
    number, cells = row
    if _filled(cells[width:]) or (len(cells) < width and not ragged):
        raise FedtailError(
            f"{where}, row {number}: {len(cells)} cells, where the header has {width}."
        )
    return number, _padded(cells[:width], width)


def _may_be_footer(cells: list[str], width: int) -> bool:
    """Return whether a row looks like a total or a remark."""
    first = cells[0]
    if first[:1] in "TtGgSs" and width > 2 and key(first) in _TOTALS:
        return _filled(cells) < width
    alone = (width > 2 or len(cells) < width) and not any(cells[1:])
    return alone and " " in first.strip()


def _lacks_index_name(header: list[str], body: Sequence[Row]) -> bool:
    """Return whether row names stand under no header cell, as R writes them."""
    longer = bool(body) and all(len(cells) == len(header) + 1 for _, cells in body)
    counted = all(cells[0].isdigit() for _, cells in body)
    distinct = len({cells[0] for _, cells in body}) == len(body) > 2
    return longer and counted and distinct and any(cells[-1] for _, cells in body)


def _filled(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
