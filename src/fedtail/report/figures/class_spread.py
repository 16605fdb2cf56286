"""The training data: class totals, and how each class is spread over the clients."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter

from fedtail.analysis.run_facts import (
    has_two_classes,
    knows_clients,
    ranked_classes,
    sample_noun,
    site_noun,
)
from fedtail.data.dataset import Array
from fedtail.data.names import positions
from fedtail.report.figures.drawing import (
    ACCENT,
    GUIDE,
    INK,
    Picture,
    name_ticks,
    panels,
    shades,
    write_in_cells,
)
from fedtail.report.tables.table import TITLES
from fedtail.store.summary import Summary

_MOST_CLIENT_LABELS = 30
_GROUP_COLOURS = {"many": GUIDE, "medium": INK, "few": ACCENT}
#: Only past this imbalance do the short bars leave room for a legend.
_ROOM_FOR_LEGEND = 2
_MOST_BARS = 200


def partition(summary: Summary) -> Picture:
    """Return the samples of each class, in all and at each client."""
    described, site, samples = summary["partition"], site_noun(summary), f"{sample_noun(summary)}s"
    ranked = ranked_classes(described)
    labels = positions(ranked, described["classes"])
    by_client = np.array(list(described["counts"].values()))
    by_class = by_client[:, labels].T
    height = float(np.clip(1.6 + 0.2 * len(ranked), 2.8, 6.0))
    if not knows_clients(described):
        figure, (bars,) = panels(1, height)
        _draw_totals(bars, by_class.sum(axis=1), summary)
        name_ticks(bars, "y", ranked)
        bars.invert_yaxis()
        return Picture(
            "partition", figure, f"The training data. Single {site}s' counts are hidden."
        )
    figure, (bars, grid) = panels(2, height, sharey=True, width_ratios=[1, 3])

    _draw_totals(bars, by_class.sum(axis=1), summary)
    name_ticks(bars, "y", ranked)

    norm = LogNorm(1, max(10, by_class.max()))
    held = np.ma.masked_equal(by_class, 0)
    image = grid.imshow(held, aspect="auto", norm=norm, cmap=shades(), interpolation="none")
    is_dark = by_class > max(10, by_class.max()) ** 0.4
    is_written = write_in_cells(grid, np.where(by_class, by_class, np.nan), "{:,.0f}", is_dark)
    grid.set(title=f"Each {site}")
    name_ticks(grid, "x", list(described["counts"]), _MOST_CLIENT_LABELS)
    if not is_written:
        whole = StrMethodFormatter("{x:,.0f}")
        scale = figure.colorbar(image, ax=grid, label=samples.capitalize(), format=whole)
        scale.ax.yaxis.set_minor_formatter(NullFormatter())
    caption = f"The training data for seed {summary['seed']}. White means that a {site} has none."
    return Picture("partition", figure, caption)


def _draw_totals(axis: Axes, totals: Array, summary: Summary) -> None:
    """Draw a bar for each class, from the commonest on, in the colour of its group."""
    described = summary["partition"]
    start = 0
    for group, members in described["groups"].items():
        if members:
            places = np.arange(start, start + len(members))
            style: dict[str, Any] = {"color": _GROUP_COLOURS[group], "label": TITLES[group]}
            if len(totals) > _MOST_BARS:
                axis.fill_betweenx(places, totals[places], step="mid", **style)
            else:
                axis.barh(places, totals[places], **style)
        start += len(members)
    axis.set(title=f"All {site_noun(summary)}s", xlabel=f"Training {sample_noun(summary)}s")
    axis.xaxis.set_major_locator(MaxNLocator(3, integer=True))
    imbalance = described["global_imbalance"]
    if (imbalance or 0) > _ROOM_FOR_LEGEND and not has_two_classes(described):
        axis.legend(loc="lower right", fontsize=9, handlelength=1)
