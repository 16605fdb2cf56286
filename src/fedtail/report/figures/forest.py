"""Forest plots of the figures at each held-out site, and of what a new site can expect."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from fedtail.report.figures.drawing import ACCENT, GUIDE, INK, Picture, panels, shortened
from fedtail.report.tables.across_sites import class_key, judged_classes
from fedtail.scoring.across_sites import (
    FEWEST_TO_POOL,
    SITE_MEASURES,
    PooledScores,
    SiteMeasure,
    SiteScores,
)
from fedtail.store.summary import Summary

_TITLES: dict[SiteMeasure, str] = {
    "auroc": "AUROC",
    "observed_over_expected": "Observed / expected",
    "slope": "Calibration slope",
}
#: The value of a model that is no better than chance, or whose risks are right.
_GUIDES: dict[SiteMeasure, float] = {"auroc": 0.5, "observed_over_expected": 1.0, "slope": 1.0}
#: No axis goes beyond these.
_LIMITS: dict[SiteMeasure, tuple[float, float]] = {
    "auroc": (0.3, 1.0),
    "observed_over_expected": (0.09, 11.0),
    "slope": (-0.5, 2.5),
}
_RATIO_TICKS = ((0.1, 0.2, 0.5, 1, 2, 5, 10), (0.5, 0.7, 1, 1.4, 2), (0.8, 0.9, 1, 1.1, 1.25))
#: Past this many sites, a plot no longer fits a page, and shows those with the most cases.
_MOST_SITES = 40
_ROW_HEIGHT = 0.24
_POOLED_MARKS = (
    "A diamond is the pooled figure with its 95% interval, and a gold bar the 95% prediction "
    "interval for a new site. Observed / expected is on a log scale."
)
_CUT_INTERVALS = " An interval that reaches the edge goes on beyond the axis."


def forest(summary: Summary, name: str) -> Picture:
    """Return one class's figures at each site, with the pooled ones under them."""
    scores = {site: by_class[name] for site, by_class in summary["sites"].items()}
    largest = sorted(scores, key=lambda site: -scores[site]["cases"])[:_MOST_SITES]
    shown = {site: at_site for site, at_site in scores.items() if site in largest}
    labels = [f"{shortened(site, 22)} ({at_site['cases']:,})" for site, at_site in shown.items()]
    figure, axes = panels(3, 1.0 + _ROW_HEIGHT * (len(shown) + 2), sharey=True)
    for axis, measure in zip(axes, SITE_MEASURES, strict=True):
        pooled = summary["across_sites"][name].get(measure)
        ends = _draw_sites(axis, measure, list(shown.values()))
        if pooled is not None:
            _draw_pooled(axis, pooled, len(shown), len(shown) + 1)
            ends += [*pooled["interval"], *(pooled["prediction_interval"] or ())]
        axis.axhline(len(shown) - 0.5, color=GUIDE, linewidth=0.6)
        _set_scale(axis, measure, ends)
    _name_rows(axes[0], [*labels, "Pooled", "A new site"])
    figure.suptitle(f"{shortened(name, 60)}, by held-out site (cases)", x=0.01, ha="left")
    caption = (
        f"Forest plot for {name}. Each site was scored by a model that was fitted without it, and "
        f"lines are 95% intervals. {_POOLED_MARKS}"
    )
    if any(at_site["auroc"] is not None and not at_site["to_pool"] for at_site in shown.values()):
        caption += f" Hollow marks rest on under {FEWEST_TO_POOL} cases, and are not pooled."
    if any(map(_has_cut_interval, axes)):
        caption += _CUT_INTERVALS
    if any(line.get_marker() in ("<", ">") for axis in axes for line in axis.lines):
        caption += " An arrowhead stands for a figure beyond the axis."
    if len(shown) < len(scores):
        caption += f" Only the {len(shown)} sites with the most cases are drawn."
    return Picture(class_key("forest", summary, name), figure, caption)


