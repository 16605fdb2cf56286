"""Simulated clients on this machine."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from fedtail.data.dataset import SIDES, TEST, VALIDATION, Array
from fedtail.data.split.assignment import Split
from fedtail.federation.disclosure import Exit
from fedtail.federation.held_out import Predictions
from fedtail.federation.memory import Memory
from fedtail.federation.messages import (
    ModelRequest,
    Query,
    Reply,
    Request,
    Score,
    Train,
    Upload,
    size,
    upload_reply,
)
from fedtail.federation.totals import Clients
from fedtail.hardware import cores, free_gpu_memory, free_memory
from fedtail.methods.views import Tensors
from fedtail.simulation import parking
from fedtail.simulation.pool.workers import Pool
from fedtail.simulation.simulator import (
    LikelihoodTask,
    PredictTask,
    ReplyTask,
    Simulator,
    SimulatorTask,
    TrainTask,
)

#: A worker takes a second or two to start, so by default only a longer run gets any.
_WORTH_WORKERS_SECONDS = 3.0
_WORKER_BYTES = 400 << 20
_SCORE_VALUES = 1 << 21
#: Clients in one task of a query, where there are enough of them to keep any workers busy.
_QUERY_CLIENTS, _QUERY_TASKS = 4, 64
#: A method without rounds asks about this many times as much as it has when that is judged.
_QUERIES_AHEAD = 4


def rows_to_score_at_once(inputs: Array, classes: int) -> int:
    """Return how many held-out samples make one task."""
    return min(max(_SCORE_VALUES // max(int(inputs[0].size), classes // 4), 64), 8192)


def with_stand_ins(split: Split, inputs: Array) -> dict[str, dict[str, Array]]:
    """Return every holder's held-out rows. Those that belong to nobody are dealt to stand-ins."""
    held_out = dict(split.held_out)
    step = rows_to_score_at_once(inputs, len(split.dataset.classes))
    for side in (VALIDATION, TEST):
        rows = split.unowned(side)
        for start in range(0, len(rows), step):
            # No client's name holds this control character.
            held_out[f"\x1f{SIDES[side]} {start}"] = {SIDES[side]: rows[start : start + step]}
    return held_out


