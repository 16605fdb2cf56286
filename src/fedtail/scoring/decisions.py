"""From probabilities to an answer. Scoring, `predict`, `evaluate` and ONNX all decide here."""

from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from fedtail.data.dataset import Array

_Values = TypeVar("_Values", Array, Tensor)


@dataclass(frozen=True)
class Decision:
    """A rule that answers with the most probable class, and with the first of equals."""

    def __call__(self, probabilities: _Values) -> _Values:
        """Return each sample's answer as a label. On tensors, it can be traced into ONNX."""
        answers: _Values = probabilities.argmax(-1)
        return answers


MOST_PROBABLE = Decision()
