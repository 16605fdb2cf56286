"""The runs that gave a finished run its scores, ready to be simulated again."""

from dataclasses import dataclass
from pathlib import Path

from fedtail.data.split.assignment import Split
from fedtail.errors import FedtailError
from fedtail.events import silent
from fedtail.runs.cross_validation import fold_runs
from fedtail.runs.earlier_runs import as_begun, is_earlier, rare_text_error
from fedtail.runs.prepare import prepare, split_for
from fedtail.runs.spec import RunSpec
from fedtail.store import model_file
from fedtail.store.summary import Summary


@dataclass(frozen=True)
class TestedRun:
    """A run with test samples of its own."""

    spec: RunSpec
    split: Split
    folder: Path


def tested_runs(spec: RunSpec, folder: Path, summary: Summary) -> list[TestedRun]:
    """Return a run's folds, or else the run itself. Other data than it had is refused."""
    split = as_begun(spec, split_for(spec), folder)
    stored = summary["data"]
    if (spec.dataset.fingerprint, split.fingerprint) != (stored["fingerprint"], stored["split"]):
        raise FedtailError(f"{spec.config.data.source} is not the data that the run was fitted on.")
    folds = [
        TestedRun(fold, as_begun(fold, split_for(fold), path), path)
        for fold, path in fold_runs(spec, folder)
    ]
    runs = folds or [TestedRun(spec, split, folder)]
    for run in runs:
        if is_earlier(run.folder):
            inputs = prepare(run.spec, run.split, silent).setup.preprocessing.shape
            if inputs != model_file.load(run.folder)[0].preprocessing.shape:
                raise rare_text_error(folder)
    return runs