class SimulatedClients(Clients):
    """Hosts a job's clients in this process and a pool of workers.

    How the work is cut into tasks never depends on the number of workers, so neither do results.
    """

    def __init__(
        self,
        simulator: Simulator,
        stack: int,
        workers: int | None,
        scratch: Path,
        notice: Callable[[str], None],
    ) -> None:
        """`stack` is the number of clients in one stacked step, or 0 for the general trainer."""
        job, samples = simulator.job, simulator.samples
        self._job = job
        self._stack = stack
        self._scratch = scratch
        self._device = simulator.device
        self._workers = workers if simulator.device.type == "cpu" else 1
        self._score_rows = rows_to_score_at_once(samples.inputs, len(job.target))
        self._pool = Pool(simulator, scratch, notice)
        self._exit = Exit(job.method)
        self._parked: dict[str, tuple[parking.Parked, int]] = {}
        self.held_out = {
            name: {split: len(rows) for split, rows in by_split.items()}
            for name, by_split in samples.held_out.items()
        }
        self.stand_ins = samples.stand_ins
        #: What all clients remember, stacked in the job's order.
        self.memory = Memory.initial(job).repeated(len(job.order))

    def start(self) -> None:
        """Start the workers now if their number was given. Otherwise the first requests decide."""
        if self._workers is not None:
            self._pool.start(min(self._workers, self._job.participants) - 1, wait=True)

    def close(self) -> None:
        self._pool.close()

    def replies(self, request: Request, names: Sequence[str], everyone: bool) -> Iterator[Reply]:
        if isinstance(request, Train):
            return self._train(request, names)
        if isinstance(request, Upload):
            return self._upload(request, names)
        assert isinstance(request, ModelRequest)
        return self._reply(request, names)

    def test_predictions(self, request: Score) -> Iterator[Predictions]:
        """Yield the predictions for each holder's test samples."""
        holders = [name for name, sizes in self.held_out.items() if "test" in sizes]
        tasks = [PredictTask(group, self._recall(group)) for group in self._by_rows(holders)]
        for by_holder in self._pool.map(request, tasks):
            for by_split in by_holder.values():
                yield by_split["test"]

    def log_likelihoods(self, request: ModelRequest, rows: Array) -> Array:
        """Return ln p(label) for these samples."""
        step = self._score_rows
        tasks = [LikelihoodTask(rows[start : start + step]) for start in range(0, len(rows), step)]
        return torch.cat(list(self._pool.map(request, tasks))).numpy()

    def _train(self, request: Train, names: Sequence[str]) -> Iterator[Reply]:
        self._parked.clear()
        spills, on_device = self._spills(request, names), self._fit_on_gpu(request, names)
        tasks = []
        for index, group in enumerate(_cut(names, self._stack or 1)):
            spill = self._scratch / f"parked-{index}" if spills else None
            memory = self.memory[self._positions(group)]
            tasks.append(TrainTask(group, memory, bool(self._stack), spill, on_device))
        rounds_left = self._job.training.rounds - request.broadcast.round + 1
        for task, result in zip(tasks, self._work(request, tasks, rounds_left), strict=True):
            replies, parked, memory = result
            self._parked.update({name: (parked, row) for row, name in enumerate(task.names)})
            self.memory.assign(self._positions(task.names), memory)
            yield from replies

    def _spills(self, request: Train, names: Sequence[str]) -> bool:
        """Return whether a round's models are too large to wait in memory."""
        return size(request.broadcast.model.values()) * len(names) > parking.MEMORY_BUDGET

    def _fit_on_gpu(self, request: Train, names: Sequence[str]) -> bool:
        """Return whether a round's models can wait on the GPU. Masks are added on the CPU."""
        needed = size(request.broadcast.model.values()) * len(names)
        room = parking.GPU_SHARE * free_gpu_memory(self._device)
        return needed < room and not self._job.method.secure

    def _upload(self, request: Upload, names: Sequence[str]) -> Iterator[Reply]:
        fetched = None
        models: Tensors = {}
        for name in names:
            parked, row = self._parked[name]
            if parked is not fetched:
                fetched = parked
                models = parked.fetch()
            packed = {vector: stack[row] for vector, stack in models.items()}
            yield self._exit.release(request, upload_reply(name, request, packed))

    def _reply(self, request: ModelRequest, names: Sequence[str]) -> Iterator[Reply]:
        if isinstance(request, Score):
            groups = self._by_rows(names)
        else:
            groups = _cut(names, _QUERY_CLIENTS if len(names) > _QUERY_TASKS else 1)
        tasks = [ReplyTask(group, self._recall(group)) for group in groups]
        is_the_work = isinstance(request, Query) and not self._job.method.trains_in_rounds
        for replies in self._work(request, tasks, _QUERIES_AHEAD if is_the_work else 0):
            yield from replies

    def _work(
        self, request: ModelRequest, tasks: Sequence[SimulatorTask], repeats: int
    ) -> Iterator[Any]:
        """Yield the tasks' results, and start workers if `repeats` such requests would pay."""
        began = time.perf_counter()
        for done, result in enumerate(self._pool.map(request, tasks), start=1):
            spent = time.perf_counter() - began
            can_judge = done == len(tasks) or spent > 1
            ahead = spent * len(tasks) / done * repeats
            if self._workers is None and can_judge and ahead > _WORTH_WORKERS_SECONDS:
                fitting = free_memory() // (_WORKER_BYTES + 20 * request.size())
                self._pool.start(min(cores() - 1, len(tasks) - 1, fitting))
            yield result

    def _by_rows(self, holders: Sequence[str]) -> list[Sequence[str]]:
        """Return consecutive groups of holders, each with about one task's held-out samples."""
        groups: list[list[str]] = []
        rows = self._score_rows
        for name in holders:
            if rows >= self._score_rows:
                groups.append([])
                rows = 0
            groups[-1].append(name)
            rows += sum(self.held_out[name].values())
        return list(groups)

    def _positions(self, names: Sequence[str]) -> list[int]:
        return [self._job.position[name] for name in names]

    def _recall(self, names: Sequence[str]) -> dict[str, Memory]:
        position = self._job.position
        return {name: self.memory[position[name]] for name in names if name in position}


def _cut(names: Sequence[str], most: int) -> list[Sequence[str]]:
    """Return consecutive groups of nearly equal length."""
    groups = math.ceil(len(names) / most)
    ends = [len(names) * index // groups for index in range(1, groups + 1)]
    return [names[start:end] for start, end in zip([0, *ends], ends, strict=False)]
