"""`score_histograms.npz`: the final model's score histograms and calibration sums."""

from collections.abc import Sequence
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from fedtail import files
from fedtail.data.dataset import Array
from fedtail.data.targets import Target
from fedtail.errors import FedtailError
from fedtail.scoring.class_mix import shares_of
from fedtail.scoring.histograms import ScoreEvidence, ScoreHistograms, calibration_sums
from fedtail.store.predictions import read_predictions
from fedtail.store.run_folder import HISTOGRAMS, PREDICTIONS
from fedtail.store.summary import Summary


def write_evidence(folder: Path, evidence: ScoreEvidence) -> None:
    """Replace the folder's file."""
    histograms = evidence.histograms
    arrays: dict[str, Array] = {"cells": histograms.cells, "counts": histograms.counts}
    if evidence.calibration is not None:
        arrays["calibration"] = evidence.calibration
    with files.replacing(folder / HISTOGRAMS) as stream:
        np.savez_compressed(stream, **arrays)  # type: ignore[arg-type]


def read_evidence(folder: Path, summary: Summary) -> ScoreEvidence | None:
    """Return a run's evidence, or None for a deployment whose sites sent no histograms."""
    path = folder / HISTOGRAMS
    if path.is_file():
        return _read(path, summary["classes"])
    if (folder / PREDICTIONS).is_file():
        return _from_predictions(folder / PREDICTIONS, summary)
    return None


def _read(path: Path, classes: Sequence[str]) -> ScoreEvidence:
    try:
        with np.load(path) as stored:
            histograms = ScoreHistograms(len(classes), stored["cells"], stored["counts"])
            return ScoreEvidence(histograms, stored.get("calibration"))
    except (ValueError, KeyError, EOFError, BadZipFile) as error:
        raise FedtailError(f"{path} is damaged: {error}") from None


def _from_predictions(path: Path, summary: Summary) -> ScoreEvidence:
    """Count the evidence from `predictions.csv`, which is all that release 1 stored."""
    classes, partition = summary["classes"], summary["partition"]
    target = Target(classes)
    labels, probabilities = read_predictions(path, classes)
    histograms = ScoreHistograms.of(target, labels, probabilities)
    if summary["class_mix"] is None:
        return ScoreEvidence(histograms, None)
    training_mix = shares_of(np.sum(list(partition["counts"].values()), axis=0))
    mix_ratio = training_mix / np.array(list(summary["class_mix"].values()))
    few = np.isin(classes, partition["groups"]["few"])
    return ScoreEvidence(
        histograms, calibration_sums(target, labels, probabilities, mix_ratio, few)
    )
