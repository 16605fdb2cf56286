"""Simulated clients on this machine."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedtail.data.dataset import Array
from fedtail.errors import DivergedError
from fedtail.federation.client import KEPT, initial_memory
from fedtail.federation.messages import (
    Broadcast,
    ByPart,
    Outcomes,
    Packed,
    Report,
    confusion,
    finite,
    size,
)
from fedtail.hardware import cores, free_memory
from fedtail.methods.views import Tensors
from fedtail.simulation import parking
from fedtail.simulation.choice import Choice, stacked_memory
from fedtail.simulation.pool.workers import Pool
from fedtail.simulation.service import Simulator

#: A worker takes a second or two to start, so by default only a longer run gets any.
_WORTH_WORKERS_SECONDS = 3.0
_WORKER_BYTES = 400 << 20
_SCORE_VALUES = 1 << 21
_QUERY_CLIENTS = 4


@dataclass(frozen=True)
class HeldOut:
    """The rows of a validation or test split, and the client that holds each (or "")."""

    rows: Array
    owners: Array


class SimulatedClients:
    """Implements `Clients` with the general or the batched trainer, over a pool of workers.

    How the work is cut into tasks never depends on the number of workers, so neither do results.
    """

    in_step = False

    def __init__(
        self,
        simulator: Simulator,
        choice: Choice,
        held_out: Mapping[str, HeldOut],
        workers: int | None,
        scratch: Path,
        notice: Callable[[str], None],
    ) -> None:
        self._simulator, self._job, self._stack = simulator, simulator.job, choice.stack
        self._held_out, self._scratch = held_out, scratch
        self._workers = workers if simulator.device.type == "cpu" else 1
        self._score_rows = min(max(_SCORE_VALUES // simulator.samples.inputs[0].size, 64), 8192)
        self._pool = Pool(simulator, scratch, notice)
        self._position = {name: index for index, name in enumerate(self._job.order)}
        self._parked: dict[str, tuple[parking.Parked, int]] = {}
        #: What all clients remember, stacked in the job's order of clients.
        self.memory: ByPart = stacked_memory(initial_memory(self._job), len(self._position))

    def start(self) -> None:
        """Start the workers now if their number was given. Otherwise `train` decides."""
        if self._workers is not None:
            self._pool.start(min(self._workers, self._job.participants) - 1, wait=True)

    def close(self) -> None:
        self._pool.close()

    def train(self, broadcast: Broadcast, names: Sequence[str]) -> Iterator[Report]:
        self._parked.clear()
        spills = size(broadcast.model) * len(names) > parking.MEMORY_BUDGET
        groups = _cut(names, self._stack or 1)
        tasks = [
            ("train", group, self._recall(group), bool(self._stack), spill)
            for index, group in enumerate(groups)
            for spill in [self._scratch / f"parked-{index}" if spills else None]
        ]
        began, done = time.perf_counter(), 0
        for group, result in zip(groups, self._pool.map(broadcast, tasks), strict=True):
            reports, parked, memory = result
            self._parked.update({name: (parked, index) for index, name in enumerate(group)})
            self._remember(group, memory)
            done += len(group)
            spent = time.perf_counter() - began
            if self._workers is None and (done == len(names) or spent > 1):
                self._consider_workers(broadcast, spent * len(names) / done, len(groups))
            yield from reports

    def collect(self, names: Sequence[str]) -> Iterator[tuple[str, Packed]]:
        current, models = None, Packed(torch.empty(0), torch.empty(0))
        for name in names:
            parked, index = self._parked[name]
            if parked is not current:
                current, models = parked, parked.fetch()
            yield name, Packed(models.floats[index], models.integers[index])

    def query(self, broadcast: Broadcast, names: Sequence[str]) -> Iterator[tuple[str, Tensors]]:
        groups = _cut(names, _QUERY_CLIENTS)
        tasks = [("answer", group, self._recall(group)) for group in groups]
        for group, answers in zip(groups, self._pool.map(broadcast, tasks), strict=True):
            yield from zip(group, answers, strict=True)

    def score(self, broadcast: Broadcast) -> dict[str, Outcomes]:
        return {split: self._outcomes(broadcast, split) for split in self._held_out}

    def predict(self, broadcast: Broadcast, split: str) -> tuple[Array, Array]:
        """Each held-out sample's probabilities, and the class that each model chooses for it."""
        held, step = self._held_out[split], self._score_rows
        owners = self._owner_positions(held)
        tasks = [
            ("predict", held.rows[at : at + step], self.personal(), owners[at : at + step])
            for at in range(0, len(held.rows), step)
        ]
        probabilities, choices = zip(*self._pool.map(broadcast, tasks), strict=True)
        if not finite(probabilities):
            raise DivergedError(
                f"The model after round {broadcast.round} predicts NaN. Try a lower --lr."
            )
        return torch.cat(probabilities).numpy(), torch.cat(choices, dim=1).numpy()

    def log_likelihoods(self, broadcast: Broadcast, rows: Array) -> Array:
        """ln p(label) for these samples. Only a simulation can ask this."""
        step = self._score_rows
        tasks = [("log_likelihoods", rows[at : at + step]) for at in range(0, len(rows), step)]
        return torch.cat(list(self._pool.map(broadcast, tasks))).numpy()

    def personal(self) -> Tensors:
        """The model tensors that clients keep, stacked in the job's order of clients."""
        return self.memory.get(KEPT, {})

    def _owner_positions(self, held: HeldOut) -> Array:
        names, codes = np.unique(held.owners, return_inverse=True)
        return np.array([self._position.get(name, -1) for name in names.tolist()])[codes]

    def _outcomes(self, broadcast: Broadcast, split: str) -> Outcomes:
        held, classes = self._held_out[split], len(self._job.task.classes)
        labels = self._simulator.samples.labels[held.rows]
        probabilities, choices = self.predict(broadcast, split)

        own = probabilities.argmax(axis=1) if self.personal() else choices[0]
        by_site = {
            site: confusion(labels[held.owners == site], own[held.owners == site], classes)
            for site in np.unique(held.owners).tolist()
            if site
        }
        if not self.personal():
            return Outcomes(confusion(labels, own, classes), by_site)
        correct = {
            name: np.bincount(labels[chosen == labels], minlength=classes)
            for name, chosen in zip(self._job.order, choices, strict=True)
        }
        return Outcomes(confusion(labels, choices, classes) / len(choices), by_site, correct)

    def _recall(self, names: Sequence[str]) -> ByPart:
        rows = [self._position[name] for name in names]
        return {part: {k: v[rows] for k, v in state.items()} for part, state in self.memory.items()}

    def _remember(self, names: Sequence[str], memory: ByPart) -> None:
        """Store new memory. A client whose training diverged keeps what it had."""
        if not memory:
            return
        stacks = [stack for state in memory.values() for stack in state.values()]
        good = torch.stack([s.reshape(len(names), -1).isfinite().all(dim=1) for s in stacks]).all(0)
        rows = torch.tensor([self._position[name] for name in names])[good]
        for part, state in memory.items():
            for key, stack in state.items():
                self.memory[part][key][rows] = stack[good].to(self.memory[part][key].dtype)

    def _consider_workers(self, broadcast: Broadcast, round_seconds: float, tasks: int) -> None:
        left = round_seconds * (self._job.training.rounds - broadcast.round + 1)
        if left > _WORTH_WORKERS_SECONDS:
            room = free_memory() // (_WORKER_BYTES + 20 * size(broadcast.model))
            self._pool.start(min(cores() - 1, tasks - 1, room))


def _cut(names: Sequence[str], most: int) -> list[Sequence[Any]]:
    """Consecutive groups of nearly equal length."""
    groups = math.ceil(len(names) / most)
    return [names[len(names) * i // groups : len(names) * (i + 1) // groups] for i in range(groups)]