def pooled_by_class(summary: Summary) -> Picture:
    """Return each class's pooled figures and prediction intervals."""
    names = judged_classes(summary)
    figure, axes = panels(3, 0.9 + 1.3 * _ROW_HEIGHT * len(names), sharey=True)
    for axis, measure in zip(axes, SITE_MEASURES, strict=True):
        ends = []
        for row, name in enumerate(names):
            by_measure = summary["across_sites"][name]
            if measure in by_measure:
                pooled = by_measure[measure]
                _draw_pooled(axis, pooled, row, row)
                ends += [*pooled["interval"], *(pooled["prediction_interval"] or ())]
        _set_scale(axis, measure, ends)
    _name_rows(axes[0], [shortened(name, 26) for name in names])
    caption = f"Each outcome, over the sites that were left out in turn. {_POOLED_MARKS}"
    if any(map(_has_cut_interval, axes)):
        caption += _CUT_INTERVALS
    return Picture("across-sites", figure, caption)


def _draw_sites(axis: Axes, measure: SiteMeasure, sites: Sequence[SiteScores]) -> list[float]:
    """Draw a row for each site, and return the ends of the intervals that are pooled."""
    ends = []
    for row, scores in enumerate(sites):
        value = scores[measure]
        if value is None:
            continue
        is_pooled = measure == "observed_over_expected" or measure in scores["to_pool"]
        interval = scores["intervals"][measure]
        axis.plot(interval, [row, row], color=INK if is_pooled else GUIDE, linewidth=1.1)
        place = float(np.clip(value, *_LIMITS[measure]))
        marker = "<" if value < place else ">" if value > place else "s"
        filling = INK if is_pooled else "white"
        axis.plot(place, row, marker, color=INK, markerfacecolor=filling, markersize=5)
        ends += interval if is_pooled else [value]
    return ends


def _draw_pooled(axis: Axes, pooled: PooledScores, row: int, new_site_row: int) -> None:
    if pooled["prediction_interval"] is not None:
        ends = pooled["prediction_interval"]
        axis.plot(ends, [new_site_row] * 2, color=ACCENT, linewidth=4, solid_capstyle="butt")
    (low, high), mean = pooled["interval"], pooled["estimate"]
    axis.fill([low, mean, high, mean], [row, row - 0.35, row, row + 0.35], color=INK, zorder=3)


def _set_scale(axis: Axes, measure: SiteMeasure, ends: Sequence[float]) -> None:
    """Fit the axis to these values, within the measure's limits, and draw its guide line."""
    guide = _GUIDES[measure]
    if measure != "auroc" or not ends:
        ends = [*ends, 0.9 * guide, 1.1 * guide]
    low, high = np.clip([min(ends), max(ends)], *_LIMITS[measure])
    axis.axvline(guide, color=GUIDE, linewidth=1, zorder=0)
    if measure == "observed_over_expected":
        axis.set_xscale("log")
        ticks = _RATIO_TICKS[0 if high / low > 5 else 1 if high / low > 1.8 else 2]
        axis.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axis.xaxis.set_minor_locator(NullLocator())
        axis.set_xlim(low / (high / low) ** 0.04, high * (high / low) ** 0.04)
    else:
        margin = max(0.04 * (high - low), 0.002)
        axis.set_xlim(low - margin, high + margin)
        axis.locator_params(axis="x", nbins=5)
    axis.set_xlabel(_TITLES[measure])
    axis.tick_params(axis="y", length=0)


def _has_cut_interval(axis: Axes) -> bool:
    """Return whether a line or a diamond goes beyond the axis. Guide lines do not count."""
    low, high = axis.get_xlim()
    lines = [line for line in axis.lines if line.get_transform() is axis.transData]
    places = [np.asarray(mark.get_path().vertices)[:, 0] for mark in lines]
    places += [np.asarray(diamond.get_path().vertices)[:, 0] for diamond in axis.patches]
    return any(across.min() < low or across.max() > high for across in places)


def _name_rows(axis: Axes, labels: Sequence[str]) -> None:
    axis.set_yticks(range(len(labels)), labels, fontsize=9)
    axis.set_ylim(len(labels) - 0.3, -0.7)
