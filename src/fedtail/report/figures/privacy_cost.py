"""Each class's recall against ε."""

from collections.abc import Sequence

import numpy as np

from fedtail.analysis.run_facts import ranked_classes
from fedtail.analysis.standings import MethodRow, describe
from fedtail.report.figures.drawing import (
    Picture,
    legend,
    name_ticks,
    panels,
    percent_axis,
    shortened,
    styles,
)
from fedtail.report.tables.table import TITLES

_EPSILON = "privacy.epsilon"
_MOST_IN_PANEL = 7


def recall_by_epsilon(rows: Sequence[MethodRow]) -> Picture | None:
    """Return a line for each class, for the first method and setting that has several ε."""
    series: dict[str, dict[float, MethodRow]] = {}
    for row in rows:
        if _EPSILON in row.tuned:
            others = {key: value for key, value in row.tuned.items() if key != _EPSILON}
            name = f"{row.label} {describe(others)}".strip()
            series.setdefault(name, {})[row.tuned[_EPSILON] or np.inf] = row
    name, by_epsilon = next(((n, s) for n, s in series.items() if len(s) > 1), ("", {}))
    if not by_epsilon:
        return None
    epsilons = sorted(by_epsilon)
    partition = by_epsilon[epsilons[0]].finished[0].summary["partition"]
    groups = {group: members for group, members in partition["groups"].items() if members}
    is_named = len(ranked_classes(partition)) <= 2 * _MOST_IN_PANEL
    looks = styles(ranked_classes(partition))

    figure, axes = panels(len(groups), 3.2, sharey=True)
    handles = {}
    for axis, (group, members) in zip(axes, groups.items(), strict=True):
        for member in members:
            means = [by_epsilon[at].mean("final", "per_class", member, "recall") for at in epsilons]
            recalls = [np.nan if mean is None else 100 * mean.mean for mean in means]
            if is_named:
                look = looks[member]
                handles[shortened(member, 24)] = axis.plot(recalls, **(look.line | look.point))[0]
            else:
                axis.plot(recalls, color=looks[members[0]].colour, alpha=0.4, linewidth=1)
        axis.set(title=TITLES[group], xlabel="ε")
        name_ticks(axis, "x", ["none" if np.isinf(at) else f"{at:g}" for at in epsilons])
    percent_axis(axes[0])
    for axis in axes:
        axis.grid(axis="y", visible=True)
    axes[0].set_ylabel("Recall (%)")
    legend(figure, handles)
    caption = f"Each class's recall under {name}, as a mean over seeds. A lower ε is more private."
    return Picture("recall-by-epsilon", figure, caption)
