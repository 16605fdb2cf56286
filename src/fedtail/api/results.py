"""What `fedtail.run` and `fedtail.compare` return."""

import io
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from fedtail.analysis.run_facts import if_finished, personalised_scores_matter
from fedtail.analysis.standings import standings
from fedtail.analysis.stored_runs import Comparison
from fedtail.report.finding import run_finding, unfinished_finding
from fedtail.report.formats import terminal
from fedtail.report.formats.markup import template
from fedtail.report.formats.plain_text import plain
from fedtail.report.tables import comparison_tables, other_measures, run_tables
from fedtail.report.tables.across_sites import pooled_table
from fedtail.report.tables.cluster_table import cluster_table
from fedtail.report.tables.confusion_tables import Confusions, outcome_tables
from fedtail.report.tables.evidence_tables import operating_table, ranking_table
from fedtail.report.tables.privacy_tables import has_noisy_scores, noise_tables
from fedtail.report.tables.regression_tables import brief_tables
from fedtail.report.tables.risk_tables import calibration_table, subgroup_risk_tables
from fedtail.report.tables.table import MANY_CLASSES, Table
from fedtail.report.tables.within_sites import within_sites_table
from fedtail.report.verdict import comparison_finding
from fedtail.store.summary import Summary

if TYPE_CHECKING:
    import pandas as pd


class _Shown(ABC):
    """Prints as tables, and shows as tables in a notebook."""

    @abstractmethod
    def _tables(self) -> list[Table]:
        """Return the tables that matter most."""

    @abstractmethod
    def _finding(self) -> str:
        """Return what was found, in a few sentences."""

    def __repr__(self) -> str:
        text = io.StringIO()
        console = Console(file=text, width=100, color_system=None, force_jupyter=False)
        for table in self._tables():
            terminal.show(console, table)
        console.print(plain(self._finding()))
        return text.getvalue().rstrip()

    def _repr_html_(self) -> str:
        page = template("notebook.html.jinja")
        return page.render(finding=self._finding(), tables=self._tables())


@dataclass(frozen=True, repr=False)
class RunResult(_Shown):
    """A run. Printing it shows its scores."""

    #: The run folder.
    path: Path
    #: The contents of its `summary.json` as a plain dict, such as `summary["final"]["few"]`.
    summary: Summary

    def __fspath__(self) -> str:
        return str(self.path)

    def to_frame(self, table: str = "scores") -> "pd.DataFrame":
        """Return the summary's `scores`, `classes` or `sites`, or the log `rounds` or `clients`.

        Scores are fractions. Each table has a row for each of these:

        - `scores`: the stages `final`, `settled` and `best`.
        - `classes`: each stage and class.
        - `sites`: each held-out site and class, after `--folds sites`.
        - `rounds` and `clients`: the rows of `metrics.csv` and `clients.csv`.
        """
        from fedtail.report.formats.data_frames import run_frame

        return run_frame(self.path, self.summary, table)

    def _tables(self) -> list[Table]:
        run = if_finished(self.path, self.summary)
        if run is None:
            return []
        scores = run_tables.score_table(run)
        scores = replace(scores, notes=[*scores.notes, run_tables.run_terms(self.summary)])
        tables = [scores, *noise_tables(run)]
        if has_noisy_scores(self.summary):
            return tables
        confusions = Confusions.of_run(run)
        tables += outcome_tables(confusions, every_class=False)
        if len(confusions.classes) <= MANY_CLASSES:
            within = within_sites_table(self.summary.get("within_sites", {}), confusions)
            tables += [ranking_table(confusions), within, calibration_table(confusions)]
            tables += subgroup_risk_tables(confusions)
            tables.append(operating_table(run, confusions, brief=True))
        tables += brief_tables(self.summary)
        tables.append(pooled_table(self.summary))
        tables.append(cluster_table(run))
        if personalised_scores_matter(self.summary):
            tables.append(run_tables.personalised_table(run))
        return [table for table in tables if table.rows]

    def _finding(self) -> str:
        run = if_finished(self.path, self.summary)
        return unfinished_finding(self.summary) if run is None else run_finding(run)


@dataclass(frozen=True, repr=False)
class ComparisonResult(_Shown):
    """A comparison. Printing it shows its tables."""

    _comparison: Comparison

    @property
    def path(self) -> Path:
        """Return the comparison's folder."""
        return self._comparison.folder

    @property
    def runs(self) -> list[RunResult]:
        """Return every run that has a folder."""
        return [RunResult(run.folder, run.summary) for run in self._comparison.runs if run.summary]

    def to_frame(self, table: str = "runs") -> "pd.DataFrame":
        """Return `runs` as in `results.csv`, the paired `gains`, or any of a run's tables.

        `gains` has a row for each method and score, with the `gain` over the baseline and its 95%
        `margin`. Scores are fractions.
        """
        from fedtail.report.formats.data_frames import comparison_frame

        return comparison_frame(self._comparison, table)

    def _tables(self) -> list[Table]:
        tables = []
        for block in standings(self._comparison):
            tables += comparison_tables.headline_tables(block)
            runs = [run for row in block.rows for run in row.finished]
            if any(run.summary["personal"] for run in runs):
                tables.append(other_measures.corrected_table(block.scored_rows))
            if any(personalised_scores_matter(run.summary) for run in runs):
                tables.append(other_measures.personalised_table(block.rows))
        return tables

    def _finding(self) -> str:
        return comparison_finding(standings(self._comparison))
