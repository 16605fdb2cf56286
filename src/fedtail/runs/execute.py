"""One simulated run, from its spec to a finished folder."""

import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from fedtail import files
from fedtail.data.dataset import TEST, TRAIN, Array
from fedtail.data.description import describe
from fedtail.data.split.split_file import split_text
from fedtail.events import Monitor, texts
from fedtail.federation.loop import RoundRecord
from fedtail.federation.messages import OUTCOME_COUNTS, Broadcast, Score
from fedtail.hardware import repeatable
from fedtail.runs.conclusion import conclude, save_model
from fedtail.runs.cross_validation import (
    OutOfFold,
    finished_fold,
    fold_runs,
    only_progress,
    reopen_incomplete_folds,
)
from fedtail.runs.exclusion import with_exclusions
from fedtail.runs.prepare import Prepared, prepare, small_class_notices, split_for, split_notices
from fedtail.runs.recording import (
    RunIdentity,
    ended_before,
    new_summary,
    recorded,
    state_privacy,
    stored_notices,
)
from fedtail.runs.resuming import check_checkpoint_fits, data_as_begun, split_as_begun
from fedtail.runs.rounds import RoundRunner
from fedtail.runs.spec import RunSpec
from fedtail.scoring.scores import OutcomeCounts, at_own_mix, by_class, headline_by_class
from fedtail.simulation.audit import audit
from fedtail.simulation.simulated_clients import SimulatedClients
from fedtail.store import run_folder
from fedtail.store.predictions import HeldOutAnswers, held_out_text, out_of_fold_text
from fedtail.store.sample_hashes import keyed_hashes, write_hashes
from fedtail.store.summary import DataDescription, Summary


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
            device = str(prepared.simulator.device)
            summary = new_summary(spec.typed, identity, prepared.setup, prepared.runtime, device)
            state_privacy(summary, monitor)
            with recorded(folder, summary):
                files.write(folder / run_folder.SPLIT, split_text(split))
                hashes = spec.source_hashes
                if hashes is None:
                    hashes = keyed_hashes(spec.source)
                write_hashes(folder, hashes, split.sides == TRAIN, split.sides == TEST)
                files.make_folder(scratch)
                spent = time.perf_counter() - began
                reopen_incomplete_folds(folder, spec.config, has_predictions=True)
                finished = [
                    finished_fold(path, execute(fold, path, only_progress(monitor), workers))
                    for fold, path in fold_runs(spec, folder)
                ]
                folds = OutOfFold.if_any(finished, prepared.setup)
                with closing(prepared.clients(workers, scratch, monitor)) as clients:
                    runner = _runner(prepared, clients, folder, monitor, spent, folds)
                    summary["resumed_from"] = runner.resumed_from
                    if folds is None:
                        _finish(prepared, clients, runner, folder, summary)
                    else:
                        _finish_with_folds(folds, runner, folder, summary)
    return summary


def fit_only(spec: RunSpec, folder: Path, monitor: Monitor) -> None:
    """Train on all samples and write the model to a scratch folder. Nothing is scored."""
    # This is the model that a cross-validated run saves, without its folds.
    spec = spec.changed("data", folds=2)
    with repeatable():
        prepared = prepare(spec, split_for(spec), monitor)
        for notice in (*small_class_notices(prepared.split), *prepared.findings):
            monitor(notice)
        with closing(prepared.clients(spec.config.running.workers, folder, monitor)) as clients:
            clients.start()
            runner = RoundRunner(
                prepared.setup,
                prepared.as_the_server_sees(clients),
                folder,
                monitor,
                time.perf_counter(),
                scorer=lambda *_: {},
            )
            save_model(folder, prepared.setup, runner, runner.finish(), held_out=None)


def _runner(
    prepared: Prepared,
    clients: SimulatedClients,
    folder: Path,
    monitor: Monitor,
    spent: float,
    folds: OutOfFold | None,
) -> RoundRunner:
    """Return the runner of a run that has `spent` so many seconds on getting ready."""
    began = time.perf_counter() - spent
    clients.start()
    exact = None
    if prepared.setup.config.scoring.audit_every:
        exact = partial(_audit, prepared, clients)
    scorer = None if folds is None else folds.outcomes
    seen = prepared.as_the_server_sees(clients)
    return RoundRunner(prepared.setup, seen, folder, monitor, began, exact, scorer)


def _audit(
    prepared: Prepared, clients: SimulatedClients, record: RoundRecord
) -> dict[str, dict[str, float]]:
    job, split = prepared.job, prepared.split
    tail = prepared.setup.tail.mask(record.broadcast.model, len(job.task.classes))
    test_rows = np.flatnonzero(split.sides == TEST)
    return audit(job, clients, record, test_rows, split.dataset.labels, tail)


def _finish(
    prepared: Prepared,
    clients: SimulatedClients,
    runner: RoundRunner,
    folder: Path,
    summary: Summary,
) -> None:
    """Train to the end. A simulation sees each test sample, which adds to the usual record."""
    job, split = prepared.job, prepared.split
    model = runner.finish()
    personal = {} if job.has_global_model else model.personal
    request = Score(Broadcast(runner.state.round, model.shared), personal)
    by_holder = clients.test_predictions(replace(request, risk_shift=runner.risk_shift()))
    tested = HeldOutAnswers.joined(
        [HeldOutAnswers.of(job.target, p.rows, p.answers, p.probabilities) for p in by_holder]
    )
    labels = split.dataset.labels[tested.rows]
    owners = np.array([*split.clients, ""], object)[split.owners[tested.rows]].tolist()
    text = held_out_text(tested, owners, labels, job.target)
    files.write(folder / run_folder.PREDICTIONS, text)

    conclude(folder, summary, prepared.setup, runner, model, folds=None)
    final = summary["final"]
    assert final is not None
    assumed = runner.assumed_mixes()
    recalls = [scores["recall"] for scores in final["per_class"].values()]
    if np.ptp(assumed) or job.task.multi_label:
        recalls = _headline_if_balanced(clients, request, job.target.odds(assumed))
    final["corrected"] = by_class(recalls, job.task.classes, prepared.setup.census.groups)
    can_be_retargeted = job.has_global_model and tested.has_every_class
    if can_be_retargeted and not (job.method.secure or job.task.multi_label):
        counts = split.census.counts_of(job.order)
        prevalence = runner.training_mix()
        final["own_mix"] = at_own_mix(job.target, labels, tested.probabilities, prevalence, counts)


def _headline_if_balanced(
    clients: SimulatedClients, request: Score, odds: Array
) -> list[float | None]:
    """Return each class's headline when every model is retargeted to equally common classes."""
    shifted = replace(request, shift=torch.from_numpy(-np.log(odds)).float())
    total = clients.total(shifted, list(clients.held_out))
    counts = OutcomeCounts(*total.sums[OUTCOME_COUNTS]["test"].numpy())
    return headline_by_class(counts)


def _finish_with_folds(
    folds: OutOfFold, runner: RoundRunner, folder: Path, summary: Summary
) -> None:
    """Train the model to save. Its predictions, like its scores, are those of the folds."""
    model = runner.finish()
    paths = [fold.folder / run_folder.PREDICTIONS for fold in folds.folds]
    files.write(folder / run_folder.PREDICTIONS, out_of_fold_text(dict(enumerate(paths, 1))))
    conclude(folder, summary, folds.setup, runner, model, folds)
    assert summary["final"] is not None
    summary["final"]["corrected"] = folds.corrected()
    for text in folds.warnings(summary["warnings"]):
        runner.warn(text)
