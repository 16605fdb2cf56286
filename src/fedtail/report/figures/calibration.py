"""Whether probabilities are right as risks, where classes are as common as in the training data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedtail.data.dataset import Array
from fedtail.report.figures.drawing import ACCENT, GUIDE, INK, Picture, legend, panels
from fedtail.scoring.class_mix import shares_of
from fedtail.store.predictions import read_predictions
from fedtail.store.run_folder import PREDICTIONS

_EDGES = np.array([0.02, 0.1, 0.25, 0.5, 0.75, 0.9])
#: A bin with fewer predictions is too noisy to draw.
_LEAST = 10


def reliability(stated: Array, happened: Array, weights: Array) -> tuple[Array, Array, float]:
    """The mean stated and observed chance in each bin, and the weighted mean gap between them."""
    bins = np.searchsorted(_EDGES, stated, side="right")
    total, said, seen = (np.bincount(bins, weights * own) for own in (1, stated, happened))
    drawn = (np.bincount(bins) >= _LEAST) & (total > 0)
    gap = float(np.abs(said - seen).sum() / total.sum())
    return said[drawn] / total[drawn], seen[drawn] / total[drawn], gap


def calibration(folder: Path, summary: Mapping[str, Any]) -> Picture | None:
    if not (summary["class_mix"] and (folder / PREDICTIONS).is_file()):
        return None
    classes, partition = summary["classes"], summary["partition"]
    labels, served = read_predictions(folder / PREDICTIONS, classes)
    real = shares_of(np.sum(list(partition["counts"].values()), axis=0))
    # The test set may be balanced, so its samples are weighted to the real mix.
    weights = (real / np.bincount(labels, minlength=len(classes)).clip(1))[labels]
    moved = served * real / np.array(list(summary["class_mix"].values()))
    versions = {
        "As saved": served,
        "With --class-mix training": moved / moved.sum(1, keepdims=True),
    }
    few = np.array([classes.index(name) for name in partition["groups"]["few"]])

    figure, axes = panels(2, 3.6, sharex=True, sharey=True)
    handles, gaps = {}, []
    looks = zip(versions.items(), (ACCENT, INK), "os", strict=True)
    for (name, probabilities), colour, marker in looks:
        top = reliability(probabilities.max(1), probabilities.argmax(1) == labels, weights)
        rare = reliability(
            probabilities[:, few].ravel(),
            (labels[:, None] == few).ravel(),
            weights.repeat(len(few)),
        )
        for axis, (said, seen, _) in zip(axes, (top, rare), strict=True):
            (handles[name],) = axis.plot(100 * said, 100 * seen, marker=marker, color=colour)
        gaps.append(f"{100 * top[2]:.1f}")
    for axis, title in zip(axes, ("The predicted class", "Each of the Few classes"), strict=True):
        axis.plot([0, 100], [0, 100], color=GUIDE, linewidth=1, zorder=0)
        axis.set(title=title, xlabel="Stated probability (%)")
    axes[0].set_ylabel("How often it was true (%)")
    legend(figure, handles)
    return Picture(
        "calibration",
        figure,
        "Calibration at the training data's prevalence. Points under the diagonal overstate the "
        f"chance. For the predicted class, the mean gap is {gaps[0]} points as saved and {gaps[1]} "
        "when retargeted.",
    )
