"""Methods side by side: their paired gains, and what the tail costs the head."""

from collections.abc import Mapping, Sequence

from fedtail.analysis.standings import Row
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


def gains(
    key: str, pairs: Sequence[tuple[Row, Row]], styles: Mapping[str, Style], against: str
) -> Picture:
    """Each row's difference from its partner, with the interval."""
    shown = ("few", "many", "balanced")
    figure, axes = panels(len(shown), 1.1 + 0.27 * len(pairs), sharex=True, sharey=True)
    for axis, score in zip(axes, shown, strict=True):
        for place, (row, other) in enumerate(pairs):
            if gain := row.above(other, "settled", score):
                margin, look = 100 * (gain.margin or 0), styles[row.name].point
                axis.errorbar(100 * gain.mean, place, xerr=margin, **look)
        axis.axvline(0, color=GUIDE, zorder=0)
        axis.set(title=TITLES[score], xlabel="Points")
        axis.grid(axis="y")
    axes[0].set_yticks(range(len(pairs)), [shortened(row.name, 36) for row, _ in pairs], fontsize=9)
    axes[0].set_ylim(len(pairs) - 0.4, -0.6)
    caption = (
        f"Points above {against}, paired by seed. Bars are 95% intervals, which need two seeds or "
        "more. A bar that crosses zero may be noise."
    )
    return Picture(key, figure, caption)


def trade_off(rows: Sequence[Row], styles: Mapping[str, Style]) -> Picture | None:
    figure, (axis,) = panels(1, 4.0)
    handles, means = {}, []
    for row in rows:
        head, tail = (row.by_seed("settled", key) for key in ("many", "few"))
        if seeds := [(100 * head[seed], 100 * tail[seed]) for seed in head if seed in tail]:
            across, up = zip(*seeds, strict=True)
            look = styles[row.name].point
            look.update(linestyle="none", clip_on=False)
            axis.plot(across, up, markersize=4, alpha=0.3, markeredgewidth=0, **look)
            means.append((sum(across) / len(seeds), sum(up) / len(seeds)))
            (handles[row.name],) = axis.plot(*means[-1], markersize=9, markeredgecolor="w", **look)
    if len(means) < 2:
        return None
    front = [own for own in means if not any(x > own[0] and y > own[1] for x, y in means)]
    axis.plot(*zip(*sorted(front), strict=True), color=GUIDE, linewidth=1, zorder=0)
    axis.set(
        xlabel="Many: mean recall of the common classes (%)", ylabel="Few: the rare classes (%)"
    )
    percent_axis(axis)
    axis.set_xlim(percent_range(*axis.get_xlim()))
    legend(figure, handles)
    caption = (
        "Head against tail, where up and right are better. Large marks are means and small ones "
        "seeds. The line joins the methods that no other beats on both."
    )
    return Picture("trade-off", figure, caption)
