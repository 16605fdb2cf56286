"""Client by client: effects on the tail, drops, and the weights that a part learns."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator

from fedtail.analysis.effects import Effects, client_rows
from fedtail.analysis.run_facts import knows_clients, tail_shares
from fedtail.data.dataset import Array
from fedtail.methods.presentation import WeightGaussians, weight_gaussians
from fedtail.report.figures.drawing import ACCENT, GUIDE, INK, Picture, panels, shades, shortened
from fedtail.report.tables.explanation import THOUSANDTHS, effect_scale, shown_clients
from fedtail.report.tables.table import count
from fedtail.store.summary import Summary

_MOST_LINES = 40
#: The columns of a client's track.
_ROUND, _MEAN, _DEVIATION = range(3)


def client_effects(effects: Effects, summary: Summary) -> Picture | None:
    """Return each client's effect beside its drops and its rare classes, if the run has effects."""
    column = effects.ranked_by
    if column is None:
        return None
    clients = [client for client in shown_clients(effects) if column in client.columns]
    spreads = [client.columns[column] for client in clients]
    scale = effect_scale(column, summary)
    height = 1.2 + 0.17 * len(clients)
    figure, (axis, drop_axis, rare_axis) = panels(3, height, sharey=True, width_ratios=[3, 1, 1])

    places = range(len(clients))
    lows = [scale * spread.low for spread in spreads]
    highs = [scale * spread.high for spread in spreads]
    axis.hlines(places, lows, highs, color=INK, alpha=0.35, linewidth=4)
    axis.plot([scale * spread.mean for spread in spreads], places, "o", color=INK, markersize=4)
    axis.axvline(0, color=GUIDE, linewidth=1)
    axis.set_yticks(places, [shortened(client.name, 24) for client in clients], fontsize=9)
    axis.set(title="Effect on the tail", ylim=(len(clients) - 0.4, -0.6))
    axis.set_xlabel("Thousandths of a nat" if scale == THOUSANDTHS else "The method's own scale")

    dropped = [client.dropped / client.rounds for client in clients]
    _share_bars(drop_axis, dropped, "Dropped", "% of its rounds", INK)
    if knows_clients(summary["partition"]):
        in_tail = tail_shares(summary["partition"])
        rare = [in_tail[client.name] for client in clients]
        _share_bars(rare_axis, rare, "Rare classes", "% of its samples", ACCENT)
    else:
        rare_axis.remove()

    caption = "Dots are means over rounds, and the bars behind them hold the middle 80% of rounds."
    if len(clients) < len(effects.clients):
        axis.axhline(len(clients) / 2 - 0.5, color=GUIDE, linestyle="dashed", linewidth=1)
        caption += f" These are the top and bottom of {count(len(effects.clients), 'client')}."
    return Picture("client-effects", figure, caption)


def _share_bars(axis: Axes, shares: Sequence[float], title: str, unit: str, colour: str) -> None:
    """Draw a bar for each client, in percent."""
    axis.barh(range(len(shares)), 100 * np.array(shares), color=colour)
    axis.set(title=title, xlabel=unit, xlim=(0, 105 * max([*shares, 0.1])))
    axis.tick_params(left=False)


def learned_weights(folder: Path, summary: Summary) -> Picture | None:
    """Return each client's Gaussian over the rounds, coloured by how much of its data is rare."""
    gaussians = weight_gaussians(summary["parts"])
    if gaussians is None or not knows_clients(summary["partition"]):
        return None
    tracks = _tracks(folder, gaussians)
    if not tracks:
        return None
    in_tail = tail_shares(summary["partition"])
    clients = sorted(tracks, key=lambda client: in_tail[client])
    rare = [100 * in_tail[client] for client in clients]
    # Counting back from the end keeps the client with the most rare samples.
    step = math.ceil(len(clients) / _MOST_LINES)
    drawn = sorted(range(len(clients) - 1, -1, -step))
    top = max(1.0, float(np.quantile(rare, 0.95)))
    look: dict[str, Any] = {"cmap": shades(), "norm": Normalize(0, top)}

    figure, axes = panels(3, 3.1)
    mean_axis, deviation_axis, last_axis = axes
    for axis, column, title in (
        (mean_axis, _MEAN, "Mean μ"),
        (deviation_axis, _DEVIATION, "Deviation σ"),
    ):
        paths = [tracks[clients[index]][:, [_ROUND, column]] for index in drawn]
        lines = LineCollection(paths, array=[rare[index] for index in drawn], linewidths=1, **look)
        axis.add_collection(lines)
        axis.autoscale_view()
        axis.set(title=title, xlabel="Round")
        axis.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    last_means = [tracks[client][-1, _MEAN] for client in clients]
    last_axis.scatter(rare, last_means, s=16 if len(clients) < 200 else 5, c=rare, **look)
    last_axis.set(title="Last μ", xlabel="Rare classes (%)")
    beyond = "max" if max(rare) > top else "neither"
    figure.colorbar(lines, ax=axes, label="Rare classes in a client's data (%)", extend=beyond)

    caption = (
        f"The Gaussian that {gaussians.title} learns for each client. A higher mean gives more "
        "weight."
    )
    if len(drawn) < len(clients):
        caption += f" Lines show {len(drawn)} of {len(clients):,} clients, spread evenly by colour."
    return Picture(gaussians.part, figure, caption)


def _tracks(folder: Path, gaussians: WeightGaussians) -> dict[str, Array]:
    """Return each client's round, mean and deviation, in a row for each round that logged them."""
    columns = ("round", gaussians.mean_column, gaussians.deviation_column)
    tracks: dict[str, list[list[float]]] = {}
    for row in client_rows(folder):
        if row[gaussians.mean_column]:
            tracks.setdefault(row["client"], []).append([float(row[name]) for name in columns])
    return {client: np.array(track) for client, track in tracks.items()}
