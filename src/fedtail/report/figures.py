"""The figures of a report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter

from fedtail.data.dataset import Array
from fedtail.experiments.folder import PREDICTIONS
from fedtail.experiments.predictions import read_predictions
from fedtail.experiments.results import read_curves
from fedtail.report.drawing import Picture, legend, line_style, panels, shortened
from fedtail.report.table import TITLES, count

#: Each line's name, and the folders of its seeds.
Lines = Mapping[str, Sequence[Path]]

_FALSE_ALARMS = np.linspace(0, 1, 101) ** 2
_MOST_LABELS = 40
#: Points that an axis spans at least, so that noise does not look like a trend.
_LEAST_SPAN = 6


def curves(lines: Lines) -> Picture:
    """Test scores over the rounds. The band runs from the lowest seed to the highest."""
    shown = ("many", "few", "balanced")
    figure, axes = panels(len(shown), 3.0, sharex=True)
    handles = {}
    for index, (name, folders) in enumerate(lines.items()):
        records = [read_curves(folder) for folder in folders]
        for axis, key in zip(axes, shown, strict=True):
            seeds = [record[key] for record in records if record[key]]
            if not seeds:
                continue
            rounds = sorted(set.intersection(*(set(seed) for seed in seeds)))
            values = 100 * np.array([[seed[number] for number in rounds] for seed in seeds])
            style = line_style(index)
            (line,) = axis.plot(
                rounds, values.mean(axis=0), marker="o" * (len(rounds) < 3), **style
            )
            handles[f"{name} ({count(len(folders), 'seed')})"] = line
            band = values.min(axis=0), values.max(axis=0)
            axis.fill_between(rounds, *band, color=style["color"], alpha=0.1, linewidth=0)
    for axis, key in zip(axes, shown, strict=True):
        axis.set(title=TITLES[key], xlabel="Round")
        axis.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axis.grid(axis="y")
        low, high = axis.get_ylim()
        spare = max(0.0, _LEAST_SPAN - (high - low)) / 2
        axis.set_ylim(max(low - spare, -0.5), min(high + spare, 100.5))
    axes[0].set_ylabel("Mean recall on test data (%)")
    if len(handles) > 1:
        legend(figure, list(handles.values()), list(handles))
    several = any(len(folders) > 1 for folders in lines.values())
    bands = " Lines are means over seeds, and bands span the seeds." if several else ""
    return Picture(figure, f"Test scores over the rounds. Each panel has its own scale.{bands}")


def partition(described: Mapping[str, Any], seed: int) -> Picture:
    """Class totals, and how each class is spread over the clients."""
    ranked = [name for members in described["groups"].values() for name in members]
    order = [described["classes"].index(name) for name in ranked]
    clients = list(described["counts"])
    counts = np.array(list(described["counts"].values()))[:, order].T
    height = min(1.4 + 0.2 * len(ranked), 6.0)
    figure, (bars, grid) = panels(2, max(height, 2.6), sharey=True, width_ratios=[1, 3])

    start = 0
    for index, (group, members) in enumerate(described["groups"].items()):
        rows, start = np.arange(start, start + len(members)), start + len(members)
        if members:
            colour = line_style(index)["color"]
            bars.barh(rows, counts[rows].sum(axis=1), color=colour, label=TITLES[group])
    bars.set(title="All clients", xlabel="Training samples")
    bars.xaxis.set_major_locator(MaxNLocator(3, integer=True))
    if described["global_imbalance"] > 2:
        bars.legend(loc="lower right", fontsize=9, handlelength=1)
    step = -(-len(ranked) // 25)
    bars.set_yticks(range(0, len(ranked), step), [shortened(n, 22) for n in ranked[::step]])

    norm = LogNorm(1, max(10, counts.max()))
    image = grid.imshow(
        np.ma.masked_equal(counts, 0),
        aspect="auto",
        norm=norm,
        cmap="viridis_r",
        interpolation="none",
    )
    grid.set(title="Each client", xlabel="Client")
    step = -(-len(clients) // _MOST_LABELS)
    names = [shortened(name, 16) for name in clients[::step]]
    upright = len(names) * max(map(len, names)) > 60
    grid.set_xticks(range(0, len(clients), step), names, rotation=90 * upright, fontsize=8)
    scale = figure.colorbar(image, ax=grid, label="Samples", format=StrMethodFormatter("{x:,.0f}"))
    scale.ax.yaxis.set_minor_formatter(NullFormatter())
    return Picture(
        figure, f"The training data for seed {seed}. White means that a client has none."
    )


def roc(lines: Lines, groups: Mapping[Path, Mapping[str, Sequence[str]]]) -> Picture:
    """ROC curves of the final models, averaged over each group's classes and over seeds."""
    shown = [name for name, members in next(iter(groups.values())).items() if members]
    figure, axes = panels(len(shown), 3.1, sharex=True, sharey=True)
    handles = {}
    for index, (name, folders) in enumerate(lines.items()):
        by_class = {
            folder: class_rocs(folder, [c for own in groups[folder].values() for c in own])
            for folder in folders
        }
        for axis, group in zip(axes, shown, strict=True):
            found = [
                own[c]
                for folder, own in by_class.items()
                for c in groups[folder][group]
                if c in own
            ]
            if found:
                (handles[name],) = axis.plot(
                    100 * _FALSE_ALARMS, 100 * np.mean(found, 0), **line_style(index)
                )
    for axis, group in zip(axes, shown, strict=True):
        axis.plot([0, 100], [0, 100], color="#cccccc", linewidth=1, zorder=0)
        axis.set(title=TITLES[group], xlabel="False alarms (%)")
    axes[0].set_ylabel("Recall (%)")
    if len(handles) > 1:
        legend(figure, list(handles.values()), list(handles))
    return Picture(
        figure, "ROC curves of the final model: each class against the rest, averaged in its group."
    )


def class_rocs(folder: Path, classes: Sequence[str]) -> dict[str, Array]:
    """Each class's best recall at each rate of false alarms, from a run's test predictions."""
    labels, probabilities = read_predictions(folder / PREDICTIONS, classes)
    found = {}
    for label, (name, values) in enumerate(zip(classes, probabilities.T, strict=True)):
        positive = labels == label
        if positive.any() and not positive.all():
            negatives = np.append(np.sort(values[~positive])[::-1], -np.inf)
            limits = negatives[(_FALSE_ALARMS * (len(negatives) - 1) + 1e-9).astype(int)]
            found[name] = (values[positive] > limits[:, None]).mean(axis=1)
    return found
