"""Training many clients of a small model in one stacked step."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from fedtail.data.dataset import Array
from fedtail.federation.client import KEPT, ClientHost, cast
from fedtail.federation.messages import ByPart, Report
from fedtail.federation.schedule import AUGMENT, Schedule, Scheduler
from fedtail.federation.step import Objective, StepInputs, descend, gradients_of
from fedtail.federation.trainer import Trained, row
from fedtail.methods.views import Tensors
from fedtail.simulation.stacking import StackedModel


class BatchedTrainer:
    """Gives every tensor a leading client dimension, and maps the one-client loss over it.

    Clients are sorted by their number of steps, so those still training are always the first few,
    and a finished client costs nothing. A short batch is padded and masked.
    """

    def __init__(self, site: ClientHost) -> None:
        self._site, self._scheduler, self._objective = site, Scheduler(site), Objective(site)
        self._model = site.working_model()
        self._trainable = [name for name, p in self._model.named_parameters() if p.requires_grad]
        layers = self._model.named_modules()
        self._linear = {f"{name}.weight" for name, m in layers if isinstance(m, nn.Linear)}
        self._forward = StackedModel(self._model, site.job.training)

    def train(self, names: Sequence[str], memory: ByPart) -> Trained:
        site = self._site
        memory = {part: cast(state, site.device, site.dtype) for part, state in memory.items()}
        schedules = []
        for index, name in enumerate(names):
            own = row(memory, index) if self._scheduler.resamplers else {}
            site.load(own.get(KEPT, {}))
            schedules.append(self._scheduler.schedule(name, own))

        order = sorted(range(len(names)), key=lambda index: -len(schedules[index].sizes))
        trained, after = self._run(
            [names[index] for index in order],
            [schedules[index] for index in order],
            {part: {k: v[order] for k, v in state.items()} for part, state in memory.items()},
        )
        if order != sorted(order):
            back = np.argsort(order).tolist()
            trained = {name: tensor[back] for name, tensor in trained.items()}
            after = {part: {k: v[back] for k, v in state.items()} for part, state in after.items()}

        reports = []
        for index, (name, schedule) in enumerate(zip(names, schedules, strict=True)):
            if site.reports_anything:
                site.load(row(memory, index).get(KEPT, {}))
                model = {key: tensor[index] for key, tensor in trained.items()}
                reports.append(site.report(name, len(schedule.rows), model, row(after, index)))
            else:
                reports.append(Report(name, len(schedule.rows)))
        if KEPT in memory:
            after[KEPT] = {name: trained[name] for name in memory[KEPT]}
        after = {part: {k: v.cpu() for k, v in state.items()} for part, state in after.items()}
        return Trained(reports, site.job.packing.pack(trained, len(names)), after)

    def _run(
        self, names: list[str], schedules: list[Schedule], states: ByPart
    ) -> tuple[Tensors, ByPart]:
        site, kept = self._site, states.pop(KEPT, {})
        received = {
            name: kept[name] if name in kept else tensor.expand(len(names), *tensor.shape)
            for name, tensor in site.received.items()
        }
        stacked = received | {name: self._copy(name, received[name]) for name in self._trainable}
        moving = self._trainable if site.job.training.momentum else ()
        velocities = [torch.zeros_like(stacked[name]) for name in moving]
        objective = self._objective
        for drawn in self._batches(names, schedules):
            active = len(drawn.labels)
            parameters = {name: stacked[name][:active].requires_grad_() for name in self._trainable}
            own = {
                part: {k: v[:active] for k, v in state.items()} for part, state in states.items()
            }
            if objective.transforms:
                drawn, own = torch.vmap(objective.transform)(drawn, own)
            outputs = objective.forward(partial(self._forward, parameters), drawn.inputs)
            if objective.losses:
                before = {name: received[name][:active] for name in self._trainable}
                losses, own = torch.vmap(objective.loss)(drawn, outputs, parameters, before, own)
            else:  # Plain cross-entropy takes a stack as it is, which saves vmap's overhead.
                losses, own = objective.loss(drawn, outputs, {}, {}, own)
            self._descend(losses.sum(), parameters, [v[:active] for v in velocities])
            for part, state in own.items():
                states[part] = {
                    k: torch.cat([v, states[part][k][active:]]) for k, v in state.items()
                }
        return stacked, states

    def _descend(self, loss: Tensor, parameters: Tensors, velocities: list[Tensor]) -> None:
        site, tensors, layer = self._site, [*parameters.values()], self._forward.shortcut
        if layer is None:
            descend(site, tensors, gradients_of(loss, tensors), velocities)
            return
        inputs, outputs = self._forward.passed
        # The layer's weights still get a gradient of their own from a penalty on them.
        *found, errors = torch.autograd.grad(loss, [*tensors, outputs], allow_unused=True)
        used = [index for index, gradient in enumerate(found) if gradient is not None]
        descend(site, [tensors[i] for i in used], [found[i] for i in used], [])
        weights = parameters[f"{layer}.weight"].detach().mT
        weights.baddbmm_(inputs.mT, errors.to(weights), alpha=-site.job.rate(site.round))

    def _copy(self, name: str, stacked: Tensor) -> Tensor:
        """A linear layer's stack is stored transposed, which is how its gradient comes out."""
        dense = torch.contiguous_format
        if name in self._linear:
            return stacked.mT.clone(memory_format=dense).mT
        return stacked.clone(memory_format=dense)

    def _batches(self, names: list[str], schedules: list[Schedule]) -> Iterator[StepInputs]:
        site = self._site
        sizes = np.array([size for schedule in schedules for size in schedule.sizes], np.int64)
        if not len(sizes):
            return
        step = np.concatenate([np.arange(len(schedule.sizes)) for schedule in schedules])
        # Put the batches in order of step. Padding repeats a batch's last sample.
        by_step = np.argsort(step, kind="stable")
        starts, sizes = (np.cumsum(sizes) - sizes)[by_step, None], sizes[by_step, None]
        slots = np.arange(sizes.max())
        positions = starts + np.minimum(slots, sizes - 1)

        def laid_out(arrays: list[Array], dtype: torch.dtype | None = None) -> Tensor:
            return torch.from_numpy(np.concatenate(arrays)[positions]).to(site.device, dtype)

        rows = laid_out([schedule.rows for schedule in schedules])
        random = {
            part: laid_out([schedule.random[part] for schedule in schedules], site.dtype)
            for part in schedules[0].random
        }
        augment = random.pop(AUGMENT, None)
        labels, mask = (
            site.labels[rows],
            torch.from_numpy(slots < sizes).to(site.device, site.dtype),
        )
        counts = torch.from_numpy(np.stack([site.counts(name) for name in names])).to(mask)
        start = 0
        for active in np.bincount(step).tolist():
            own, start = slice(start, start + active), start + active
            draws = None if augment is None else augment[own].flatten(0, 1)
            inputs = site.feed.batch(rows[own].flatten(), draws).unflatten(0, (active, -1))
            parts = {part: values[own] for part, values in random.items()}
            yield StepInputs(inputs, labels[own], mask[own], counts[:active], parts)
