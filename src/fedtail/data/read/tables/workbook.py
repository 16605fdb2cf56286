"""Excel workbooks.

A merged cell's value applies to its whole range. Cells that lie beside the table under no header
are left out, with a notice. If several sheets hold the same table, choose one with
`--set data.sheet=NAME`.

A formula gives its saved value. A workbook that a script wrote may have no saved values, and is
then refused: recalculate and save it in a spreadsheet program, or `--ignore` the column.
"""

import datetime as dt
import io
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from fedtail.config.options import separated
from fedtail.config.schema import Data
from fedtail.data.names import Finder
from fedtail.data.read.tables.cells import Cells, refuse
from fedtail.data.read.tables.frames import stored_number, with_numbers
from fedtail.data.read.tables.header import HEAD_ROWS, HeaderClues, Row, find_header
from fedtail.data.read.tables.rows import from_rows
from fedtail.data.read.user_files import open_zip
from fedtail.errors import FedtailError, first_line, listing, unknown

#: How an `.xls` file starts. So does a newer workbook that has a password.
OLD_FORMAT = b"\xd0\xcf\x11\xe0"
#: The type that xlrd gives to a cell with a date or a time.
_OLD_DATE_CELL = 3
#: The text of a cell whose formula has no saved value.
_UNSAVED = "=(no saved value)"
# openpyxl's streaming reader tells neither of these, and its other one holds every cell in memory.
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="(\w+:\w+)"')
_FORMULA = re.compile(rb'<c r="(\w+)"([^>]*)><f\b[^>]*?(?:/>|>[^<]*</f>)(?:<v>([^<]*))?')


class _Range(NamedTuple):
    """A rectangle of cells. Rows and columns count from 1, and both ends are included."""

    left: int
    top: int
    right: int
    bottom: int


@dataclass(frozen=True)
class _Sheet:
    is_visible: bool
    #: Gives the values of each row, from the first on.
    values: Callable[[], Iterable[Sequence[Any]]]
    #: Gives the merged ranges, and what some cells hold that `values` has wrong, by row and column.
    layout: Callable[[], tuple[list[_Range], dict[int, dict[int, object]]]]
    #: The number behind each text that `rows` has made of a number, a time or a duration.
    numbers: dict[str, float] = field(default_factory=dict)

    def rows(self, text_only: bool) -> Iterator[Row]:
        """Yield each row's number and its cells, as the user sees them, up to the last value."""
        merged, corrections = ([], {}) if text_only else self.layout()
        waiting = sorted(merged, key=lambda span: -span.top)
        spread: dict[_Range, str] = {}
        for number, values in enumerate(self.values(), start=1):
            cells = list(map(self._text, values))
            for column, value in corrections.get(number, {}).items():
                _put(cells, column, column, self._text(value))
            while waiting and waiting[-1].top <= number:
                span = waiting.pop()
                is_title = span.right > span.left and sum(map(bool, cells)) == 1
                if span.left <= len(cells) and not is_title:
                    spread[span] = cells[span.left - 1]
            spread = {span: text for span, text in spread.items() if span.bottom >= number}
            if any(cells):  # Cells that are all merged with the row above make no row of their own.
                for span, text in spread.items():
                    _put(cells, span.left, span.right, text)
            while cells and not cells[-1]:
                cells.pop()
            yield number, cells

    def _text(self, value: object) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        text, number = str(value), stored_number(value)
        if number is not None:
            self.numbers[text] = number
        return text


def _put(cells: list[str], left: int, right: int, text: str) -> None:
    """Write a text into some columns of a row, which grows if it must."""
    cells += [""] * (right - len(cells))
    cells[left - 1 : right] = [text] * (right - left + 1)


def read_workbook(raw: bytes, where: str, clues: HeaderClues, options: Data) -> Cells:
    """Return the sheet that the options name, or the one whose header has the expected names.

    Formulas give their saved values, and a merged cell's value holds for its whole range.
    """
    with _opened(raw, where, clues.names, options) as (sheet, place):
        cells = from_rows(sheet.rows(clues.text_only), place, clues)
    _refuse_unsaved_formulas(cells, clues, options)
    fields = {name: with_numbers(column, sheet.numbers) for name, column in cells.fields.items()}
    return replace(cells, fields=fields)


def sheet_rows(
    raw: bytes, where: str, names: Sequence[str], options: Data
) -> tuple[list[Row], dict[str, float]]:
    """Return that sheet's rows as they are, and the number behind each text that is one."""
    with _opened(raw, where, names, options) as (sheet, _):
        return list(sheet.rows(text_only=False)), sheet.numbers


