"""A run's rounds: when to score, when to checkpoint, and how to pick up again."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedtail.errors import listing
from fedtail.experiments import checkpoint
from fedtail.experiments.audit import audit
from fedtail.experiments.folder import CHECKPOINT
from fedtail.experiments.logs import Logs
from fedtail.experiments.monitor import Monitor, Notice, Reached
from fedtail.experiments.prepare import Prepared
from fedtail.experiments.scores import Scores, score_outcomes
from fedtail.federation.loop import Federation, RoundRecord, ServerState
from fedtail.methods.views import Tensors
from fedtail.runtimes.local import LocalClients

#: A round is followed by a checkpoint unless that would take more than this share of the time.
_CHECKPOINT_SHARE = 0.03


@dataclass
class Progress:
    """What a run has measured so far. It is part of the checkpoint."""

    #: For each split, the scores of the settled window's rounds.
    window: dict[str, list[Scores]] = field(default_factory=dict)
    best: Scores | None = None
    #: For each split, the latest confusion counts: overall, and at each natural client.
    confusion: dict[str, dict[str, Any]] = field(default_factory=dict)
    seconds: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("train", "scoring", "checkpoints", "total"), 0.0)
    )
    #: Each client's summed share of the average over the settled window.
    weights: dict[str, float] = field(default_factory=dict)
    logs: dict[str, int] = field(default_factory=dict)


class Training:
    """Takes a run from its last checkpoint, or from the start, to its last round."""

    def __init__(
        self,
        prepared: Prepared,
        clients: LocalClients,
        folder: Path,
        monitor: Monitor,
        began: float,
    ) -> None:
        self._prepared, self._clients, self._folder = prepared, clients, folder
        self._monitor, self._mark = monitor, began
        self.state, self.progress, self.resumed_from = prepared.initial_state(), Progress(), None
        if (folder / CHECKPOINT).exists():
            saved = checkpoint.load(folder / CHECKPOINT)
            self.state, self.progress = (
                ServerState(**saved["server"]),
                Progress(**saved["progress"]),
            )
            clients.memory, self.resumed_from = saved["clients"], self.state.round
            monitor(Reached(str(folder), self.state.round, resumed=True))
        self._federation = Federation(prepared.job, prepared.tail, self.state, clients)
        self._logs = Logs(folder, prepared.job, self.progress.logs)
        self._next_checkpoint = 0.0

    def finish(self) -> Tensors:
        """Run the remaining rounds, and give the served model."""
        config, state, served = self._prepared.recipe.config, self.state, None
        rounds = config.training.rounds
        while state.round < rounds:
            with self._timed("train"):
                record = self._federation.run_round()
            if config.scoring.audit_every and state.round % config.scoring.audit_every == 0:
                with self._timed("scoring"):
                    record = replace(record, columns={**record.columns, **self._audit(record)})
            with self._timed("train"):
                self._logs.add_round(state.round, record)
            if record.invalid:
                names = listing(sorted(record.invalid), 5)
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
            if state.round == rounds or time.perf_counter() >= self._next_checkpoint:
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
        progress, prepared = self.progress, self._prepared
        for split, outcomes in self._federation.score(served).items():
            scores = score_outcomes(outcomes, prepared.split, prepared.job.order)
            self._logs.add_scores(self.state, split, scores)
            if in_window:
                progress.window.setdefault(split, []).append(scores)
            if split == "test" and scores["balanced"] > (progress.best or {}).get("balanced", -1):
                progress.best = {"round": self.state.round, "chosen_on": "test data", **scores}
            progress.confusion[split] = {
                "all": outcomes.confusion.tolist(),
                "clients": {site: counts.tolist() for site, counts in outcomes.by_site.items()},
            }

    def _audit(self, record: RoundRecord) -> dict[str, dict[str, float]]:
        prepared, job = self._prepared, self._prepared.job
        tail = prepared.tail.mask(job.layout.unpack(record.broadcast.model), len(job.task.classes))
        test, labels = prepared.held_out["test"], prepared.split.dataset.labels
        return audit(self._clients, record.broadcast, record.proposed, test, labels, tail)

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
