"""What the server and every client agree on before round one."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

from fedtail.config.schema import Training
from fedtail.federation.packing import Packing
from fedtail.methods.method import Method
from fedtail.methods.views import Task, Tensors
from fedtail.models.classifier import Classifier
from fedtail.seeds import derive


@contextmanager
def seeded(seed: int, *purpose: str | int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's global generator for one purpose, and put the CPU's back afterwards."""
    before, derived = torch.get_rng_state(), derive(seed, *purpose)
    torch.default_generator.manual_seed(derived)
    if device is not None and device.type != "cpu":
        torch.manual_seed(derived)
    try:
        yield
    finally:
        torch.set_rng_state(before)


def float_type(training: Training) -> torch.dtype:
    """The type of the parameters. Mixed precision keeps them in float32."""
    return torch.float64 if training.precision == "float64" else torch.float32


@dataclass(frozen=True)
class Job:
    """A method, a model and a schedule. It holds no samples."""

    task: Task
    method: Method
    training: Training
    seed: int
    backbone: Callable[[], tuple[nn.Module, int]]

    def new_model(self) -> Classifier:
        """The initial model. Its backbone depends on the seed and never on the method."""
        classes = len(self.task.classes)
        with seeded(self.seed, "model"):
            backbone, features = self.backbone()
            model = Classifier(backbone, nn.Linear(features, classes), features)
            for index, part in enumerate(self.method.parts.values()):
                if (head := part.head(features, classes)) is not None:
                    model.head = head
                for name, value in part.extras(self.task).items():
                    model.extras[f"{index}_{name}"] = nn.Parameter(value.clone())
        return model.to(float_type(self.training))

    def initial_state(self) -> tuple[Tensors, Tensors]:
        """The initial model's shared tensors, and those that stay with each client."""
        state = self.new_model().state_dict()
        kept = {name: tensor for name, tensor in state.items() if self.method.keeping(name)}
        return {name: tensor for name, tensor in state.items() if name not in kept}, kept

    @cached_property
    def packing(self) -> Packing:
        return Packing(self.initial_state()[0])

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        """The names of the shared tensors that are trained."""
        named = self.new_model().named_parameters(remove_duplicate=False)
        return tuple(name for name, p in named if p.requires_grad and not self.method.keeping(name))

    @cached_property
    def order(self) -> list[str]:
        """The one order in which clients are started and summed: largest first, then by name."""
        return sorted(
            self.task.sizes, key=lambda name: (-self.task.sizes[name], name.casefold(), name)
        )

    @property
    def participants(self) -> int:
        """How many clients train in each round."""
        return max(1, math.floor(self.training.participation * len(self.task.sizes) + 0.5))

    def rate(self, round_number: int) -> float:
        """The learning rate in a round. `step` divides it by ten at half and at three quarters."""
        done = (round_number - 1) / self.training.rounds
        factor = {
            "constant": 1.0,
            "cosine": (1 + math.cos(math.pi * done)) / 2,
            "step": 0.1 ** ((done >= 0.5) + (done >= 0.75)),
        }
        return self.training.lr * factor[self.training.lr_schedule]
