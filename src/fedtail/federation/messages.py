"""What the server and the clients send each other, and the protocol that runtimes implement."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedtail.methods.views import Tensors

#: Tensors for each part, by the part's name.
ByPart = dict[str, Tensors]


class Packed(NamedTuple):
    """A model's shared tensors as two vectors. `Packing` converts to and from this form."""

    floats: Tensor
    integers: Tensor


@dataclass(frozen=True)
class Broadcast:
    """From the server: a model to train, to answer a query at, or to score."""

    round: int
    model: Packed
    tail: Tensor | None = None
    announced: ByPart = field(default_factory=dict)

    def tensors(self) -> list[Tensor]:
        return [*self.model, *_present(self.tail), *flattened(self.announced)]


@dataclass(frozen=True)
class Report:
    """From a client that has trained. Its model waits until the server asks for it."""

    client: str
    samples: int
    head_gradient: Tensor | None = None
    reports: ByPart = field(default_factory=dict)
    tallies: ByPart = field(default_factory=dict)

    def tensors(self) -> list[Tensor]:
        return [*_present(self.head_gradient), *flattened(self.reports), *flattened(self.tallies)]


@dataclass(frozen=True)
class Outcomes:
    """How a model did on one held-out split. Confusion rows are true classes."""

    #: Over all samples. With personal models, the mean of the clients' matrices.
    confusion: NDArray[Any]
    #: For each client that has held-out samples of its own.
    by_site: Mapping[str, NDArray[np.int64]]
    #: With personal models, each client's correct predictions by class over all samples.
    correct: Mapping[str, NDArray[np.int64]] | None = None


class Clients(Protocol):
    """Where the clients run. Results come in the order of `names`, less any that have failed."""

    def train(self, broadcast: Broadcast, names: Sequence[str]) -> Iterator[Report]:
        """Train these clients, and keep their models until the next round."""

    def collect(self, names: Sequence[str]) -> Iterator[tuple[str, Packed]]:
        """Upload these clients' trained models."""

    def query(self, broadcast: Broadcast, names: Sequence[str]) -> Iterator[tuple[str, Tensors]]:
        """Each client's answer to the one part that the broadcast announces for."""

    def score(self, broadcast: Broadcast) -> dict[str, Outcomes]:
        """Confusion counts on each held-out split."""


def confusion(truth: NDArray[Any], chosen: NDArray[Any], classes: int) -> NDArray[np.int64]:
    """Counts by true and chosen class. `chosen` may have a row for each of several models."""
    cells = (truth * classes + chosen).ravel()
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes)


def flattened(by_part: ByPart) -> list[Tensor]:
    return [tensor for tensors in by_part.values() for tensor in tensors.values()]


def size(tensors: Iterable[Tensor]) -> int:
    """A payload's bytes, without any transport's framing."""
    return sum(tensor.nbytes for tensor in tensors)


def finite(tensors: Iterable[Tensor]) -> bool:
    """Whether there is no NaN or infinity. Values whose sum overflows count as infinite."""
    return all(math.isfinite(tensor.sum()) for tensor in tensors if tensor.is_floating_point())


def _present(tensor: Tensor | None) -> list[Tensor]:
    return [] if tensor is None else [tensor]
