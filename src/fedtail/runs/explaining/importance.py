"""The server's half of permutation importance: asking for the sums, and reading them."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from fedtail import files
from fedtail.analysis.run_facts import FinishedRun
from fedtail.data.dataset import Array
from fedtail.evaluation.predictions import SentModel
from fedtail.evaluation.shuffle import INPUT_IMPORTANCE, Shuffle
from fedtail.events import Monitor, Working, silent
from fedtail.hardware import repeatable
from fedtail.runs.explaining.tested_runs import tested_runs
from fedtail.runs.prepare import prepare
from fedtail.runs.setup import Setup
from fedtail.runs.spec import RunSpec
from fedtail.scoring.intervals import margin_of, mean_of_sums
from fedtail.store import model_file, run_folder
from fedtail.store.importance_file import Loss, read_importance, write_importance
from fedtail.store.summary import Summary
from fedtail.sums.federation import Federation
from fedtail.sums.statistic import Tensors

#: About this many of a class's test samples are shuffled.
_SAMPLES = 500


def loss_sums(setup: Setup, federation: Federation, tensors: Tensors, personal: Tensors) -> Array:
    """Return the sums over all sites that hold test samples and a model for them.

    Where clients have only their own models, any in `personal` replace the ones that they keep.
    """
    schema, is_global = setup.schema, setup.has_global_model
    holders = [name for name, sizes in federation.transport.sizes.items() if "test" in sizes]
    if not is_global:
        holders = [name for name in holders if name in schema.sizes]
    model = SentModel(
        tensors, setup.config.training.rounds, is_global, {} if is_global else personal
    )
    rates = torch.from_numpy(_SAMPLES / setup.census.tested.clip(_SAMPLES))
    shuffle = Shuffle(model, rates, len(schema.preprocessing.spans), setup.config.seed)
    if not holders:
        return np.zeros(shuffle.layout()[INPUT_IMPORTANCE.name].shape)
    with federation.journal.uncounted():
        return federation.total(shuffle, holders).sums[INPUT_IMPORTANCE.name].numpy()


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
            tensors = model_file.split_personal(model_file.load(run.folder)[1])
            with closing(prepared.sites(spec.config.running.workers, scratch, silent)) as sites:
                federation = Federation(sites, prepared.simulator.policy.disclosure)
                sums.append(loss_sums(prepared.setup, federation, *tensors))
        inputs = list(prepared.setup.schema.preprocessing.spans)
        save_losses(folder, inputs, summary["classes"], np.sum(sums, axis=0))


def _loss(sums: Array) -> Loss:
    mean, error, groups = mean_of_sums(sums)
    return Loss(mean=mean, margin=None if error is None else margin_of(error, groups))
