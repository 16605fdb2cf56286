"""The protocol that every method is written in."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from fedtail.config.schema import Options
from fedtail.methods.views import Batch, Client, Server, Step, Task, Tensors

Slot = Literal[
    "loss", "penalty", "weights", "intervention", "server step", "served head", "personalisation"
]
Need = Literal[
    "tail",
    "class counts",
    "head gradient",
    "linear head",
    "shared head",
    "balanced loss",
    "pooled data",
]

#: Every part class by `module:Name`, so that one defined in a notebook can be found again.
DEFINED: dict[str, type["Part"]] = {}


class Part(Options):
    """One ingredient of a method. Subclass it and override only the hooks that you need.

    Annotated attributes are the part's options, checked by pydantic. A part is frozen: all that
    changes lives in the state that hooks are given. `part + "crepa"` makes a method.
    """

    #: A method has any number of penalties, and at most one part in each other slot.
    slot: ClassVar[Slot]

    def needs(self) -> set[Need]:
        """What the rest of the method must provide. An unmet need is refused before training."""
        return set()

    def discloses(self) -> Mapping[str, str]:
        """Each tensor that its client side sends, with what it is. Sending another is an error."""
        return {}

    def cycle(self) -> int:
        """The period, in rounds, with which it makes scores rise and fall."""
        return 1

    def drops(self, round: int) -> bool:
        """Whether `weigh` may give a zero in this round. If none may, models come with reports."""
        return self.slot == "intervention"

    def columns(self, task: Task) -> list[str]:
        """The columns of `clients.csv` that it fills through `Server.columns`."""
        return []

    def balances(self) -> bool:
        """Whether it makes the served model's probabilities assume equally common classes."""
        return False

    # The model

    def head(self, features: int, classes: int) -> nn.Module | None:
        """A head to use in place of the linear one. Its `weight` has a row for each class."""
        return None

    def extras(self, task: Task) -> Tensors:
        """Initial values of parameters of its own. They are trained and averaged, not served."""
        return {}

    def keeps(self, name: str) -> bool:
        """Whether the model tensor with this name stays with each client and is never averaged."""
        return False

    # A client's training steps. `transform` and `loss` are pure functions of tensors.

    def client_state(self, task: Task) -> Tensors:
        """Every client's initial state. It lasts across rounds and keeps its shapes."""
        return {}

    def draws(self, task: Task) -> int:
        """How many random numbers `Batch.random` holds for each sample."""
        return 0

    def resample(self, client: Client, order: Tensor) -> Tensor:
        """The positions to train on in one epoch, given a shuffle of them all."""
        return order

    def transform(self, batch: Batch, state: Tensors) -> tuple[Batch, Tensors]:
        """Change a batch's inputs, labels or mask, with `dataclasses.replace`."""
        return batch, state

    def loss(self, step: Step, state: Tensors) -> tuple[Tensor, Tensors]:
        """A scalar and the new state. In the loss slot it replaces cross-entropy; else it adds."""
        return step.logits.new_zeros(()), state

    # What a client sends besides its model

    def report(self, client: Client) -> Tensors:
        """After training: tensors that the server sees for each client."""
        return {}

    def tally(self, client: Client) -> Tensors:
        """After training: tensors of which the server keeps only the sum."""
        return {}

    def answer(self, client: Client) -> Tensors:
        """The reply to `Server.ask`. The server keeps only the sum."""
        return {}

    # The server, in the order of a round

    def announce(self, server: Server) -> Tensors:
        """Tensors to send with the model."""
        return {}

    def weigh(self, server: Server) -> Mapping[str, float]:
        """A non-negative weight for every participant. Zero means that it does not upload."""
        return server.weights

    def update(self, server: Server, average: Tensors) -> Tensors:
        """The next global model, given the weighted average of the uploads."""
        return average

    def serve(self, server: Server) -> Tensors:
        """Model tensors to replace when scoring or saving. Training goes on without them."""
        return {}

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        DEFINED[reference(cls)] = cls

    def __str__(self) -> str:
        given = self.model_dump(mode="json", exclude_unset=True)
        options = ", ".join(f"{k}={json.dumps(v)}" for k, v in given.items() if v is not None)
        return reference(type(self)) + (f"({options})" if options else "")

    def __add__(self, other: "Part | str") -> str:
        return f"{self}+{other}"

    def __radd__(self, other: str) -> str:
        return f"{other}+{self}"


def reference(part: type[Part]) -> str:
    return f"{part.__module__}:{part.__name__}"


def overrides(part: Part, hook: str) -> bool:
    """Whether a part does anything in a hook."""
    return getattr(type(part), hook) is not getattr(Part, hook)
