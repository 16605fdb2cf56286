"""ROC curves of final models, by group of classes."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedtail.analysis.run_facts import has_two_classes, ranked_classes
from fedtail.data.dataset import Array
from fedtail.report.figures.drawing import (
    Picture,
    Series,
    diagonal,
    legend,
    panels,
    shortened,
    square_panels,
)
from fedtail.report.tables.risk_tables import score_cell
from fedtail.report.tables.table import TITLES
from fedtail.scoring.histograms import ScoreHistograms

#: Curves are averaged at these rates, which lie closest where a curve is steepest.
_FALSE_ALARMS = np.linspace(0, 1, 101) ** 2
#: A rate that only rounding puts above one of those counts as reaching it.
_ROUNDING = 1e-12
_RAREST = "rarest"
_PANEL_TITLES = TITLES | {_RAREST: "Rarest class"}


def roc(lines: Sequence[Series]) -> Picture | None:
    """Return a panel for each group of classes, or None if no run has score histograms."""
    curves = {series.name: _curves_by_group(series) for series in lines}
    groups = list(dict.fromkeys(group for by_group in curves.values() for group in by_group))
    if not groups:
        return None
    partition = lines[0].summaries[0]["partition"]
    titles, across, up = _PANEL_TITLES, "False alarms (%)", "Recall (%)"
    caption = "ROC curves of the final model: each class against the rest, averaged in its group."
    if has_two_classes(partition) and "few" in groups:
        groups, across, up = ["few"], "100 − specificity (%)", "Sensitivity (%)"
        titles = {"few": partition["groups"]["few"][0]}
        caption = "The ROC curve: sensitivity and specificity at every threshold on the risk."
    figure, axes = _panels([titles[group] for group in groups], across, up, len(lines))
    handles = {}
    for axis, group in zip(axes, groups, strict=True):
        for series in lines:
            if group in curves[series.name]:
                mean = 100 * np.mean(curves[series.name][group], axis=0)
                (handles[series.name],) = axis.plot(100 * _FALSE_ALARMS, mean, **series.style.line)
        diagonal(axis)
        axis.set(xlim=(-2, 100), ylim=(0, 102))
    if has_two_classes(partition) and len(lines) == len(lines[0].summaries) == 1:
        (run,) = lines[0].finished
        area = score_cell(run.per_class[ranked_classes(partition)[-1]], "auroc", 3)
        axes[0].text(100, 4, f"AUROC {area}", ha="right", fontsize=9)
    legend(figure, handles)
    return Picture("roc", figure, caption)


def _panels(titles: Sequence[str], across: str, up: str, methods: int) -> tuple[Figure, list[Axes]]:
    """Return a row of square panels. Several methods need a layout that makes room for a legend."""
    if methods == 1:
        return square_panels(titles, across, up, most_columns=len(titles))
    figure, axes = panels(len(titles), 2.9 if len(titles) > 1 else 3.7, sharex=True, sharey=True)
    for axis, title in zip(axes, titles, strict=True):
        axis.set(title=shortened(title, 40), xlabel=across, box_aspect=1)
    axes[0].set_ylabel(up)
    return figure, axes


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
