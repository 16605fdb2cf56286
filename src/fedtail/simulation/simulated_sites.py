"""The transport of a simulation: sites in this process and in a pool of workers."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from fedtail.data.dataset import SIDES, TEST, VALIDATION, Array
from fedtail.data.split.assignment import Split
from fedtail.evaluation.predictions import Predictions, SentModel
from fedtail.evaluation.score import Score
from fedtail.evaluation.shuffle import Shuffle
from fedtail.hardware import cores, free_memory
from fedtail.rounds.statistics import RoundStatistic
from fedtail.scoring.calibration.recalibration import Recalibration
from fedtail.simulation.pool.workers import Pool
from fedtail.simulation.simulator import (
    AnswerTask,
    LikelihoodTask,
    OffsetsTask,
    PredictTask,
    Simulator,
    SimulatorTask,
    SiteGroup,
)
from fedtail.site_models import OwnModel, SiteSpread
from fedtail.sums.arguments import tensors_in
from fedtail.sums.statistic import HELD_OUT, Reply, Request, size
from fedtail.sums.transport import Transport

#: A worker takes a second or two to start, so by default only a longer run gets any.
_WORTH_WORKERS_SECONDS = 3.0
_WORKER_BYTES = 400 << 20
_SCORE_VALUES = 1 << 21
#: With more sites than the second number, each task has the first number of them.
_SITES_A_TASK, _MANY_SITES = 4, 64
#: To judge whether workers will pay, a learner's exchange is assumed to be followed by this many
#: that take as long.
_EXCHANGES_AHEAD = 4
#: The names of pseudo-sites begin with this control character, which no site's name holds.
_PSEUDO_SITE = "\x1f"


def rows_to_score_at_once(inputs: Array, classes: int) -> int:
    """Return how many held-out samples make one task."""
    return min(max(_SCORE_VALUES // max(int(inputs[0].size), classes // 4), 64), 8192)


def with_pseudo_sites(split: Split, inputs: Array) -> dict[str, dict[str, Array]]:
    """Return every site's held-out rows. Those that belong to no site are dealt to pseudo-sites."""
    held_out = dict(split.held_out)
    step = rows_to_score_at_once(inputs, len(split.dataset.classes))
    for side in (VALIDATION, TEST):
        rows = split.unowned(side)
        for start in range(0, len(rows), step):
            name = f"{_PSEUDO_SITE}{SIDES[side]} {start}"
            held_out[name] = {SIDES[side]: rows[start : start + step]}
    return held_out


class SimulatedSites(Transport):
    """How work is cut into tasks never depends on the number of workers, so neither do results."""

    def __init__(
        self,
        simulator: Simulator,
        workers: int | None,
        scratch: Path,
        notice: Callable[[str], None],
    ) -> None:
        """With `workers` unset, the first exchanges decide whether to start any."""
        schema, samples = simulator.holdings.schema, simulator.holdings.samples
        self._workers = workers if simulator.holdings.device.type == "cpu" else 1
        self._score_rows = rows_to_score_at_once(samples.inputs, len(schema.target))
        self._pool = Pool(simulator, scratch, notice)
        self._busy_sites = len(schema.order)
        self.sizes = {name: {"training": schema.sizes[name]} for name in schema.order}
        for name, by_side in samples.held_out.items():
            sizes = {side: len(rows) for side, rows in by_side.items()}
            self.sizes[name] = {**self.sizes.get(name, {}), **sizes}
        self.pseudo_sites = frozenset(name for name in self.sizes if name.startswith(_PSEUDO_SITE))

    def start(self) -> None:
        """Start the workers now, if their number was given."""
        if self._workers is not None:
            self._pool.start(min(self._workers, self._busy_sites) - 1, wait=True)

    def close(self) -> None:
        self._pool.close()

    def exchange(
        self, requests: Sequence[Request], names: Sequence[str], everyone: bool
    ) -> Iterator[list[Reply]]:
        if isinstance(requests[0], Score):
            groups = self._by_rows(names)
        else:
            groups = cut(names, _SITES_A_TASK if len(names) > _MANY_SITES else 1)
        is_the_fit = not isinstance(
            requests[0], Score | Shuffle | RoundStatistic | SiteSpread | OwnModel
        )
        tasks = [AnswerTask(self._group(group)) for group in groups]
        for replies in self._work(list(requests), tasks, _EXCHANGES_AHEAD if is_the_fit else 0):
            yield from replies

    def test_predictions(self, model: SentModel) -> Iterator[Predictions]:
        """Yield the predictions for each site's test samples."""
        holders = [name for name, sizes in self.sizes.items() if "test" in sizes]
        tasks = [PredictTask(self._group(group)) for group in self._by_rows(holders)]
        for by_site in self._pool.map(model, tasks):
            for by_side in by_site.values():
                yield by_side["test"]

    def offsets(self, statistic: OwnModel) -> dict[str, Recalibration]:
        """Return the offsets of each site that has trained."""
        names = [name for name, sizes in self.sizes.items() if statistic.is_for(name, sizes)]
        tasks = [OffsetsTask(self._group(group)) for group in cut(names, _SITES_A_TASK)]
        by_task = self._pool.map(statistic, tasks)
        return {name: offsets for by_site in by_task for name, offsets in by_site.items()}

    def log_likelihoods(self, model: SentModel, rows: Array) -> Array:
        """Return ln p(label) for these samples."""
        step = self._score_rows
        tasks = [LikelihoodTask(rows[start : start + step]) for start in range(0, len(rows), step)]
        return torch.cat(list(self._pool.map(model, tasks))).numpy()

    def _group(self, names: Sequence[str]) -> SiteGroup:
        return SiteGroup(names)

    def _work(self, request: Any, tasks: Sequence[SimulatorTask], repeats: int) -> Iterator[Any]:
        """Yield the tasks' results, and start workers if `repeats` such requests would pay."""
        began = time.perf_counter()
        for done, result in enumerate(self._pool.map(request, tasks), start=1):
            spent = time.perf_counter() - began
            can_judge = done == len(tasks) or spent > 1
            ahead = spent * len(tasks) / done * repeats
            if self._workers is None and can_judge and ahead > _WORTH_WORKERS_SECONDS:
                fitting = free_memory() // (_WORKER_BYTES + 20 * size(tensors_in(request)))
                self._pool.start(min(cores() - 1, len(tasks) - 1, fitting))
            yield result

    def _by_rows(self, holders: Sequence[str]) -> list[Sequence[str]]:
        """Return consecutive groups of sites, each with about one task's held-out samples."""
        groups: list[list[str]] = []
        rows = self._score_rows
        for name in holders:
            if rows >= self._score_rows:
                groups.append([])
                rows = 0
            groups[-1].append(name)
            rows += sum(self.sizes[name].get(side, 0) for side in HELD_OUT)
        return list(groups)


def cut(names: Sequence[str], most: int) -> list[Sequence[str]]:
    """Return consecutive groups of nearly equal length."""
    groups = math.ceil(len(names) / most)
    ends = [len(names) * index // groups for index in range(1, groups + 1)]
    return [names[start:end] for start, end in zip([0, *ends], ends, strict=False)]
