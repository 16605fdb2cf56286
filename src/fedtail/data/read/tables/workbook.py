"""Excel workbooks."""

import io
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from fedtail.data.read.tables.cells import Cells, from_rows
from fedtail.data.read.tables.header import HEAD_ROWS, HeaderClues, Row, find_header
from fedtail.data.read.user_files import open_zip
from fedtail.errors import FedtailError, first_line, listing, unknown

#: How an `.xls` file starts. So does a newer workbook that has a password.
OLD_FORMAT = b"\xd0\xcf\x11\xe0"


@dataclass(frozen=True)
class _Sheet:
    is_visible: bool
    #: Gives the values of each row, from the first on.
    values: Callable[[], Iterable[Sequence[Any]]]

    def rows(self) -> Iterator[Row]:
        """Yield each row's number and its cells up to the last that has a value."""
        for number, values in enumerate(self.values(), start=1):
            cells = ["" if value is None else str(value) for value in values]
            while cells and not cells[-1]:
                cells.pop()
            yield number, cells


def read_workbook(raw: bytes, where: str, clues: HeaderClues, sheet: str | None) -> Cells:
    """Return the sheet so named, or the one whose header has the expected names.

    Formulas give their saved values.
    """
    with warnings.catch_warnings(action="ignore"):  # They are about styles and extensions.
        try:
            sheets = _old_sheets(raw) if raw.startswith(OLD_FORMAT) else _sheets(raw, where)
            title = _chosen(sheets, where, clues.names, sheet)
            place = where if len(sheets) == 1 else f"{where}, sheet {title}"
            return from_rows(sheets[title].rows(), place, clues)
        except (FedtailError, MemoryError):
            raise
        except Exception as error:  # A damaged workbook can raise nearly anything.
            raise FedtailError(
                f"{where} is not a readable workbook, or has a password: {first_line(error)}"
            ) from None


def _sheets(raw: bytes, where: str) -> dict[str, _Sheet]:
    import openpyxl

    def values(sheet: Any) -> Any:
        sheet.reset_dimensions()  # Some programs record a wrong size, which would cut it short.
        return sheet.iter_rows(values_only=True)

    open_zip(raw, where, whole=True)
    book = openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=True)
    return {
        sheet.title: _Sheet(sheet.sheet_state == "visible", partial(values, sheet))
        for sheet in book.worksheets
    }


def _old_sheets(raw: bytes) -> dict[str, _Sheet]:
    import pandas as pd

    def values(title: str) -> Any:
        return book.parse(title, header=None, dtype=object, na_filter=False).to_numpy().tolist()

    book = pd.ExcelFile(io.BytesIO(raw), engine="xlrd", engine_kwargs={"logfile": io.StringIO()})
    return {
        sheet.name: _Sheet(not sheet.visibility, partial(values, sheet.name))
        for sheet in book.book.sheets()
    }


def _chosen(sheets: dict[str, _Sheet], where: str, names: Sequence[str], asked: str | None) -> str:
    """Return the sheet that was asked for, or the visible one that has the most of `names`."""
    if asked is not None:
        if asked not in sheets:
            raise FedtailError(f"{where}: {unknown('sheet', asked, sheets)}")
        return asked
    names_found = {}
    for title, sheet in sheets.items():
        if not sheet.is_visible:
            continue
        head = list(islice((row for row in sheet.rows() if any(row[1])), HEAD_ROWS))
        if head:
            _, names_found[title] = find_header(head, names)
    if not names_found:
        return next(iter(sheets))
    most = max(names_found.values())
    best = [title for title, count in names_found.items() if count == most]
    if len(best) > 1 and most:
        raise FedtailError(
            f"{where} has such a table on several sheets: {listing(best)}. Choose one with "
            "--set data.sheet=NAME."
        )
    return best[0]
