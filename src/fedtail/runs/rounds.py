"""A run's rounds: when to score, when to checkpoint, and how to pick up again."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from fedtail.errors import listing
from fedtail.events import Monitor, Notice, Reached, Scored
from fedtail.federation.loop import Federation, RoundRecord, ServerState
from fedtail.federation.messages import ByPart, Clients
from fedtail.methods.views import Tensors
from fedtail.runs.server_setup import ServerSetup
from fedtail.scoring.scores import OutcomeCounts, RunScores, personalised, score
from fedtail.store import checkpoint
from fedtail.store.logs import Logs
from fedtail.store.run_folder import CHECKPOINT

#: A round is followed by a checkpoint unless that would take more than this share of the time.
_CHECKPOINT_SHARE = 0.03


#: Gives a round's exact effects, as columns of `clients.csv`.
Audit = Callable[[RoundRecord], Mapping[str, Mapping[str, float]]]


class RunClients(Clients, Protocol):
    """Clients, with what a checkpoint needs to know of them."""

    #: What they remember, if the server's checkpoint is to hold it.
    memory: ByPart
    #: Whether they save their own state, so that the server must save after every round too.
    in_step: bool


@dataclass
class Progress:
    """What a run has measured so far. It is part of the checkpoint."""

    #: For each split, the scores of the settled window's rounds.
    window: dict[str, list[RunScores]] = field(default_factory=dict)
    best: Any = None
    #: For each split, the latest confusion counts: overall, and at each natural client.
    confusion: dict[str, dict[str, Any]] = field(default_factory=dict)
    seconds: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("train", "scoring", "checkpoints", "total"), 0.0)
    )
    #: Each client's summed share of the average over the settled window.
    weights: dict[str, float] = field(default_factory=dict)
    logs: dict[str, int] = field(default_factory=dict)


class RoundRunner:
    """Takes a run from its last checkpoint, or from the start, to its last round."""

    def __init__(
        self,
        setup: ServerSetup,
        clients: RunClients,
        folder: Path,
        monitor: Monitor,
        began: float,
        audit: Audit | None = None,
    ) -> None:
        self._setting, self._clients, self._folder = setup, clients, folder
        self._monitor, self._mark, self._audit = monitor, began, audit
        self.state, self.progress, self.resumed_from = setup.initial_state(), Progress(), None
        if (folder / CHECKPOINT).exists():
            saved = checkpoint.load(folder / CHECKPOINT)
            self.state, self.progress = (
                ServerState(**saved["server"]),
                Progress(**saved["progress"]),
            )
            clients.memory, self.resumed_from = saved["clients"], self.state.round
            monitor(Reached(str(folder), self.state.round, resumed=True))
        self._federation = Federation(setup.job, setup.tail, self.state, clients)
        self._logs = Logs(folder, setup.job, self.progress.logs)
        self._next_checkpoint = 0.0

    def finish(self) -> Tensors:
        """Run the remaining rounds, and give the served model."""
        config, state, served = self._setting.config, self.state, None
        rounds = config.training.rounds
        while state.round < rounds:
            with self._timed("train"):
                record = self._federation.run_round()
            if self._audit and state.round % (config.scoring.audit_every or 1) == 0:
                with self._timed("scoring"):
                    record = replace(record, columns={**record.columns, **self._audit(record)})
            with self._timed("train"):
                self._logs.add_round(state.round, record)
            if record.invalid - record.absent:
                names = listing(sorted(record.invalid - record.absent), 5)
                self._monitor(
                    Notice(f"Round {state.round}: left out {names}, for NaN or infinity.")
                )
            in_window = state.round > rounds - config.scoring.window
            for name, weight in record.weights.items() if in_window else ():
                self.progress.weights[name] = self.progress.weights.get(name, 0.0) + weight
            if in_window or state.round % config.scoring.eval_every == 0:
                with self._timed("train"):
                    served = self._federation.served()
                with self._timed("scoring"):
                    self._score(served, in_window)
            due = self._clients.in_step or time.perf_counter() >= self._next_checkpoint
            if due or state.round == rounds:
                with self._timed("train"), self._timed("checkpoints"):
                    self._checkpoint()
            self._monitor(Reached(str(self._folder), state.round))
        if served is None:
            # The run was stopped after its last checkpoint, which already counts these queries.
            counted = state.bytes_up, state.bytes_down
            served = self._federation.served()
            state.bytes_up, state.bytes_down = counted
        return served

    def seconds(self) -> dict[str, float]:
        """Time spent so far, over all the attempts whose work was kept."""
        now = time.perf_counter()
        self.progress.seconds["total"] += now - self._mark
        self._mark = now
        return self.progress.seconds

    def _score(self, served: Tensors, in_window: bool) -> None:
        progress, setup = self.progress, self._setting
        for split, outcomes in self._federation.score(served).items():
            matrix, census = outcomes.confusion, setup.census
            counts = OutcomeCounts(matrix.sum(axis=1), matrix.sum(axis=0), np.diag(matrix))
            hits = (
                counts.hits[None]
                if outcomes.correct is None
                else np.stack([*outcomes.correct.values()])
            )
            scores: RunScores = {
                **score(counts, census.classes, census.groups),
                "personalised": personalised(
                    hits, counts.support, census.counts_of(setup.job.order)
                ),
            }
            self._monitor(
                Scored(str(self._folder), self._logs.add_scores(self.state, split, scores))
            )
            if in_window:
                progress.window.setdefault(split, []).append(scores)
            if split == "test" and scores["balanced"] > (progress.best or {}).get("balanced", -1):
                progress.best = {"round": self.state.round, "chosen_on": "test data", **scores}
            progress.confusion[split] = {
                "all": outcomes.confusion.tolist(),
                "clients": {site: counts.tolist() for site, counts in outcomes.by_site.items()},
            }

    def _checkpoint(self) -> None:
        began = time.perf_counter()
        self.progress.logs = self._logs.sync()
        self.seconds()
        state = {"server": vars(self.state), "progress": vars(self.progress)}
        checkpoint.save(self._folder / CHECKPOINT, state | {"clients": self._clients.memory})
        self._next_checkpoint = began + (time.perf_counter() - began) / _CHECKPOINT_SHARE

    @contextmanager
    def _timed(self, work: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.progress.seconds[work] += time.perf_counter() - began
