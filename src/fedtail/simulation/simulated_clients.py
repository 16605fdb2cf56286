"""Simulated sites that train: in stacks where that pays, with their memories held in one place."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from fedtail.hardware import free_gpu_memory
from fedtail.rounds.learner import Rounds
from fedtail.rounds.memory import Memory
from fedtail.rounds.statistics import Train, Upload
from fedtail.simulation import parking
from fedtail.simulation.simulated_sites import SimulatedSites, cut
from fedtail.simulation.simulator import Simulator, SiteGroup, TrainTask
from fedtail.sums.statistic import Reply, Request, Tensors, size


class SimulatedClients(SimulatedSites):
    """Computes `Train` for many clients at once, and keeps their models for `Upload`."""

    def __init__(
        self,
        simulator: Simulator,
        workers: int | None,
        scratch: Path,
        notice: Callable[[str], None],
        stack: int = 0,
    ) -> None:
        """`stack` is the number of clients in one stacked step, or 0 for the general trainer."""
        super().__init__(simulator, workers, scratch, notice)
        assert isinstance(simulator.holdings.learner, Rounds)
        self._job = job = simulator.holdings.learner.job
        self._busy_sites = job.participants
        self._stack = stack
        self._scratch = scratch
        self._device = simulator.holdings.device
        self._parked: dict[str, tuple[parking.Parked, int]] = {}
        #: What all clients remember, stacked in the job's order.
        self.memory = Memory.initial(job).repeated(len(job.order))

    def exchange(
        self, requests: Sequence[Request], names: Sequence[str], everyone: bool
    ) -> Iterator[list[Reply]]:
        if isinstance(requests[0], Train):
            return self._train(requests[0], names)
        if isinstance(requests[0], Upload):
            return self._upload(requests[0], names)
        return super().exchange(requests, names, everyone)

    def _group(self, names: Sequence[str]) -> SiteGroup:
        if not self.memory.tensors():
            return SiteGroup(names)
        # A simulated client is never ahead of its server, so it has only its latest memory.
        memories = {
            name: {"round": 0, "after": self.memory[self._positions([name])].stored()}
            for name in names
            if name in self._job.position
        }
        return SiteGroup(names, memories)

    def _train(self, request: Train, names: Sequence[str]) -> Iterator[list[Reply]]:
        self._parked.clear()
        spills, on_device = self._spills(request, names), self._fit_on_gpu(request, names)
        tasks = []
        for index, group in enumerate(cut(names, self._stack or 1)):
            spill = self._scratch / f"parked-{index}" if spills else None
            memory = self.memory[self._positions(group)]
            tasks.append(TrainTask(group, memory, bool(self._stack), spill, on_device))
        rounds_left = self._job.training.rounds - request.broadcast.round + 1
        for task, result in zip(tasks, self._work(request, tasks, rounds_left), strict=True):
            replies, parked, memory = result
            self._parked.update({name: (parked, row) for row, name in enumerate(task.names)})
            self.memory.assign(self._positions(task.names), memory)
            for reply in replies:
                yield [reply]

    def _spills(self, request: Train, names: Sequence[str]) -> bool:
        """Return whether a round's models are too large to wait in memory."""
        return size(request.broadcast.model.values()) * len(names) > parking.MEMORY_BUDGET

    def _fit_on_gpu(self, request: Train, names: Sequence[str]) -> bool:
        """Return whether a round's models can wait on the GPU. Masks are added on the CPU."""
        needed = size(request.broadcast.model.values()) * len(names)
        room = parking.GPU_SHARE * free_gpu_memory(self._device)
        return needed < room and not self._job.method.secure

    def _upload(self, request: Upload, names: Sequence[str]) -> Iterator[list[Reply]]:
        fetched = None
        models: Tensors = {}
        for name in names:
            parked, row = self._parked[name]
            if parked is not fetched:
                fetched = parked
                models = parked.fetch()
            yield [request.carrying(name, {vector: stack[row] for vector, stack in models.items()})]

    def _positions(self, names: Sequence[str]) -> list[int]:
        return [self._job.position[name] for name in names]
