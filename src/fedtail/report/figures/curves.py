"""Test scores over the rounds, and against the bytes sent."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from fedtail.analysis.run_facts import has_rounds, has_two_classes, is_multi_label
from fedtail.analysis.stored_runs import BYTES, Curve, read_curves
from fedtail.report.figures.drawing import (
    GUIDE,
    Picture,
    Series,
    Style,
    legend,
    panels,
    percent_axis,
    shortened,
)
from fedtail.report.tables.run_tables import headline_titles
from fedtail.report.tables.table import TITLES, byte_unit, count
from fedtail.scoring.scores import Headline

#: Past this ratio between two runs' traffic, a linear axis hides the cheaper one's curve.
_WIDEST_LINEAR_RATIO = 20
_MOST_COLUMNS = 4


def curves(lines: Sequence[Series]) -> Picture | None:
    """Return three scores over the rounds, or None if no round has been scored."""
    scores: tuple[Headline, ...] = ("many", "few", "balanced")
    figure, axes = panels(len(scores), 3.0, sharex=True)
    handles = {}
    for series in lines:
        seeds = _read_seeds(series)
        for axis, score in zip(axes, scores, strict=True):
            line = _draw_over_rounds(axis, series, seeds, score, series.style)
            if line is not None:
                handles[f"{series.name} ({count(len(seeds), 'seed')})"] = line
    if not handles:
        return None
    for axis, score in zip(axes, scores, strict=True):
        axis.set(title=_titles(lines)[score], xlabel="Round")
        _scale_axes(axis)
    axes[0].set_ylabel(_score_label(lines))
    legend(figure, handles)
    caption = "Test scores over the rounds. Each panel has its own scale."
    return Picture("curves", figure, _with_note_on_bands(caption, lines))


def each_against(pairs: Sequence[tuple[Series, Series]], score: str) -> Picture:
    """Return a panel for each method, over a grey line for the one that it is compared with."""
    columns = min(len(pairs), _MOST_COLUMNS)
    figure, axes = panels(columns, 2.1, math.ceil(len(pairs) / columns), sharex=True)
    letters = 96 // columns
    for axis, (series, other) in zip(axes, pairs, strict=False):
        _draw_over_rounds(axis, other, _read_seeds(other), score, Style(GUIDE))
        _draw_over_rounds(axis, series, _read_seeds(series), score, series.style)
        title = f"{shortened(series.name, letters)}\nagainst {shortened(other.name, letters - 8)}"
        axis.set_title(title, fontsize=9)
        _scale_axes(axis)
    for unused in range(len(pairs), len(axes)):
        axes[unused].remove()
        axes[unused - columns].tick_params(labelbottom=True)
    figure.supxlabel("Round", fontsize=10)
    figure.supylabel(f"{TITLES[score]} (%)", fontsize=10)
    caption = (
        f"{TITLES[score]} over the rounds for each method, on its own scale. The grey line is the "
        "same method without its intervention, or else the baseline."
    )
    methods = [series for series, _ in pairs]
    return Picture("each-method", figure, _with_note_on_bands(caption, methods))


def traffic(lines: Sequence[Series]) -> Picture | None:
    """Return two scores against the bytes sent, or None if nothing was sent."""
    totals = [run.bytes_both_ways for series in lines for run in series.finished]
    sent = [total for total in totals if total]
    if not sent:
        return None
    unit, bytes_per_unit = byte_unit(max(sent))
    scores: tuple[Headline, ...] = ("few", "balanced")
    figure, axes = panels(len(scores), 3.0, sharex=True)
    handles = {}
    for series in lines:
        seeds = _read_seeds(series)
        for axis, score in zip(axes, scores, strict=True):
            line = _draw(axis, seeds, score, series.style, bytes_per_unit)
            if line is not None:
                handles[series.name] = line
    for axis, score in zip(axes, scores, strict=True):
        axis.set(title=_titles(lines)[score], xlabel=f"Sent so far, both ways ({unit})")
        percent_axis(axis)
        if max(sent) > _WIDEST_LINEAR_RATIO * min(sent):
            # Linear up to the cheapest run's total, so that zero has a place, and then logarithmic.
            least, most = min(sent) / bytes_per_unit, max(sent) / bytes_per_unit
            axis.set_xscale("symlog", linthresh=least)
            axis.set_xlim(-0.1 * least, 1.5 * most)
            axis.xaxis.set_major_formatter("{x:g}")
    axes[0].set_ylabel(_score_label(lines))
    legend(figure, handles)
    caption = (
        "Scores against traffic, which counts the real payloads of models and reports, and of the "
        "queries that some methods need on scored rounds. A line that ends further left cost less."
    )
    return Picture("traffic", figure, caption)


def _read_seeds(series: Series) -> list[dict[str, Curve]]:
    return [read_curves(folder) for folder in series.folders]


def _with_note_on_bands(caption: str, lines: Iterable[Series]) -> str:
    """Return the caption, with what the bands mean if any line has several seeds."""
    if any(len(series.folders) > 1 for series in lines):
        return f"{caption} Lines are means over seeds, and bands span the seeds."
    return caption


def _draw_over_rounds(
    axis: Axes, series: Series, seeds: Sequence[dict[str, Curve]], score: str, style: Style
) -> Line2D | None:
    """Draw a method's curve, or a level line if it has no rounds, and return its handle."""
    if all(map(has_rounds, series.summaries)):
        return _draw(axis, seeds, score, style)
    levels = [100 * level for seed in seeds for level in seed[score].values()]
    if not levels:
        return None
    axis.axhspan(min(levels), max(levels), color=style.colour, alpha=0.12, linewidth=0)
    return axis.axhline(float(np.mean(levels)), **style.line)


def _draw(
    axis: Axes,
    seeds: Sequence[dict[str, Curve]],
    score: str,
    style: Style,
    bytes_per_unit: float | None = None,
) -> Line2D | None:
    """Draw a mean over seeds in its band, and return its handle, or None if no seed has the score.

    It goes against the rounds, or against the bytes sent if their unit is given.
    """
    scored = [seed for seed in seeds if seed[score]]
    if not scored:
        return None
    rounds = sorted(set.intersection(*(set(seed[score]) for seed in scored)))
    values = np.array([[seed[score][number] for number in rounds] for seed in scored])
    look: dict[str, Any]
    if bytes_per_unit is None:
        across = np.array(rounds)
        look = style.line | {"marker": style.marker if len(rounds) < 3 else None}
    else:
        sent = np.array([[seed[BYTES][number] for number in rounds] for seed in scored])
        across = sent.mean(axis=0) / bytes_per_unit
        look = style.line | {"marker": style.marker, "markevery": [-1]}
    (line,) = axis.plot(across, 100 * values.mean(axis=0), **look)
    lows = 100 * values.min(axis=0)
    highs = 100 * values.max(axis=0)
    axis.fill_between(across, lows, highs, color=style.colour, alpha=0.12, linewidth=0)
    return line


def _scale_axes(axis: Axes) -> None:
    """Set whole rounds across and percent upwards."""
    axis.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    percent_axis(axis)


def _titles(lines: Sequence[Series]) -> dict[Headline, str]:
    return headline_titles(lines[0].summaries[0]["partition"]["groups"])


def _score_label(lines: Sequence[Series]) -> str:
    if has_two_classes(lines[0].summaries[0]["partition"]):
        return "On test data (%)"
    if is_multi_label(lines[0].summaries[0]["partition"]):
        return "Balanced accuracy (%)"
    return "Mean recall on test data (%)"
