"""The tasks that a simulation hands to its own process or to a worker."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from fedtail.data.dataset import Array
from fedtail.federation.client import ClientHost
from fedtail.federation.disclosure import Exit
from fedtail.federation.held_out import Predictions
from fedtail.federation.job import Job
from fedtail.federation.memory import Memory
from fedtail.federation.messages import ModelRequest, Reply, Score, Train
from fedtail.federation.workspace import Samples, Workspace
from fedtail.hardware import reuse_large_blocks
from fedtail.simulation.batched import BatchedTrainer
from fedtail.simulation.parking import Parked, park


class SimulatorTask(Protocol):
    def run(self, simulator: "Simulator", request: Any) -> Any:
        """Do some clients' share of a request."""


@dataclass
class Simulator:
    """Every client of a job. Each process builds its own models from this on first use."""

    job: Job
    samples: Samples
    device: torch.device

    def __reduce__(self) -> tuple[Any, ...]:
        return Simulator, (self.job, self.samples, self.device)

    def __call__(self, request: ModelRequest, task: SimulatorTask, _: Callable[[Any], None]) -> Any:
        """Do a task, as a pool's service."""
        return task.run(self, request)

    @cached_property
    def host(self) -> ClientHost:
        reuse_large_blocks()
        return ClientHost(Workspace(self.job, self.samples, self.device), Exit(self.job.method))

    @cached_property
    def batched_trainer(self) -> BatchedTrainer:
        return BatchedTrainer(self.host.workspace)


@dataclass(frozen=True)
class TrainTask:
    """Train a group of clients, and park their models as `park` does."""

    names: Sequence[str]
    memory: Memory
    stacked: bool
    spill: Path | None = None
    on_device: bool = False

    def run(self, simulator: Simulator, request: Train) -> tuple[list[Reply], Parked, Memory]:
        trainer = simulator.batched_trainer if self.stacked else None
        trained = simulator.host.train(request, self.names, self.memory, trainer)
        return trained.replies, park(trained.models, self.spill, self.on_device), trained.memory


@dataclass(frozen=True)
class ReplyTask:
    """Reply to anything but training, for a group of clients."""

    names: Sequence[str]
    memories: Mapping[str, Memory]

    def run(self, simulator: Simulator, request: ModelRequest) -> list[Reply]:
        return simulator.host.reply(request, self.names, self.memories)


@dataclass(frozen=True)
class PredictTask:
    """Give each held-out sample's predictions, which a real site would keep to itself."""

    names: Sequence[str]
    memories: Mapping[str, Memory]

    def run(self, simulator: Simulator, request: Score) -> dict[str, dict[str, Predictions]]:
        return simulator.host.predict(request, self.names, self.memories)


@dataclass(frozen=True)
class LikelihoodTask:
    """Give ln p(label) for some rows, whoever holds them."""

    rows: Array

    def run(self, simulator: Simulator, request: ModelRequest) -> Tensor:
        workspace = simulator.host.workspace
        workspace.receive(request.broadcast)
        logits = workspace.logits(torch.from_numpy(self.rows).to(workspace.device))
        labels = torch.from_numpy(simulator.samples.labels[self.rows])
        return simulator.job.target.log_likelihoods(logits.cpu().double(), labels)
