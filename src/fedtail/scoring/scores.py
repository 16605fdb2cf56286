"""Scores from confusion counts. Whatever cannot be measured is None, never 0."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fedtail.data.dataset import Array
from fedtail.data.split.census import Census
from fedtail.federation.messages import Outcomes
from fedtail.scoring.class_mix import shares_of

Scores = dict[str, Any]

HEADLINE = ("many", "medium", "few", "balanced", "accuracy")
PERSONALISED = ("mean", "worst", "balanced")
_LAST_CLASSES = 10
#: Clients × test samples × classes, past which `at_own_mix` would take longer than it is worth.
_MOST_RETARGETED = 1e9


def score(confusion: Array, classes: Sequence[str], groups: Mapping[str, Sequence[int]]) -> Scores:
    """Mean recall by group and overall, plain accuracy, and each class's own figures."""
    right, support, chosen = np.diag(confusion), confusion.sum(axis=1), confusion.sum(axis=0)
    others = support.sum() - support
    recall, precision = _ratio(right, support), _ratio(right, chosen)
    specificity = _ratio(others - (chosen - right), others)
    by_count = [label for members in groups.values() for label in members]
    return {
        **{name: _mean(recall[label] for label in members) for name, members in groups.items()},
        "balanced": _mean(recall),
        "accuracy": float(right.sum() / support.sum()) if support.sum() else None,
        "last_ten": _mean(recall[label] for label in by_count[-_LAST_CLASSES:]),
        "per_class": {
            name: {
                "support": round(float(support[label])),
                "recall": recall[label],
                "precision": precision[label],
                "specificity": specificity[label],
            }
            for label, name in enumerate(classes)
        },
    }


def score_outcomes(outcomes: Outcomes, census: Census, clients: Sequence[str]) -> Scores:
    """`score`, plus personalised scores for these clients."""
    scores = score(outcomes.confusion, census.classes, census.groups)
    support = outcomes.confusion.sum(axis=1)
    tested = support > 0
    if outcomes.correct is None:
        right = np.diag(outcomes.confusion)[None]
    else:
        right = np.stack([outcomes.correct[name] for name in clients])
    counts = census.counts_of(clients)
    scores["personalised"] = personalised(right[:, tested] / support[tested], counts[:, tested])
    return scores


def personalised(recalls: Array, counts: Array) -> Scores:
    """Each client's model on test data that has that client's class mix.

    `recalls` has a row for each client, or one row if they share a model.
    """
    own = [s for s in _ratio((recalls * counts).sum(axis=1), counts.sum(axis=1)) if s is not None]
    return {"mean": _mean(own), "worst": min(own, default=None), "balanced": float(recalls.mean())}


def at_own_mix(labels: Array, probabilities: Array, assumed: Array, counts: Array) -> Scores | None:
    """Personalised scores when each client retargets the shared model to its own class mix."""
    if len(counts) * probabilities.size > _MOST_RETARGETED:
        return None
    support = np.bincount(labels, minlength=len(assumed))
    tested, recalls = support > 0, []
    for ratio in (shares_of(counts) / assumed).astype(probabilities.dtype):
        right = labels[(probabilities * ratio).argmax(axis=1) == labels]
        recalls.append(np.bincount(right, minlength=len(assumed))[tested] / support[tested])
    return personalised(np.array(recalls), counts[:, tested])


def settled(window: Sequence[Any]) -> Any:
    """The mean of every figure over some rounds' scores."""
    first = window[0]
    if isinstance(first, dict):
        return {key: settled([scores[key] for scores in window]) for key in first}
    return first if isinstance(first, int) else _mean(window)


def areas_under_roc(
    labels: Array, probabilities: Array, classes: Sequence[str], groups: Mapping[str, Sequence[int]]
) -> Scores:
    """One-against-rest AUC for each class, and its mean in each group."""
    areas = [_area(labels == label, column) for label, column in enumerate(probabilities.T)]
    return {
        **{name: _mean(areas[label] for label in members) for name, members in groups.items()},
        "balanced": _mean(areas),
        "per_class": dict(zip(classes, areas, strict=True)),
    }


def _area(positive: Array, values: Array) -> float | None:
    """The chance that a positive outranks a negative, with ties counting half."""
    negatives = np.sort(values[~positive])
    if not (len(negatives) and positive.any()):
        return None
    below = np.searchsorted(negatives, values[positive], side="left")
    not_above = np.searchsorted(negatives, values[positive], side="right")
    return float((below + not_above).mean() / 2 / len(negatives))


def _ratio(top: Array, bottom: Array) -> list[float | None]:
    return [a / b if b else None for a, b in zip(top.tolist(), bottom.tolist(), strict=True)]


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
