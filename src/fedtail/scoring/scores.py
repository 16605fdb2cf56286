"""Scores from per-class counts and histograms. Whatever cannot be measured is None, never 0."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal, NotRequired, Self, TypeVar, cast, get_args

import numpy as np
from typing_extensions import TypedDict

from fedtail.data.dataset import Array
from fedtail.data.targets import Target, shares_of
from fedtail.scoring.decisions import MOST_PROBABLE

Headline = Literal["many", "medium", "few", "balanced", "accuracy"]
HEADLINE: tuple[Headline, ...] = ("many", "medium", "few", "balanced", "accuracy")
GROUP_MEANS: tuple[Literal["many", "medium", "few", "balanced"], ...] = (
    "many",
    "medium",
    "few",
    "balanced",
)
PERSONALISED: tuple[Literal["mean", "worst", "balanced"], ...] = ("mean", "worst", "balanced")

#: The labels of Many, Medium and Few, each from the commonest on.
Groups = Mapping[str, Sequence[int]]

#: The shares that a class's outcomes give. `clearance` is the negative predictive value.
Rate = Literal["recall", "precision", "false_alarms", "specificity", "clearance"]
RATES: tuple[Rate, ...] = get_args(Rate)

_LAST_CLASSES = 10
#: Clients × test samples × classes, past which `at_own_mix` would take longer than it is worth.
_MOST_RETARGETED = 1e9


class RiskScores(TypedDict, total=False):
    """What the histograms of one class's risks give. Only a final model has them."""

    auroc: float | None
    auprc: float | None
    brier: float | None
    #: The sum of the risks, the cases over that sum, and the calibration slope and intercept.
    expected: float | None
    observed_over_expected: float | None
    slope: float | None
    intercept: float | None
    #: The 95% interval of each figure that has one.
    intervals: dict[str, list[float]]


class ClassScores(RiskScores):
    support: int
    recall: float | None
    precision: float | None
    specificity: float | None
    #: With groups or folds: by what factor those raise the variance of each of `RATES`.
    design_effects: NotRequired[dict[str, float]]


class GroupMeans(TypedDict):
    """A per-class figure's mean in each group of classes, and over all classes."""

    many: float | None
    medium: float | None
    few: float | None
    balanced: float | None


class Scores(GroupMeans):
    """Means of `headline_by_class`, plain accuracy, and each class's own figures."""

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
    others: NotRequired[list[int]]
    unknown: NotRequired[list[int]]


@dataclass(frozen=True)
class OutcomeCounts:
    """For each class: its samples, the samples that were given it, and those that are both."""

    support: Array
    answered: Array
    hits: Array
    #: With several labels: the samples known to lack the class, and those where it is unknown.
    #: The latter are in no other count.
    others: Array | None = None
    unknown: Array | None = None

    @classmethod
    def of(cls, target: Target, labels: Array, answers: Array) -> Self:
        """Count one model's answers."""
        holders = np.zeros(len(labels), np.int64)
        return cls(*target.outcomes_by_holder(labels, answers, holders, 1)[:, 0])

    @classmethod
    def from_plain(cls, plain: SubgroupCounts) -> Self:
        """Return the counts that a summary holds."""
        return cls(**{name: np.array(counts) for name, counts in plain.items()})

    def plain(self) -> SubgroupCounts:
        """Return the counts as a summary holds them."""
        names = (field.name for field in fields(self))
        whole = self.stacked().round().astype(int).tolist()
        return cast(SubgroupCounts, dict(zip(names, whole, strict=False)))

    def stacked(self) -> Array:
        """Return the counts that there are, in the order of the fields."""
        counts = (getattr(self, field.name) for field in fields(self))
        return np.stack([found for found in counts if found is not None])

    @property
    def multi_label(self) -> bool:
        return self.others is not None

    @property
    def known(self) -> Array:
        """For each class, the samples of which it is known whether they are cases."""
        if self.others is None:
            return np.broadcast_to(self.support.sum(axis=0), self.support.shape)
        known: Array = self.support + self.others
        return known

    @property
    def samples(self) -> float:
        return float(self.known[0] + (0 if self.unknown is None else self.unknown[0]))

    def rate(self, name: Rate) -> tuple[Array, Array]:
        """Return each class's events and trials for one of the rates."""
        return self._rates[name]

    @cached_property
    def _rates(self) -> dict[Rate, tuple[Array, Array]]:
        samples = self.known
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


def by_subgroup(titles: Sequence[str], counts: Array) -> dict[str, SubgroupCounts]:
    """Return `Target.outcomes_by_holder` as plain values, for the subgroups that have samples."""
    parts = {title: OutcomeCounts(*counts[:, at]) for at, title in enumerate(titles)}
    return {title: part.plain() for title, part in parts.items() if round(part.samples)}


def score(counts: OutcomeCounts, classes: Sequence[str], groups: Groups) -> Scores:
    """Return the scores that these counts give."""
    recall = ratios(*counts.rate("recall"))
    precision = ratios(*counts.rate("precision"))
    specificity = ratios(*counts.rate("specificity"))
    headline = headline_by_class(counts)
    right, asked = counts.hits.sum(), counts.support.sum()
    if counts.multi_label:
        right, asked = right + counts.rate("specificity")[0].sum(), counts.known.sum()
    by_falling_count = [label for members in groups.values() for label in members]
    return {
        **group_means(headline, groups),
        "accuracy": float(right / asked) if asked else None,
        "last_ten": _mean(headline[label] for label in by_falling_count[-_LAST_CLASSES:]),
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


def headline_by_class(counts: OutcomeCounts) -> list[float | None]:
    """Return what Many, Medium and Few are means of: each class's recall.

    With several labels, saying yes to all would make that perfect, so it is the mean of each
    label's sensitivity and specificity.
    """
    recalls = ratios(*counts.rate("recall"))
    if not counts.multi_label:
        return recalls
    pairs = zip(recalls, ratios(*counts.rate("specificity")), strict=True)
    return [None if None in pair else _mean(pair) for pair in pairs]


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
    return {**group_means(values, groups), "per_class": dict(zip(classes, values, strict=True))}


_Figures = TypeVar("_Figures")


def settled(window: Sequence[_Figures]) -> _Figures:
    """Return the mean of every figure over some rounds' scores. Sample counts stay as they are."""
    first: Any = window[0]
    rounds = cast(Sequence[Any], window)
    if isinstance(first, dict):
        return cast(_Figures, {key: settled([scores[key] for scores in rounds]) for key in first})
    return cast(_Figures, first if isinstance(first, int) else _mean(rounds))


def group_means(values: Sequence[float | None], groups: Groups) -> GroupMeans:
    """Return a figure's mean in each group of classes, and over them all."""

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
