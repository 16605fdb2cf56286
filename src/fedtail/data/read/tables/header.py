"""Finding a table's header row.

A title above the header, a footer and empty rows are skipped. A repeated column name gets a suffix,
as in `pulse.1`. A name that spans several columns is joined to the cell under it, as in
`pressure upper`.

Up to three rows of questions, descriptions or units under the names are skipped, with a notice. A
first patient whose words are unique in every text column can be mistaken for such a row, which
`--set data.header=true` prevents.

In a file without a header, columns are named by their position from 1, as in `--label 11`.
`--set data.header=false` says that a file has no header.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fedtail.data.names import column_key
from fedtail.data.read.tables.words import NO_ANSWER

#: A row's number in its file, and its cells.
Row = tuple[int, list[str]]
#: Rows that are searched for the header.
HEAD_ROWS = 100
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_EMPTY = ("", "?", "na", "nan")
#: Qualtrics writes two rows under the names, and some exports add a third with units.
_MOST_DESCRIPTIONS = 3
_STARTS_AS_NUMBER = re.compile(r"\W*\d")


@dataclass(frozen=True)
class HeaderClues:
    """What is known of a header before a file is opened."""

    #: Columns that it should have, which tell it from a title.
    names: Sequence[str]
    #: Whether there is one. None leaves that to the look of the first row.
    exists: bool | None
    #: Whether only one row can be the header, and a merged cell is in its first place alone.
    text_only: bool = False
    #: Whether `names` has every column that will be used, as it does for a trained model.
    names_all: bool = False


def filled(cells: Iterable[str]) -> int:
    """Return how many cells are not blank."""
    return sum(bool(cell.strip()) for cell in cells)


def find_header(head: Sequence[Row], names: Iterable[str]) -> tuple[int, int]:
    """Return the position of the header among the first rows, and how many of `names` it has."""
    keys = set(map(column_key, names))
    counts = [filled(cells) for _, cells in head]
    least = max(min(2, max(counts)), max(counts) / 2)
    matches = [
        len(keys.intersection(map(column_key, cells))) if count >= least else -1
        for count, (_, cells) in zip(counts, head, strict=True)
    ]
    most = max(matches)
    return matches.index(most), most


def first_row_of_data(head: Sequence[Row], clues: HeaderClues) -> int | None:
    """Return where the data starts in a table that has no header, or None if it has one."""
    start, _ = find_header(head, ())
    if clues.exists is not None:
        return None if clues.exists else start
    position, found = find_header(head, clues.names)
    words = [name for name in clues.names if not _NUMBER.fullmatch(name)]
    if words and find_header(head, words)[1]:
        return None
    # Years or wavelengths can be a model's column names.
    if found > 1 and found >= 0.9 * filled(head[position][1]) and position == start:
        return None
    first, *below = ([cell.strip() for cell in cells] for _, cells in head[start:])
    if not below:
        # One row for a model whose columns go by position.
        return start if len(clues.names) > 1 and not words else None
    return start if _looks_like_data(first, below) else None


def rows_of_descriptions(header: list[str], body: Sequence[Row], clues: HeaderClues) -> int:
    """Return how many rows under the names are header too: questions, units or parts of names."""
    if clues.text_only:
        return 0
    rows = [cells for _, cells in body]
    for count in range(min(_MOST_DESCRIPTIONS, len(rows) - 1), 0, -1):
        if all(_describes(row, header, rows[count:], clues) for row in rows[:count]):
            return count
    return 0


def joined_header(header: list[str], under: list[str]) -> list[str]:
    """Return the names, where one that spans several columns is followed by the cell under it."""
    spanned = _spanning_names(header)
    return [
        f"{spanned[index]} {under[index].strip()}"
        if index in spanned and under[index].strip()
        else name
        for index, name in enumerate(header)
    ]


def _spanning_names(header: list[str]) -> dict[int, str]:
    """Return the name over each column that shares one. The next cells repeat it or are empty."""
    spanned: dict[int, str] = {}
    name = ""
    for index, cell in enumerate(map(str.strip, header)):
        if cell in ("", name):
            spanned[max(index - 1, 0)] = spanned[index] = name
        name = cell or name
    return spanned


def _describes(
    row: list[str], header: list[str], below: Sequence[list[str]], clues: HeaderClues
) -> bool:
    """Return whether no cell of a row is like the cells under it, and enough are clearly unlike.

    Enough is two words over numbers, or three unique words over categories, or one of each.
    Categories do not count once `data.header` is set, which keeps a patient who is unique in all.
    """
    cells = {index: cell.strip() for index, cell in enumerate(row[: len(header)]) if cell.strip()}
    spanned = _spanning_names(header)
    under_single_names = [index for index in cells if index not in spanned]
    only_divides = all(cells[index] == header[index].strip() for index in under_single_names)
    cells_under_spans = len(cells) - len(under_single_names)
    if only_divides and cells_under_spans > 1 and len(spanned) < len(header):
        return True
    evidence = 0
    for index, cell in cells.items():
        column = Counter(other[index].strip() for other in below if index < len(other))
        del column[""]
        if cell in column:
            return False
        numbers = sum(count for text, count in column.items() if _STARTS_AS_NUMBER.match(text))
        if numbers > column.total() / 2:
            if _NUMBER.fullmatch(cell):
                return False
            is_value = _STARTS_AS_NUMBER.match(cell) or re.fullmatch(NO_ANSWER, cell)
            evidence += 0 if is_value or cell.lower() in _EMPTY else 2
        elif clues.exists is None and column and column.total() >= 5 * len(column):
            evidence += 1
    return evidence >= 3


def _looks_like_data(first: list[str], below: Sequence[list[str]]) -> bool:
    """Return whether each cell of a row is like the cells under it."""
    counted = [cell for cell in first if cell]
    if any(counted == [str(n + start) for n in range(len(counted))] for start in (0, 1)):
        return False  # pandas writes such a header for columns that have no names.
    numeric = repeated = 0
    for index, cell in enumerate(first):
        column = [row[index] for row in below if index < len(row)]
        values = [text for text in column if text.lower() not in _EMPTY]
        if values and sum(bool(_NUMBER.fullmatch(text)) for text in values) > len(values) / 2:
            if not (_NUMBER.fullmatch(cell) or cell.lower() in _EMPTY):
                return False
            numeric += bool(cell)
        repeated += cell in column
    return numeric > 0 or repeated > 0.7 * len(first)
