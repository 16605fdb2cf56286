"""Printing tables and results to standard output."""

from collections.abc import Iterable

from rich.console import Console

from fedtail.analysis.run_facts import if_finished
from fedtail.api.results import ComparisonResult, RunResult
from fedtail.cli.messages import say
from fedtail.events import Notice
from fedtail.report.formats import terminal
from fedtail.report.formats.plain_text import plain
from fedtail.report.tables.explanation import Passage
from fedtail.report.tables.run_tables import cost_sentence, run_mix_sentence
from fedtail.report.tables.table import Table
from fedtail.store.run_folder import REPORT


def tables(shown: Iterable[Table]) -> None:
    for table in shown:
        terminal.show(Console(), table)


def items(passages: Iterable[Passage]) -> None:
    """Print paragraphs and tables. Notices among them stand out."""
    for passage in passages:
        if isinstance(passage, Table):
            tables([passage])
        elif isinstance(passage, Notice):
            Console().print(terminal.notice_text(passage), end="\n\n")
        else:
            Console().print(plain(passage), end="\n\n")


def result(outcome: RunResult | ComparisonResult) -> None:
    """Print a run's or a comparison's tables and finding, and where its report is."""
    tables(outcome._tables())
    items([outcome._finding()])
    if isinstance(outcome, RunResult):
        run = if_finished(outcome.path, outcome.summary)
        if run is not None:
            say(run_mix_sentence(run.summary))
            say(cost_sentence(run))
    say(f"Report: {outcome.path / REPORT}")
