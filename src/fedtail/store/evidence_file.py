"""`score_histograms.npz`: the final model's histograms on test samples."""

from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from fedtail import files
from fedtail.data.dataset import Array
from fedtail.data.targets import Target, shares_of
from fedtail.errors import FedtailError
from fedtail.scoring.bundles import BundledCounts
from fedtail.scoring.decisions import MOST_PROBABLE
from fedtail.scoring.evidence import ScoreEvidence
from fedtail.scoring.histograms import ScoreHistograms
from fedtail.scoring.promises import HeldOutScores, ScoredBy
from fedtail.store.predictions import read_predictions
from fedtail.store.run_folder import HISTOGRAMS, PREDICTIONS
from fedtail.store.summary import Summary

_BUNDLED = ("outcomes", "scores", "risks")


def write_evidence(folder: Path, evidence: ScoreEvidence) -> None:
    """Replace the folder's file."""
    arrays: dict[str, Array] = {}
    for name, histograms in (("scores", evidence.scores), ("risks", evidence.risks)):
        arrays[f"{name}_bins"] = np.array(histograms.bins)
        arrays[f"{name}_cells"] = histograms.cells
        arrays[f"{name}_counts"] = histograms.counts
    if evidence.bundled is not None:
        arrays |= {f"bundled_{name}": getattr(evidence.bundled, name) for name in _BUNDLED}
    with files.replacing(folder / HISTOGRAMS) as stream:
        np.savez_compressed(stream, **arrays)  # type: ignore[arg-type]


def read_evidence(folder: Path, summary: Summary) -> ScoreEvidence | None:
    """Return a run's evidence, or None for a deployment whose sites sent no histograms."""
    path = folder / HISTOGRAMS
    if path.is_file():
        return _read(path, len(summary["classes"]))
    if (folder / PREDICTIONS).is_file() and not summary.get("multi_label"):
        return _from_predictions(folder / PREDICTIONS, summary)
    return None


def held_out_scores(evidence: ScoreEvidence, summary: Summary) -> HeldOutScores:
    """Return what a run's model keeps of its evidence."""
    scored_by: ScoredBy = "saved model"
    if summary["personal"]:
        scored_by = "personal models"
    elif summary.get("folds"):
        scored_by = "folds"
    return HeldOutScores.of(evidence, scored_by, summary.get("multi_label", False))


def _read(path: Path, classes: int) -> ScoreEvidence:
    try:
        with np.load(path) as stored:
            scores, risks = (
                ScoreHistograms(
                    classes,
                    int(stored[f"{name}_bins"]),
                    stored[f"{name}_cells"],
                    stored[f"{name}_counts"],
                )
                for name in ("scores", "risks")
            )
            bundled = None
            if "bundled_scores" in stored:
                bundled = BundledCounts(*(stored[f"bundled_{name}"] for name in _BUNDLED))
            return ScoreEvidence(scores, risks, bundled)
    except (ValueError, KeyError, EOFError, BadZipFile) as error:
        raise FedtailError(f"{path} is damaged: {error}") from None


def _from_predictions(path: Path, summary: Summary) -> ScoreEvidence:
    """Count the evidence from `predictions.csv`, which is all that release 1 stored."""
    target = Target(summary["classes"])
    labels, probabilities = read_predictions(path, target.classes)
    mix_ratio = np.ones(len(target))
    if summary["class_mix"] is not None:
        mix_ratio = shares_of(target.counts(labels)) / list(summary["class_mix"].values())
    return ScoreEvidence.of(target, labels, MOST_PROBABLE(probabilities), probabilities, mix_ratio)
