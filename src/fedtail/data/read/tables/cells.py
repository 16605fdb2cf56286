"""A table's cells, before anything is made of them. Every kind of table file becomes one."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedtail.data.dataset import Array
from fedtail.data.names import Finder
from fedtail.errors import FedtailError, listing, unknown
from fedtail.events import Notice

_MOST_PROBLEMS = 50
_Part = TypeVar("_Part")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Field:
    """One column. Cell i holds `texts[codes[i]]`, and every text is in use."""

    codes: Array
    texts: Any
    #: Whether the file says that these are categories, even if they look like numbers.
    is_category: bool = False
    #: The number that each text stands for, where the file stores one, and NaN where it stores
    #: text. None if it stores only text.
    values: Array | None = None
    #: The value label of each code. A labelled cell has the label as its text.
    labels: Mapping[str, str] = field(default_factory=dict)
    #: What the parsers have worked out about the texts.
    known: dict[str, Any] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, cells: Any, is_category: bool = False) -> "Field":
        """Return the field that holds an Arrow column's texts, trimmed."""
        trimmed = pc.utf8_trim_whitespace(pc.fill_null(cells, "")).cast(pa.large_string())
        whole = trimmed.combine_chunks() if isinstance(trimmed, pa.ChunkedArray) else trimmed
        encoded = whole.dictionary_encode()
        return cls(encoded.indices.to_numpy(), encoded.dictionary, is_category)

    def changed(
        self, codes: Array, texts: Sequence[str] | None = None, values: Array | None = None
    ) -> "Field":
        """Return the field with other cells, which may point into other texts and their values.

        Texts that no cell holds are dropped, and those with the same text and value become one.
        """
        if texts is None:
            all_texts, values = self.texts, self.values
        else:
            all_texts = pa.array([text.strip() for text in texts], pa.large_string())
        used = np.flatnonzero(np.bincount(codes, minlength=len(all_texts)))
        identities = all_texts.take(used).dictionary_encode().indices.to_numpy().astype(np.int64)
        if values is not None:
            identities = identities * len(used) + np.unique(values[used], return_inverse=True)[1]
        _, firsts, places = np.unique(identities, return_index=True, return_inverse=True)
        new_codes = np.zeros(len(all_texts), np.int32)
        new_codes[used] = places
        kept = used[firsts]
        kept_values = None if values is None else values[kept]
        return replace(self, codes=new_codes[codes], texts=all_texts.take(kept), values=kept_values)

    def stored_numbers(self) -> Array:
        """Return a copy of `values`, which is all NaN if the file stores only text."""
        return np.full(len(self.texts), np.nan) if self.values is None else self.values.copy()

    def quoted(self, marked: Array) -> str:
        """Return the first few of the marked texts, for a message."""
        distinct = self.texts.filter(marked).unique().to_pylist()
        return listing((repr(text[:80]) for text in distinct), 5)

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
    if not len(texts):  # Arrow compiles the pattern even then.
        return np.zeros(0, bool)
    if among is not None:
        found = np.zeros(len(texts), bool)
        found[among] = matching(texts.filter(among), pattern)
        return found
    return mask(pc.match_substring_regex(texts, f"^(?:{pattern})$"))


@dataclass(frozen=True)
class Cells:
    """A table's columns, by name."""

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
    #: For each column, the numbers of the rows whose value was declared to mean missing. They look
    #: like empty cells, and differ from them where an empty cell means no.
    declared_missing: Mapping[str, Array] = field(default_factory=dict)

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
        fields = {name: column.changed(column.codes[kept]) for name, column in self.fields.items()}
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
        notices.append(Notice(f"Some columns share a name, so fedtail reads the later {renamed}."))
    return Cells(where, rows, named, separator, notices, repeated=set(repeats.values()))


def read_each(parts: Iterable[_Part], read: Callable[[_Part], _Result]) -> list[_Result]:
    """Return what `read` makes of each column or file, or refuse with all of their problems."""
    results = []
    problems: list[str] = []
    for part in parts:
        try:
            results.append(read(part))
        except FedtailError as error:
            problems.append(str(error))
    refuse(problems)
    return results


def refuse(problems: Sequence[str]) -> None:
    """Raise one error with a line for each problem, if there are any."""
    lines = list(dict.fromkeys(problems))
    if len(lines) > _MOST_PROBLEMS:
        lines[_MOST_PROBLEMS:] = [f"There are {len(lines) - _MOST_PROBLEMS:,} more such problems."]
    if lines:
        raise FedtailError("\n".join(lines))
