"""Client by client: effects on the tail, drops, and the weights that CRePA learns."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator

from fedtail.analysis.effects import Effects, client_rows, tail_shares
from fedtail.report.figures.drawing import ACCENT, GUIDE, INK, Picture, panels, shades, shortened
from fedtail.report.tables.explanation import effect_scale, shown_clients
from fedtail.report.tables.table import count

_MOST_LINES = 40


def client_effects(effects: Effects, summary: Mapping[str, Any]) -> Picture | None:
    if not (column := effects.ranked_by):
        return None
    clients = [client for client in shown_clients(effects) if column in client.columns]
    spreads = [client.columns[column] for client in clients]
    figure, axes = panels(3, 1.2 + 0.17 * len(clients), sharey=True, width_ratios=[3, 1, 1])
    axis, scale, rows = axes[0], effect_scale(column, summary), range(len(clients))
    ends = [scale * own.low for own in spreads], [scale * own.high for own in spreads]
    axis.hlines(rows, *ends, color=INK, alpha=0.35, linewidth=4)
    axis.plot([scale * own.mean for own in spreads], rows, "o", color=INK, markersize=4)
    axis.axvline(0, color=GUIDE, linewidth=1)
    axis.set_yticks(rows, [shortened(client.name, 24) for client in clients], fontsize=9)
    axis.set(title="Effect on the tail", ylim=(len(clients) - 0.4, -0.6))
    axis.set_xlabel("Thousandths of a nat" if scale > 1 else "The method's own scale")
    held = tail_shares(summary["partition"])
    bars = [
        ("Dropped", "% of its rounds", [own.dropped / own.rounds for own in clients], INK),
        ("Rare classes", "% of its samples", [held[own.name] for own in clients], ACCENT),
    ]
    for side, (title, unit, shares, colour) in zip(axes[1:], bars, strict=True):
        side.barh(rows, 100 * np.array(shares), color=colour)
        side.set(title=title, xlabel=unit, xlim=(0, 105 * max([*shares, 0.1])))
        side.tick_params(left=False)
    caption = "Dots are means over rounds, and the bars behind them hold the middle 80% of rounds."
    if len(clients) < len(effects.clients):
        axis.axhline(len(clients) / 2 - 0.5, color=GUIDE, linestyle="dashed", linewidth=1)
        caption += f" These are the top and bottom of {count(len(effects.clients), 'client')}."
    return Picture("client-effects", figure, caption)


def crepa_priors(folder: Path, summary: Mapping[str, Any]) -> Picture | None:
    """Each client's Gaussian over the rounds, coloured by how much of its data is rare."""
    if "crepa" not in summary["parts"]:
        return None
    tracks: dict[str, list[list[float]]] = {}
    for row in client_rows(folder):
        if row["crepa_mean"]:
            cells = (row["round"], row["crepa_mean"], row["crepa_deviation"])
            tracks.setdefault(row["client"], []).append([*map(float, cells)])
    if not tracks:
        return None
    held = tail_shares(summary["partition"])
    shares = {name: 100 * held[name] for name in sorted(tracks, key=held.__getitem__)}
    drawn = [*shares][::-1][:: -(-len(shares) // _MOST_LINES)][::-1]
    top = max(1.0, float(np.quantile([*shares.values()], 0.95)))
    look: dict[str, Any] = {"cmap": shades(), "norm": Normalize(0, top)}

    figure, axes = panels(3, 3.1)
    for column, (axis, title) in enumerate(zip(axes, ("Mean μ", "Deviation σ"), strict=False), 1):
        paths = [np.array(tracks[name])[:, [0, column]] for name in drawn]
        lines = LineCollection(paths, array=[shares[name] for name in drawn], linewidths=1, **look)
        axis.add_collection(lines)
        axis.autoscale_view()
        axis.set(title=title, xlabel="Round")
        axis.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    rare, last = [*shares.values()], [tracks[name][-1][1] for name in shares]
    axes[2].scatter(rare, last, s=16 if len(rare) < 200 else 5, c=rare, **look)
    axes[2].set(title="Last μ", xlabel="Rare classes (%)")
    beyond = "max" if max(rare) > top else "neither"
    figure.colorbar(lines, ax=axes, label="Rare classes in a client's data (%)", extend=beyond)
    caption = "The Gaussian that CRePA learns for each client. A higher mean gives more weight."
    if len(drawn) < len(shares):
        caption += f" Lines show {len(drawn)} of {len(shares):,} clients, spread evenly by colour."
    return Picture("crepa", figure, caption)
