"""Methods side by side: their paired gains, and what the tail costs the head."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedtail.analysis.run_facts import headline_name
from fedtail.analysis.standings import MethodRow, RowPair
from fedtail.report.figures.drawing import (
    GUIDE,
    Picture,
    Style,
    legend,
    panels,
    percent_axis,
    percent_range,
    shortened,
)
from fedtail.report.tables.table import TITLES

#: Many and Few, in percent.
_HeadAndTail = tuple[float, float]


def gains(key: str, pairs: Sequence[RowPair], styles: Mapping[str, Style], against: str) -> Picture:
    """Return each row's difference from its partner, with the interval."""
    scores = ("few", "many", "balanced")
    figure, axes = panels(len(scores), 1.1 + 0.27 * len(pairs), sharex=True, sharey=True)
    for axis, score in zip(axes, scores, strict=True):
        for place, (row, other) in enumerate(pairs):
            gain = row.above(other, "settled", score)
            if gain is not None:
                margin = 100 * (gain.margin or 0)
                axis.errorbar(100 * gain.mean, place, xerr=margin, **styles[row.name].point)
        axis.axvline(0, color=GUIDE, zorder=0)
        axis.set(title=TITLES[score], xlabel="Points")
        axis.grid(axis="y")
    axes[0].set_yticks(range(len(pairs)), [shortened(row.name, 36) for row, _ in pairs], fontsize=9)
    axes[0].set_ylim(len(pairs) - 0.4, -0.6)
    caption = (
        f"Points above {against}, paired by seed and by any folds. Bars are 95% intervals, which "
        "need folds or a second seed. A bar that crosses zero may be noise."
    )
    return Picture(key, figure, caption)


def trade_off(rows: Sequence[MethodRow], styles: Mapping[str, Style]) -> Picture | None:
    """Return Many against Few, or None unless two methods have both."""
    figure, (axis,) = panels(1, 4.0)
    handles = {}
    means = []
    for row in rows:
        seeds = _head_and_tail(row)
        if not seeds:
            continue
        heads, tails = zip(*seeds, strict=True)
        mean = (sum(heads) / len(seeds), sum(tails) / len(seeds))
        means.append(mean)
        look: dict[str, Any] = styles[row.name].point | {"linestyle": "none", "clip_on": False}
        axis.plot(heads, tails, markersize=4, alpha=0.3, markeredgewidth=0, **look)
        (handles[row.name],) = axis.plot(*mean, markersize=9, markeredgecolor="w", **look)
    if len(means) < 2:
        return None
    front_heads, front_tails = zip(*_unbeaten(means), strict=True)
    axis.plot(front_heads, front_tails, color=GUIDE, linewidth=1, zorder=0)
    measure = headline_name(rows[0].finished[0].summary["partition"])
    axis.set_xlabel(f"Many: mean {measure} of the common classes (%)")
    axis.set_ylabel("Few: the rare classes (%)")
    percent_axis(axis)
    axis.set_xlim(percent_range(*axis.get_xlim()))
    legend(figure, handles)
    caption = (
        "Head against tail, where up and right are better. Large marks are means and small ones "
        "seeds. The line joins the methods that no other beats on both."
    )
    return Picture("trade-off", figure, caption)


def _head_and_tail(row: MethodRow) -> list[_HeadAndTail]:
    """Return the settled Many and Few of each seed that has both."""
    head = row.by_seed("settled", "many")
    tail = row.by_seed("settled", "few")
    return [(100 * head[seed], 100 * tail[seed]) for seed in head if seed in tail]


def _unbeaten(points: Sequence[_HeadAndTail]) -> list[_HeadAndTail]:
    """Return the points that no other beats on both scores, from left to right."""
    front = []
    for head, tail in points:
        if not any(other_head > head and other_tail > tail for other_head, other_tail in points):
            front.append((head, tail))
    return sorted(front)
