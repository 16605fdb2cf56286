"""Test scores over the rounds, and against the bytes sent."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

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
from fedtail.report.tables.table import TITLES, byte_unit, count

_RECALL = "Mean recall on test data (%)"
_BANDS = " Lines are means over seeds, and bands span the seeds."
_COLUMNS = 4


def curves(lines: Sequence[Series]) -> Picture | None:
    shown = ("many", "few", "balanced")
    figure, axes = panels(len(shown), 3.0, sharex=True)
    handles = {}
    for series in lines:
        records = _records(series)
        for axis, key in zip(axes, shown, strict=True):
            if line := _draw(axis, records, key, series.style):
                handles[f"{series.name} ({count(len(records), 'seed')})"] = line
    if not handles:
        return None
    for axis, key in zip(axes, shown, strict=True):
        axis.set(title=TITLES[key], xlabel="Round")
        _finish(axis)
    axes[0].set_ylabel(_RECALL)
    legend(figure, handles)
    caption = f"Test scores over the rounds. Each panel has its own scale.{_bands(lines)}"
    return Picture("curves", figure, caption)


def each_against(pairs: Sequence[tuple[Series, Series]], key: str) -> Picture:
    """A panel for each method, over a grey line for the one that it is compared with."""
    columns = min(len(pairs), _COLUMNS)
    figure, axes = panels(columns, 2.1, -(-len(pairs) // columns), sharex=True)
    for axis, (series, reference) in zip(axes, pairs, strict=False):
        _draw(axis, _records(reference), key, Style(GUIDE))
        _draw(axis, _records(series), key, series.style)
        most = 96 // columns
        names = f"{shortened(series.name, most)}\nagainst {shortened(reference.name, most - 8)}"
        axis.set_title(names, fontsize=9)
        _finish(axis)
    for index in range(len(pairs), len(axes)):
        axes[index].remove()
        axes[index - columns].tick_params(labelbottom=True)
    figure.supxlabel("Round", fontsize=10)
    figure.supylabel(f"{TITLES[key]} (%)", fontsize=10)
    bands = _bands([own for own, _ in pairs])
    caption = (
        f"{TITLES[key]} over the rounds for each method, on its own scale. The grey line is the "
        f"same method without its intervention, or else the baseline.{bands}"
    )
    return Picture("each-method", figure, caption)


def traffic(lines: Sequence[Series]) -> Picture | None:
    sent = [sum(summary["bytes"].values()) for series in lines for summary in series.summaries]
    if not max(sent):
        return None
    unit, scale = byte_unit(max(sent))
    shown, handles = ("few", "balanced"), {}
    figure, axes = panels(len(shown), 3.0, sharex=True)
    for series in lines:
        records = _records(series)
        for axis, key in zip(axes, shown, strict=True):
            if line := _draw(axis, records, key, series.style, scale):
                handles[series.name] = line
    for axis, key in zip(axes, shown, strict=True):
        axis.set(title=TITLES[key], xlabel=f"Sent so far, both ways ({unit})")
        percent_axis(axis)
    axes[0].set_ylabel(_RECALL)
    legend(figure, handles)
    caption = (
        "Scores against traffic, which counts the real payloads of models and reports, and of the "
        "queries that some heads need on scored rounds. A line that ends further left cost less."
    )
    return Picture("traffic", figure, caption)


def _records(series: Series) -> list[dict[str, Curve]]:
    return [read_curves(folder) for folder in series.folders]


def _bands(lines: Sequence[Series]) -> str:
    return _BANDS * any(len(series.folders) > 1 for series in lines)


def _draw(
    axis: Axes, records: Sequence[dict[str, Curve]], key: str, style: Style, unit: float = 0
) -> Line2D | None:
    """A mean over seeds and its band, against rounds, or against bytes if their unit is given."""
    seeds = [record for record in records if record[key]]
    if not seeds:
        return None
    rounds = sorted(set.intersection(*(set(seed[key]) for seed in seeds)))
    values, sent = (
        np.array([[seed[name][number] for number in rounds] for seed in seeds])
        for name in (key, BYTES)
    )
    across = sent.mean(axis=0) / unit if unit else rounds
    ends = [-1] if unit else None
    marker = style.marker if unit or len(rounds) < 3 else None
    (line,) = axis.plot(across, 100 * values.mean(0), marker=marker, markevery=ends, **style.line)
    band = 100 * values.min(axis=0), 100 * values.max(axis=0)
    axis.fill_between(across, *band, color=style.colour, alpha=0.12, linewidth=0)
    return line


def _finish(axis: Axes) -> None:
    axis.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    percent_axis(axis)
