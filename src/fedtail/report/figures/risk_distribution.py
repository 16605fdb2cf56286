"""How the predicted risks are spread among cases and among non-cases."""

from typing import Any

import numpy as np

from fedtail.report.figures.drawing import (
    ACCENT,
    INK,
    Picture,
    legend_of_first_panel,
    round_up,
    square_panels,
)
from fedtail.report.figures.drawn_classes import DrawnClasses
from fedtail.scoring.class_risks import CASES, OTHERS

_BARS = 20
#: One is filled and the other hatched, so that they differ in greyscale too.
_LOOKS: dict[int, dict[str, Any]] = {
    OTHERS: {"label": "Non-cases", "facecolor": (INK, 0.25), "edgecolor": INK},
    CASES: {"label": "Cases", "facecolor": "none", "edgecolor": ACCENT, "hatch": "////"},
}


def risk_distribution(drawn: DrawnClasses) -> Picture | None:
    """Return two histograms for each class, or None if no class has enough cases."""
    if not drawn.risks:
        return None
    across, up = "Predicted risk (%)", "Share of the group (%)"
    figure, axes = square_panels(list(drawn.risks), across, up, has_legend=True)
    for axis, risks in zip(axes, drawn.risks.values(), strict=True):
        limit = round_up(100 * risks.shown_range()[1])
        for outcome, look in _LOOKS.items():
            edges, samples = risks.distribution(np.linspace(0, limit / 100, _BARS + 1), outcome)
            bars_joined = np.diff(100 * edges) * _BARS / limit
            heights = 100 * samples / samples.sum() / bars_joined
            axis.stairs(heights, 100 * edges, fill=True, linewidth=1, **look)
        axis.set_xlim(0, limit)
    legend_of_first_panel(figure)
    caption = (
        "The distribution of predicted risks among cases and among non-cases. The last bar also "
        "holds all higher risks. Neighbouring bars are averaged until they hold at least five "
        "patients."
    )
    return Picture("risk-distribution", figure, caption + drawn.note)
