"""From probabilities to an answer. Scoring, `predict`, `evaluate` and ONNX all decide here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from torch import Tensor

from fedtail.data.dataset import Array

_Values = TypeVar("_Values", Array, Tensor)


@dataclass(frozen=True)
class Decision:
    """A rule that answers with the most probable class, and with the first of equals.

    Thresholds apply to `scores`, which are the probabilities before any retargeting. On tensors,
    the rule can be traced into ONNX.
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

    def candidates(self, probabilities: _Values, scores: _Values) -> _Values:
        """Return whether each class is a candidate. A sample that has none gets its answer."""
        assert self.floors is not None
        reaches = scores >= _like(scores, self.floors)
        is_answer = _like(scores, range(len(self.floors))) == self(probabilities, scores)[:, None]
        chosen: _Values = reaches | (is_answer & (reaches.sum(-1) == 0)[:, None])
        return chosen


def _like(values: _Values, numbers: Sequence[float]) -> _Values:
    if isinstance(values, Tensor):
        return values.new_tensor(list(numbers))
    return np.array(numbers, values.dtype)


MOST_PROBABLE = Decision()
