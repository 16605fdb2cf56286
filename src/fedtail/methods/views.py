"""What a part's hooks are shown: the task, a batch, a client or the server."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Task:
    """What everyone knows before training starts."""

    #: Class names. Labels are positions in this list.
    classes: tuple[str, ...]
    #: The number of training samples of each client that takes part.
    sizes: Mapping[str, int]
    #: The size of the backbone's output.
    features: int
    #: Class counts summed over clients. None unless some part needs "class counts".
    counts: Tensor | None = None


@dataclass(frozen=True)
class Batch:
    """One client's batch, before the model sees it.

    Hooks that get a batch run under `torch.vmap` when clients are stacked. There a short batch is
    padded, so reduce over samples with `mean` or `mask`, and do not branch on tensor values.
    """

    inputs: Tensor
    labels: Tensor
    #: 1 for a real sample and 0 for padding, which always comes last.
    mask: Tensor
    #: Uniform draws from (0, 1), with a row for each sample and `Part.draws` columns.
    random: Tensor
    #: The client's own class counts, as floats.
    counts: Tensor
    #: What this part's server side announced for the round.
    announced: Mapping[str, Tensor]

    def mean(self, values: Tensor) -> Tensor:
        """The mean of one value for each sample, leaving out padding."""
        return (values * self.mask).sum(dim=-1) / self.mask.sum(dim=-1)


@dataclass(frozen=True)
class Step(Batch):
    """A batch after the forward pass."""

    features: Tensor
    logits: Tensor
    #: The trainable parameters by name, such as "head.weight".
    parameters: Mapping[str, Tensor]
    #: The same parameters as the client received them this round.
    received: Mapping[str, Tensor]
    #: This part's own trainable parameters, from `Part.extras`.
    extras: Mapping[str, Tensor]


@dataclass(frozen=True)
class Client:
    """One client, outside its training steps. Its tensors are on the training device."""

    labels: Tensor
    #: Its class counts, as floats.
    counts: Tensor
    #: True for each tail class. None unless some part needs the "tail".
    tail: Tensor | None
    #: What this part's server side announced for the round, or asked with.
    announced: Mapping[str, Tensor]
    #: The received model's head. Leave it unchanged.
    head: nn.Module
    #: `features(which)` gives the received backbone's features, in evaluation mode, for the
    #: samples that a mask or positions select. `features()` gives them all.
    features: Callable[..., Tensor]
    #: This part's state at this client, from `Part.client_state`.
    state: Mapping[str, Tensor]
    #: In `report` and `tally`, the model's tensors after local training. Otherwise empty.
    trained: Mapping[str, Tensor]
    _rng: Callable[[], np.random.Generator]

    def rng(self) -> np.random.Generator:
        """A generator seeded by the run's seed, this part and hook, the round and the client."""
        return self._rng()


@dataclass
class Server:
    """The server in one round, as one part sees it. Its tensors are on the CPU.

    Everything about clients is keyed by their names.
    """

    task: Task
    #: Counts from 1.
    round: int
    #: This part's state: tensors and plain values in dicts and lists. Change it in place. It is
    #: empty in the first round and saved in every checkpoint.
    state: dict[str, Any]
    #: The global model's tensors: as broadcast, or in `serve` as the round left them.
    model: Mapping[str, Tensor]
    #: The names in `model` that are trained, as opposed to buffers.
    parameters: tuple[str, ...]
    #: True for each tail class. None unless some part needs the "tail".
    tail: Tensor | None
    #: Seeded by the run's seed, this part and the round.
    rng: np.random.Generator
    #: In `weigh`, the participants' weights so far. Later, the shares that the average used.
    weights: Mapping[str, float] = field(default_factory=dict)
    #: Each participant's received head minus its trained head, if some part needs that.
    head_gradients: Mapping[str, Tensor] = field(default_factory=dict)
    #: What each participant's `report` returned.
    reports: Mapping[str, Tensors] = field(default_factory=dict)
    #: The sum of what the participants' `tally` returned.
    totals: Mapping[str, Tensor] = field(default_factory=dict)
    #: Values for `clients.csv`: `columns[column][client] = value`, for the part's `columns`.
    columns: dict[str, Mapping[str, float]] = field(default_factory=dict)
    _ask: Callable[[Tensors], Tensors] | None = None

    def ask(self, **announced: Tensor) -> Tensors:
        """In `serve`: the sum over all clients of this part's `answer` at the new model."""
        if self._ask is None:
            raise RuntimeError("Server.ask works only inside Part.serve.")
        return self._ask(announced)
