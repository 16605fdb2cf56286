"""Printing results to standard output, and notices and errors to standard error."""

from collections.abc import Iterable

from rich.console import Console

from fedtail.api.results import ComparisonResult, RunResult
from fedtail.report.formats import terminal
from fedtail.report.tables.run_tables import cost_sentence, mix_sentence
from fedtail.report.tables.table import Table
from fedtail.store.run_folder import FINISHED, REPORT


def say(text: str, style: str = "", stderr: bool = False) -> None:
    Console(stderr=stderr).print(terminal.plain(text, style), soft_wrap=True)


def notices(texts: Iterable[str]) -> None:
    for text in texts:
        say(text, "yellow", stderr=True)


def tables(shown: Iterable[Table]) -> None:
    for table in shown:
        terminal.show(Console(), table)


def items(shown: Iterable[str | Table]) -> None:
    for item in shown:
        if isinstance(item, Table):
            tables([item])
        else:
            Console().print(terminal.plain(item, "yellow" * item.startswith("Warning")), end="\n\n")


def result(found: RunResult | ComparisonResult) -> None:
    tables(found._tables())
    items([found._finding()])
    if isinstance(found, RunResult) and found.summary["status"] == FINISHED:
        say(mix_sentence(found.summary["class_mix"]))
        say(cost_sentence(found.summary))
    say(f"Report: {found.path / REPORT}")
