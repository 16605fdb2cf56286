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
    """The sheet so named, or the one whose header has `names`. Formulas give their saved values."""
    import openpyxl

    open_zip(raw, where, whole=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are about styles and extensions.
        try:
            book = openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=True)
            chosen = _sheet({own.title: own for own in book.worksheets}, where, names, sheet)
            place = where if len(book.worksheets) == 1 else f"{where}, sheet {chosen.title}"
            return from_rows(_rows(chosen), place, names)
        except (FedtailError, MemoryError):
            raise
        except Exception as error:  # A damaged workbook can raise nearly anything.
            raise FedtailError(f"{where} is not a readable workbook: {error}") from None


def _sheet(sheets: dict[str, Any], where: str, names: Sequence[str], asked: str | None) -> Any:
    if asked is not None:
        if asked not in sheets:
            raise FedtailError(f"{where}: {unknown('sheet', asked, sheets)}")
        return sheets[asked]
    found = {
        title: find_header(head, names)[1]
        for title, own in sheets.items()
        if own.sheet_state == "visible"
        and (head := list(islice((row for row in _rows(own) if any(row[1])), HEAD_ROWS)))
    }
    best = [title for title, count in found.items() if count == max(found.values())] or [*sheets]
    if len(best) > 1 and found.get(best[0]):
        raise FedtailError(
            f"{where} has such a table on several sheets: {listing(best)}. Choose one with "
            "--set data.sheet=NAME."
        )
    return sheets[best[0]]


def _rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs record a wrong size, which would cut the table short.
    for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
        cells = ["" if value is None else str(value) for value in values]
        while cells and not cells[-1]:
            cells.pop()
        yield number, cells
