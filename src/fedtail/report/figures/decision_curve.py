"""Decision curves: the net benefit of acting on the model, against treating all and none."""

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
from fedtail.scoring.class_risks import CASES
from fedtail.scoring.net_benefit import net_benefit, net_benefit_of_treating_all

_THRESHOLDS = 50
#: A curve goes on to the threshold that this share of the cases still reach.
_CASES_AT_THE_END = 0.15


def decision_curve(drawn: DrawnClasses) -> Picture | None:
    """Return each class's net benefit over thresholds, or None if no class has enough cases."""
    if not drawn.risks:
        return None
    across, up = "Risk threshold (%)", "Net benefit per 100 patients"
    figure, axes = square_panels(list(drawn.risks), across, up, has_legend=True)
    for axis, risks in zip(axes, drawn.risks.values(), strict=True):
        highest = max(risks.reached_by(_CASES_AT_THE_END, CASES), 1.5 * risks.prevalence)
        limit = round_up(100 * highest)
        thresholds = np.linspace(0, limit / 100, _THRESHOLDS, endpoint=False)
        safe = np.append(0.0, risks.safe_thresholds(thresholds))
        axis.plot(100 * safe, 100 * net_benefit(risks, safe), color=INK, label="Model", zorder=3)
        of_all = 100 * net_benefit_of_treating_all(risks, thresholds)
        axis.plot(100 * thresholds, of_all, color=ACCENT, linestyle="dashed", label="Treat all")
        axis.plot([0, limit], [0, 0], color="black", linewidth=1, label="Treat none")
        axis.set(xlim=(0, limit), ylim=(-20 * risks.prevalence, 105 * risks.prevalence))
    legend_of_first_panel(figure)
    caption = (
        "Decision curve: the net benefit of treating everyone whose risk reaches a threshold. The "
        "model is useful at the thresholds where its line is above both others. At least five "
        "patients lie between any two of its points."
    )
    return Picture("decision-curve", figure, caption + drawn.note)
