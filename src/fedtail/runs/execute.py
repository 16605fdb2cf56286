"""One simulated run, from its spec to a finished folder."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from fedtail import files
from fedtail.analysis.run_facts import FinishedRun
from fedtail.data.dataset import TEST, TRAIN
from fedtail.data.description import describe
from fedtail.data.split.split_file import split_text
from fedtail.evaluation.outcomes import score_for
from fedtail.evaluation.predictions import SentModel
from fedtail.evaluation.score import OUTCOME_COUNTS
from fedtail.events import Monitor, Notice, texts
from fedtail.hardware import repeatable
from fedtail.rounds.learner import Rounds
from fedtail.rounds.loop import RoundRecord
from fedtail.runs.conclusion import save_model
from fedtail.runs.cross_validation import (
    Fold,
    OutOfFold,
    finished_fold,
    only_progress,
    reopen_incomplete_folds,
)
from fedtail.runs.driver import Run
from fedtail.runs.exclusion import with_exclusions
from fedtail.runs.prepare import (
    Prepared,
    prepare,
    side_by_side,
    sites_in_use,
    small_class_notices,
    split_for,
    split_notices,
)
from fedtail.runs.recording import (
    RunIdentity,
    ended_before,
    state_privacy,
    stored_notices,
)
from fedtail.runs.resuming import check_checkpoint_fits, data_as_begun, split_as_begun
from fedtail.runs.rounds import RoundRunner
from fedtail.runs.scoreboard import Scoreboard
from fedtail.runs.spec import RunSpec
from fedtail.scoring.scores import OutcomeCounts, at_own_mix, by_class, headline_by_class
from fedtail.simulation.audit import audit
from fedtail.simulation.pool.workers import Pool
from fedtail.simulation.simulated_clients import SimulatedClients
from fedtail.simulation.simulated_sites import SimulatedSites
from fedtail.site_models import OwnModel
from fedtail.store import run_folder
from fedtail.store.predictions import HeldOutAnswers, held_out_text, out_of_fold_text
from fedtail.store.sample_hashes import keyed_hashes, write_hashes
from fedtail.store.site_offsets import write_offsets
from fedtail.store.summary import DataDescription, Summary
from fedtail.sums.federation import Federation
from fedtail.sums.learner import Model

#: A worker takes seconds to start, so by default only folds with this many rows in all get any.
_ROWS_WORTH_WORKERS = 50_000


def execute(spec: RunSpec, folder: Path, monitor: Monitor, workers: int | None) -> Summary:
    """Start, resume or skip a run, and return its summary. A run that diverges also has one."""
    began = time.perf_counter()
    split = split_for(spec)
    if spec.config.data.fold is None:
        split = split_as_begun(spec, split, folder)
    spec = with_exclusions(spec, split, monitor)
    notices = split_notices(spec, split)
    data: DataDescription = {
        "fingerprint": spec.dataset.fingerprint,
        "split": split.fingerprint,
        "description": describe(spec.source),
        "notices": texts(notices),
        "group_column": spec.dataset.group_column or spec.config.data.named_group,
        "protects_patients": True,
        "scaled_with_outliers": False,
    }
    data = data_as_begun(data, folder)
    identity = RunIdentity(spec.config, spec.method, data, spec.fingerprints)
    earlier = ended_before(folder, identity)
    if earlier is not None:
        for notice in (*split.remarks, *stored_notices(earlier)):
            monitor(notice)
        state_privacy(earlier, monitor)
        return earlier

    with repeatable():
        prepared = prepare(spec, split, monitor, begun_in=folder)
        check_checkpoint_fits(folder, prepared.setup)
        data["notices"] += texts(prepared.findings)
        for notice in (*notices, *prepared.findings):
            monitor(notice)
        with run_folder.locked(folder) as scratch:
            # Another process may have used the folder between the first look and the lock.
            earlier = ended_before(folder, identity)
            if earlier is not None:
                return earlier
            run = _SimulatedRun(
                prepared.setup,
                identity,
                spec.typed,
                folder,
                monitor,
                spec,
                prepared,
                scratch,
                workers,
            )
            device = str(prepared.simulator.holdings.device)
            return run.carry_out(began, prepared.runtime, device)


def fit_only(spec: RunSpec, folder: Path, monitor: Monitor) -> None:
    """Train on all samples and write the model to a scratch folder. Nothing is scored."""
    # This is the model that a cross-validated run saves, without its folds.
    spec = spec.changed("data", folds=2)
    with repeatable():
        prepared = prepare(spec, split_for(spec), monitor)
        setup = prepared.setup
        for notice in (*small_class_notices(prepared.split), *prepared.findings):
            monitor(notice)
        with closing(prepared.sites(spec.config.running.workers, folder, monitor)) as sites:
            sites.start()
            federation = prepared.federation(sites)
            federation.warn = lambda text: monitor(Notice(f"Warning: {text}"))
            save_model(folder, setup, setup.learner.fit(federation, setup.schema), held_out=None)


def _run_fold(spec: RunSpec, workers: int | None, _: None, fold: Fold, monitor: Monitor) -> Summary:
    """Do one fold of a run, as a task of a pool."""
    return execute(spec.changed("data", **fold.options), fold.folder, monitor, workers)


@dataclass
class _SimulatedRun(Run):
    """A run whose sites are in this process and its workers, so that it sees each test sample."""

    spec: RunSpec
    prepared: Prepared
    scratch: Path
    workers: int | None
    _sites: SimulatedSites = field(init=False)
    _tested: HeldOutAnswers = field(init=False)

    @property
    def sites(self) -> Sequence[str]:
        return sites_in_use(self.spec)

    def begin(self, folds: Sequence[Fold]) -> None:
        spec, split = self.spec, self.prepared.split
        files.write(self.folder / run_folder.SPLIT, split_text(split))
        hashes = spec.source_hashes
        if hashes is None:
            hashes = keyed_hashes(spec.source)
            self.spec = replace(spec, source_hashes=hashes)
        at_server = [each.hashes[each.rows] for each in self.prepared.at_server.selections]
        hashes = np.concatenate([hashes, *at_server])
        sides = np.pad(split.sides, (0, len(hashes) - len(split.sides)), constant_values=TRAIN)
        write_hashes(self.folder, hashes, sides == TRAIN, sides == TEST)
        files.make_folder(self.scratch)
        reopen_incomplete_folds(folds, has_predictions=True)

    def run_folds(self, folds: Sequence[Fold]) -> list[FinishedRun]:
        width = self._folds_at_once(len(folds))
        service = partial(_run_fold, self.spec, self.workers if width == 1 else 1)
        with closing(Pool(service, self.scratch, lambda text: self.monitor(Notice(text)))) as pool:
            pool.start(width - 1)
            summaries = pool.map(None, folds, only_progress(self.monitor))
            return list(map(finished_fold, (fold.folder for fold in folds), summaries))

    def _folds_at_once(self, folds: int) -> int:
        """Return how many folds to do side by side. One by itself spreads its sites instead.

        Leaving each site out takes many fits, whose exchanges are too short to spread well.
        """
        spec = self.spec
        if not (folds and spec.config.data.leaves_sites_out) or spec.method.trains_in_rounds:
            return 1
        if self.workers is None and folds * len(spec.dataset.labels) < _ROWS_WORTH_WORKERS:
            return 1
        return min(self.workers or side_by_side(spec), folds)

    @contextmanager
    def federation(self) -> Iterator[Federation]:
        self._sites = self.prepared.sites(self.workers, self.scratch, self.monitor)
        with closing(self._sites):
            self._sites.start()
            yield self.prepared.federation(self._sites)

    def round_runner(self, rounds: Rounds, scoreboard: Scoreboard) -> RoundRunner:
        clients, split = self._sites, self.prepared.split
        assert isinstance(clients, SimulatedClients)

        def exact_effects(record: RoundRecord) -> dict[str, dict[str, float]]:
            tail = rounds.tail.mask(record.broadcast.model, len(rounds.job.target))
            test_rows = np.flatnonzero(split.sides == TEST)
            return audit(rounds.job, clients, record, test_rows, split.dataset.labels, tail)

        is_audited = self.setup.config.scoring.audit_every
        return RoundRunner(rounds, scoreboard, clients, exact_effects if is_audited else None)

    def keep_offsets(self, statistic: OwnModel) -> None:
        write_offsets(self.folder, self._sites.offsets(statistic))

    def inspect(self, scoreboard: Scoreboard, model: Model, folds: OutOfFold | None) -> None:
        """Write `predictions.csv`. With folds, each sample's prediction is that of its fold."""
        if folds is not None:
            paths = [fold.folder / run_folder.PREDICTIONS for fold in folds.folds]
            text = out_of_fold_text(dict(enumerate(paths, 1)))
            files.write(self.folder / run_folder.PREDICTIONS, text)
            return
        split, target = self.prepared.split, model.schema.target
        self._tested = tested = self._test_answers(self._sent_model(scoreboard, model))
        owners = np.array([*split.clients, ""], object)[split.owners[tested.rows]].tolist()
        labels = split.dataset.labels[tested.rows]
        text = held_out_text(tested, owners, labels, target, split.dataset.carried)
        files.write(self.folder / run_folder.PREDICTIONS, text)

    def end(
        self, scoreboard: Scoreboard, model: Model, folds: OutOfFold | None, summary: Summary
    ) -> None:
        """Add the scores at other class mixes, which only a simulation can work out."""
        setup, final, target = self.setup, summary["final"], model.schema.target
        assert final is not None
        if folds is not None:
            final["corrected"] = folds.corrected()
            return
        recalls = [scores["recall"] for scores in final["per_class"].values()]
        if np.ptp(model.class_mix) or target.multi_label:
            recalls = self._headline_if_balanced(scoreboard, model)
        final["corrected"] = by_class(recalls, target.classes, setup.census.groups)
        tested, split = self._tested, self.prepared.split
        can_be_retargeted = setup.has_global_model and tested.has_every_class
        if model.clusters is not None and len(model.clusters.sites) > 1:
            can_be_retargeted = False
        if can_be_retargeted and not (setup.method.secure or target.multi_label):
            if model.risk_correction is not None:
                # These are scores of decisions, which do not go by the corrected risks.
                uncorrected = replace(self._sent_model(scoreboard, model), correction=None)
                tested = self._test_answers(uncorrected)
            labels = split.dataset.labels[tested.rows]
            counts, prevalence = split.census.counts_of(model.schema.order), setup.training_mix()
            final["own_mix"] = at_own_mix(target, labels, tested.probabilities, prevalence, counts)

    def _test_answers(self, model: SentModel) -> HeldOutAnswers:
        target, by_site = self.setup.schema.target, self._sites.test_predictions(model)
        return HeldOutAnswers.joined(
            [HeldOutAnswers.of(target, p.rows, p.answers, p.probabilities) for p in by_site]
        )

    def _headline_if_balanced(self, scoreboard: Scoreboard, model: Model) -> list[float | None]:
        """Return each class's headline when every model is retargeted to equally common classes."""
        odds = model.schema.target.odds(model.class_mixes)
        shift = torch.from_numpy(-np.log(odds)).float()
        shifted = replace(self._sent_model(scoreboard, model), shift=shift, risk_shift=None)
        unmasked = Federation(self._sites, scoreboard.federation.disclosure)
        sums = unmasked.total(score_for(unmasked, model.schema, shifted)).sums
        return headline_by_class(OutcomeCounts(*sums[OUTCOME_COUNTS.key("test")].numpy()))

    def _sent_model(self, scoreboard: Scoreboard, model: Model) -> SentModel:
        rounds = self.setup.config.training.rounds
        sent = scoreboard.sent_model(model.tensors, rounds, model.class_mixes)
        personal = {} if sent.is_global else model.personal
        return replace(sent, personal=personal, clusters=model.clusters)
