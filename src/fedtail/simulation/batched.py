"""Training many clients of a small model in one stacked step."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedtail.data.dataset import Array
from fedtail.methods.views import Tensors
from fedtail.rounds.memory import Grouped, Memory
from fedtail.rounds.training.schedule import Schedule
from fedtail.rounds.training.step import GradientStep, StepInputs
from fedtail.rounds.workspace import Workspace
from fedtail.simulation.stacking import StackedModel


class BatchedTrainer:
    """Gives every tensor a leading client dimension, and maps the one-client step over it.

    Clients are sorted by their number of steps, so those still training are always the first few,
    and a finished client costs nothing. A short batch is padded and masked.
    """

    def __init__(self, workspace: Workspace) -> None:
        model = StackedModel(workspace)
        self._workspace = workspace
        self._step = GradientStep(workspace, model)
        self._trainable = list(workspace.job.task.shapes)
        self._linear_weights = {
            f"{name}.weight"
            for name, layer in model.module.named_modules()
            if isinstance(layer, nn.Linear)
        }

    def train(
        self, names: Sequence[str], schedules: Sequence[Schedule], memory: Memory
    ) -> tuple[Tensors, Grouped]:
        """Train these clients together."""
        order = sorted(range(len(names)), key=lambda index: -len(schedules[index].sizes))
        models, states = self._train_sorted([schedules[index] for index in order], memory[order])
        if order == sorted(order):
            return models, states
        back = np.argsort(order).tolist()
        return {name: stack[back] for name, stack in models.items()}, Memory(states, {})[
            back
        ].states

    def _train_sorted(self, schedules: list[Schedule], memory: Memory) -> tuple[Tensors, Grouped]:
        workspace = self._workspace
        received = {
            name: tensor.expand(len(schedules), *tensor.shape)
            for name, tensor in workspace.received.items()
        }
        received |= memory.kept
        models = received | {name: self._copy(name, received[name]) for name in self._trainable}
        velocities = []
        if workspace.job.training.momentum:
            velocities = [torch.zeros_like(models[name]) for name in self._trainable]

        states = dict(memory.states)
        has_loss_parts = bool(workspace.job.method.using("loss"))
        for steps_taken, inputs in enumerate(self._batches(schedules)):
            active = len(inputs.fields["labels"])
            parameters = {name: models[name][:active].requires_grad_() for name in self._trainable}
            as_received = {}
            if has_loss_parts:
                as_received = {name: received[name][:active] for name in self._trainable}
            new_states = self._step.take(
                steps_taken,
                inputs,
                parameters,
                as_received,
                [velocity[:active] for velocity in velocities],
                {part: _first(state, active) for part, state in states.items()},
            )
            for part, state in new_states.items():
                finished = {key: stack[active:] for key, stack in states[part].items()}
                states[part] = {key: torch.cat([state[key], finished[key]]) for key in finished}
        return models, states

    def _copy(self, name: str, stacked: Tensor) -> Tensor:
        """Copy a stack. A linear layer's is stored transposed, as its gradient comes out."""
        if name in self._linear_weights:
            return stacked.mT.clone(memory_format=torch.contiguous_format).mT
        return stacked.clone(memory_format=torch.contiguous_format)

    def _batches(self, schedules: list[Schedule]) -> Iterator[StepInputs]:
        workspace = self._workspace
        sizes = np.array([size for schedule in schedules for size in schedule.sizes], np.int64)
        if not len(sizes):
            return
        steps = np.concatenate([np.arange(len(schedule.sizes)) for schedule in schedules])
        # Put the batches in order of step. Padding repeats a batch's last sample.
        by_step = np.argsort(steps, kind="stable")
        starts = (np.cumsum(sizes) - sizes)[by_step, None]
        sizes = sizes[by_step, None]
        slots = np.arange(sizes.max())
        positions = starts + np.minimum(slots, sizes - 1)

        def laid_out(arrays: list[Array], dtype: torch.dtype | None = None) -> Tensor:
            return torch.from_numpy(np.concatenate(arrays)[positions]).to(workspace.device, dtype)

        rows = laid_out([schedule.rows for schedule in schedules])
        rows_on_host = rows.cpu().numpy()
        indices = laid_out([schedule.indices for schedule in schedules])
        labels = workspace.labels[rows]
        mask = torch.from_numpy(slots < sizes).to(workspace.device, workspace.dtype)
        counts = torch.from_numpy(np.stack([schedule.counts for schedule in schedules])).to(mask)
        random = {
            part: laid_out([schedule.random[part] for schedule in schedules], workspace.dtype)
            for part in schedules[0].random
        }
        drawn = [each.augmentation for each in schedules if each.augmentation is not None]
        augmentation = laid_out(drawn, workspace.dtype) if drawn else None

        start = 0
        for active in np.bincount(steps).tolist():
            batches = slice(start, start + active)
            start += active
            draws = None if augmentation is None else augmentation[batches].flatten(0, 1)
            inputs = workspace.feed.batch(rows[batches].flatten(), draws)
            fields = {
                "inputs": inputs.unflatten(0, (active, -1)),
                "labels": labels[batches],
                "mask": mask[batches],
                "counts": counts[:active],
                "indices": indices[batches],
                **workspace.optional_fields(rows_on_host[batches]),
            }
            yield StepInputs(fields, {part: values[batches] for part, values in random.items()})


def _first(stacks: Tensors, clients: int) -> Tensors:
    return {key: stack[:clients] for key, stack in stacks.items()}
