"""The server's half of permutation importance: asking for the sums, and reading them."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from fedtail import files
from fedtail.analysis.run_facts import FinishedRun
from fedtail.data.dataset import Array
from fedtail.data.preprocessing import Preprocessing
from fedtail.events import Monitor, Working, silent
from fedtail.federation.messages import INPUT_IMPORTANCE, Broadcast, Shuffle
from fedtail.federation.shuffling import LOSS_SUMS
from fedtail.federation.totals import Clients
from fedtail.hardware import repeatable
from fedtail.runs.explaining.tested_runs import tested_runs
from fedtail.runs.prepare import prepare
from fedtail.runs.rounds import FinalModel
from fedtail.runs.spec import RunSpec
from fedtail.runs.start.server_setup import ServerSetup
from fedtail.scoring.intervals import margin_of
from fedtail.store import model_file, run_folder
from fedtail.store.importance_file import Loss, read_importance, write_importance
from fedtail.store.summary import Summary

#: The work grows with the square of the inputs, and the sums with inputs times classes.
MOST_INPUTS, MOST_CLASSES = 500, 128
#: About this many of a class's test samples are shuffled.
_SAMPLES = 500


def can_be_shuffled(preprocessing: Preprocessing, classes: Sequence[str]) -> bool:
    """Return whether samples have several columns or channels, and are within the limits."""
    return 1 < len(preprocessing.spans) <= MOST_INPUTS and len(classes) <= MOST_CLASSES


def loss_sums(setup: ServerSetup, clients: Clients, model: FinalModel) -> Array:
    """Return the sums over all who hold test samples and a model for them.

    Where clients have only their own models, those in `model` take the place of the ones they keep.
    """
    job = setup.job
    holders = [name for name, sizes in clients.held_out.items() if "test" in sizes]
    personal = {}
    if not job.has_global_model:
        holders = [name for name in holders if name in job.position]
        personal = model.personal
    rates = torch.from_numpy(_SAMPLES / setup.census.tested.clip(_SAMPLES))
    request = Shuffle(Broadcast(job.training.rounds, model.shared), rates, personal)
    total = clients.total(request, holders, everyone=True)
    if not total.contributors:
        return np.zeros((6, len(setup.preprocessing.spans), len(job.target)))
    return total.sums[INPUT_IMPORTANCE][LOSS_SUMS].numpy()


def summed_over_folds(folds: Sequence[FinishedRun]) -> Array | None:
    """Return the sums of all folds, or None unless each has measured them."""
    measured = [read_importance(fold.folder) for fold in folds]
    sums = [importance.sums for importance in measured if importance is not None]
    return np.sum(sums, axis=0) if len(sums) == len(folds) else None


def save_losses(folder: Path, inputs: Sequence[str], classes: Sequence[str], sums: Array) -> None:
    """Write each class's mean losses, with intervals that keep groups whole."""
    losses = {}
    for label, name in enumerate(classes):
        if sums[0, 0, label]:
            by_input = dict(zip(inputs, map(_loss, sums[:, :, label].T), strict=True))
            losses[name] = dict(sorted(by_input.items(), key=lambda item: -item[1].mean))
    write_importance(folder, losses, sums)


def shuffle_in_simulation(spec: RunSpec, folder: Path, summary: Summary, monitor: Monitor) -> None:
    """Measure and save the importance of a finished run's inputs."""
    runs = tested_runs(spec, folder, summary)
    sums = []
    with repeatable(), run_folder.locked(folder) as scratch:
        files.make_folder(scratch)
        for done, run in enumerate(runs):
            monitor(Working("Shuffling inputs", done, len(runs), unit="model"))
            prepared = prepare(run.spec, run.split, silent, begun_in=run.folder)
            model = FinalModel(*model_file.split_personal(model_file.load(run.folder)[1]))
            with closing(prepared.clients(spec.config.running.workers, scratch, silent)) as clients:
                sums.append(loss_sums(prepared.setup, clients, model))
        inputs = list(prepared.setup.preprocessing.spans)
        save_losses(folder, inputs, summary["classes"], np.sum(sums, axis=0))


def _loss(sums: Array) -> Loss:
    samples, lost, squares, products, squared_sizes, groups = sums.tolist()
    mean = lost / samples
    if groups < 2:
        return Loss(mean=mean, margin=None)
    deviations = max(squares - 2 * mean * products + mean**2 * squared_sizes, 0.0)
    error = (deviations * groups / (groups - 1)) ** 0.5 / samples
    return Loss(mean=mean, margin=margin_of(error, round(groups)))
