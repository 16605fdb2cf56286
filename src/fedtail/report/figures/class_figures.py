"""Class by class: recall, its change against the baseline, and what is taken for what."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.image import AxesImage

from fedtail.analysis.standings import Row
from fedtail.data.dataset import Array
from fedtail.report.figures.drawing import (
    GUIDE,
    Picture,
    Series,
    legend,
    name_ticks,
    panels,
    shortened,
)
from fedtail.report.tables.table import MANY_CLASSES, TITLES, ranked_classes

#: With many classes, neighbours are averaged in steps, and the rarest get a panel of their own.
_STEPS, _RAREST = 20, 10
#: Cells in a row, up to which a heat map has its figures written in.
_MOST_WRITTEN = 12


def recall_by_class(lines: Sequence[Series], stage: str) -> Picture:
    """`stage` is `final` or `settled`."""
    partition = lines[0].summaries[0]["partition"]
    ranked = ranked_classes(partition)
    many = len(ranked) > MANY_CLASSES
    width = -(-len(ranked) // _STEPS) if many else 1
    figure, axes = panels(1 + many, 3.9, sharey=True, width_ratios=[3, 2][: 1 + many])
    handles = {}
    for series in lines:
        recalls = np.ma.masked_invalid(
            np.array(
                [
                    [s[stage]["per_class"].get(n, {}).get("recall") for n in ranked]
                    for s in series.summaries
                ],
                float,
            )
        ).mean(axis=0)
        runs = np.split(np.arange(len(ranked)), range(width, len(ranked), width))
        means = [100 * recalls[run].mean() if recalls[run].count() else np.nan for run in runs]
        look = series.style.line | series.style.point
        (handles[series.name],) = axes[0].plot([run.mean() for run in runs], means, **look)
        if many:
            axes[1].plot(100 * recalls[-_RAREST:], **look)
    start = 0
    for group, members in partition["groups"].items():
        if members:
            axes[0].text(start + (len(members) - 1) / 2, 105, TITLES[group], ha="center")
        if members and start:
            axes[0].axvline(start - 0.5, color=GUIDE, linewidth=1)
        start += len(members)
    axes[0].set(ylabel="Recall (%)", ylim=(-2, 103), xlim=(-0.5, len(ranked) - 0.5))
    if many:
        axes[0].set_xlabel(f"Rank by training samples, in means of {width} classes")
        axes[1].text((_RAREST - 1) / 2, 105, f"The rarest {_RAREST}", ha="center")
    name_ticks(axes[-1], "x", ranked[-_RAREST:] if many else ranked, 15 if many else 45)
    for axis in axes:
        axis.grid(axis="y")
    legend(figure, handles)
    caption = f"{stage.capitalize()} recall of each class, from the commonest to the rarest."
    return Picture("recall-by-class", figure, caption)


def gain_by_class(pairs: Sequence[tuple[Row, Row]]) -> Picture:
    """A row for each method, with its paired change in each class's recall."""
    ranked = ranked_classes(pairs[0][0].finished[0].summary["partition"])
    keys = [("settled", "per_class", name, "recall") for name in ranked]
    found = [[row.above(other, *key) for key in keys] for row, other in pairs]
    gains = 100 * np.array([[own.mean if own else None for own in row] for row in found], float)
    figure, (axis,) = panels(1, 1.7 + 0.27 * len(pairs))
    most = max(1.0, np.abs(np.nan_to_num(gains)).max())
    image = _heat(axis, gains, "{:+z.0f}", cmap="PuOr", vmin=-most, vmax=most)
    names = [f"{shortened(row.name, 26)} − {shortened(other.name, 14)}" for row, other in pairs]
    axis.set_yticks(range(len(pairs)), names, fontsize=9)
    name_ticks(axis, "x", ranked, 30)
    figure.colorbar(image, ax=axis, label="Points", aspect=8 + len(pairs))
    caption = (
        "The change in each class's settled recall, paired by seed, from the commonest class to "
        "the rarest. Purple is a gain."
    )
    return Picture("gain-by-class", figure, caption)


def confusion(lines: Sequence[Series]) -> Picture:
    ranked = ranked_classes(lines[0].summaries[0]["partition"])
    figure, axes = panels(len(lines), 4.8 if len(lines) > 1 else 5.6, sharey=True)
    figure.set_layout_engine("compressed")
    for axis, series in zip(axes, lines, strict=True):
        counts = np.zeros((len(ranked), len(ranked)))
        for summary in series.summaries:
            order = [summary["classes"].index(name) for name in ranked]
            counts += np.array(summary["confusion"]["test"]["all"])[np.ix_(order, order)]
        shares = 100 * counts / counts.sum(axis=1, keepdims=True).clip(1e-9)
        written = np.where(shares < 0.5, np.nan, shares)
        image = _heat(axis, written, "{:.0f}", cmap="Blues", vmin=0, vmax=100)
        axis.set(title=shortened(series.name, 40), xlabel="Predicted class", box_aspect=1)
        name_ticks(axis, "x", ranked, 20)
    name_ticks(axes[0], "y", ranked, 20)
    axes[0].set_ylabel("True class")
    figure.colorbar(image, ax=axes, label="% of the true class")
    seeds = " Seeds are added up." * any(len(series.summaries) > 1 for series in lines)
    caption = (
        "What the final model takes each class for. Classes run from the commonest to the rarest, "
        f"so colour under the diagonal is rarer classes lost to commoner ones.{seeds}"
    )
    return Picture("confusion", figure, caption)


def _heat(axis: Axes, values: Array, form: str, cmap: str, vmin: float, vmax: float) -> AxesImage:
    image = axis.imshow(
        values, aspect="auto", interpolation="none", cmap=cmap, vmin=vmin, vmax=vmax
    )
    axis.spines[:].set_visible(True)
    if values.shape[1] <= _MOST_WRITTEN:
        for (row, column), value in np.ndenumerate(values):
            if not np.isnan(value):
                colour = "white" if abs(value) > 0.6 * vmax else "black"
                place = {"ha": "center", "va": "center", "in_layout": False}
                axis.text(column, row, form.format(value), place, color=colour, fontsize=8)
    return image
