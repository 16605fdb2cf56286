"""One simulated run, from its spec to a finished folder."""

import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from fedtail import files
from fedtail.data.dataset import TEST, TRAIN
from fedtail.data.description import describe
from fedtail.data.split.split_file import split_text
from fedtail.events import Monitor, Notice, texts
from fedtail.federation.loop import RoundRecord
from fedtail.federation.messages import Broadcast, Score
from fedtail.hardware import repeatable
from fedtail.runs.exclusion import with_exclusions
from fedtail.runs.prepare import Prepared, prepare, split_for
from fedtail.runs.recording import RunIdentity, conclude, ended_before, new_summary, recorded
from fedtail.runs.rounds import RoundRunner
from fedtail.runs.spec import RunSpec
from fedtail.scoring.scores import at_own_mix
from fedtail.simulation.audit import audit
from fedtail.simulation.simulated_clients import SimulatedClients
from fedtail.store import run_folder
from fedtail.store.predictions import HeldOutAnswers, held_out_text
from fedtail.store.summary import DataDescription, Summary
from fedtail.store.training_hashes import write_training_hashes


def execute(spec: RunSpec, folder: Path, monitor: Monitor, workers: int | None) -> Summary:
    """Start, resume or skip a run, and return its summary. A run that diverges also has one."""
    began = time.perf_counter()
    split = split_for(spec)
    spec = with_exclusions(spec, split, monitor)
    notices = split.notices()
    data: DataDescription = {
        "fingerprint": spec.dataset.fingerprint,
        "split": split.fingerprint,
        "description": describe(spec.source),
        "notices": texts(notices),
    }
    identity = RunIdentity(spec.config, data, spec.fingerprints)
    earlier = ended_before(folder, identity)
    if earlier is not None:
        return earlier

    with repeatable():
        prepared = prepare(spec, split, monitor)
        data["notices"] += prepared.findings
        for notice in (*notices, *map(Notice, prepared.findings)):
            monitor(notice)
        with run_folder.locked(folder) as scratch:
            # Another process may have used the folder between the first look and the lock.
            earlier = ended_before(folder, identity)
            if earlier is not None:
                return earlier
            device = str(prepared.simulator.device)
            summary = new_summary(spec.typed, identity, prepared.setup, prepared.runtime, device)
            with recorded(folder, summary, spec.config):
                files.write(folder / run_folder.SPLIT, split_text(split))
                write_training_hashes(folder, spec.source, np.flatnonzero(split.sides == TRAIN))
                scratch.mkdir(exist_ok=True)
                with closing(prepared.clients(workers, scratch, monitor)) as clients:
                    clients.start()
                    exact = None
                    if spec.config.scoring.audit_every:
                        exact = partial(_audit, prepared, clients)
                    runner = RoundRunner(prepared.setup, clients, folder, monitor, began, exact)
                    summary["resumed_from"] = runner.resumed_from
                    _finish(prepared, clients, runner, folder, summary)
    return summary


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
    by_holder = clients.test_predictions(request)
    tested = HeldOutAnswers.joined([HeldOutAnswers.of(p.rows, p.probabilities) for p in by_holder])
    labels = split.dataset.labels[tested.rows]
    owners = np.array([*split.clients, ""], object)[split.owners[tested.rows]].tolist()
    text = held_out_text(tested, owners, labels, job.task.classes)
    files.write(folder / run_folder.PREDICTIONS, text)

    conclude(folder, summary, prepared.setup, runner, model)
    if job.has_global_model and tested.has_every_class and summary["final"] is not None:
        counts = split.census.counts_of(job.order)
        assumed = runner.assumed_mix()
        summary["final"]["own_mix"] = at_own_mix(
            job.target, labels, tested.probabilities, assumed, counts
        )
