"""Scoring a run's models, logging the scores, and checkpointing what has been measured."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedtail import checkpoint
from fedtail.data.dataset import Array
from fedtail.errors import without_folders
from fedtail.evaluation.outcomes import Outcomes, noisy_outcomes, outcomes_in, score_for
from fedtail.evaluation.predictions import SentModel
from fedtail.evaluation.score import (
    BUNDLED_COUNTS,
    SCORE_HISTOGRAMS,
    SITE_PAIRS,
    SUBGROUP_HISTOGRAMS,
    NoisyScore,
    Score,
)
from fedtail.events import Monitor, Notice, Scored
from fedtail.runs.setup import Setup
from fedtail.scoring.calibration.recalibration import Recalibration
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
from fedtail.scoring.within_sites import SitePairs
from fedtail.store.evidence_file import holds_risks, write_evidence
from fedtail.store.logs import Logs
from fedtail.store.run_folder import CHECKPOINT
from fedtail.store.summary import BestScores, ConfusionCounts, RoundCounts, SiteModels
from fedtail.sums.federation import Federation
from fedtail.sums.journal import PartialTotal, SentArguments
from fedtail.sums.statistic import Tensors
from fedtail.sums.total import Total

_TIMED_WORK = ("train", "scoring", "checkpoints", "total")

#: In place of asking the sites: gives a round's outcomes by side, told whether it is the last.
Scorer = Callable[[int, bool], Mapping[str, Outcomes]]


@dataclass
class Progress:
    """What a run has measured so far. It is part of the checkpoint."""

    #: For each side, the scores of the settled window's rounds.
    window: dict[str, list[RunScores]] = field(default_factory=dict)
    best: BestScores | None = None
    #: For each side, the final confusion counts.
    confusion: dict[str, ConfusionCounts] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_TIMED_WORK, 0.0))
    #: Each client's summed share of the average over the settled window.
    weights: dict[str, float] = field(default_factory=dict)
    #: The length of each log file.
    logs: dict[str, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    partial_totals: list[PartialTotal] = field(default_factory=list)
    subgroups: dict[str, dict[str, SubgroupCounts]] = field(default_factory=dict)
    site_models: SiteModels | None = None
    #: The fields of the `Recalibration` that corrects a trained network's risks.
    risk_correction: dict[str, Any] | None = None
    #: Only in the run of one fold.
    counts_by_round: dict[str, dict[str, RoundCounts]] = field(default_factory=dict)
    #: The journal's count of exchanges, and the items that it has seen.
    exchanges: int = 0
    sent: list[str] = field(default_factory=list)
    sent_arguments: SentArguments | None = None


class Scoreboard:
    """Keeps a run's scores and logs, from its last checkpoint or from the start."""

    def __init__(
        self,
        setup: Setup,
        federation: Federation,
        folder: Path,
        monitor: Monitor,
        began: float,
        scorer: Scorer | None = None,
        part_columns: Sequence[str] = (),
    ) -> None:
        """`began` is when the work began that counts as this attempt's, by `time.perf_counter`."""
        self.setup = setup
        self.federation = federation
        self.folder = folder
        self.monitor = monitor
        self.scorer = scorer
        #: Gives the total of a `Score`, or None if that cannot be had in this round.
        self.total_of: Callable[[Score], Total | None] = self._plain_total
        self.samples_trained = 0
        self.progress = Progress()
        #: What the last checkpoint holds, if there is one.
        self.saved: dict[str, Any] | None = None
        self._last_tick = began
        if (folder / CHECKPOINT).exists():
            self._resume(checkpoint.load(folder / CHECKPOINT))
        self.logs = Logs(folder, setup.schema.target.classes, part_columns, self.progress.logs)
        federation.warn = self.warn

    @property
    def risk_correction(self) -> Recalibration | None:
        """The correction of the final model's risks, once it is fitted."""
        stored = self.progress.risk_correction
        return None if stored is None else Recalibration(**stored)

    @risk_correction.setter
    def risk_correction(self, change: Recalibration | None) -> None:
        self.progress.risk_correction = None if change is None else change.model_dump(mode="json")

    def sent_model(self, tensors: Tensors, number: int, class_mixes: Array | None) -> SentModel:
        """Return a round's model for scoring. Given its `class_mixes`, it states risks."""
        setup, target = self.setup, self.setup.schema.target
        model = SentModel(tensors, number, setup.has_global_model)
        if class_mixes is None:
            return model
        risk_shift = torch.from_numpy(log_shift(target, class_mixes, setup.prevalences()))
        change = self.risk_correction
        correction = None if change is None else change.of_logits(target.odds(class_mixes[0]))
        return replace(model, risk_shift=risk_shift, correction=correction)

    def score(self, model: SentModel, is_last: bool, in_window: bool = True) -> None:
        """Score a round's model on each held-out side, and log and keep the scores."""
        progress, number = self.progress, model.round
        by_side = self._outcomes(model, is_last)
        is_whole = not self.take_partial_totals()
        for side, outcomes in by_side.items():
            scores = self._scores_of(outcomes)
            row = self.logs.add_scores(number, side, scores, self.federation.journal)
            self.monitor(Scored(str(self.folder), row))
            if is_whole and in_window:
                progress.window.setdefault(side, []).append(scores)
            if is_whole and side == "test" and _beats(scores, progress.best):
                progress.best = {"round": number, "chosen_on": "test data", **scores}
            if is_whole and self.setup.config.data.fold is not None:
                counted = progress.counts_by_round.setdefault(str(number), {})
                counted[side] = _plain_counts(outcomes, self.setup.schema.order)
            self._keep_details(side, outcomes)

    def replace_lost_evidence(self, model: SentModel) -> None:
        """Count the final model's histograms again, unless the folder has them as risks."""
        if self.federation.allows(SCORE_HISTOGRAMS) and not holds_risks(self.folder):
            with self.federation.journal.uncounted():
                evidence = self._outcomes(model, is_last=True)["test"].evidence
            if evidence is not None:
                write_evidence(self.folder, evidence)

    def take_partial_totals(self) -> bool:
        """Record the totals that lacked a site since the last call, and return whether any did."""
        journal = self.federation.journal
        found, journal.partial_totals = journal.partial_totals, []
        self.progress.partial_totals += found
        return bool(found)

    def warn(self, text: str) -> None:
        """Show a warning and keep it for the summary, unless it has been given before."""
        shareable = without_folders(text)
        if shareable not in self.progress.warnings:
            self.progress.warnings.append(shareable)
            self.monitor(Notice(f"Warning: {text}"))

    def seconds(self) -> dict[str, float]:
        """Return the time spent so far, over all the attempts whose work was kept."""
        now = time.perf_counter()
        self.progress.seconds["total"] += now - self._last_tick
        self._last_tick = now
        return self.progress.seconds

    @contextmanager
    def timed(self, *kinds: str) -> Iterator[None]:
        """Count the block's time toward these kinds of work."""
        began = time.perf_counter()
        yield
        for kind in kinds:
            self.progress.seconds[kind] += time.perf_counter() - began

    def checkpoint(self, server: Mapping[str, Any], **more: Any) -> None:
        """Save what has been measured, with the learner's state at the `server` and any `more`."""
        journal, progress = self.federation.journal, self.progress
        progress.logs = self.logs.sync()
        progress.exchanges, progress.sent = journal.exchanges, sorted(journal.items)
        progress.sent_arguments = journal.sent_arguments()
        self.seconds()
        traffic = {"bytes_up": journal.bytes_up, "bytes_down": journal.bytes_down}
        state = {"server": {**server, **traffic}, "progress": vars(progress), **more}
        checkpoint.save(self.folder / CHECKPOINT, state)

    def _resume(self, saved: dict[str, Any]) -> None:
        journal = self.federation.journal
        self.saved = saved
        self.progress = Progress(**saved["progress"])
        journal.bytes_up = saved["server"].pop("bytes_up")
        journal.bytes_down = saved["server"].pop("bytes_down")
        journal.exchanges, journal.items = self.progress.exchanges, set(self.progress.sent)
        if self.progress.sent_arguments is not None:
            journal.recall(self.progress.sent_arguments)

    def _plain_total(self, statistic: Score) -> Total:
        return self.federation.total(statistic, everyone=statistic.final)

    def _outcomes(self, model: SentModel, is_last: bool) -> Mapping[str, Outcomes]:
        """Return how a model does on each held-out side."""
        federation, schema = self.federation, self.setup.schema
        if self.scorer is not None:
            return self.scorer(model.round, is_last)
        if NoisyScore.name in federation.disclosure.statistics:
            return noisy_outcomes(federation, model, len(schema.target))
        wanted: dict[str, Any] = {}
        if is_last:
            wanted = {"final": True, "subgroups": list(schema.subgroups)}
        if is_last and federation.allows(SCORE_HISTOGRAMS):
            wanted["mix_ratio"] = torch.from_numpy(self._mix_ratio())
            wanted["bundles"] = federation.allows(BUNDLED_COUNTS)
            wanted["subgroup_histograms"] = federation.allows(SUBGROUP_HISTOGRAMS)
            wanted["site_pairs"] = self._site_pairs()
        statistic = score_for(federation, schema, model, **wanted)
        total = self.total_of(statistic)
        return {} if total is None else outcomes_in(federation, statistic, total)

    def _site_pairs(self) -> SitePairs | None:
        """Return the request for pairs within sites, if every test sample is at a real site."""
        census, transport = self.setup.census, self.federation.transport
        has_unowned = any("test" in transport.sizes[name] for name in transport.pseudo_sites)
        if has_unowned or self.setup.method.private or not census.has_real_sites:
            return None
        return self.pairs_request() if self.federation.allows(SITE_PAIRS) else None

    def pairs_request(self) -> SitePairs:
        """Return how sites count their pairs. Under masks, that hides which sites have a class."""
        if self.federation.masks is None:
            return SitePairs()
        census = self.setup.census
        return SitePairs(tuple(census.test_tally.astype(int).tolist()), len(census.clients))

    def _mix_ratio(self) -> Array:
        """Return what moves the risks to the class mix at which the run judges them."""
        setup, target = self.setup, self.setup.schema.target
        # Personal models are judged at their clients' mixes, and folds at the training mix.
        if not setup.has_global_model or setup.config.data.fold is not None:
            return np.ones(len(target))
        prevalence, tally = setup.training_mix(), setup.census.test_tally
        judged_at = scored_mix(
            prevalence, target.cases(tally), target.others(tally), target.multi_label
        )
        return odds_ratio(target, prevalence, judged_at)

    def _scores_of(self, outcomes: Outcomes) -> RunScores:
        census = self.setup.census
        scores = score(outcomes.counts, census.classes, census.groups)
        by_client: PersonalisedScores = {"mean": None, "worst": None, "balanced": None}
        if census.known == "counts" and not census.multi_label:
            training_counts = census.counts_of(self.setup.schema.order)
            support = outcomes.counts.support
            by_client = personalised(outcomes.hits_by_model, support, training_counts)
        return {**scores, "personalised": by_client}

    def _keep_details(self, side: str, outcomes: Outcomes) -> None:
        """Keep the final model's counts by subgroup and by site, and store its histograms."""
        for by in self.setup.schema.subgroups:
            if by.column in outcomes.subgroups:
                counts = outcomes.subgroups[by.column]
                self.progress.subgroups[by.column] = by_subgroup(by.titles, counts)
        if outcomes.confusion is not None:
            by_client = outcomes.confusion_by_client
            self.progress.confusion[side] = {
                "all": to_stored(outcomes.confusion),
                "clients": {name: to_stored(counts) for name, counts in by_client.items()},
            }
        if outcomes.evidence is not None:
            write_evidence(self.folder, outcomes.evidence)


def _plain_counts(outcomes: Outcomes, order: Sequence[str]) -> RoundCounts:
    counts, hits = outcomes.counts, outcomes.hits_by_model.tolist()
    return {
        "outcomes": counts.stacked().tolist(),
        "hits_by_model": dict(zip(order, hits, strict=True)) if len(hits) > 1 else {},
    }


def _beats(scores: RunScores, best: RunScores | None) -> bool:
    return best is None or (scores["balanced"] or 0) > (best["balanced"] or 0)
