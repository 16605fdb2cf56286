"""What `fedtail.run` and `fedtail.compare` return."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from fedtail.experiments.folder import FINISHED
from fedtail.experiments.results import Comparison
from fedtail.experiments.standings import standings
from fedtail.report import comparison_tables, run_tables, terminal
from fedtail.report.confusion_tables import Confusions, class_table, site_table
from fedtail.report.table import Table

if TYPE_CHECKING:
    import pandas as pd

#: With more classes, their table is left to the report.
_MOST_CLASSES = 30


@dataclass(frozen=True, repr=False)
class RunResult:
    """A run. Printing it shows its scores."""

    #: The run folder.
    path: Path
    #: The contents of its `summary.json`, such as `summary["final"]["few"]`.
    summary: dict[str, Any]

    def __repr__(self) -> str:
        if self.summary["status"] != FINISHED:
            return f"The run in {self.path} is {self.summary['status']}."
        return _as_text(run_tables_of(self))


@dataclass(frozen=True, repr=False)
class ComparisonResult:
    """A comparison. Printing it shows its tables."""

    _comparison: Comparison

    @property
    def path(self) -> Path:
        """The comparison's folder."""
        return self._comparison.folder

    @property
    def runs(self) -> list[RunResult]:
        """Every run that has a folder."""
        return [RunResult(run.folder, run.summary) for run in self._comparison.runs if run.summary]

    def to_frame(self) -> "pd.DataFrame":
        """The rows of `results.csv`: one for each run."""
        import pandas as pd

        header, *rows = comparison_tables.result_rows(self._comparison, standings(self._comparison))
        return pd.DataFrame(rows, columns=header)

    def __repr__(self) -> str:
        return _as_text(comparison_tables_of(self))


def run_tables_of(result: RunResult) -> list[Table]:
    found = Confusions.of_run(result.summary)
    tables = [run_tables.score_table(result.summary)]
    tables += [class_table(found)] * (len(found.classes) <= _MOST_CLASSES)
    tables += [site_table(found)] * bool(found.sites)
    if result.summary["personal"] or result.summary["partition"]["type"] == 3:
        tables.append(run_tables.personalised_table(result.summary))
    return tables


def comparison_tables_of(result: ComparisonResult) -> list[Table]:
    tables = []
    for block in standings(result._comparison):
        tables += comparison_tables.headline_tables(block)
        summaries = [run.summary for row in block.rows for run in row.finished]
        if any(own["personal"] or own["partition"]["type"] == 3 for own in summaries):
            tables.append(comparison_tables.personalised_table(block.rows))
    return tables


def _as_text(tables: Iterable[Table]) -> str:
    text = io.StringIO()
    console = Console(file=text, width=100, color_system=None, force_jupyter=False)
    for table in tables:
        terminal.show(console, table)
    return text.getvalue().rstrip()
