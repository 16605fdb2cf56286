"""Training one client at a time. It works for any model and any part."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from fedtail.data.dataset import Array
from fedtail.hardware import seeded
from fedtail.methods.views import Tensors
from fedtail.rounds.memory import Grouped, Memory
from fedtail.rounds.training.schedule import Schedule
from fedtail.rounds.training.step import GradientStep, StepInputs, StepModel
from fedtail.rounds.workspace import Workspace

#: Input values that are gathered and augmented in one go, ahead of the steps that use them.
_AHEAD_VALUES = 1 << 19


class Trainer(Protocol):
    def train(
        self, names: Sequence[str], schedules: Sequence[Schedule], memory: Memory
    ) -> tuple[Tensors, Grouped]:
        """Return these clients' trained models and their parts' states, each as a stack."""


class GeneralTrainer:
    """Reuses one model and one set of velocities for every client."""

    def __init__(self, workspace: Workspace) -> None:
        model = StepModel(workspace)
        training = workspace.job.training
        self._workspace = workspace
        self._step = GradientStep(workspace, model)
        self._tensors = dict(model.module.state_dict())
        self._parameters: Tensors = {
            name: parameter
            for name, parameter in model.module.named_parameters()
            if parameter.requires_grad
        }
        self._received = {name: workspace.received[name] for name in self._parameters}
        self._velocities: list[Tensor] = []
        if training.momentum:
            self._velocities = list(map(torch.zeros_like, self._parameters.values()))
        batch_values = workspace.holdings.input_values * training.batch_size
        self._batches_ahead = max(1, _AHEAD_VALUES // batch_values)

    def train(
        self, names: Sequence[str], schedules: Sequence[Schedule], memory: Memory
    ) -> tuple[Tensors, Grouped]:
        """Train one client. Its model is valid until the next call."""
        workspace = self._workspace
        (client,), (schedule,) = names, schedules
        remembered = memory[0]
        workspace.load(remembered.kept)
        for name, tensor in self._tensors.items():
            tensor.copy_(workspace.received[name])
        for velocity in self._velocities:
            velocity.zero_()

        states = remembered.states
        seed, device = workspace.job.seed, workspace.device
        with seeded(seed, "training", workspace.round, client, device=device):
            for steps_taken, inputs in enumerate(self._batches(schedule)):
                states = self._step.take(
                    steps_taken, inputs, self._parameters, self._received, self._velocities, states
                )
        trained = {name: tensor[None] for name, tensor in self._tensors.items()}
        return trained, Memory(states, {}).repeated(1).states

    def _batches(self, schedule: Schedule) -> Iterator[StepInputs]:
        workspace = self._workspace

        def floats(values: Array) -> Tensor:
            return torch.from_numpy(values).to(workspace.device, workspace.dtype)

        rows = torch.from_numpy(schedule.rows).to(workspace.device)
        indices = torch.from_numpy(schedule.indices).to(workspace.device)
        labels = workspace.labels[rows]
        counts = floats(schedule.counts)
        ones = counts.new_ones(max(schedule.sizes, default=0))
        random = {part: floats(draws) for part, draws in schedule.random.items()}
        augmentation = None if schedule.augmentation is None else floats(schedule.augmentation)

        start = 0
        for first in range(0, len(schedule.sizes), self._batches_ahead):
            sizes = schedule.sizes[first : first + self._batches_ahead]
            ahead = slice(start, start + sum(sizes))
            draws = None if augmentation is None else augmentation[ahead]
            gathered = workspace.feed.batch(rows[ahead], draws)
            for size, inputs in zip(sizes, gathered.split(sizes), strict=True):
                batch = slice(start, start + size)
                start += size
                fields = {
                    "inputs": inputs,
                    "labels": labels[batch],
                    "mask": ones[:size],
                    "counts": counts,
                    "indices": indices[batch],
                    **workspace.optional_fields(schedule.rows[batch]),
                }
                yield StepInputs(fields, {part: values[batch] for part, values in random.items()})
