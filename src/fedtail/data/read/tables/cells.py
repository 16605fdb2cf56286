"""A table as text, before anything is made of it. Every kind of table file becomes one."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, count, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedtail.data import limits
from fedtail.data.dataset import Array
from fedtail.data.names import Finder, key
from fedtail.data.read.tables.header import (
    HEAD_ROWS,
    HeaderClues,
    Row,
    filled,
    find_header,
    first_row_of_data,
)
from fedtail.errors import FedtailError, listing, unknown
from fedtail.events import Notice, NoticeKind

_CHUNK_CELLS = 1 << 19
_TOTALS = ("total", "totals", "grand total", "sum")


@dataclass(frozen=True)
class Field:
    """One column. Cell i holds `texts[codes[i]]`, and every text is in use."""

    codes: Array
    texts: Any
    #: Whether the file says that these are categories, even if they look like numbers.
    is_category: bool = False
    #: What the parsers have worked out about the texts.
    known: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, cells: Any, is_category: bool = False) -> "Field":
        """Return the field that holds an Arrow column's texts, trimmed."""
        trimmed = pc.utf8_trim_whitespace(pc.fill_null(cells, "")).cast(pa.large_string())
        whole = trimmed.combine_chunks() if isinstance(trimmed, pa.ChunkedArray) else trimmed
        encoded = whole.dictionary_encode()
        return cls(encoded.indices.to_numpy(), encoded.dictionary, is_category)

    @cached_property
    def counts(self) -> Array:
        return np.bincount(self.codes, minlength=len(self.texts))

    def among(self, spellings: Iterable[str]) -> Array:
        """Return which texts are one of these, in any letter case."""
        lowered = [text.lower() for text in spellings]
        found = np.zeros(len(self.texts), bool)
        short = self.lengths <= max(map(len, lowered), default=0)
        candidates = pc.utf8_lower(self.texts.filter(short))
        found[short] = mask(pc.is_in(candidates, pa.array(lowered, self.texts.type)))
        return found

    @cached_property
    def lengths(self) -> Array:
        return np.asarray(pc.utf8_length(self.texts))

    def cells(self) -> list[str]:
        """Return the text of every cell."""
        return list(self.texts.take(self.codes).to_pylist())


def mask(flags: Any) -> Array:
    """Return Arrow's booleans as a NumPy array."""
    return np.array(flags.to_numpy(zero_copy_only=False), bool)


def matching(texts: Any, pattern: str, among: Array | None = None) -> Array:
    """Return which texts match a pattern as a whole. Those not `among` the marked ones do not."""
    if among is not None:
        found = np.zeros(len(texts), bool)
        found[among] = matching(texts.filter(among), pattern)
        return found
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
    has_header: bool = True
    #: The names that the header gives to more than one column.
    repeated: Collection[str] = ()

    @cached_property
    def find(self) -> Finder:
        return Finder(self.fields)

    def require(self, name: str, role: str) -> str:
        """Return the file's own spelling of a column that must be there."""
        found = self.find(name)
        if found in self.repeated:
            raise FedtailError(
                f"{self.where} has more than one column named {found!r}. Rename one."
            )
        if found is not None:
            return found
        if not self.has_header:
            raise FedtailError(
                f"{self.where} has no header, so give the {role} by its position, from 1 to "
                f"{len(self.fields)}. If the first row does name the columns, add --set "
                "data.header=true."
            )
        raise FedtailError(f"{self.where}: {unknown(role, name, self.fields)}")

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
            name: Field.of(column.texts.take(column.codes[kept]), column.is_category)
            for name, column in self.fields.items()
        }
        noun = "row" if left_out.sum() == 1 else "rows"
        numbers = listing(self.rows[left_out], 5)
        notice = Notice(f"Left out {left_out.sum():,} {noun} {reason} ({noun} {numbers}).")
        return replace(self, rows=self.rows[kept], fields=fields, notices=[*self.notices, notice])


