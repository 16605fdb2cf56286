"""Whether probabilities are right as risks, where classes are as common as in the training data."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedtail.data.dataset import Array
from fedtail.data.split.census import PartitionDescription
from fedtail.report.figures.drawing import ACCENT, INK, Picture, Style, diagonal, legend, panels
from fedtail.scoring.class_mix import shares_of
from fedtail.scoring.histograms import AS_SAVED, AT_TRAINING_MIX, FEW_CLASSES, PREDICTED_CLASS
from fedtail.store.evidence_file import read_evidence
from fedtail.store.summary import Summary

#: A bin with fewer predictions is too noisy to draw.
_LEAST_PREDICTIONS = 10
_PANELS = {PREDICTED_CLASS: "The predicted class", FEW_CLASSES: "Each of the Few classes"}
_VERSIONS = {
    AS_SAVED: ("As saved", Style(ACCENT, marker="o")),
    AT_TRAINING_MIX: ("With --class-mix training", Style(INK, marker="s")),
}


@dataclass(frozen=True)
class Reliability:
    """The mean stated and observed chance in each bin that has enough predictions."""

    stated: Array
    observed: Array
    #: The weighted mean distance between the two, over all bins.
    gap: float


def reliability(sums: Array, class_weights: Array) -> Reliability:
    """Return one panel's points, from its calibration sums as (sum, true class, bin)."""
    predictions = sums[0].sum(axis=0)
    weight, stated, came_true = class_weights @ sums
    drawn = (predictions >= _LEAST_PREDICTIONS) & (weight > 0)
    gap = float(np.abs(stated - came_true).sum() / weight.sum())
    return Reliability(stated[drawn] / weight[drawn], came_true[drawn] / weight[drawn], gap)


def calibration(folder: Path, summary: Summary) -> Picture | None:
    """Return stated against observed chances, or None for a run without calibration sums."""
    evidence = read_evidence(folder, summary)
    if evidence is None or evidence.calibration is None:
        return None
    sums = evidence.calibration
    class_weights = _weights_to_training_mix(sums, summary["partition"])

    figure, axes = panels(len(_PANELS), 3.6, sharex=True, sharey=True)
    handles = {}
    gaps = {}
    for axis, (panel, title) in zip(axes, _PANELS.items(), strict=True):
        for version, (name, style) in _VERSIONS.items():
            points = reliability(sums[version, panel], class_weights)
            (handles[name],) = axis.plot(100 * points.stated, 100 * points.observed, **style.point)
            if panel == PREDICTED_CLASS:
                gaps[version] = 100 * points.gap
        diagonal(axis)
        axis.set(title=title, xlabel="Stated probability (%)")
    axes[0].set_ylabel("How often it was true (%)")
    legend(figure, handles)
    caption = (
        "Calibration at the training data's prevalence. Points under the diagonal overstate the "
        f"chance. For the predicted class, the mean gap is {gaps[AS_SAVED]:.1f} points as saved "
        f"and {gaps[AT_TRAINING_MIX]:.1f} when retargeted."
    )
    return Picture("calibration", figure, caption)


def _weights_to_training_mix(sums: Array, partition: PartitionDescription) -> Array:
    """Return the weight of one test sample of each class, since the test set may be balanced."""
    training_mix = shares_of(np.sum(list(partition["counts"].values()), axis=0))
    # Each test sample has exactly one predicted class.
    predictions, _, _ = sums[AS_SAVED, PREDICTED_CLASS]
    test_samples = predictions.sum(axis=1)
    weights: Array = training_mix / test_samples.clip(1)
    return weights
