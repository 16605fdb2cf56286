"""Excel workbooks."""

import io
import warnings
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from fedtail.data.read.tables.cells import HEAD_ROWS, Cells, Row, find_header, from_rows
from fedtail.data.read.user_files import open_zip
from fedtail.errors import FedtailError, listing, unknown


def read_workbook(raw: bytes, where: str, names: Sequence[str], sheet: str | None) -> Cells:
    """Return the sheet so named, or the one whose header has `names`.

    Formulas give their saved values.
    """
    import openpyxl

    open_zip(raw, where, whole=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are about styles and extensions.
        try:
            book = openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=True)
            sheets = {worksheet.title: worksheet for worksheet in book.worksheets}
            chosen = _sheet(sheets, where, names, sheet)
            place = where if len(book.worksheets) == 1 else f"{where}, sheet {chosen.title}"
            return from_rows(_rows(chosen), place, names)
        except (FedtailError, MemoryError):
            raise
        except Exception as error:  # A damaged workbook can raise nearly anything.
            raise FedtailError(f"{where} is not a readable workbook: {error}") from None


def _sheet(sheets: dict[str, Any], where: str, names: Sequence[str], asked: str | None) -> Any:
    """Return the sheet that was asked for, or the visible one that has the most of `names`."""
    if asked is not None:
        if asked not in sheets:
            raise FedtailError(f"{where}: {unknown('sheet', asked, sheets)}")
        return sheets[asked]
    names_found = {}
    for title, sheet in sheets.items():
        if sheet.sheet_state != "visible":
            continue
        head = list(islice((row for row in _rows(sheet) if any(row[1])), HEAD_ROWS))
        if head:
            _, names_found[title] = find_header(head, names)
    if not names_found:
        first, *_ = sheets.values()
        return first
    most = max(names_found.values())
    best = [title for title, count in names_found.items() if count == most]
    if len(best) > 1 and most:
        raise FedtailError(
            f"{where} has such a table on several sheets: {listing(best)}. Choose one with "
            "--set data.sheet=NAME."
        )
    return sheets[best[0]]


def _rows(sheet: Any) -> Iterator[Row]:
    """Yield each row's number and its cells up to the last that has a value."""
    sheet.reset_dimensions()  # Some programs record a wrong size, which would cut the table short.
    for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
        cells = ["" if value is None else str(value) for value in values]
        while cells and not cells[-1]:
            cells.pop()
        yield number, cells