def named_cells(
    where: str,
    rows: Array,
    header: Sequence[str],
    fields: Iterable[Field],
    separator: str | None = None,
) -> Cells:
    """Return a table. Nameless and repeated columns are called as pandas calls them.

    A nameless one that is empty is dropped.
    """
    names = [name.strip() for name in header]
    taken = set(names)
    named: dict[str, Field] = {}
    repeats: dict[str, str] = {}
    for index, (name, column) in enumerate(zip(names, fields, strict=True)):
        if name in named:
            numbered = (f"{name}.{number}" for number in count(1))
            new = next(other for other in numbered if other not in taken)
            taken.add(new)
            repeats[new] = name
            named[new] = column
        elif name:
            named[name] = column
        elif not column.among([""]).all():
            named[f"Unnamed: {index}"] = column
    notices = []
    if repeats:
        renamed = listing(f"{old!r} as {new!r}" for new, old in repeats.items())
        notices.append(Notice(f"Some columns share a name, so read the later {renamed}."))
    return Cells(where, rows, named, separator, notices, repeated=set(repeats.values()))


def from_rows(
    rows: Iterator[Row], where: str, clues: HeaderClues, separator: str | None = None
) -> Cells:
    """Return the table among these rows, without titles, notes and empty rows."""
    rows = (row for row in rows if any(map(str.strip, row[1])))
    head = list(islice(rows, HEAD_ROWS))
    if not head:
        raise FedtailError(f"{where} is empty.")
    start = first_row_of_data(head, clues)
    position = find_header(head, clues.names)[0] if start is None else start
    above = head[:position]
    _, header = head[position]
    body = head[position + 1 :] if start is None else head[start:]

    # A sheet's rows end at their last value, so a later one may be longer than the header.
    ragged = separator is None
    width = max(len(cells) for _, cells in head[position:]) if ragged else len(header)
    limits.check(width, limits.COLUMNS, "columns", where)
    if start is not None:
        header = [str(number) for number in range(1, width + 1)]
    elif ragged:
        header = _padded(header, width)
    elif _lacks_index_name(header, body):
        header = ["", *header]

    notes: list[int] = []
    repeated_header = header if start is None else None
    records = _records(chain(body, rows), len(header), repeated_header, where, ragged, notes)
    numbers, fields = _by_column(records, len(header))
    table = named_cells(where, numbers, header, fields, separator)
    notices = list(table.notices)
    if start is not None:
        notices.append(Notice(f"The file has no header, so its columns are called 1 to {width}."))
    if any(filled(cells) > 2 for _, cells in above):
        notices.append(_skipped("what stands above the header", [number for number, _ in above]))
    if notes:
        notices.append(_skipped("notes, totals or repeated headers", notes))
    return replace(table, notices=notices, has_header=start is None)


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
    rows: Iterator[Row],
    width: int,
    header: list[str] | None,
    where: str,
    ragged: bool,
    notes: list[int],
) -> Iterator[Row]:
    """Yield the rows that hold data, at the header's width. Others' numbers go to `notes`."""
    held: list[Row] = []  # Rows that are a footer if no data follows them.
    for row in rows:
        number, cells = row
        if cells == header or (len(cells) == 1 < width and cells[0].startswith("#")):
            notes.append(number)
        elif may_be_footer(cells, width):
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
    if filled(cells[width:]) or (len(cells) < width and not ragged):
        raise FedtailError(
            f"{where}, row {number}: {len(cells)} cells, where the header has {width}."
        )
    return number, _padded(cells[:width], width)


def may_be_footer(cells: list[str], width: int) -> bool:
    """Return whether a row looks like a total or a remark."""
    first = cells[0]
    if first[:1] in "TtGgSs" and width > 2 and key(first) in _TOTALS:
        return filled(cells) < width
    alone = (width > 2 or len(cells) < width) and not any(cells[1:])
    return alone and " " in first.strip()


def _lacks_index_name(header: list[str], body: Sequence[Row]) -> bool:
    """Return whether row names stand under no header cell, as R writes them."""
    longer = bool(body) and all(len(cells) == len(header) + 1 for _, cells in body)
    counted = all(cells[0].isdigit() for _, cells in body)
    distinct = len({cells[0] for _, cells in body}) == len(body) > 2
    return longer and counted and distinct and any(cells[-1] for _, cells in body)
