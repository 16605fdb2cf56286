"""What a sample's label means. Code that counts, splits, trains or scores by label asks here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

_Array = NDArray[Any]


@dataclass(frozen=True)
class Target:
    """Each sample has exactly one class, and its label is that class's position in `classes`."""

    classes: Sequence[str]

    def __len__(self) -> int:
        return len(self.classes)

    def names(self, labels: _Array) -> list[str]:
        """Return each label as users write it."""
        names: list[str] = np.array(self.classes, object)[labels].tolist()
        return names

    def counts(self, labels: _Array) -> _Array:
        """Return the number of samples of each class."""
        return np.bincount(labels, minlength=len(self))

    def counts_by_holder(self, labels: _Array, holders: _Array, holder_count: int) -> _Array:
        """Return the class counts of each holder, given every sample's holder as a position."""
        cells = holders * len(self) + labels
        counts = np.bincount(cells, minlength=holder_count * len(self))
        return counts.reshape(holder_count, len(self))

    def strata(self, labels: _Array) -> _Array:
        """Return the class by which each sample is held out and dealt to a client."""
        return labels

    def membership(self, labels: _Array) -> _Array:
        """Return whether each sample is a case of each class, as (sample, class)."""
        members: _Array = labels[:, None] == np.arange(len(self))
        return members

    def hits(self, labels: _Array, answers: _Array) -> _Array:
        """Return the number of each class's samples that were given their class."""
        return self.counts(labels[answers == labels])

    @staticmethod
    def probabilities(logits: "Tensor") -> "Tensor":
        """Return each class's probability."""
        return logits.softmax(dim=-1)

    @staticmethod
    def log_likelihoods(
        logits: "Tensor", labels: "Tensor", soft_labels: "Tensor | None" = None
    ) -> "Tensor":
        """Return ln p(label) for each sample, whose negative is the usual loss.

        Soft labels give each sample a share of every class, and then take the labels' place.
        """
        log_probabilities = logits.log_softmax(dim=-1)
        if soft_labels is not None:
            return (soft_labels * log_probabilities).sum(dim=-1)
        return log_probabilities.gather(-1, labels[..., None])[..., 0]
