"""A run's rounds: when to score, when to checkpoint, and how to pick up again."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from fedtail.data.dataset import Array
from fedtail.data.targets import shares_of
from fedtail.errors import listing
from fedtail.events import Monitor, Notice, Reached, Scored
from fedtail.federation.loop import Federation, RoundRecord, ServerState
from fedtail.federation.memory import Memory
from fedtail.federation.messages import SCORE_HISTOGRAMS, Broadcast, NoisyScore, Score
from fedtail.federation.outcomes import Outcomes, personal_models, score_model, score_with_noise
from fedtail.federation.totals import Clients
from fedtail.methods.views import Tensors
from fedtail.runs.start.server_setup import ServerSetup
from fedtail.scoring.class_mix import log_shift, odds_ratio, scored_mix
from fedtail.scoring.confusion import to_stored
from fedtail.scoring.scores import (
    PersonalisedScores,
    RunScores,
    SubgroupCounts,
    by_subgroup,
    personalised,
    score,
)
from fedtail.simulation.simulated_clients import SimulatedClients
from fedtail.store import checkpoint
from fedtail.store.evidence_file import holds_risks, write_evidence
from fedtail.store.logs import Logs
from fedtail.store.run_folder import CHECKPOINT
from fedtail.store.summary import BestScores, ConfusionCounts, PartialTotal, RoundCounts

#: A round is followed by a checkpoint unless that would take more than this share of the time.
_CHECKPOINT_SHARE = 0.03
_TIMED_WORK = ("train", "scoring", "checkpoints", "total")

#: Gives a round's exact effects, as columns of `clients.csv`.
Audit = Callable[[RoundRecord], Mapping[str, Mapping[str, float]]]
#: In place of asking the clients: gives a round's outcomes by split, told whether it is the last.
Scorer = Callable[[int, bool], Mapping[str, Outcomes]]


@dataclass
class Progress:
    """What a run has measured so far. It is part of the checkpoint."""

    #: For each split, the scores of the settled window's rounds.
    window: dict[str, list[RunScores]] = field(default_factory=dict)
    best: BestScores | None = None
    #: For each split, the final confusion counts.
    confusion: dict[str, ConfusionCounts] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_TIMED_WORK, 0.0))
    #: Each client's summed share of the average over the settled window.
    weights: dict[str, float] = field(default_factory=dict)
    #: The length of each log file.
    logs: dict[str, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    partial_totals: list[PartialTotal] = field(default_factory=list)
    subgroups: dict[str, dict[str, SubgroupCounts]] = field(default_factory=dict)
    #: Only in the run of one fold.
    counts_by_round: dict[str, dict[str, RoundCounts]] = field(default_factory=dict)


@dataclass(frozen=True)
class FinalModel:
    """What a run ends with."""

    #: The served model's shared tensors.
    shared: Tensors
    #: The tensors of the clients' own models, stacked in the job's order. Often there are none.
    personal: Tensors


class RoundRunner:
    """Takes a run from its last checkpoint, or from the start, to its last round."""

    def __init__(
        self,
        setup: ServerSetup,
        clients: Clients,
        folder: Path,
        monitor: Monitor,
        began: float,
        audit: Audit | None = None,
        scorer: Scorer | None = None,
    ) -> None:
        self._setup = setup
        self._folder = folder
        self._monitor = monitor
        self._audit = audit
        self._scorer = scorer
        self._last_tick = began
        self._next_checkpoint = 0.0
        # Real sites save their own memory after every round, so the server must keep in step.
        self._simulated = clients.hosts if isinstance(clients.hosts, SimulatedClients) else None
        self.state = setup.initial_state()
        self.progress = Progress()
        self.resumed_from: int | None = None
        #: The served model of the last round, while its scoring waits for the next request.
        self._unscored: Tensors | None = None
        if (folder / CHECKPOINT).exists():
            self._resume()
        self._federation = Federation(setup.job, setup.tail, self.state, clients, self.warn)
        self._logs = Logs(folder, setup.job, self.progress.logs)
        self._move_window()

    def finish(self) -> FinalModel:
        """Run the remaining rounds, and return the model to save."""
        state, federation = self.state, self._federation
        served = None
        self._score_postponed()
        while state.round < self._setup.config.training.rounds:
            served = self._next_round()
        if served is None:
            # The run was stopped after its last checkpoint, which already counts these queries.
            counted = state.bytes_up, state.bytes_down
            served = federation.served(final=True)
            self._replace_lost_evidence(served)
            state.bytes_up, state.bytes_down = counted
        if not self._setup.job.has_personal_models:
            return FinalModel(served, {})
        personal = personal_models(federation, Broadcast(state.round, served), everyone=True)
        return FinalModel(served, personal or {})

    def seconds(self) -> dict[str, float]:
        """Return the time spent so far, over all the attempts whose work was kept."""
        now = time.perf_counter()
        self.progress.seconds["total"] += now - self._last_tick
        self._last_tick = now
        return self.progress.seconds

    def training_mix(self) -> Array:
        """Return each class's share of the participants' samples."""
        job = self._setup.job
        if job.method.private and job.task.counts is not None:
            return shares_of(job.task.counts.numpy())
        return job.target.shares(self._setup.census.tallies_of(job.order).sum(axis=0))

    def assumed_mix(self, weights: Mapping[str, float] | None = None) -> Array:
        """Return the class mix that a model's probabilities assume.

        That is the clients' mixes as they were weighed, by default over the settled window, and
        then whatever the method's parts make of it.
        """
        weights = self.progress.weights if weights is None else weights
        names = sorted(name for name, weight in weights.items() if weight > 0)
        shares = np.array([weights[name] for name in names])
        job, tallies = self._setup.job, self._setup.census.tallies_of(names)
        sizes = job.target.samples(tallies)
        trained_mix = job.target.shares(shares / shares.sum() / sizes @ tallies * sizes.sum())
        odds = (
            torch.from_numpy(job.target.odds(mix)) for mix in (trained_mix, self.training_mix())
        )
        return job.target.mix_with(job.method.served_odds(*odds).numpy())

    def assumed_mixes(self) -> Array:
        """Return the class mix of each model that is scored: the global one, or the clients'."""
        job = self._setup.job
        if job.has_global_model:
            return self.assumed_mix()[None]
        return np.array([self.assumed_mix({name: 1.0}) for name in job.order])

    def prevalences(self) -> Array:
        """Return the class mix at which each of those models states its risks."""
        if self._setup.job.has_global_model:
            return self.training_mix()[None]
        return self.client_mixes()

    def client_mixes(self) -> Array:
        """Return the class mix of each client's training samples, in the job's order."""
        job = self._setup.job
        return job.target.shares(self._setup.census.tallies_of(job.order))

    def risk_shift(self) -> torch.Tensor:
        """Return what makes risks of the logits of each model that is scored."""
        target = self._setup.job.target
        return torch.from_numpy(log_shift(target, self.assumed_mixes(), self.prevalences()))

    def _replace_lost_evidence(self, served: Tensors) -> None:
        """Count the final model's histograms again, unless the folder has them as risks."""
        if SCORE_HISTOGRAMS in self._setup.job.allowed and not holds_risks(self._folder):
            evidence = self._outcomes(served, is_last=True)["test"].evidence
            if evidence is not None:
                write_evidence(self._folder, evidence)

    def _next_round(self) -> Tensors | None:
        """Run one round, and return its served model if it was scored."""
        config, state, progress = self._setup.config, self.state, self.progress
        with self._timed("train"):
            record = self._federation.run_round()
        if self._audit and state.round % (config.scoring.audit_every or 1) == 0:
            with self._timed("scoring"):
                record = replace(record, columns={**record.columns, **self._audit(record)})
        with self._timed("train"):
            self._logs.add_round(state.round, record)
        diverged = sorted(record.invalid - record.absent)
        if diverged:
            text = f"Round {state.round}: left out {listing(diverged, 5)}, for NaN or infinity."
            self._monitor(Notice(text))
        self._record_partial_totals()

        is_last = state.round == config.training.rounds
        if self._is_in_window():
            for name, weight in record.weights.items():
                progress.weights[name] = progress.weights.get(name, 0.0) + weight
        served = None
        if self._is_in_window() or state.round % config.scoring.eval_every == 0:
            with self._timed("train"):
                served = self._federation.served(final=is_last)
            with self._timed("scoring"):
                if is_last or self._scorer is not None or self._federation.partial_totals:
                    self._score(served, is_last)
                else:
                    self._unscored = served
                    self._federation.clients.postpone(self._score_postponed)
        if is_last or self._simulated is None or time.perf_counter() >= self._next_checkpoint:
            with self._timed("train"), self._timed("checkpoints"):
                self._checkpoint()
        self._monitor(Reached(str(self._folder), state.round))
        return served

    def _is_in_window(self) -> bool:
        config = self._setup.config
        return self.state.round > config.training.rounds - config.scoring.window

    def _score_postponed(self) -> None:
        if self._unscored is not None:
            served, self._unscored = self._unscored, None
            self._score(served, is_last=False)

    def _outcomes(self, served: Tensors, is_last: bool) -> Mapping[str, Outcomes]:
        """Return how this round's model does on each held-out split."""
        if self._scorer is not None:
            return self._scorer(self.state.round, is_last)
        if self._setup.job.method.private and self._simulated is None:
            request = NoisyScore(Broadcast(self.state.round, served), self.risk_shift())
            return score_with_noise(self._federation, request)
        return score_model(self._federation, self._score_request(served, is_last))

    def _score(self, served: Tensors, is_last: bool) -> None:
        progress = self.progress
        by_split = self._outcomes(served, is_last)
        is_whole = not self._record_partial_totals()
        for split, outcomes in by_split.items():
            scores = self._scores_of(outcomes)
            row = self._logs.add_scores(self.state, split, scores)
            self._monitor(Scored(str(self._folder), row))
            if is_whole and self._is_in_window():
                progress.window.setdefault(split, []).append(scores)
            if is_whole and split == "test" and _beats(scores, progress.best):
                progress.best = {"round": self.state.round, "chosen_on": "test data", **scores}
            if is_whole and self._setup.config.data.fold is not None:
                counted = progress.counts_by_round.setdefault(str(self.state.round), {})
                counted[split] = _plain_counts(outcomes, self._setup.job.order)
            for by in self._setup.subgroups:
                if by.column in outcomes.subgroups:
                    counts = outcomes.subgroups[by.column]
                    progress.subgroups[by.column] = by_subgroup(by.titles, counts)
            if outcomes.confusion is not None:
                by_client = outcomes.confusion_by_client
                progress.confusion[split] = {
                    "all": to_stored(outcomes.confusion),
                    "clients": {name: to_stored(counts) for name, counts in by_client.items()},
                }
            if outcomes.evidence is not None:
                write_evidence(self._folder, outcomes.evidence)

    def _score_request(self, served: Tensors, is_last: bool) -> Score:
        request = Score(Broadcast(self.state.round, served), final=is_last)
        if is_last:
            subgroups = list(self._setup.subgroups)
            request = replace(request, subgroups=subgroups, risk_shift=self.risk_shift())
        if is_last and SCORE_HISTOGRAMS in self._setup.job.allowed:
            request = replace(request, mix_ratio=torch.from_numpy(self._mix_ratio()))
        return request

    def _mix_ratio(self) -> Array:
        """Return what moves the risks to the class mix at which the run judges them."""
        job = self._setup.job
        # Personal models are judged at their clients' mixes, and folds at the training mix.
        if not job.has_global_model or self._setup.config.data.fold is not None:
            return np.ones(len(job.target))
        target, prevalence, tally = job.target, self.training_mix(), self._setup.census.test_tally
        judged_at = scored_mix(
            prevalence, target.cases(tally), target.others(tally), target.multi_label
        )
        return odds_ratio(target, prevalence, judged_at)

    def _scores_of(self, outcomes: Outcomes) -> RunScores:
        census = self._setup.census
        training_counts = census.counts_of(self._setup.job.order)
        scores = score(outcomes.counts, census.classes, census.groups)
        by_client: PersonalisedScores = {"mean": None, "worst": None, "balanced": None}
        if census.known == "counts" and not census.multi_label:
            support = outcomes.counts.support
            by_client = personalised(outcomes.hits_by_model, support, training_counts)
        return {**scores, "personalised": by_client}

    def _record_partial_totals(self) -> bool:
        """Record the totals that lacked a client since the last call. Return whether any did."""
        partial = self._federation.partial_totals
        found = bool(partial)
        while partial:
            request, total = partial.pop(0)
            self.progress.partial_totals.append(
                {
                    "round": self.state.round,
                    "request": request.name,
                    "contributors": sorted(total.contributors),
                    "missing": sorted(total.absent),
                }
            )
        return found

    def warn(self, text: str) -> None:
        """Show a warning and keep it for the summary, unless it has been given before."""
        if text not in self.progress.warnings:
            self.progress.warnings.append(text)
            self._monitor(Notice(f"Warning: {text}"))

    def _resume(self) -> None:
        saved = checkpoint.load(self._folder / CHECKPOINT)
        self.state = ServerState(**saved["server"])
        self.progress = Progress(**saved["progress"])
        self.resumed_from = self.state.round
        self._unscored = saved.get("unscored")
        if self._simulated is not None:
            self._simulated.memory = Memory.from_stored(saved["clients"])
        self._monitor(Reached(str(self._folder), self.state.round, resumed=True))

    def _move_window(self) -> None:
        """Forget the rounds that have left the settled window, as they do if a run is extended."""
        config, progress = self._setup.config, self.progress
        before_window = config.training.rounds - config.scoring.window
        inside = max(self.state.round - before_window, 0)
        if all(len(scores) <= inside for scores in progress.window.values()):
            return
        progress.window = {
            split: scores[len(scores) - inside :] for split, scores in progress.window.items()
        }
        progress.weights = self._logs.summed_weights(after=before_window)
        progress.confusion = {}

    def _checkpoint(self) -> None:
        began = time.perf_counter()
        self.progress.logs = self._logs.sync()
        self.seconds()
        state = {
            "server": vars(self.state),
            "progress": vars(self.progress),
            "clients": {} if self._simulated is None else self._simulated.memory.stored(),
        }
        if self._unscored is not None:
            state["unscored"] = {name: tensor.clone() for name, tensor in self._unscored.items()}
        checkpoint.save(self._folder / CHECKPOINT, state)
        self._next_checkpoint = began + (time.perf_counter() - began) / _CHECKPOINT_SHARE

    @contextmanager
    def _timed(self, work: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.progress.seconds[work] += time.perf_counter() - began


def _plain_counts(outcomes: Outcomes, order: Sequence[str]) -> RoundCounts:
    counts, hits = outcomes.counts, outcomes.hits_by_model.tolist()
    return {
        "outcomes": counts.stacked().tolist(),
        "hits_by_model": dict(zip(order, hits, strict=True)) if len(hits) > 1 else {},
    }


def _beats(scores: RunScores, best: RunScores | None) -> bool:
    return best is None or (scores["balanced"] or 0) > (best["balanced"] or 0)
