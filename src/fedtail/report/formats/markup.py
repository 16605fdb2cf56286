"""A table as Markdown, CSV and HTML. In each, users' text stays text."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING, TypeVar

from fedtail.report.tables.table import NumberCell, Rounded, Table
from fedtail.spreadsheet import to_csv

if TYPE_CHECKING:
    from jinja2 import Template

#: What Markdown would take as markup. An underscore inside a word is safe.
_MARKUP = re.compile(r"([\\`*\[\]<>|#~&$]|(?<![^\W_])_|_(?![^\W_]))")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_Value = TypeVar("_Value")


def escaped(text: str) -> str:
    """Return text that Markdown shows as it is, on one line."""
    one_line = " ".join(text.split())
    return _MARKUP.sub(r"\\\1", _without_control_characters(one_line))


def _without_control_characters(value: _Value) -> _Value:
    """Return text without the characters that would act on a terminal. Other values stay."""
    if isinstance(value, str) and _CONTROL.search(value):
        return type(value)(_CONTROL.sub("?", value))
    return value


def bullets(lines: Iterable[str]) -> str:
    """Return lines of text as a Markdown list."""
    return "\n".join(f"- {escaped(line)}" for line in lines)


def markdown(table: Table) -> str:
    """Return a table under its title, with its notes."""
    header = [escaped(title) for title in table.header]
    rule = ["---" if index < table.names else "--:" for index in range(len(header))]
    body = [[escaped(cell) for cell in row] for row in table.rows]
    lines = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *body))
    return "\n\n".join([f"### {escaped(table.title)}", lines, *map(escaped, table.notes)])


def spreadsheet(table: Table) -> str:
    """Return CSV with one plain number in each cell of figures."""
    columns = []
    for index, title in enumerate(table.header):
        cells = [row[index] for row in table.rows]
        number_cells = [cell for cell in cells if isinstance(cell, NumberCell)]
        if len(number_cells) == len(cells):
            columns += _number_columns(title, number_cells)
        else:
            columns.append([title, *map(str, cells)])
    return to_csv(zip(*columns, strict=True))


def _number_columns(title: str, cells: Sequence[NumberCell]) -> list[list[str]]:
    """Return a column, with its title first, for each kind of number that these cells hold."""
    others = dict.fromkeys(name for cell in cells for name in cell.others)
    columns = []
    if not others or any(cell.main is not None for cell in cells):
        columns.append([title, *(_plain(cell.main) for cell in cells)])
    for name in others:
        columns.append([f"{title} {name}", *(_plain(cell.others.get(name)) for cell in cells)])
    return columns


def _plain(number: Rounded | None) -> str:
    return "" if number is None else number.plain()


@cache
def template(name: str) -> "Template":
    """Return one of the HTML templates, which escape all that they are given."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("fedtail.report", "templates"),
        autoescape=True,
        finalize=_without_control_characters,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(name)
