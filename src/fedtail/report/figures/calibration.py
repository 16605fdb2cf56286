"""Whether probabilities are right as risks, up to the highest ones."""

import numpy as np
from matplotlib.axes import Axes
from scipy.special import expit, logit

from fedtail.analysis.run_facts import FinishedRun, has_two_classes, ranked_classes
from fedtail.data.dataset import Array
from fedtail.data.limits import FEWEST_PATIENTS
from fedtail.report.figures.drawing import ACCENT, INK, Picture, diagonal, legend, panels, shortened
from fedtail.scoring.histograms import ClassHistogram
from fedtail.scoring.intervals import wilson
from fedtail.scoring.risks import fit_line, reliability

#: Where the ranges of risk meet.
_EDGES = np.array([0.01, 0.05, 0.15, 0.3, 0.5, 0.75])
_TICKS = [0, 1, 5, 15, 30, 50, 75, 100]


def calibration(run: FinishedRun) -> Picture | None:
    """Return stated against observed risks, or None for a run without histograms."""
    if run.evidence is None:
        return None
    label_of = {name: label for label, name in enumerate(run.summary["classes"])}
    shown = _panel_classes(run)
    figure, axes = panels(len(shown), 3.7, sharex=True, sharey=True)
    handles = {}
    for axis, (title, names) in zip(axes, shown.items(), strict=True):
        histograms = [run.evidence.risks.of_class(label_of[name]) for name in names]
        handles["Observed, with 95% intervals"] = _draw_ranges(axis, histograms)
        if len(names) == 1 and not run.summary["personal"]:
            slope, intercept = fit_line(histograms[0])
            stated = np.linspace(0.01, 0.999, 100) ** 2
            corrected = expit(slope * logit(stated) + intercept)
            (line,) = axis.plot(100 * stated, 100 * corrected, color=ACCENT, linestyle="dashed")
            handles["The curve that --calibrated corrects by"] = line
        diagonal(axis)
        _stretch_low_risks(axis)
        axis.set(title=shortened(title, 28), xlabel="Stated risk (%)", box_aspect=1)
    axes[0].set_ylabel("Share that were cases (%)")
    legend(figure, handles)
    caption = (
        "Risks on the test samples. Each point is a range of risk, with its cases and its "
        "predictions, of which it has at least five. Points under the diagonal overstate the risk. "
        "The intervals take samples to be independent, and the axes stretch low risks. Where the "
        "test samples' class mix is unlike that of training, the risks are first moved to it."
    )
    return Picture("calibration", figure, caption)


def _panel_classes(run: FinishedRun) -> dict[str, list[str]]:
    """Return each panel's title with the classes whose risks it pools."""
    ranked = ranked_classes(run.summary["partition"])
    if has_two_classes(run.summary["partition"]):
        return {ranked[-1]: ranked[-1:]}
    shown = {"All classes": ranked}
    few = run.summary["partition"]["groups"]["few"]
    if len(few) > 1:
        shown["The Few classes"] = few
    return shown | {f"The rarest: {ranked[-1]}": ranked[-1:]}


def _draw_ranges(axis: Axes, histograms: list[ClassHistogram]) -> object:
    """Draw a point for each range of risk, and return their mark."""
    samples, stated, cases = _without_small_ranges(reliability(histograms, _EDGES))
    across, up = 100 * stated / samples, 100 * cases / samples
    low, high = 100 * np.array(list(map(wilson, cases, samples))).T
    axis.vlines(across, low, high, color=INK, linewidth=1)
    (points,) = axis.plot(across, up, "o", color=INK)
    for x, y, found, total in zip(across, up, cases, samples, strict=True):
        is_right = x > 100 * _EDGES[-1]
        axis.annotate(
            f"{found:,.0f}/{total:,.0f}",
            (x, y),
            (-5 if is_right else 5, 0),
            textcoords="offset points",
            ha="right" if is_right else "left",
            va="center",
            fontsize=8,
            bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.7, "pad": 0.5},
        )
    return points


def _without_small_ranges(sums: Array) -> Array:
    """Join each range of under five predictions to the next lower one, so as to show no patient."""
    joined = []
    gathered = np.zeros(len(sums))
    for in_range in sums.T[::-1]:
        gathered = gathered + in_range
        if gathered[0] >= FEWEST_PATIENTS:
            joined.append(gathered)
            gathered = np.zeros(len(sums))
    lowest = gathered + (joined.pop() if joined else 0)
    return np.column_stack([lowest, *reversed(joined)])


def _stretch_low_risks(axis: Axes) -> None:
    functions = (lambda x: np.sign(x) * np.sqrt(np.abs(x)), lambda x: np.sign(x) * x**2)
    axis.set_xscale("function", functions=functions)
    axis.set_yscale("function", functions=functions)
    axis.set(xticks=_TICKS, yticks=_TICKS, xlim=(-0.15, 106), ylim=(-0.15, 106))
