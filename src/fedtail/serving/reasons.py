"""The reasons that `predict --reasons` writes.

The column `reasons_for` names the explained class, and `reason_1`, `reason_2` and so on give the
largest contributions with the values as they were typed. A change in the odds of less than 1% is
left out. Reasons of similar size can change places.

Of two classes, the rarer is explained. Of more, the class with an operating point is explained, or
else the predicted class. Of several predicted labels, the label whose risk is the largest multiple
of its prevalence is explained. `--reasons-for` names another class.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fedtail.data import names
from fedtail.data.dataset import Array, Dataset
from fedtail.errors import FedtailError, listing, unknown
from fedtail.events import Monitor, silent
from fedtail.serving.contributions import Explainer
from fedtail.serving.output_rule import Outputs
from fedtail.serving.served_model import ServedModel

if TYPE_CHECKING:
    import pandas as pd

_BASELINE = "baseline"
#: A column that changes the odds by less than this factor is not given as a reason.
_LEAST_FACTOR = 1.01
_LARGEST_FACTOR = 1e6
#: A longer cell, such as a free text, is cut short.
_LONGEST_CELL = 60
_NOT_CAUSES = (
    "Each says how a value changes the model's odds, compared with that column's usual values. "
    "Reasons describe the model and not causes: changing a value need not change the outcome."
)


@dataclass(frozen=True)
class AskedReasons:
    """How many reasons each row gets, for which class if one is named, and who sees progress."""

    count: int
    class_name: str | None
    monitor: Monitor

    def titles(self, inputs: int) -> list[str]:
        """Return the output's columns for a model with so many inputs."""
        places = range(1, min(self.count, inputs) + 1)
        return ["reasons_for", *(f"reason_{place}" for place in places)]


def contribution_frame(explainer: Explainer, dataset: Dataset, name: object) -> "pd.DataFrame":
    """Return every row's contributions to one class's log-odds, and the baseline."""
    import pandas as pd

    label = _named_or_rarer(explainer.served, name)
    if label is None:
        classes = listing(map(repr, explainer.served.target.classes))
        raise FedtailError(f"contributions needs the class to explain after the rows: {classes}.")
    titles = list(explainer.columns)
    if _BASELINE in titles:
        renamed = _BASELINE
        while renamed in titles:
            renamed += " (input)"
        titles[titles.index(_BASELINE)] = renamed
    rows = len(dataset.inputs)
    each_row = explainer.each_row(dataset, [label] * rows, silent)
    values = np.fromiter(each_row, np.dtype((float, len(titles) + 1)), rows)
    return pd.DataFrame(values, columns=[*titles, _BASELINE])


def _named_or_rarer(served: ServedModel, name: object) -> int | None:
    """Return the named class, or else the rarer of two. None if there is no such class."""
    target = served.target
    if name is not None:
        (label,) = names.positions([str(name)], target.classes)
        if label < 0:
            raise unknown("class", str(name), target.classes)
        return label
    if target.has_two_classes:
        first, second = served.metadata.training_mix
        return 0 if first < second else 1
    return None


def reason_columns(
    explainer: Explainer, dataset: Dataset, outputs: Outputs, asked: AskedReasons
) -> tuple[dict[str, list[str]], str]:
    """Return the columns `reasons_for`, `reason_1` and so on, and a notice of what they mean."""
    served = explainer.served
    labels, explained = _labels_to_explain(served, outputs, asked.class_name)
    titles = asked.titles(len(explainer.columns))
    reasons: list[list[str]] = [[] for _ in titles[1:]]
    for row, found in enumerate(explainer.each_row(dataset, labels, asked.monitor)):
        largest_first = np.argsort(-np.abs(found[:-1]), kind="stable")
        for cells, column in zip(reasons, largest_first, strict=False):
            name = explainer.columns[column]
            cells.append(_in_words(name, _typed(dataset, row, column, name), found[column]))
    explained_classes = [served.target.classes[label] for label in labels]
    columns = dict(zip(titles, [explained_classes, *reasons], strict=True))
    return columns, f"The reasons are for {explained}. {_NOT_CAUSES}"


def _labels_to_explain(
    served: ServedModel, outputs: Outputs, name: str | None
) -> tuple[list[int], str]:
    """Return the class that is explained in each row, and words for that choice."""
    target, rule = served.target, served.rule
    label = _named_or_rarer(served, name)
    if label is None and len(rule.decision.sought_labels) == 1:
        (label,) = rule.decision.sought_labels
    if label is not None:
        return [label] * len(outputs.answers), f"the risk of {target.classes[label]!r}"
    other = "unless --reasons-for names another"
    if not target.multi_label:
        return outputs.answers.tolist(), f"the risk of each row's predicted class, {other}"
    # The second term stays under 1, so a predicted label ranks above any other.
    lifts = outputs.probabilities.double().numpy() / rule.output_mix
    ranks: Array = outputs.answers.numpy() + lifts / (1 + lifts)
    choice = "the label whose risk is the most times its prevalence, among any that are predicted"
    return ranks.argmax(axis=1).tolist(), f"{choice}, {other}"


def _typed(dataset: Dataset, row: int, column: int, name: str) -> str:
    """Return a row's cell as its file has it. An array has only numbers."""
    if name in dataset.typed:
        return str(dataset.typed[name][row])
    if column >= len(dataset.columns):
        return "this image" if name == dataset.image_column else ""
    value = dataset.inputs[row, column]
    return "" if np.isnan(value) or dataset.columns[column].categories else f"{value:g}"


def _in_words(name: str, cell: str, contribution: float) -> str:
    """Return a reason such as "age = 81 raises the odds 3.4-fold", or "" for a trifling one."""
    if abs(contribution) < math.log(_LEAST_FACTOR):
        return ""
    cell = " ".join(cell.split())
    if len(cell) > _LONGEST_CELL:
        cell = f"{cell[: _LONGEST_CELL - 1]}…"
    subject = f"{name} = {cell}" if cell else f"{name} (empty)"
    direction = "raises" if contribution > 0 else "lowers"
    if abs(contribution) > math.log(_LARGEST_FACTOR):
        return f"{subject} {direction} the odds over {_LARGEST_FACTOR:,.0f}-fold"
    factor = math.exp(abs(contribution))
    decimals = 2 if factor < 2 else 1 if factor < 10 else 0
    return f"{subject} {direction} the odds {factor:,.{decimals}f}-fold"
