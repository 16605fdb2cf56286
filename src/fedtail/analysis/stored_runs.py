"""Runs and comparisons, read back from their folders."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedtail.scoring.scores import HEADLINE
from fedtail.spreadsheet import read_csv
from fedtail.store import run_folder
from fedtail.store.manifest import Entry, read_manifest
from fedtail.store.summary import Summary, read_summary

#: For one score, its value in each evaluated round.
Curve = dict[int, float]
BYTES = "bytes"


@dataclass(frozen=True)
class StoredRun:
    """One run of a comparison."""

    entry: Entry
    folder: Path
    #: None if it never started.
    summary: Summary | None

    @property
    def status(self) -> str:
        """Return the summary's status, or whether a run without one failed or is yet to start."""
        if self.summary is not None:
            return self.summary["status"]
        return run_folder.FAILED if self.entry.error else run_folder.PENDING

    @property
    def error(self) -> str | None:
        """Return why it stopped or could not start, if that is known."""
        if self.summary is not None and self.summary["error"]:
            return self.summary["error"]
        return self.entry.error

    def score(self, *keys: str) -> float | None:
        """Return the figure at a path in the summary, such as `("settled", "few")`, or None."""
        return _figure_at(self.summary, keys)

    def fold_scores(self, *keys: str) -> list[float | None]:
        """Return that figure in each of the run's folds, if it has any."""
        folds = [] if self.summary is None else self.summary.get("folds", [])
        return [_figure_at(fold, keys) for fold in folds]


def _figure_at(record: Any, keys: tuple[str, ...]) -> float | None:
    for key in keys:
        if record is None:
            return None
        record = record.get(key)
    return None if record is None else float(record)


@dataclass(frozen=True)
class Comparison:
    folder: Path
    select: bool
    runs: list[StoredRun]


def read_comparison(folder: Path) -> Comparison:
    """Return a folder's comparison, with the summary of each run that has started."""
    manifest = read_manifest(folder)
    runs = [_read_run(folder, entry) for entry in manifest.runs]
    return Comparison(folder, manifest.select, runs)


def status_of(folder: Path, entry: Entry) -> str:
    """Return the status of one run of the comparison in `folder`."""
    return _read_run(folder, entry).status


def read_curves(folder: Path) -> dict[str, Curve]:
    """Return a run's headline test scores by evaluated round, and the bytes sent until then."""
    curves: dict[str, Curve] = {name: {} for name in (*HEADLINE, BYTES)}
    path = folder / run_folder.METRICS
    if not path.is_file():
        return curves
    for row in read_csv(path):
        # A crash may have cut the last row short.
        if row.get("split") != "test" or not row.get("bytes_down"):
            continue
        number = int(row["round"])
        curves[BYTES][number] = float(row["bytes_up"]) + float(row["bytes_down"])
        for name in HEADLINE:
            if row[name]:
                curves[name][number] = float(row[name])
    return curves


def _read_run(comparison_folder: Path, entry: Entry) -> StoredRun:
    folder = comparison_folder / entry.path
    started = (folder / run_folder.SUMMARY).is_file()
    return StoredRun(entry, folder, read_summary(folder) if started else None)
