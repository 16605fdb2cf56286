"""`score_histograms.npz`: the final model's histograms on test samples."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import numpy as np

from fedtail import files
from fedtail.data.dataset import Array
from fedtail.data.targets import Target, shares_of
from fedtail.errors import FedtailError
from fedtail.scoring.bundles import BundledCounts
from fedtail.scoring.class_mix import mix_of, scored_mix
from fedtail.scoring.evidence import ScoreEvidence
from fedtail.scoring.histograms import ScoreHistograms
from fedtail.scoring.promises import HeldOutScores, ScoredBy
from fedtail.scoring.risks import Calibration
from fedtail.store.predictions import read_predictions
from fedtail.store.run_folder import HISTOGRAMS, PREDICTIONS
from fedtail.store.summary import Summary, scores_own_models

_BUNDLED = ("outcomes", "scores", "risks")
#: A file without this entry has scores at the class mix that the model's logits assume.
_ARE_RISKS = "scores_are_risks"
_SITE_PAIRS = "site_pairs"
_SUBGROUP_COLUMNS = "subgroup_columns"
#: The bins for counting `predictions.csv`. A folder without histograms gets its thresholds and its
#: calibration that way, so other bins would change a stored model's answers.
_RECOUNTED_SCORE_BINS, _RECOUNTED_RISK_BINS, _RECOUNTED_BINS_IN_ALL = 1 << 16, 1 << 11, 1 << 21


def write_evidence(folder: Path, evidence: ScoreEvidence) -> None:
    """Replace the folder's file."""
    arrays: dict[str, Array] = {_ARE_RISKS: np.array(True)}
    by_name = {"scores": evidence.scores, "risks": evidence.risks}
    if evidence.by_subgroup:
        arrays[_SUBGROUP_COLUMNS] = np.array(list(evidence.by_subgroup))
    for position, histograms in enumerate(evidence.by_subgroup.values()):
        by_name[f"subgroups_{position}"] = histograms
        arrays[f"subgroups_{position}_classes"] = np.array(histograms.classes)
    for name, histograms in by_name.items():
        arrays[f"{name}_bins"] = np.array(histograms.bins)
        arrays[f"{name}_cells"] = histograms.cells
        arrays[f"{name}_counts"] = histograms.counts
    if evidence.bundled is not None:
        arrays |= {f"bundled_{name}": getattr(evidence.bundled, name) for name in _BUNDLED}
    if evidence.site_pairs is not None:
        arrays[_SITE_PAIRS] = evidence.site_pairs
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


def holds_risks(folder: Path) -> bool:
    """Return whether a run's folder has whole histograms, and their scores are risks."""
    try:
        with ZipFile(folder / HISTOGRAMS) as stored:
            return f"{_ARE_RISKS}.npy" in stored.namelist() and stored.testzip() is None
    except (OSError, BadZipFile, zlib.error):
        return False


def held_out_scores(evidence: ScoreEvidence, summary: Summary) -> HeldOutScores:
    """Return what a run's model keeps of its evidence."""
    if scores_own_models(summary):
        return HeldOutScores.of(evidence, "personal models", evidence.scores_are_risks)
    scored_by: ScoredBy = "folds" if summary.get("folds") else "saved model"
    held_out = HeldOutScores.of(evidence, scored_by, evidence.scores_are_risks)
    cases, others = np.array([[curve.cases, curve.others] for curve in held_out.curves]).T
    multi_label = summary.get("multi_label", False)
    mix = mix_of(cases, others, multi_label)
    if evidence.scores_are_risks and summary["class_mix"] is not None:
        mix = scored_mix(np.array(list(summary["class_mix"].values())), cases, others, multi_label)
    by_class = {} if summary["final"] is None else summary["final"]["per_class"]
    additions = {
        "calibration": Calibration.fit(evidence.risks, mix),
        "recalls": tuple(scores["recall"] for scores in by_class.values()),
    }
    return held_out.model_copy(update=additions)


def _read(path: Path, classes: int) -> ScoreEvidence:
    try:
        with np.load(path) as stored:
            scores, risks = (_histograms(stored, name, classes) for name in ("scores", "risks"))
            bundled = None
            if "bundled_scores" in stored:
                bundled = BundledCounts(*(stored[f"bundled_{name}"] for name in _BUNDLED))
            by_subgroup = {}
            for position, column in enumerate(stored.get(_SUBGROUP_COLUMNS, ())):
                name = f"subgroups_{position}"
                by_subgroup[str(column)] = _histograms(stored, name, int(stored[f"{name}_classes"]))
            pairs = stored.get(_SITE_PAIRS)
            return ScoreEvidence(scores, risks, bundled, _ARE_RISKS in stored, pairs, by_subgroup)
    except (ValueError, KeyError, EOFError, BadZipFile, zlib.error) as error:
        raise FedtailError(f"{path} is damaged: {error}") from None


def _histograms(stored: Mapping[str, Array], name: str, classes: int) -> ScoreHistograms:
    bins = int(stored[f"{name}_bins"])
    return ScoreHistograms(classes, bins, stored[f"{name}_cells"], stored[f"{name}_counts"])


def _from_predictions(path: Path, summary: Summary) -> ScoreEvidence:
    """Count the evidence from `predictions.csv`, for a folder that has no histograms."""
    target = Target(summary["classes"])
    labels, probabilities = read_predictions(path, target.classes)
    mix_ratio = np.ones(len(target))
    if summary["class_mix"] is not None:
        mix_ratio = shares_of(target.counts(labels)) / list(summary["class_mix"].values())
    bins = min(_RECOUNTED_BINS_IN_ALL // len(target), _RECOUNTED_SCORE_BINS)
    scores = ScoreHistograms.of(target, labels, probabilities, bins)
    risks = ScoreHistograms.of(target, labels, probabilities, _RECOUNTED_RISK_BINS, mix_ratio)
    return ScoreEvidence(scores, risks, scores_are_risks=summary["states_risks"])
