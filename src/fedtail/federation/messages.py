"""What the server asks of clients, and what they reply."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from numpy.typing import NDArray
from pydantic import ConfigDict
from torch import Tensor

from fedtail.data.subgroups import Subgrouping
from fedtail.federation.packing import FLOATS
from fedtail.methods.views import Rows, Tensors

#: Tensors under the name of the part that they belong to, or of one of the items below.
Grouped = dict[str, Tensors]

# The items that fedtail itself sends. Each has a space in it, which no part's name can have.
COLUMN_SUMS = "column sums"
COLUMN_HISTOGRAMS = "column histograms"
COLUMN_SUMMARIES = "column summaries"
CHANNELS_AS_COLUMNS = "channels as columns"
HELD_OUT_COUNTS = "held-out counts"
CLASS_COUNTS = "class counts"
SMALL_CLASSES = "patients of small classes"
HEAD_GRADIENT = "head gradient"
TRAINED_MODEL = "trained model"
OUTCOME_COUNTS = "outcome counts"
CONFUSION_COUNTS = "confusion counts"
SCORE_HISTOGRAMS = "score histograms"
BUNDLED_COUNTS = "counts by group"
SUBGROUP_COUNTS = "subgroup counts"
INPUT_IMPORTANCE = "input importance"
PERSONAL_TENSORS = "personal tensors"
CROSS_SCORING = "personal models scored at other sites"
VALIDATION_ANSWERS = "validation rows"
CLASS_COUNTS_BY_SITE = "class counts by site"
CATEGORY_NAMES = "category names"
SCORES_BY_SITE = "scores by site"


class Message:
    """A dataclass that can cross a network, and be checked against its types on arrival."""

    __pydantic_config__ = ConfigDict(arbitrary_types_allowed=True, extra="forbid")


@dataclass(frozen=True)
class Request(Message):
    """Something that the server asks of clients."""

    #: Its name in logs and on the wire.
    name: ClassVar[str]

    def size(self) -> int:
        """Return the bytes that it costs to send to one client, without framing."""
        return 0


@dataclass(frozen=True)
class Describe(Request):
    """Before training: name your classes and categories, and count and sum your samples."""

    name = "summarise"


@dataclass(frozen=True)
class Headcount(Request):
    """In place of `Describe` in a private run: count each class's training units."""

    name = "count"


@dataclass(frozen=True)
class Scatter(Request):
    """Before training: sum the squared distances from these means of all clients' samples."""

    name = "scatter"
    mean: Tensor
    #: Each column's low end, centre and high end, if sums over the values in between are wanted.
    usual: Tensor | None = None


@dataclass(frozen=True)
class Broadcast(Message):
    """The model that a request is about, with whatever goes with it."""

    round: int
    model: Tensors
    tail: Tensor | None = None
    announced: Grouped = field(default_factory=dict)


@dataclass(frozen=True)
class ModelRequest(Request):
    """A request that comes with a model."""

    broadcast: Broadcast

    def size(self) -> int:
        broadcast = self.broadcast
        tail = 0 if broadcast.tail is None else broadcast.tail.nbytes
        return size(broadcast.model.values()) + tail + size(flattened(broadcast.announced))

    def rounds_trained(self) -> int:
        """Return the round after which the client's state is wanted."""
        return self.broadcast.round


@dataclass(frozen=True)
class Train(ModelRequest):
    """Train this model, report, and keep the result until it is asked for."""

    name = "train"

    def rounds_trained(self) -> int:
        return self.broadcast.round - 1


@dataclass(frozen=True)
class Upload(Request):
    """Send the model that you trained in this round."""

    name = "upload"
    round: int
    #: Whether some part sees each model, and not only their average.
    shown: bool = False
    #: Under secure sums, for the mean head gradient: the head's weight as it was sent, and where
    #: it starts among the packed floats.
    head: Tensor | None = None
    head_at: int = 0


@dataclass(frozen=True)
class Query(ModelRequest):
    """Give this part's `answer`."""

    name = "query"
    part: str
    rows: Rows = "training"
    #: Whether the round's training is still to come.
    before_training: bool = False

    def rounds_trained(self) -> int:
        return self.broadcast.round - 1 if self.before_training else self.broadcast.round


@dataclass(frozen=True)
class Personal(ModelRequest):
    """Send the tensors in which your own model differs from this one."""

    name = "personal"


