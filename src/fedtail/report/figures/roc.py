"""ROC curves of final models, by group of classes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedtail.data.dataset import Array
from fedtail.report.figures.drawing import GUIDE, Picture, Series, legend, panels
from fedtail.report.tables.table import TITLES
from fedtail.store.predictions import read_predictions
from fedtail.store.run_folder import PREDICTIONS

_FALSE_ALARMS = np.linspace(0, 1, 101) ** 2
_RAREST = "rarest"


def roc(lines: Sequence[Series]) -> Picture | None:
    found = {series.name: _by_group(series) for series in lines}
    shown = list(dict.fromkeys(group for own in found.values() for group in own))
    if not shown:
        return None
    figure, axes = panels(len(shown), 2.9, sharex=True, sharey=True)
    handles = {}
    for axis, group in zip(axes, shown, strict=True):
        for series in lines:
            if own := found[series.name].get(group):
                mean = 100 * np.mean(own, axis=0)
                (handles[series.name],) = axis.plot(100 * _FALSE_ALARMS, mean, **series.style.line)
        axis.plot([0, 100], [0, 100], color=GUIDE, linewidth=1, zorder=0)
        axis.set(title=TITLES.get(group, "The rarest class"), xlabel="False alarms (%)")
    axes[0].set_ylabel("Recall (%)")
    legend(figure, handles)
    caption = "ROC curves of the final model: each class against the rest, averaged in its group."
    return Picture("roc", figure, caption)


def _by_group(series: Series) -> dict[str, list[Array]]:
    """The curves of each group's classes, from the seeds that kept their predictions."""
    found: dict[str, list[Array]] = {}
    for folder, summary in zip(series.folders, series.summaries, strict=True):
        if (folder / PREDICTIONS).is_file():
            curves, groups = class_rocs(folder, summary["classes"]), summary["partition"]["groups"]
            rarest = groups["few"][-1:] if len(groups["few"]) > 1 else []
            for group, members in (groups | {_RAREST: rarest}).items():
                for name in filter(curves.__contains__, members):
                    found.setdefault(group, []).append(curves[name])
    return found


def class_rocs(folder: Path, classes: Sequence[str]) -> dict[str, Array]:
    """Each class's best recall at each rate of false alarms, from a run's test predictions."""
    labels, probabilities = read_predictions(folder / PREDICTIONS, classes)
    found = {}
    for label, (name, values) in enumerate(zip(classes, probabilities.T, strict=True)):
        positive = labels == label
        if positive.any() and not positive.all():
            negatives = np.append(np.sort(values[~positive])[::-1], -np.inf)
            limits = negatives[(_FALSE_ALARMS * (len(negatives) - 1) + 1e-9).astype(int)]
            found[name] = (values[positive] > limits[:, None]).mean(axis=1)
    return found
