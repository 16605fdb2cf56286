"""Scores from per-class counts and histograms. Whatever cannot be measured is None, never 0."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeVar, cast

import numpy as np
from typing_extensions import TypedDict

from fedtail.data.dataset import Array
from fedtail.data.targets import Target
from fedtail.scoring.class_mix import shares_of
from fedtail.scoring.decisions import MOST_PROBABLE
from fedtail.scoring.histograms import ScoreHistograms

Headline = Literal["many", "medium", "few", "balanced", "accuracy"]
HEADLINE: tuple[Headline, ...] = ("many", "medium", "few", "balanced", "accuracy")
PERSONALISED: tuple[Literal["mean", "worst", "balanced"], ...] = ("mean", "worst", "balanced")

#: The labels of Many, Medium and Few, each from the commonest on.
Groups = Mapping[str, Sequence[int]]

_LAST_CLASSES = 10
#: Clients × test samples × classes, past which `at_own_mix` would take longer than it is worth.
_MOST_RETARGETED = 1e9


class ClassScores(TypedDict):
    support: int
    recall: float | None
    precision: float | None
    specificity: float | None


class GroupMeans(TypedDict):
    """A per-class figure's mean in each group of classes, and over all classes."""

    many: float | None
    medium: float | None
    few: float | None
    balanced: float | None


class Scores(GroupMeans):
    """Mean recalls, plain accuracy, and each class's own figures."""

    accuracy: float | None
    last_ten: float | None
    per_class: dict[str, ClassScores]


class PersonalisedScores(TypedDict):
    """Over the clients: each one's model on test data that has its class mix."""

    mean: float | None
    worst: float | None
    balanced: float | None


class RunScores(Scores):
    personalised: PersonalisedScores


class AreasUnderRoc(GroupMeans):
    per_class: dict[str, float | None]


@dataclass(frozen=True)
class OutcomeCounts:
    """For each class: its samples, the samples that were given it, and those that are both."""

    support: Array
    answered: Array
    hits: Array

    @classmethod
    def of(cls, target: Target, labels: Array, answers: Array) -> Self:
        """Count one model's answers."""
        return cls(target.counts(labels), target.counts(answers), target.hits(labels, answers))


def score(counts: OutcomeCounts, classes: Sequence[str], groups: Groups) -> Scores:
    """Return the scores that these counts give."""
    samples = counts.support.sum()
    others = samples - counts.support
    false_alarms = counts.answered - counts.hits
    recall = _ratios(counts.hits, counts.support)
    precision = _ratios(counts.hits, counts.answered)
    specificity = _ratios(others - false_alarms, others)
    by_falling_count = [label for members in groups.values() for label in members]
    return {
        **_group_means(recall, groups),
        "accuracy": float(counts.hits.sum() / samples) if samples else None,
        "last_ten": _mean(recall[label] for label in by_falling_count[-_LAST_CLASSES:]),
        "per_class": {
            name: {
                "support": round(float(counts.support[label])),
                "recall": recall[label],
                "precision": precision[label],
                "specificity": specificity[label],
            }
            for label, name in enumerate(classes)
        },
    }


def personalised(hits: Array, support: Array, training_counts: Array) -> PersonalisedScores:
    """Return the accuracy of each client's model, with classes weighted by its training counts.

    `hits` has a row for each client, or one row if they share a model.
    """
    tested = support > 0
    recalls = hits[:, tested] / support[tested]
    weights = training_counts[:, tested]
    accuracies = _ratios((recalls * weights).sum(axis=1), weights.sum(axis=1))
    known = [accuracy for accuracy in accuracies if accuracy is not None]
    return {
        "mean": _mean(known),
        "worst": min(known, default=None),
        "balanced": float(recalls.mean()),
    }


def at_own_mix(
    target: Target, labels: Array, probabilities: Array, assumed: Array, training_counts: Array
) -> PersonalisedScores | None:
    """Return personalised scores when each client retargets the shared model to its class mix."""
    if len(training_counts) * probabilities.size > _MOST_RETARGETED:
        return None
    ratios = (shares_of(training_counts) / assumed).astype(probabilities.dtype)
    hits = [target.hits(labels, MOST_PROBABLE(probabilities * ratio)) for ratio in ratios]
    return personalised(np.array(hits), target.counts(labels), training_counts)


def areas_under_roc(
    histograms: ScoreHistograms, classes: Sequence[str], groups: Groups
) -> AreasUnderRoc:
    """Return each class's one-against-rest AUC, and its mean in each group."""
    areas = [histograms.area_under_roc(label) for label in range(len(classes))]
    return {**_group_means(areas, groups), "per_class": dict(zip(classes, areas, strict=True))}


_Figures = TypeVar("_Figures")


def settled(window: Sequence[_Figures]) -> _Figures:
    """Return the mean of every figure over some rounds' scores. Sample counts stay as they are."""
    first: Any = window[0]
    rounds = cast(Sequence[Any], window)
    if isinstance(first, dict):
        return cast(_Figures, {key: settled([scores[key] for scores in rounds]) for key in first})
    return cast(_Figures, first if isinstance(first, int) else _mean(rounds))


def _group_means(values: Sequence[float | None], groups: Groups) -> GroupMeans:
    def mean_in(group: str) -> float | None:
        return _mean(values[label] for label in groups[group])

    return {
        "many": mean_in("many"),
        "medium": mean_in("medium"),
        "few": mean_in("few"),
        "balanced": _mean(values),
    }


def _ratios(tops: Array, bottoms: Array) -> list[float | None]:
    pairs = zip(tops.tolist(), bottoms.tolist(), strict=True)
    return [top / bottom if bottom else None for top, bottom in pairs]


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
