"""CSV files in which users' text stays text when a spreadsheet opens them."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

_FORMULA = re.compile(r"'*[=+\-@\t\r]")
#: Numbers, and grades such as `+`, `++` and `+/-`, start as formulas do and can run nothing.
_HARMLESS = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|[+\-/]+")


def protect(text: str) -> str:
    """Return text with an apostrophe before it, if a spreadsheet would run it as a formula."""
    if _FORMULA.match(text) and not _HARMLESS.fullmatch(text):
        return f"'{text}"
    return text


def restore(text: str) -> str:
    """Return the text that `protect` was given."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def to_csv(rows: Iterable[Sequence[object]]) -> str:
    """Return rows as CSV text. `None` becomes an empty cell."""
    text = io.StringIO()
    # The writer quotes a cell only for the characters of its own line ending, so it needs both.
    csv.writer(text, lineterminator="\r\n").writerows(
        [protect(cell) if type(cell) is str else cell for cell in row] for row in rows
    )
    return text.getvalue()


def read_csv(path: Path) -> list[dict[str, str]]:
    """Return the rows of a file that `to_csv` wrote, by column name."""
    with path.open(newline="", encoding="utf-8-sig") as stream:
        rows = csv.reader(stream)
        header = [restore(name) for name in next(rows, [])]
        return [dict(zip(header, map(restore, row), strict=False)) for row in rows if row]
