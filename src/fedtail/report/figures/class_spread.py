"""The training data: class totals, and how each class is spread over the clients."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter

from fedtail.report.figures.drawing import ACCENT, GUIDE, INK, Picture, name_ticks, panels, shades
from fedtail.report.tables.table import TITLES, ranked_classes

_MOST_CLIENT_LABELS = 30


def partition(described: Mapping[str, Any], seed: int) -> Picture:
    ranked, clients = ranked_classes(described), list(described["counts"])
    order = [described["classes"].index(name) for name in ranked]
    counts = np.array(list(described["counts"].values()))[:, order].T
    height = min(1.6 + 0.2 * len(ranked), 6.0)
    figure, (bars, grid) = panels(2, max(height, 2.8), sharey=True, width_ratios=[1, 3])

    start = 0
    for colour, (group, members) in zip(
        (GUIDE, INK, ACCENT), described["groups"].items(), strict=True
    ):
        rows, start = np.arange(start, start + len(members)), start + len(members)
        if members:
            bars.barh(rows, counts[rows].sum(axis=1), color=colour, label=TITLES[group])
    bars.set(title="All clients", xlabel="Training samples")
    bars.xaxis.set_major_locator(MaxNLocator(3, integer=True))
    if described["global_imbalance"] > 2:
        bars.legend(loc="lower right", fontsize=9, handlelength=1)
    name_ticks(bars, "y", ranked)

    norm = LogNorm(1, max(10, counts.max()))
    held = np.ma.masked_equal(counts, 0)
    image = grid.imshow(held, aspect="auto", norm=norm, cmap=shades(), interpolation="none")
    grid.set(title="Each client", xlabel="Client")
    name_ticks(grid, "x", clients, _MOST_CLIENT_LABELS)
    scale = figure.colorbar(image, ax=grid, label="Samples", format=StrMethodFormatter("{x:,.0f}"))
    scale.ax.yaxis.set_minor_formatter(NullFormatter())
    caption = f"The training data for seed {seed}. White means that a client has none."
    return Picture("partition", figure, caption)
