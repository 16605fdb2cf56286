"""The tasks that a simulation hands to its own process or to a worker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedtail.data.dataset import Array
from fedtail.federation.client import ClientHost, Samples, cast
from fedtail.federation.job import Job
from fedtail.federation.messages import Broadcast, ByPart, Report
from fedtail.federation.trainer import GeneralTrainer, row
from fedtail.hardware import reuse_large_blocks
from fedtail.methods.views import Tensors
from fedtail.simulation.batched import BatchedTrainer
from fedtail.simulation.parking import Parked, park


@dataclass
class Simulator:
    """Every client of a job. Each process builds its own models from this on first use."""

    job: Job
    samples: Samples
    device: torch.device

    def __reduce__(self) -> tuple[Any, ...]:
        return Simulator, (self.job, self.samples, self.device)

    def __call__(
        self, broadcast: Broadcast, task: tuple[Any, ...], _: Callable[[Any], None]
    ) -> Any:
        """Do a task, given as a method's name and its arguments."""
        self.site.receive(broadcast)
        return getattr(self, task[0])(*task[1:])

    @cached_property
    def site(self) -> ClientHost:
        reuse_large_blocks()
        return ClientHost(self.job, self.samples, self.device)

    @cached_property
    def _general(self) -> GeneralTrainer:
        return GeneralTrainer(self.site, self.samples.inputs[0].size)

    @cached_property
    def _batched(self) -> BatchedTrainer:
        return BatchedTrainer(self.site)

    def train(
        self, names: Sequence[str], memory: ByPart, stacked: bool, spill: Path | None
    ) -> tuple[list[Report], Parked, ByPart]:
        trained = (self._batched if stacked else self._general).train(names, memory)
        return trained.reports, park(trained.models, spill), trained.memory

    def answer(self, names: Sequence[str], memory: ByPart) -> list[Tensors]:
        site = self.site
        memory = {part: cast(state, site.device, site.dtype) for part, state in memory.items()}
        return [site.answer(name, row(memory, index)) for index, name in enumerate(names)]

    def log_likelihoods(self, rows: Array) -> Tensor:
        on_device = torch.from_numpy(rows).to(self.device)
        logits = torch.cat([logits for _, logits in self.site.passes(on_device)])
        labels = self.site.labels[on_device, None].cpu()
        return logits.cpu().double().log_softmax(dim=1).gather(1, labels)[:, 0]

    def predict(self, rows: Array, kept: Tensors, owners: Array) -> tuple[Tensor, Tensor]:
        """Probabilities for held-out rows, and the class that each model chooses for each.

        `kept` stacks the tensors of every client's own model, or is empty if all share one. A row
        then gets its owner's probabilities, or the mean over models if its owner is negative.
        """
        site, on_device = self.site, torch.from_numpy(rows).to(self.device)
        if not kept:
            logits = torch.cat([logits for _, logits in site.passes(on_device)]).cpu()
            return logits.softmax(dim=1), logits.argmax(dim=1)[None]
        models = len(next(iter(kept.values())))
        only_heads = all(name.startswith("head.") for name in kept)
        mixed, choices, features = torch.zeros(()), [], None
        for index in range(models):
            site.load({name: stack[index] for name, stack in kept.items()})
            if features is None or not only_heads:
                features = torch.cat([features for features, _ in site.passes(on_device)])
            with torch.no_grad():
                logits = site.model.head(features).cpu()
            shares = torch.from_numpy((owners == index) + (owners < 0) / models).to(logits)
            mixed = mixed + shares[:, None] * logits.softmax(dim=1)
            choices.append(logits.argmax(dim=1))
        return mixed, torch.stack(choices)