@dataclass(frozen=True)
class Score(ModelRequest):
    """Count this model's outcomes on your held-out samples."""

    name = "score"
    #: Every client's personal tensors, stacked in the job's order. Without them, a client that
    #: keeps tensors scores its own model alone.
    personal: Tensors = field(default_factory=dict)
    #: Whether this is the saved model, for which confusion counts and histograms are wanted too.
    final: bool = False
    #: For the final model: what moves its risks to the scored mix, and the subgroups to count by.
    mix_ratio: Tensor | None = None
    subgroups: list[Subgrouping] = field(default_factory=list)
    #: What to add to the logits, with a row for each personal model or one for the global model.
    shift: Tensor | None = None
    #: For the final model: what to add to the logits to make risks of them, in the same form.
    risk_shift: Tensor | None = None


@dataclass(frozen=True)
class NoisyScore(ModelRequest):
    """In place of `Score` at a private run's real sites: count outcomes by test unit."""

    name = "noisy score"
    #: As in `Score`. It serves only the predictions that a site keeps for itself.
    risk_shift: Tensor | None = None


@dataclass(frozen=True)
class Shuffle(ModelRequest):
    """Shuffle each input among your test samples, and sum what their classes lose by it."""

    name = "shuffle"
    #: The share of each class's samples to use.
    rates: Tensor
    #: As in `Score`.
    personal: Tensors = field(default_factory=dict)


REQUESTS: dict[str, type[Request]] = {
    kind.name: kind
    for kind in (
        *(Describe, Headcount, Scatter, Train, Upload),
        *(Query, Personal, Score, NoisyScore, Shuffle),
    )
}


@dataclass
class Reply(Message):
    """All that one client sends for one request."""

    client: str
    #: What the server needs only as a sum over clients.
    summed: Grouped = field(default_factory=dict)
    #: What the server needs from each client separately.
    shown: Grouped = field(default_factory=dict)
    #: How many samples it has to train on, or has just trained on.
    samples: int = 0
    #: Before training: plain values that describe its data, such as its classes' names.
    described: dict[str, Any] = field(default_factory=dict)

    def tensors(self) -> list[Tensor]:
        """Return every tensor that it holds."""
        return [*flattened(self.summed), *flattened(self.shown)]


def upload_reply(client: str, request: Upload, packed: Tensors) -> Reply:
    """Return the reply that carries a client's trained model."""
    if request.shown:
        return Reply(client, shown={TRAINED_MODEL: packed})
    if request.head is not None:
        trained = packed[FLOATS][request.head_at :][: request.head.numel()]
        packed = {**packed, HEAD_GRADIENT: request.head - trained.view(request.head.shape)}
    return Reply(client, summed={TRAINED_MODEL: packed})


def sparse_counts(cells: NDArray[Any], counts: NDArray[Any], length: int) -> Tensor:
    """Return a vector of this length that is zero except at these cells, in the form to send."""
    indices, values = torch.from_numpy(cells)[None], torch.from_numpy(counts)
    return torch.sparse_coo_tensor(indices, values, (length,), check_invariants=False)


def counted_cells(vector: Tensor) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the cells in rising order and the counts of a `sparse_counts`, or of a sum of them."""
    sparse = vector.to_sparse().coalesce()
    return sparse.indices()[0].numpy(), sparse.values().numpy()


def flattened(grouped: Grouped) -> list[Tensor]:
    """Return the tensors of all groups."""
    return [tensor for tensors in grouped.values() for tensor in tensors.values()]


def size(tensors: Iterable[Tensor]) -> int:
    """Return a payload's bytes, without any transport's framing."""
    total = 0
    for tensor in tensors:
        if tensor.is_sparse:
            total += tensor._indices().nbytes + tensor._values().nbytes
        else:
            total += tensor.nbytes
    return total


def finite(tensors: Iterable[Tensor]) -> bool:
    """Return whether there is no NaN or infinity. Values whose sum overflows count as infinite."""
    floats = (tensor for tensor in tensors if tensor.is_floating_point())
    return all(math.isfinite(listed_values(tensor).sum()) for tensor in floats)


def listed_values(tensor: Tensor) -> Tensor:
    """Return a tensor's values, without the zeros that a sparse one leaves out."""
    return tensor._values() if tensor.is_sparse else tensor
