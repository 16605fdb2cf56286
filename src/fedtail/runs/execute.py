"""One simulated run, from its spec to a finished folder."""

import time
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedtail import files
from fedtail.data.description import describe
from fedtail.data.split.split_file import split_text
from fedtail.events import Monitor, Notice
from fedtail.federation.loop import RoundRecord
from fedtail.federation.messages import Broadcast
from fedtail.hardware import repeatable
from fedtail.runs.conclusion import conclude
from fedtail.runs.exclusion import with_exclusions
from fedtail.runs.prepare import Prepared, prepare, split_for
from fedtail.runs.recording import done_before, header, recorded
from fedtail.runs.rounds import RoundRunner
from fedtail.runs.spec import RunSpec
from fedtail.scoring.histograms import ScoreHistograms
from fedtail.scoring.scores import areas_under_roc, at_own_mix
from fedtail.simulation.audit import audit
from fedtail.simulation.simulated_clients import SimulatedClients
from fedtail.store import run_folder
from fedtail.store.predictions import held_out_text


def execute(spec: RunSpec, folder: Path, monitor: Monitor, workers: int | None) -> dict[str, Any]:
    """Start, resume or skip a run, and give its summary. A run that diverges also has one."""
    began = time.perf_counter()
    split = split_for(spec)
    spec = with_exclusions(spec, split, monitor)
    config = spec.config
    data = {
        "fingerprint": spec.dataset.fingerprint,
        "split": split.fingerprint,
        "description": describe(spec.source),
        "notices": (notices := split.notices()),
    }
    summary = header(spec.typed, config, spec.method, spec.fingerprints, split.census, data)
    if earlier := done_before(folder, summary):
        return earlier
    with repeatable():
        prepared = prepare(spec, split, monitor)
        for text in notices:
            monitor(Notice(text))
        with run_folder.locked(folder) as scratch:
            # Another process may have used the folder between the first look and the lock.
            if earlier := done_before(folder, summary):
                return earlier
            summary |= {
                "runtime": prepared.choice.runtime,
                "device": str(prepared.simulator.device),
            }
            with recorded(folder, summary, config):
                files.write(folder / run_folder.SPLIT, split_text(split))
                scratch.mkdir(exist_ok=True)
                with closing(prepared.clients(workers, scratch, monitor)) as clients:
                    clients.start()
                    exact = (
                        partial(_audit, prepared, clients) if config.scoring.audit_every else None
                    )
                    training = RoundRunner(prepared.setup, clients, folder, monitor, began, exact)
                    summary["resumed_from"] = training.resumed_from
                    summary |= _finish(prepared, clients, training, folder)
    return summary


def _audit(
    prepared: Prepared, clients: SimulatedClients, record: RoundRecord
) -> dict[str, dict[str, float]]:
    job, labels = prepared.job, prepared.split.dataset.labels
    tail = prepared.setup.tail.mask(
        job.packing.unpack(record.broadcast.model), len(job.task.classes)
    )
    return audit(
        clients, record.broadcast, record.proposed, prepared.held_out["test"], labels, tail
    )


def _finish(
    prepared: Prepared, clients: SimulatedClients, training: RoundRunner, folder: Path
) -> dict[str, Any]:
    """Train to the end. A simulation sees each test sample, which adds to the usual scores."""
    served, job, census = training.finish(), prepared.job, prepared.setup.census
    ended = conclude(prepared.setup, training, served, clients.personal(), folder)
    last, test = (
        Broadcast(training.state.round, job.packing.pack(served)),
        prepared.held_out["test"],
    )
    probabilities, labels = (
        clients.predict(last, "test")[0],
        prepared.split.dataset.labels[test.rows],
    )
    text = held_out_text(test.rows, test.owners.tolist(), labels, census.classes, probabilities)
    files.write(folder / run_folder.PREDICTIONS, text)
    ended["final"]["auc"] = areas_under_roc(
        ScoreHistograms.of(prepared.split.dataset.target, labels, probabilities),
        census.classes,
        census.groups,
    )
    if mix := ended["class_mix"]:
        counts = census.counts_of(job.order)
        ended["final"]["own_mix"] = at_own_mix(
            prepared.split.dataset.target, labels, probabilities, np.array([*mix.values()]), counts
        )
    return ended
