"""Printing a deployment's tables and pages. This imports no torch."""

from collections.abc import Iterable

from rich.console import Console
from rich.padding import Padding

from fedtail.report.document import Document
from fedtail.report.formats import terminal
from fedtail.report.formats.plain_text import plain
from fedtail.report.tables.table import Table


def passages(shown: Iterable[str | Table]) -> None:
    """Print sentences and tables."""
    for passage in shown:
        if isinstance(passage, Table):
            terminal.show(Console(), passage)
        else:
            Console().print(plain(passage), end="\n\n", soft_wrap=True)


def document(shown: Document) -> None:
    """Print a document. Its tables hold sentences, so each row becomes an item of a list."""
    console = Console()
    console.print(plain(f"{shown.finding}\n{shown.terms}"))
    for section in shown.sections:
        console.print(plain(f"\n{section.title}", "bold"))
        for passage in section.passages():
            if isinstance(passage, Table):
                console.print(plain(f"{passage.title}:", "italic"))
                for name, text, *more in passage.rows:
                    asides = "".join(f" ({cell})" for cell in more if cell)
                    console.print(Padding.indent(plain(f"- {name}: {text}{asides}"), 2))
            else:
                console.print(plain(passage))
    console.print()
