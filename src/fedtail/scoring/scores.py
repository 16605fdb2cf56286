"""Scores from per-class counts and histograms. Whatever cannot be measured is None, never 0."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NotRequired, Self, TypeVar, cast, get_args

import numpy as np
from typing_extensions import TypedDict

from fedtail.data.dataset import Array
from fedtail.data.targets import Target
from fedtail.scoring.class_mix import shares_of
from fedtail.scoring.decisions import MOST_PROBABLE

Headline = Literal["many", "medium", "few", "balanced", "accuracy"]
HEADLINE: tuple[Headline, ...] = ("many", "medium", "few", "balanced", "accuracy")
PERSONALISED: tuple[Literal["mean", "worst", "balanced"], ...] = ("mean", "worst", "balanced")

#: The labels of Many, Medium and Few, each from the commonest on.
Groups = Mapping[str, Sequence[int]]

#: The shares that a class's outcomes give. `clearance` is the negative predictive value.
Rate = Literal["recall", "precision", "false_alarms", "specificity", "clearance"]
RATES: tuple[Rate, ...] = get_args(Rate)

_LAST_CLASSES = 10
#: Clients × test samples × classes, past which `at_own_mix` would take longer than it is worth.
_MOST_RETARGETED = 1e9


class ClassScores(TypedDict):
    support: int
    recall: float | None
    precision: float | None
    specificity: float | None
    #: The rest are only in a final model's scores, and need score histograms.
    auroc: NotRequired[float | None]
    auprc: NotRequired[float | None]
    brier: NotRequired[float | None]
    #: The 95% interval of each of those three.
    intervals: NotRequired[dict[str, list[float]]]
    #: Where samples have groups: by what factor those raise the variance of each of `RATES`.
    design_effects: NotRequired[dict[str, float]]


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


class ByClass(GroupMeans):
    """A figure of each class, beside its means."""

    per_class: dict[str, float | None]


class SubgroupCounts(TypedDict):
    """The `OutcomeCounts` of one subgroup's samples."""

    support: list[int]
    answered: list[int]
    hits: list[int]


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

    @classmethod
    def from_plain(cls, plain: SubgroupCounts) -> Self:
        """Return the counts that a summary holds."""
        return cls(np.array(plain["support"]), np.array(plain["answered"]), np.array(plain["hits"]))

    def rate(self, name: Rate) -> tuple[Array, Array]:
        """Return each class's events and trials for one of the rates."""
        return self._rates[name]

    @cached_property
    def _rates(self) -> dict[Rate, tuple[Array, Array]]:
        samples = self.support.sum(axis=0)
        others = samples - self.support
        false_alarms = self.answered - self.hits
        cleared = others - false_alarms
        return {
            "recall": (self.hits, self.support),
            "precision": (self.hits, self.answered),
            "false_alarms": (false_alarms, others),
            "specificity": (cleared, others),
            "clearance": (cleared, samples - self.answered),
        }


def counts_by_holder(
    target: Target, labels: Array, answers: Array, holders: Array, holder_count: int
) -> Array:
    """Return the outcomes in each part of some samples, as (field of the counts, part, class)."""
    is_hit = answers == labels
    return np.stack(
        [
            target.counts_by_holder(labels, holders, holder_count),
            target.counts_by_holder(answers, holders, holder_count),
            target.counts_by_holder(labels[is_hit], holders[is_hit], holder_count),
        ]
    )


def by_subgroup(titles: Sequence[str], counts: Array) -> dict[str, SubgroupCounts]:
    """Return what `counts_by_holder` gives as plain values, for the subgroups that have samples."""
    support, answered, hits = counts.round().astype(int).tolist()
    return {
        title: {"support": support[at], "answered": answered[at], "hits": hits[at]}
        for at, title in enumerate(titles)
        if any(support[at])
    }


def score(counts: OutcomeCounts, classes: Sequence[str], groups: Groups) -> Scores:
    """Return the scores that these counts give."""
    samples = counts.support.sum()
    recall = ratios(*counts.rate("recall"))
    precision = ratios(*counts.rate("precision"))
    specificity = ratios(*counts.rate("specificity"))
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
    accuracies = ratios((recalls * weights).sum(axis=1), weights.sum(axis=1))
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


def by_class(values: Sequence[float | None], classes: Sequence[str], groups: Groups) -> ByClass:
    """Return a figure of each class, with its mean in each group."""
    return {**_group_means(values, groups), "per_class": dict(zip(classes, values, strict=True))}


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


def ratios(tops: Array, bottoms: Array) -> list[float | None]:
    """Return each quotient, or None where there is nothing to divide by."""
    pairs = zip(tops.tolist(), bottoms.tolist(), strict=True)
    return [top / bottom if bottom else None for top, bottom in pairs]


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
