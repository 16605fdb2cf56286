"""Class by class: recall, its change against the baseline, and what is taken for what."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.image import AxesImage

from fedtail.analysis.run_facts import ranked_classes
from fedtail.analysis.standings import RowPair
from fedtail.data.dataset import Array
from fedtail.data.split.census import PartitionDescription
from fedtail.report.figures.drawing import (
    GUIDE,
    MOST_WRITTEN,
    Picture,
    Series,
    legend,
    name_ticks,
    panels,
    shortened,
    write_in_cells,
)
from fedtail.report.tables.table import MANY_CLASSES, TITLES
from fedtail.scoring.confusion import from_stored

Stage = Literal["final", "settled"]

#: With many classes, neighbours are averaged in this many steps.
_STEPS = 20
#: With many classes, this many of the rarest get a panel of their own.
_RAREST = 10
#: The most rows in a figure of confusions.
_MOST_BANDS = 200


def recall_by_class(lines: Sequence[Series], stage: Stage) -> Picture:
    """Return each class's recall, as a mean over seeds, from the commonest to the rarest."""
    partition = lines[0].summaries[0]["partition"]
    ranked = ranked_classes(partition)
    crowded = len(ranked) > MANY_CLASSES
    width = math.ceil(len(ranked) / _STEPS) if crowded else 1
    steps = np.split(np.arange(len(ranked)), range(width, len(ranked), width))
    middles = [step.mean() for step in steps]
    ratios = [3, 2] if crowded else [3]
    figure, axes = panels(len(ratios), 3.9, sharey=True, width_ratios=ratios)

    handles = {}
    for series in lines:
        recalls = _mean_recalls(series, stage, ranked)
        means = [100 * recalls[step].mean() if recalls[step].count() else np.nan for step in steps]
        look = series.style.line | series.style.point
        (handles[series.name],) = axes[0].plot(middles, means, **look)
        if crowded:
            axes[1].plot(100 * recalls[-_RAREST:], **look)

    _mark_groups(axes[0], partition)
    axes[0].set(ylabel="Recall (%)", ylim=(-2, 103), xlim=(-0.5, len(ranked) - 0.5))
    if crowded:
        axes[0].set_xlabel(f"Rank by training samples, in means of {width} classes")
        axes[1].text((_RAREST - 1) / 2, 105, f"The rarest {_RAREST}", ha="center")
        name_ticks(axes[1], "x", ranked[-_RAREST:], 15)
    else:
        name_ticks(axes[0], "x", ranked, 45)
    for axis in axes:
        axis.grid(axis="y")
    legend(figure, handles)
    caption = f"{stage.capitalize()} recall of each class, from the commonest to the rarest."
    return Picture("recall-by-class", figure, caption)


def _mean_recalls(series: Series, stage: Stage, classes: Sequence[str]) -> np.ma.MaskedArray:
    """Return each class's mean recall over the seeds, masked where none of them tested it."""
    by_seed = []
    for run in series.finished:
        scores = run.final if stage == "final" else run.settled
        recalls = {name: figures["recall"] for name, figures in scores["per_class"].items()}
        by_seed.append([recalls.get(name) for name in classes])
    means: np.ma.MaskedArray = np.ma.masked_invalid(np.array(by_seed, float)).mean(axis=0)
    return means


def _mark_groups(axis: Axes, partition: PartitionDescription) -> None:
    """Write Many, Medium and Few over their classes, with a line between them."""
    start = 0
    for group, members in partition["groups"].items():
        if not members:
            continue
        axis.text(start + (len(members) - 1) / 2, 105, TITLES[group], ha="center")
        if start:
            axis.axvline(start - 0.5, color=GUIDE, linewidth=1)
        start += len(members)


def gain_by_class(pairs: Sequence[RowPair]) -> Picture:
    """Return a row for each method, with its paired change in each class's recall."""
    first_row, _ = pairs[0]
    ranked = ranked_classes(first_row.finished[0].summary["partition"])
    points = np.full((len(pairs), len(ranked)), np.nan)
    for place, (row, other) in enumerate(pairs):
        for rank, name in enumerate(ranked):
            gain = row.above(other, "settled", "per_class", name, "recall")
            if gain is not None:
                points[place, rank] = 100 * gain.mean

    figure, (axis,) = panels(1, 1.7 + 0.27 * len(pairs))
    most = max(1.0, np.abs(np.nan_to_num(points)).max())
    image = _heat_map(axis, points, cmap="PuOr", vmin=-most, vmax=most)
    write_in_cells(axis, points, "{:+z.0f}", np.abs(points) > 0.6 * most)
    names = [f"{shortened(row.name, 26)} − {shortened(other.name, 14)}" for row, other in pairs]
    axis.set_yticks(range(len(pairs)), names, fontsize=9)
    name_ticks(axis, "x", ranked, 30)
    figure.colorbar(image, ax=axis, label="Points", aspect=8 + len(pairs))
    caption = (
        "The change in each class's settled recall, paired by seed, from the commonest class to "
        "the rarest. Purple is a gain."
    )
    return Picture("gain-by-class", figure, caption)


def confusion(lines: Sequence[Series]) -> Picture | None:
    """Return a panel for each method, with what its final model takes each class for."""
    if lines[0].summaries[0].get("multi_label"):
        return None
    ranked = ranked_classes(lines[0].summaries[0]["partition"])
    band = math.ceil(len(ranked) / _MOST_BANDS)
    band_of = {name: rank // band for rank, name in enumerate(ranked)}
    names = ranked[::band]
    figure, axes = panels(len(lines), 4.8 if len(lines) > 1 else 5.6, sharey=True)
    figure.set_layout_engine("compressed")
    for axis, series in zip(axes, lines, strict=True):
        counts = np.zeros((len(names), len(names)))
        for run in series.finished:
            bands = np.array([band_of[name] for name in run.summary["classes"]])
            cells = from_stored(run.test_confusion["all"], len(bands))
            np.add.at(counts, (bands[cells.row], bands[cells.col]), cells.data)
        shares = 100 * counts / counts.sum(axis=1, keepdims=True).clip(1e-9)
        written = np.where(shares < 0.5, np.nan, shares)
        image = _heat_map(axis, written, cmap="Blues", vmin=0, vmax=100)
        write_in_cells(axis, np.where(counts < 0.5, np.nan, counts), "{:,.0f}", shares > 60)
        axis.set(title=shortened(series.name, 40), xlabel="Predicted class", box_aspect=1)
        name_ticks(axis, "x", names, 20)
    name_ticks(axes[0], "y", names, 20)
    axes[0].set_ylabel("True class")
    figure.colorbar(image, ax=axes, label="% of the true class")
    caption = (
        "What the final model takes each class for. Classes run from the commonest to the rarest, "
        "so colour under the diagonal is rarer classes lost to commoner ones."
    )
    if len(names) <= MOST_WRITTEN:
        caption += " The figures count samples."
    if band > 1:
        caption += f" Each row and column joins {band} classes."
    if any(len(series.summaries) > 1 for series in lines):
        caption += " Seeds are added up."
    return Picture("confusion", figure, caption)


def _heat_map(axis: Axes, values: Array, cmap: str, vmin: float, vmax: float) -> AxesImage:
    """Draw values as colours, and return the image."""
    axis.spines[:].set_visible(True)
    return axis.imshow(values, aspect="auto", interpolation="none", cmap=cmap, vmin=vmin, vmax=vmax)
