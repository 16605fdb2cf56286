"""Runs and comparisons, read back from their folders."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedtail.scoring.scores import HEADLINE
from fedtail.spreadsheet import read_csv
from fedtail.store import run_folder
from fedtail.store.manifest import Entry, read_manifest
from fedtail.store.summary import read_summary

#: For one score, its value in each evaluated round.
Curve = dict[int, float]
BYTES = "bytes"


@dataclass(frozen=True)
class StoredRun:
    """One run of a comparison. It has no summary if it never started."""

    entry: Entry
    folder: Path
    summary: dict[str, Any]

    @property
    def status(self) -> str:
        missing = run_folder.FAILED if self.entry.error else run_folder.PENDING
        return str(self.summary.get("status", missing))

    def score(self, *keys: str) -> float | None:
        """A figure from the summary, such as `("settled", "few")`, or None."""
        found: Any = self.summary
        for key in keys:
            found = (found or {}).get(key)
        return None if found is None else float(found)


@dataclass(frozen=True)
class Comparison:
    folder: Path
    select: bool
    runs: list[StoredRun]


def read_comparison(folder: Path) -> Comparison:
    manifest = read_manifest(folder)
    runs = [
        StoredRun(entry, folder / entry.path, _summary(folder, entry)) for entry in manifest.runs
    ]
    return Comparison(folder, manifest.select, runs)


def status_of(folder: Path, entry: Entry) -> str:
    return StoredRun(entry, folder / entry.path, _summary(folder, entry)).status


def read_curves(folder: Path) -> dict[str, Curve]:
    """A run's headline test scores over its evaluated rounds, and the bytes sent until then."""
    path = folder / run_folder.METRICS
    every = read_csv(path) if path.is_file() else []
    # A crash may have cut the last row short.
    rows = {int(r["round"]): r for r in every if r.get("split") == "test" and r.get("bytes_down")}
    sent = {at: float(row["bytes_up"]) + float(row["bytes_down"]) for at, row in rows.items()}
    scores = {n: {at: float(row[n]) for at, row in rows.items() if row[n]} for n in HEADLINE}
    return scores | {BYTES: sent}


def _summary(folder: Path, entry: Entry) -> dict[str, Any]:
    started = (folder / entry.path / run_folder.SUMMARY).is_file()
    return read_summary(folder / entry.path) if started else {}
