"""A table as Markdown, CSV and HTML. In each, users' text stays text."""

import re
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from fedtail.report.tables.table import NOTHING, Table
from fedtail.spreadsheet import to_csv

if TYPE_CHECKING:
    from jinja2 import Template

_NUMBER = r"([+-]?[\d,]*\.?\d+)"
#: Cells that hold several figures, and what each adds to its column's name.
_COMPOUND = {
    f"{_NUMBER}(?: ±{_NUMBER})?": ("", " margin"),
    rf"{_NUMBER} \[{_NUMBER}–{_NUMBER}\]": ("", " low", " high"),
    f"{_NUMBER} to {_NUMBER}": (" low", " high"),
    f"{_NUMBER}/{_NUMBER}": ("", " of"),
}


def escaped(text: str) -> str:
    """Text that Markdown shows as it is, on one line."""
    return re.sub(r"([\\`*\[\]<>|#~&$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def markdown(table: Table) -> str:
    rule = ["---" if index < table.names else "--:" for index in range(len(table.header))]
    rows = [list(map(escaped, row)) for row in (table.header, *table.rows)]
    lines = "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], rule, *rows[1:]))
    return "\n\n".join([f"### {escaped(table.title)}", lines, *map(escaped, table.notes)])


def spreadsheet(table: Table) -> str:
    """CSV with one plain number in each cell of figures."""
    columns: list[Sequence[str]] = []
    for index, (title, *cells) in enumerate(zip(table.header, *table.rows, strict=True)):
        columns += [[title, *cells]] if index < table.names else _numbers(title, cells)
    return to_csv(zip(*columns, strict=True))


def _numbers(title: str, cells: list[str]) -> list[list[str]]:
    for pattern, suffixes in _COMPOUND.items():
        found = [re.fullmatch(pattern, cell) for cell in cells]
        if all(match or cell == NOTHING for match, cell in zip(found, cells, strict=True)):
            columns = [
                [title + suffix, *(re.sub("[+,]", "", (own and own[at]) or "") for own in found)]
                for at, suffix in enumerate(suffixes, 1)
            ]
            return [column for column in columns if column[0] == title or any(column[1:])]
    return [[title, *cells]]


@cache
def template(name: str) -> "Template":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    return Environment(
        loader=PackageLoader("fedtail.report", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    ).get_template(name)
