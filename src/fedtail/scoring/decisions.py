"""From probabilities to an answer. Scoring, `predict`, `evaluate` and ONNX all decide here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np
from torch import Tensor

from fedtail.data.dataset import Array
from fedtail.data.targets import Target

_Values = TypeVar("_Values", Array, Tensor)


@dataclass(frozen=True)
class Decision:
    """A rule that answers with the most probable class, and with the first of equals.

    Its `probabilities` are at the class mix that the decision aims at. Thresholds apply to
    `scores`, which are the risks. On tensors, the rule can be traced into ONNX.
    """

    #: A class that is the answer exactly when its score reaches `threshold`.
    sought: int | None = None
    threshold: float = 0.0
    #: For each class, the score from which it is a candidate.
    floors: Sequence[float] | None = None

    def __call__(self, probabilities: _Values, scores: _Values | None = None) -> _Values:
        """Return each sample's answer as a label."""
        preferences = probabilities
        if self.sought is not None:
            assert scores is not None
            is_sought = _like(scores, range(scores.shape[1])) == self.sought
            reaches = scores[:, self.sought, None] >= self.threshold
            # No probability can make up for a gain or a loss of 2.
            preferences = probabilities + is_sought * (4.0 * reaches - 2.0)
        answers: _Values = preferences.argmax(-1)
        return answers

    def seeking(self, label: int, threshold: float) -> Self:
        """Return the rule that gives a class exactly when its score reaches a threshold."""
        return replace(self, sought=label, threshold=threshold)

    @property
    def sought_labels(self) -> set[int]:
        """The classes that go by a threshold."""
        return set() if self.sought is None else {self.sought}

    def candidates(self, answers: _Values, scores: _Values) -> _Values:
        """Return whether each class is a candidate. A sample that has none gets its answer."""
        assert self.floors is not None
        reaches = scores >= _like(scores, self.floors)
        is_answer = _like(scores, range(len(self.floors))) == answers[:, None]
        chosen: _Values = reaches | (is_answer & (reaches.sum(-1) == 0)[:, None])
        return chosen


@dataclass(frozen=True)
class MultiDecision(Decision):
    """A rule that gives each label whose probability is a half or more."""

    #: The labels that go by a threshold on their scores instead, each with that threshold.
    thresholds: tuple[tuple[int, float], ...] = ()

    def __call__(self, probabilities: _Values, scores: _Values | None = None) -> _Values:
        """Return each sample's answer as a row of marks."""
        margins = probabilities - 0.5
        for label, threshold in self.thresholds:
            assert scores is not None
            is_sought = _like(scores, [other == label for other in range(scores.shape[1])])
            margins = (1 - is_sought) * margins + is_sought * (scores - threshold)
        marks: _Values = (margins >= 0) * 1
        return marks

    def seeking(self, label: int, threshold: float) -> Self:
        return replace(self, thresholds=(*self.thresholds, (label, threshold)))

    @property
    def sought_labels(self) -> set[int]:
        return {label for label, _ in self.thresholds}


def _like(values: _Values, numbers: Sequence[float]) -> _Values:
    if isinstance(values, Tensor):
        return values.new_tensor(list(numbers))
    return np.array(numbers, values.dtype)


MOST_PROBABLE = Decision()


def usual_decision(target: Target) -> Decision:
    """Return the rule that holds where nothing has been promised."""
    return MultiDecision() if target.multi_label else MOST_PROBABLE
