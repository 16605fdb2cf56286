"""The tasks that a simulation hands to its own process or to a worker."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from fedtail.data.dataset import Array
from fedtail.evaluation.predictions import Predictions, SentModel, predict
from fedtail.hardware import reuse_large_blocks
from fedtail.rounds.client import client_host
from fedtail.rounds.memory import Memory
from fedtail.rounds.statistics import Train
from fedtail.rounds.workspace import workspace_of
from fedtail.scoring.calibration.recalibration import Recalibration
from fedtail.simulation.batched import BatchedTrainer
from fedtail.simulation.parking import Parked, park
from fedtail.site_models import OwnModel
from fedtail.sums.policy import Policy
from fedtail.sums.site import Holdings, Site, answer
from fedtail.sums.statistic import Reply, Statistic


class SimulatorTask(Protocol):
    def run(self, simulator: "Simulator", request: Any) -> Any:
        """Do some sites' share of a request."""


@dataclass(frozen=True)
class Simulator:
    """Every site of a run. Each process builds its own models from this on first use."""

    holdings: Holdings
    policy: Policy

    def __call__(self, request: Any, task: SimulatorTask, _: Callable[[Any], None]) -> Any:
        """Do a task, as a pool's service."""
        self.holdings.cached(reuse_large_blocks, reuse_large_blocks)
        return task.run(self, request)


@dataclass(frozen=True)
class SiteGroup:
    """Some sites, each with what it remembers of the run."""

    names: Sequence[str]
    memories: Mapping[str, dict[str, Any]] = field(default_factory=dict)

    def sites(self, simulator: Simulator) -> list[Site]:
        """Return them as sites of this process."""
        policy, holdings = simulator.policy, simulator.holdings
        return [
            Site(name, policy, holdings, memory=self.memories.get(name, {})) for name in self.names
        ]


@dataclass(frozen=True)
class AnswerTask:
    """Give each site's replies to the statistics of one exchange."""

    group: SiteGroup

    def run(self, simulator: Simulator, statistics: Sequence[Statistic]) -> list[list[Reply]]:
        sites = self.group.sites(simulator)
        by_statistic = [answer(statistic, sites) for statistic in statistics]
        return [list(replies) for replies in zip(*by_statistic, strict=True)]


@dataclass(frozen=True)
class TrainTask:
    """Train a group of clients, as one stack if that is wanted, and `park` their models."""

    names: Sequence[str]
    memory: Memory
    stacked: bool
    spill: Path | None = None
    on_device: bool = False

    def run(self, simulator: Simulator, request: Train) -> tuple[list[Reply], Parked, Memory]:
        holdings, trainer = simulator.holdings, None
        if self.stacked:
            workspace = workspace_of(holdings)
            trainer = holdings.cached(BatchedTrainer, lambda: BatchedTrainer(workspace))
        trained = client_host(holdings).train(request.broadcast, self.names, self.memory, trainer)
        replies = list(map(simulator.policy.release, trained.replies))
        return replies, park(trained.models, self.spill, self.on_device), trained.memory


@dataclass(frozen=True)
class PredictTask:
    """Give each held-out sample's predictions, which a real site would keep to itself."""

    group: SiteGroup

    def run(self, simulator: Simulator, model: SentModel) -> dict[str, dict[str, Predictions]]:
        return predict(model, self.group.sites(simulator))


@dataclass(frozen=True)
class OffsetsTask:
    """Give each site's offsets, which a real site would keep to itself."""

    group: SiteGroup

    def run(self, simulator: Simulator, statistic: OwnModel) -> dict[str, Recalibration]:
        return {site.name: statistic.offsets(site) for site in self.group.sites(simulator)}


@dataclass(frozen=True)
class LikelihoodTask:
    """Give ln p(label) for some rows, whoever holds them."""

    rows: Array

    def run(self, simulator: Simulator, model: SentModel) -> Tensor:
        holdings = simulator.holdings
        holdings.model.receive(model.tensors)
        logits = holdings.model.logits(torch.from_numpy(self.rows).to(holdings.device))
        labels = torch.from_numpy(holdings.samples.labels[self.rows])
        return holdings.schema.target.log_likelihoods(logits.cpu().double(), labels)
