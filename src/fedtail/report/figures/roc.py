"""ROC curves of final models, by group of classes."""

from collections.abc import Sequence

import numpy as np

from fedtail.analysis.run_facts import has_two_classes
from fedtail.data.dataset import Array
from fedtail.report.figures.drawing import Picture, Series, diagonal, legend, panels, shortened
from fedtail.report.tables.table import TITLES
from fedtail.scoring.histograms import ScoreHistograms

#: Curves are averaged at these rates, which lie closest where a curve is steepest.
_FALSE_ALARMS = np.linspace(0, 1, 101) ** 2
#: A rate that only rounding puts above one of those counts as reaching it.
_ROUNDING = 1e-12
_RAREST = "rarest"
_PANEL_TITLES = TITLES | {_RAREST: "The rarest class"}


def roc(lines: Sequence[Series]) -> Picture | None:
    """Return a panel for each group of classes, or None if no run has score histograms."""
    curves = {series.name: _curves_by_group(series) for series in lines}
    groups = list(dict.fromkeys(group for by_group in curves.values() for group in by_group))
    if not groups:
        return None
    partition = lines[0].summaries[0]["partition"]
    titles, recall = _PANEL_TITLES, "Recall"
    caption = "ROC curves of the final model: each class against the rest, averaged in its group."
    if has_two_classes(partition) and "few" in groups:
        groups, recall = ["few"], "Sensitivity"
        titles = {"few": shortened(partition["groups"]["few"][0], 40)}
        caption = "The ROC curve of the final model. False alarms are 100 less the specificity."
    figure, axes = panels(len(groups), 2.9 if len(groups) > 1 else 3.7, sharex=True, sharey=True)
    handles = {}
    for axis, group in zip(axes, groups, strict=True):
        for series in lines:
            if group in curves[series.name]:
                mean = 100 * np.mean(curves[series.name][group], axis=0)
                (handles[series.name],) = axis.plot(100 * _FALSE_ALARMS, mean, **series.style.line)
        diagonal(axis)
        axis.set(title=titles[group], xlabel="False alarms (%)", box_aspect=1)
    axes[0].set_ylabel(f"{recall} (%)")
    legend(figure, handles)
    return Picture("roc", figure, caption)


def _curves_by_group(series: Series) -> dict[str, list[Array]]:
    """Return the curves of each group's classes, from the seeds that have score histograms."""
    by_group: dict[str, list[Array]] = {}
    for run in series.finished:
        if run.evidence is None:
            continue
        curves = _class_curves(run.evidence.scores, run.summary["classes"])
        groups = dict(run.summary["partition"]["groups"])
        if len(groups["few"]) > 1:
            groups[_RAREST] = groups["few"][-1:]
        for group, members in groups.items():
            for name in members:
                if name in curves:
                    by_group.setdefault(group, []).append(curves[name])
    return by_group


def _class_curves(histograms: ScoreHistograms, classes: Sequence[str]) -> dict[str, Array]:
    """Return the best recall at each rate of false alarms, for each class that has a curve."""
    curves = {}
    for label, name in enumerate(classes):
        histogram = histograms.of_class(label)
        if histogram.has_both:
            false_alarms, recalls = histogram.roc_curve()
            reached = np.searchsorted(false_alarms, _FALSE_ALARMS + _ROUNDING, side="right")
            curves[name] = recalls[reached - 1]
    return curves
