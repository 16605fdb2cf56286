"""What `fedtail.run` and `fedtail.compare` return."""

import io
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from fedtail.analysis.standings import standings
from fedtail.analysis.stored_runs import Comparison
from fedtail.report.finding import comparison_finding, run_finding
from fedtail.report.formats import terminal
from fedtail.report.formats.markup import template
from fedtail.report.tables import comparison_tables, run_tables
from fedtail.report.tables.confusion_tables import Confusions, class_table, site_table
from fedtail.report.tables.table import MANY_CLASSES, Table
from fedtail.store.run_folder import FINISHED

if TYPE_CHECKING:
    import pandas as pd


class _Shown(ABC):
    """Prints as tables, and shows as tables in a notebook."""

    @abstractmethod
    def _tables(self) -> list[Table]: ...

    @abstractmethod
    def _finding(self) -> str: ...

    def __repr__(self) -> str:
        text = io.StringIO()
        console = Console(file=text, width=100, color_system=None, force_jupyter=False)
        for table in self._tables():
            terminal.show(console, table)
        console.print(terminal.plain(self._finding()))
        return text.getvalue().rstrip()

    def _repr_html_(self) -> str:
        page = template("notebook.html.jinja")
        return page.render(finding=self._finding(), tables=self._tables())


@dataclass(frozen=True, repr=False)
class RunResult(_Shown):
    """A run. Printing it shows its scores."""

    #: The run folder.
    path: Path
    #: The contents of its `summary.json`, such as `summary["final"]["few"]`.
    summary: dict[str, Any]

    def to_frame(self, table: str = "scores") -> "pd.DataFrame":
        """`scores` and `classes` from the summary, or the logs of its `rounds` or `clients`."""
        from fedtail.report.formats.data_frames import run_frame

        return run_frame(self.path, self.summary, table)

    def _tables(self) -> list[Table]:
        if self.summary["status"] != FINISHED:
            return []
        found = Confusions.of_run(self.summary)
        tables = [run_tables.score_table(self.summary)]
        tables += [class_table(found)] * (len(found.classes) <= MANY_CLASSES)
        tables += [site_table(found)] * bool(found.sites)
        if _is_personal(self.summary):
            tables.append(run_tables.personalised_table(self.summary))
        return tables

    def _finding(self) -> str:
        return run_finding(self.summary)


@dataclass(frozen=True, repr=False)
class ComparisonResult(_Shown):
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

    def to_frame(self, table: str = "runs") -> "pd.DataFrame":
        """`runs` is `results.csv`, and `gains` the paired differences. A run's tables work too."""
        from fedtail.report.formats.data_frames import comparison_frame

        return comparison_frame(self._comparison, table)

    def _tables(self) -> list[Table]:
        tables = []
        for block in standings(self._comparison):
            tables += comparison_tables.headline_tables(block)
            if any(_is_personal(run.summary) for row in block.rows for run in row.finished):
                tables.append(comparison_tables.personalised_table(block.rows))
        return tables

    def _finding(self) -> str:
        return comparison_finding(standings(self._comparison))


def _is_personal(summary: dict[str, Any]) -> bool:
    """Whether the personalised scores are among those that matter most."""
    return bool(summary["personal"] or summary["partition"]["type"] == 3)