@contextmanager
def _opened(
    raw: bytes, where: str, names: Sequence[str], options: Data
) -> Iterator[tuple[_Sheet, str]]:
    """Yield the sheet to read, and its place for messages."""
    with warnings.catch_warnings(action="ignore"):  # They are about styles and extensions.
        try:
            sheets = _old_sheets(raw) if raw.startswith(OLD_FORMAT) else _sheets(raw, where)
            title = _chosen(sheets, where, names, options.sheet)
            yield sheets[title], where if len(sheets) == 1 else f"{where}, sheet {title}"
        except (FedtailError, MemoryError):
            raise
        except Exception as error:  # A damaged workbook can raise nearly anything.
            raise FedtailError(
                f"{where} is not a readable workbook, or has a password: {first_line(error)}"
            ) from None


def _refuse_unsaved_formulas(cells: Cells, clues: HeaderClues, options: Data) -> None:
    """Refuse formulas that no spreadsheet program has worked out, in columns that may be used."""
    is_ignored = Finder(separated(options.ignore, cells.find))
    is_expected = Finder(clues.names)
    problems = []
    for name, column in cells.fields.items():
        is_unsaved = column.among([_UNSAVED])
        is_used = is_expected(name) or not (clues.names_all or name.startswith("Unnamed: "))
        if is_unsaved.any() and is_used and not is_ignored(name):
            problems.append(
                f"{cells.where}: {name!r} has formulas with no saved value, in rows "
                f"{listing(cells.rows[is_unsaved[column.codes]], 5)}. Open the workbook in Excel "
                "or LibreOffice, recalculate it and save it, or --ignore the column."
            )
    refuse(problems)


def _sheets(raw: bytes, where: str) -> dict[str, _Sheet]:
    import openpyxl
    from openpyxl.utils import coordinate_to_tuple, range_boundaries

    def values(sheet: Any) -> Any:
        sheet.reset_dimensions()  # Some programs record a wrong size, which would cut it short.
        return sheet.iter_rows(values_only=True)

    def layout(sheet: Any) -> Any:
        xml = archive.read(sheet._worksheet_path)
        merged = [_Range(*range_boundaries(span.decode())) for span in _MERGED.findall(xml)]
        formulas = _FORMULA.findall(xml) if b"</f>" in xml else []
        # XlsxWriter saves 0 for every formula, and asks the next program to work them out.
        are_placeholders = all(value == b"0" for _, _, value in formulas) and any(
            b'fullCalcOnLoad="1"' in archive.read(name)
            for name in archive.namelist()
            if name.endswith("workbook.xml")
        )
        unsaved: dict[int, dict[int, object]] = {}
        for place, attributes, value in formulas:
            if are_placeholders or not (value or b't="str"' in attributes):
                row, column = coordinate_to_tuple(place.decode())
                unsaved.setdefault(row, {})[column] = _UNSAVED
        return merged, unsaved

    archive = open_zip(raw, where, whole=True)
    book = openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=True)
    return {
        sheet.title: _Sheet(
            sheet.sheet_state == "visible", partial(values, sheet), partial(layout, sheet)
        )
        for sheet in book.worksheets
    }


def _old_sheets(raw: bytes) -> dict[str, _Sheet]:
    import pandas as pd

    def values(title: str) -> Any:
        return frames.parse(title, header=None, dtype=object, na_filter=False).to_numpy().tolist()

    def layout(sheet: Any) -> Any:
        spans = sheet.merged_cells
        merged = [_Range(left + 1, top + 1, right, bottom) for top, bottom, left, right in spans]
        # xlrd takes a duration of over a day, whose format is such as [h]:mm, for a date in 1900.
        durations: dict[int, dict[int, object]] = {}
        for row, cells in enumerate(sheet.get_rows(), start=1):
            for column, cell in enumerate(cells, start=1):
                if cell.ctype == _OLD_DATE_CELL and is_duration[cell.xf_index]:
                    durations.setdefault(row, {})[column] = dt.timedelta(days=cell.value)
        return merged, durations

    settings = {"logfile": io.StringIO(), "formatting_info": True}
    frames = pd.ExcelFile(io.BytesIO(raw), engine="xlrd", engine_kwargs=settings)
    book = frames.book
    formats = {key: written.format_str or "" for key, written in book.format_map.items()}
    is_duration = [
        re.match(r"(?i)\[[hms]+\]", formats.get(xf.format_key, "")) for xf in book.xf_list
    ]
    return {
        sheet.name: _Sheet(
            not sheet.visibility, partial(values, sheet.name), partial(layout, sheet)
        )
        for sheet in book.sheets()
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
        head = list(islice((row for row in sheet.rows(text_only=True) if any(row[1])), HEAD_ROWS))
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
