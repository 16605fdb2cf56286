"""The inputs that each of the rarest classes rests on."""

import math

from fedtail.report.figures.drawing import GUIDE, INK, Picture, panels, shortened
from fedtail.report.tables.importance_tables import shown_classes
from fedtail.store.importance_file import Importance
from fedtail.store.summary import Summary

_MOST_CLASSES, _ACROSS, _MOST_INPUTS = 6, 3, 8


def input_importance(importance: Importance, summary: Summary) -> Picture | None:
    """Return a panel of bars for each class, or None if no class has been measured."""
    classes = shown_classes(importance, summary, _MOST_CLASSES)
    if not classes:
        return None
    across = min(len(classes), _ACROSS)
    figure, axes = panels(across, 2.5, math.ceil(len(classes) / across), sharex=True)
    for axis, name in zip(axes, classes, strict=False):
        leading = list(importance.losses[name].items())[:_MOST_INPUTS]
        means = [100 * loss.mean for _, loss in leading]
        margins = [100 * (loss.margin or 0.0) for _, loss in leading]
        axis.barh(range(len(leading)), means, xerr=margins, color=INK, ecolor="black")
        labels = [shortened(column, 18) for column, _ in leading]
        axis.set_yticks(range(len(leading)), labels, fontsize=9)
        axis.axvline(0, color=GUIDE, linewidth=1)
        axis.invert_yaxis()
        axis.tick_params(labelbottom=True)
        axis.set(title=shortened(name, 24), xlabel="Points lost")
    for axis in axes[len(classes) :]:
        axis.set_visible(False)
    caption = (
        "How much of the probability of their class a class's cases lose when one input is "
        "shuffled, with 95% intervals."
    )
    if len(importance.losses) > _MOST_CLASSES:
        caption += f" These are the rarest {len(classes)} classes."
    return Picture("input-importance", figure, caption)
