"""The runs that gave a finished run its scores, ready to be simulated again."""

from dataclasses import dataclass
from pathlib import Path

from fedtail.data.split.assignment import Split
from fedtail.errors import FedtailError
from fedtail.runs.cross_validation import planned_folds
from fedtail.runs.prepare import sites_in_use, split_for
from fedtail.runs.resuming import split_as_begun
from fedtail.runs.spec import RunSpec
from fedtail.store.summary import Summary


@dataclass(frozen=True)
class TestedRun:
    """A run with test samples of its own."""

    spec: RunSpec
    split: Split
    folder: Path


def tested_runs(spec: RunSpec, folder: Path, summary: Summary) -> list[TestedRun]:
    """Return a run's folds, or else the run itself. Other data than it had is refused."""
    split = split_as_begun(spec, split_for(spec), folder)
    stored = summary["data"]
    if (spec.dataset.fingerprint, split.fingerprint) != (stored["fingerprint"], stored["split"]):
        raise FedtailError(f"{spec.config.data.source} is not the data that the run was fitted on.")
    folds = []
    for options, path in planned_folds(spec.config.data, sites_in_use(spec), folder):
        fold = spec.changed("data", **options)
        folds.append(TestedRun(fold, split_as_begun(fold, split_for(fold), path), path))
    return folds or [TestedRun(spec, split, folder)]
