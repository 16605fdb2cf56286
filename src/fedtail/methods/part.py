"""The protocol that every method is written in."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from fedtail.config.schema import Options
from fedtail.methods.views import Batch, Client, Cluster, Server, Step, Task, Tensors
from fedtail.models.input_form import InputForm

Slot = Literal[
    "loss",
    "penalty",
    "weights",
    "intervention",
    "server step",
    "served head",
    "personalisation",
    "whole model",
]
Need = Literal[
    "tail",
    "class counts",
    "class names",
    "head gradient",
    "linear head",
    "additive head",
    "shared head",
    "balanced loss",
    "pooled data",
    "pixels",
    "server samples",
    "uploads",
    "validation rows",
]

#: Every part class by `module:Name`, so that one defined in a notebook can be found again.
DEFINED: dict[str, type["Part"]] = {}


class Part(Options):
    """One ingredient of a method. Subclass it and override only the hooks that you need.

    Annotated attributes are the part's options, checked by pydantic. A part is frozen: all that
    changes lives in the state that hooks are given. `part + "crepa"` makes a method.

    Set `slot` to `loss`, `penalty`, `weights`, `intervention`, `server step`, `served head`,
    `personalisation` or `whole model`. A method has any number of penalties, and at most one part
    in each other slot. A part may use any hook, whatever its slot. A function whose name is close
    to a hook's is refused as a misspelling, and a hook that returns the wrong thing is named.

    In each round, the server calls `announce`, and each client trains with `resample`, `transform`
    and `loss`. The client then calls `after_training`, `report` and `tally`. The server calls
    `weigh`, averages the uploads and calls `update`. Before a model is scored or saved, it calls
    `serve`. Hooks are given a `Task`, `Batch`, `Step`, `Client` or `Server`:

    | For | Use |
    |---|---|
    | State shaped like the parameters | `task.shapes`, `client.received`, `client.trained` |
    | The length of local training | `client.rate`, `client.steps_taken` |
    | A second pass | `step.forward(inputs, parameters)`; outside training, `client.logits` |
    | Other views of an image | `batch.pixels` and `batch.scaled`, with the need `pixels` |
    | Mixed labels, or state for each sample | `batch.soft_labels`, `batch.indices` |
    | Asking some clients, or about held-out rows | `server.query(clients=…, rows="validation")` |
    | A rule other than the average | `server.uploads`, with the need `uploads` |
    | Training at the server | `server.samples`, `server.network`, with the need `server samples` |
    | Telling the user something | `server.warn` |

    `tests/published_parts.py` has a short published method for most of these.

    - `transform` and `loss` must be pure functions of tensors. The batched runtime maps them over
      many clients with `torch.vmap`, and pads short batches. A part that vmap cannot follow, or
      that counts the padding, still works: a short trial finds that out, and `--runtime auto` then
      trains one client at a time.
    - Take random numbers from `batch.random`, `client.rng()` or `server.rng`. Torch's global
      generator is also seeded for each hook.
    - A part whose clients use only `tally` and `answer`, asked of them all, runs under `--secure`.
      No part runs under `--epsilon`.
    - A run records a hash of the part's code, so edited code never reuses old results. The hash
      covers the file of its module, unless that is a script or a notebook, and the functions,
      classes, constants and objects that it reaches in any of your modules.
    - A model with a head or a backbone from your part needs that module to load. On another user's
      account it also needs `--trust-code`, since a file alone must not make fedtail import code.
    - A package can give a part a name, with an entry such as `jitter = "jitter:Jitter"` under
      `[project.entry-points."fedtail.parts"]` in its `pyproject.toml`.
    """

    #: A method has any number of penalties, and at most one part in each other slot.
    slot: ClassVar[Slot]

    # What it declares

    def needs(self) -> set[Need]:
        """Return what the rest of the run must provide. An unmet need is refused at the start.

        | Need | Gives |
        |---|---|
        | `tail` | `client.tail` and `server.tail`, which mark the rare classes |
        | `class counts` | `task.counts`, summed over the clients |
        | `head gradient` | `server.head_gradients` |
        | `pixels` | `batch.pixels`, the images before augmentation and scaling |
        | `class names` | `task.descriptions`, from `--class-names` |
        | `server samples` | `server.samples`, from `--server-data` and `--server-unlabelled` |
        | `uploads` | `server.uploads`, each client's trained model |
        | `validation rows` | Held-out samples, for `server.query(rows="validation")` |
        | `linear head` | A last layer that is linear |
        | `additive head` | A linear term in the logits, beside which `direct` may have trees |
        | `shared head` | One head for all clients |
        | `balanced loss` | A loss that corrects for the class prior |
        | `pooled data` | All training samples at one client, in a simulation |
        """
        return set()

    def supports_multi_label(self) -> bool:
        """Return whether it also works where a sample may have several labels, or none.

        `task.multi_label` then says which it is. With several, `labels` is (sample, class), and
        holds 1, 0, or −1 for unknown.
        """
        return False

    def discloses(self) -> Mapping[str, str]:
        """Return each tensor that its client side sends, with what it is. Others are an error."""
        return {}

    def optional_disclosures(self) -> set[str]:
        """Return those of `discloses` that it can do without. See `Server.withheld`."""
        return set()

    def by_site_disclosures(self) -> set[str]:
        """Return those of `discloses` that the server reads for each client, in `answer`.

        They are not summed. The result of `Server.query` has each client's in `by_site`.
        """
        return set()

    def sample_counts(self) -> set[str]:
        """Return those of `discloses` that count a client's samples, each at most once.

        A client whose counts are negative, or add up to more than its samples, is not believed.
        """
        return set()

    def trains_in_rounds(self) -> bool:
        """Return False if clients never train, so that `before_rounds` and `serve` do it all."""
        return True

    def cycle(self) -> int:
        """Return the period, in rounds, with which it makes scores rise and fall.

        The `settled` score is then a mean over whole periods.
        """
        return 1

    def drops(self, round: int) -> bool:
        """Return whether `weigh` may give a zero in this round.

        If no part's may, a real site sends its model with its report, which saves an exchange.
        """
        return self.slot == "intervention"

    def columns(self, task: Task) -> list[str]:
        """Return the columns of `clients.csv` that it fills through `Server.columns`."""
        return []

    def balances(self) -> bool:
        """Return whether it makes the served probabilities assume equally common classes.

        A loss that corrects for the class prior should say so. fedtail works out the model's risks
        at the true prevalence from this.
        """
        return False

    def served_mix(self, mix: Tensor, training_mix: Tensor) -> Tensor:
        """Return the class mix that probabilities assume with this part, given `mix` without it.

        It need not add up to 1. Override it where `balances` is too coarse. With several labels,
        all three hold each label's odds.
        """
        return torch.ones_like(mix) if self.balances() else mix

    # The model

    def head(self, features: int, classes: int) -> nn.Module | None:
        """Return a head to use in place of the linear one. Its `weight` has a row a class."""
        return None

    def whole_model(self, form: InputForm, classes: int) -> tuple[nn.Module, nn.Module] | None:
        """Return a backbone and a head to use in place of `--model`.

        Their buffers take the shapes of whatever `serve` gives for them. Under `local`, zeros that
        are added to the end of a buffer to match the other clients' must not change the model.
        """
        return None

    def companion(self, form: InputForm, classes: int) -> nn.Module | None:
        """Return a module that maps (inputs, the trained model's logits) to the served logits.

        It takes no part in training. `serve` gives its buffers, in any shapes, as `companion.NAME`.
        """
        return None

    def extras(self, task: Task) -> Tensors:
        """Return the first values of parameters of its own, which train and are never served.

        `loss` sees them as `step.extras`.
        """
        return {}

    def keeps(self, name: str) -> bool:
        """Return whether the model tensor with this name stays with each client, unaveraged."""
        return False

    def personalise(self, client: Client) -> Tensors:
        """Return the tensors in which this client's own model differs from the served one.

        The global model is saved too.
        """
        return {}

    # A client's training. `transform` and `loss` are pure functions of tensors.

    def client_state(self, task: Task) -> Tensors:
        """Return every client's first state. It lasts across rounds and keeps its shapes."""
        return {}

    def draws(self, task: Task) -> int:
        """Return how many random numbers `Batch.random` holds for each sample."""
        return 0

    def resample(self, client: Client, order: Tensor) -> Tensor:
        """Return the positions to train on in one epoch, given a shuffle of them all."""
        return order

    def transform(self, batch: Batch, state: Tensors) -> tuple[Batch, Tensors]:
        """Return a batch with other inputs, labels, soft labels or mask, and the new state."""
        return batch, state

    def loss(self, step: Step, state: Tensors) -> tuple[Tensor, Tensors]:
        """Return a scalar and the new state. In the loss slot it replaces cross-entropy."""
        return step.logits.new_zeros(()), state

    def after_training(self, client: Client) -> Tensors:
        """Return the client's new state, which `report` and `tally` then see."""
        return dict(client.state)

    # What a client sends besides its model

    def report(self, client: Client) -> Tensors:
        """Return tensors that the server sees as `server.reports[client]`, after training."""
        return {}

    def tally(self, client: Client) -> Tensors:
        """Return tensors that the server sees only summed, as `server.totals`, after training."""
        return {}

    def answer(self, client: Client) -> Tensors:
        """Return the reply to `Server.ask` or `Server.query`. The server keeps only the sum.

        Any of the server's hooks may ask.
        """
        return {}

    # The server, in the order of a run

    def before_rounds(self, server: Server) -> None:
        """Prepare `server.state` once, before round one."""

    def announce(self, server: Server) -> Tensors:
        """Return tensors to send with the model, which the clients' hooks see as `announced`."""
        return {}

    def train_clusters(self, server: Server) -> Sequence[Cluster]:
        """Return pairs of clients, and the tensors that they train from in this round.

        The other participants start from the global model.
        """
        return []

    def weigh(self, server: Server) -> Mapping[str, float]:
        """Return a non-negative weight for every participant. Zero means no upload."""
        return server.weights

    def update(self, server: Server, average: Tensors) -> Tensors:
        """Return the next global model, given the weighted average of the uploads."""
        return average

    def serve(self, server: Server) -> Tensors:
        """Return model tensors to replace when scoring or saving. Training goes on without them.

        It must not change `server.state`, since it runs only on the rounds that are scored.
        """
        return {}

    def serve_clusters(self, server: Server) -> Sequence[Cluster]:
        """Return pairs of clients, and the tensors in which their model differs from the served."""
        return []

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        DEFINED[import_name(cls)] = cls

    def __str__(self) -> str:
        given = self.model_dump(mode="json", exclude_unset=True)
        options = [
            f"{name}={json.dumps(value)}" for name, value in given.items() if value is not None
        ]
        if not options:
            return import_name(type(self))
        return f"{import_name(type(self))}({', '.join(options)})"

    def __add__(self, other: "Part | str") -> str:
        return f"{self}+{other}"

    def __radd__(self, other: str) -> str:
        return f"{other}+{self}"


HOOKS = tuple(name for name, member in vars(Part).items() if callable(member) and name[0] != "_")


def import_name(part: type[Part]) -> str:
    """Return the `module:Name` by which a part's class is found."""
    return f"{part.__module__}:{part.__name__}"


def overrides(part: type[Part], hook: str) -> bool:
    """Return whether a part does anything in a hook."""
    return getattr(part, hook) is not getattr(Part, hook)
