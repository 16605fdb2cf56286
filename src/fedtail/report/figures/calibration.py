"""Smooth calibration curves: whether predicted risks agree with what happened."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedtail.analysis.run_facts import FinishedRun
from fedtail.data.dataset import Array
from fedtail.report.figures.drawing import (
    ACCENT,
    INK,
    Picture,
    diagonal,
    legend_of_first_panel,
    round_up,
    square_panels,
)
from fedtail.report.figures.drawn_classes import DrawnClasses
from fedtail.report.tables.risk_tables import CALIBRATION_TITLES, score_cell
from fedtail.scoring.calibration.curve import CalibrationCurve, calibration_curve
from fedtail.scoring.class_risks import ClassRisks
from fedtail.scoring.histograms import ClassHistogram, ScoreHistograms
from fedtail.scoring.scores import RiskScores

_POINTS = 50
#: The log-odds of a risk of 0 or 1 are infinite, so a curve stays between these.
_RISK_LIMITS = (1e-9, 1 - 1e-6)


def calibration(drawn: DrawnClasses) -> Picture | None:
    """Return observed against predicted risks, or None if no class has enough cases."""
    if not drawn.risks:
        return None
    figure = _figure(drawn.risks, drawn.moved_risks)
    if len(drawn.risks) == 1:
        _write_scores(figure.axes[0], *drawn.scores.values())
    caption = (
        "Calibration: the observed against the predicted risk, as a restricted cubic spline with "
        "its 95% confidence band. On the grey diagonal the two agree, and below it the risk is "
        "overstated. The curve leaves out the most extreme risks."
    )
    return Picture("calibration", figure, caption + drawn.note)


def pooled_calibration(run: FinishedRun) -> Picture | None:
    """Return the calibration of all classes' risks together, and of the Few classes' risks."""
    classes, few = run.summary["classes"], run.summary["partition"]["groups"]["few"]
    if run.evidence is None or len(classes) < 3:
        return None
    pools = {"All classes": list(range(len(classes)))}
    if len(few) > 1:
        pools["The Few classes"] = [classes.index(name) for name in few]
    stated = {title: _pooled(run.evidence.stated, labels) for title, labels in pools.items()}
    stated = {title: risks for title, risks in stated.items() if risks.has_enough}
    if not stated:
        return None
    moved = {}
    if run.has_other_test_mix:
        moved = {title: _pooled(run.evidence.risks, pools[title]) for title in stated}
    caption = "Calibration of several classes' risks together. The band takes them as independent."
    return Picture("calibration-pooled", _figure(stated, moved), caption)


def _figure(stated: Mapping[str, ClassRisks], moved: Mapping[str, ClassRisks]) -> Figure:
    """Return a panel for each title, with a second curve for any risks at the test prevalence."""
    across, up = "Predicted risk (%)", "Observed risk (%)"
    figure, axes = square_panels(list(stated), across, up, has_legend=bool(moved))
    for axis, (title, risks) in zip(axes, stated.items(), strict=True):
        predicted, (observed, low, high) = _curve_in_percent(risks)
        axis.plot(predicted, observed, color=INK, label="As predicted")
        axis.fill_between(predicted, low, high, color=INK, alpha=0.2, linewidth=0)
        if moved:
            predicted, curve = _curve_in_percent(moved[title])
            label = "At the test prevalence"
            axis.plot(predicted, curve.observed, color=ACCENT, linestyle="dashed", label=label)
        widest, highest = np.vstack([line.get_xydata() for line in axis.lines]).max(axis=0)
        top = round_up(max(widest, highest))
        # The axes are alike, unless that would squeeze the curve into a corner.
        axis.set(xlim=(0, top if top < 2 * widest else round_up(widest)), ylim=(0, top))
        diagonal(axis)
    if moved:
        legend_of_first_panel(figure)
    return figure


def _pooled(histograms: ScoreHistograms, labels: Sequence[int]) -> ClassRisks:
    """Return the risks of these classes as if they were of one."""
    counts = np.zeros((2, histograms.bins))
    for histogram in map(histograms.of_class, labels):
        counts[:, histogram.places] += histogram.counts
    places = np.flatnonzero(counts.any(axis=0))[::-1]
    return ClassRisks(ClassHistogram(places, histograms.bins, *counts[:, places]))


def _curve_in_percent(risks: ClassRisks) -> tuple[Array, CalibrationCurve]:
    """Return evenly spaced predicted risks, and the curve at those."""
    lowest, highest = np.clip(risks.shown_range(), *_RISK_LIMITS)
    predicted = np.linspace(lowest, highest, _POINTS)
    curve = calibration_curve(risks, predicted)
    return 100 * predicted, CalibrationCurve(*(100 * line for line in curve))


def _write_scores(axis: Axes, scores: RiskScores) -> None:
    """Write O/E, the slope and the intercept into the corner that the curve stays away from."""
    cells = {title: score_cell(scores, name) for name, title in CALIBRATION_TITLES.items()}
    text = "\n".join(f"{title} {cell}" for title, cell in cells.items() if cell.main is not None)
    observed = np.asarray(axis.lines[0].get_ydata())
    if np.median(observed) > 0.6 * axis.get_ylim()[1]:
        axis.text(1, 0.03, text, transform=axis.transAxes, ha="right", va="bottom", fontsize=9)
    else:
        axis.text(0.04, 1, text, transform=axis.transAxes, ha="left", va="top", fontsize=9)
