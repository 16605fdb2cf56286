"""Training one client at a time. It works for any model and any part."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from fedtail.federation.client import KEPT, ClientHost, cast
from fedtail.federation.job import seeded
from fedtail.federation.messages import ByPart, Packed, Report
from fedtail.federation.schedule import AUGMENT, Schedule, Scheduler
from fedtail.federation.step import Objective, StepInputs, descend, gradients_of
from fedtail.methods.views import Tensors

#: Input values that are gathered and augmented in one go, ahead of the steps that use them.
_AHEAD_VALUES = 1 << 19


@dataclass(frozen=True)
class Trained:
    """A group of clients after a round. Tensors have a leading dimension for the client."""

    reports: list[Report]
    models: Packed
    memory: ByPart


def row(memory: ByPart, index: int) -> ByPart:
    """One client's share of a group's memory."""
    return {part: {k: v[index] for k, v in state.items()} for part, state in memory.items()}


class GeneralTrainer:
    """Reuses one model and one set of velocities for every client."""

    def __init__(self, site: ClientHost, sample_values: int) -> None:
        self._site, self._scheduler, self._objective = site, Scheduler(site), Objective(site)
        self._model = site.working_model()
        self._state = dict(self._model.state_dict())
        self._parameters: Tensors = {
            n: p for n, p in self._model.named_parameters() if p.requires_grad
        }
        self._received = {name: site.received[name] for name in self._parameters}
        moving = self._parameters.values() if site.job.training.momentum else ()
        self._velocities = [torch.zeros_like(parameter) for parameter in moving]
        self._ahead = max(1, _AHEAD_VALUES // (sample_values * site.job.training.batch_size))

    def train(self, names: Sequence[str], memory: ByPart) -> Trained:
        site, (client,) = self._site, names
        states = {part: cast(s, site.device, site.dtype) for part, s in row(memory, 0).items()}
        kept = states.pop(KEPT, {})
        site.load(kept)
        for name, tensor in self._state.items():
            tensor.copy_(site.received[name])
        for velocity in self._velocities:
            velocity.zero_()

        objective, parameters = self._objective, list(self._parameters.values())
        with seeded(site.job.seed, "training", site.round, client, device=site.device):
            schedule = self._scheduler.schedule(client, states)
            for drawn in self._batches(client, schedule):
                drawn, states = objective.transform(drawn, states)
                with _lone_sample(self._model) if len(drawn.labels) == 1 else nullcontext():
                    outputs = objective.forward(self._model, drawn.inputs)
                loss, states = objective.loss(
                    drawn, outputs, self._parameters, self._received, states
                )
                descend(site, parameters, gradients_of(loss, parameters), self._velocities)

        report = site.report(client, len(schedule.rows), self._state, states)
        if kept:
            states[KEPT] = {name: self._state[name].clone() for name in kept}
        memory = {part: {k: v[None].cpu() for k, v in s.items()} for part, s in states.items()}
        return Trained([report], site.job.packing.pack(self._state, 1), memory)

    def _batches(self, client: str, schedule: Schedule) -> Iterator[StepInputs]:
        site = self._site
        rows = torch.from_numpy(schedule.rows).to(site.device)
        random = {
            k: torch.from_numpy(v).to(site.device, site.dtype) for k, v in schedule.random.items()
        }
        augment = random.pop(AUGMENT, None)
        counts = torch.from_numpy(site.counts(client)).to(site.device, site.dtype)
        labels, ones, start = site.labels[rows], counts.new_ones(max(schedule.sizes, default=0)), 0
        for first in range(0, len(schedule.sizes), self._ahead):
            sizes = schedule.sizes[first : first + self._ahead]
            ahead = slice(start, start + sum(sizes))
            gathered = site.feed.batch(rows[ahead], None if augment is None else augment[ahead])
            for size, inputs in zip(sizes, gathered.split(sizes), strict=True):
                own, start = slice(start, start + size), start + size
                draws = {part: values[own] for part, values in random.items()}
                yield StepInputs(inputs, labels[own], ones[:size], counts, draws)


@contextmanager
def _lone_sample(model: nn.Module) -> Iterator[None]:
    """Let BatchNorm use its running statistics where a batch gives it one value a channel."""

    def choose(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        layer.training = inputs[0].numel() > inputs[0].shape[1]

    batch_norm = nn.modules.batchnorm._BatchNorm
    layers = [
        layer for layer in model.modules() if isinstance(layer, batch_norm) and layer.training
    ]
    hooks = [layer.register_forward_pre_hook(choose) for layer in layers]
    try:
        yield
    finally:
        for layer, hook in zip(layers, hooks, strict=True):
            hook.remove()
            layer.training = True
