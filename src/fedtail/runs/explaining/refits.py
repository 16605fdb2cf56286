"""Fitting a model again without each client, and comparing the two on the same test samples.

`fedtail explain` shows the change in each class's recall and log-likelihood. Its intervals are
paired over test samples or patients, and leave out the variation of the fit itself. A probability
counts as at least 0.0001, because a class that only the omitted client has gets no probability.

With more than 50 clients, the 50 with the largest share of some class are left out in turn. The
results are kept in `refits.json`. A deployed run cannot be refitted, and gets only what the class
counts show.
"""

from contextlib import closing
from pathlib import Path

import numpy as np

from fedtail import files
from fedtail.config.options import option_in
from fedtail.data.dataset import TEST, Array, Dataset
from fedtail.data.split.assignment import Split
from fedtail.evaluation.predictions import SentModel
from fedtail.events import Monitor, Working, silent
from fedtail.hardware import repeatable
from fedtail.runs.explaining.tested_runs import tested_runs
from fedtail.runs.prepare import prepare
from fedtail.runs.spec import RunSpec
from fedtail.scoring.decisions import usual_decision
from fedtail.scoring.intervals import mean_difference
from fedtail.store import model_file, run_folder
from fedtail.store.refit_file import Change, ClassChanges, Refits, read_refits
from fedtail.store.summary import Summary

#: With more clients, only those that hold the largest share of some class are left out in turn.
MOST_REFITS = 50
#: A smaller probability counts as this, since a class that is lost has none at all.
LEAST_PROBABILITY = 1e-4


def refit_without_each(spec: RunSpec, folder: Path, summary: Summary, monitor: Monitor) -> Refits:
    """Return a finished run's refits. Each is saved when it is done, and never done again."""
    runs = tested_runs(spec, folder, summary)
    with repeatable(), run_folder.locked(folder) as scratch:
        files.make_folder(scratch)
        refits = read_refits(folder)
        rows = np.concatenate([np.flatnonzero(run.split.sides == TEST) for run in runs])
        saved = np.concatenate(
            [_test_probabilities(run.spec, run.split, scratch, saved_in=run.folder) for run in runs]
        )
        wanted = clients_to_refit(summary)
        for done, client in enumerate(wanted):
            if client in refits.without:
                continue
            monitor(Working("Refitting", done, len(wanted), unit="client"))
            excluded = (*spec.config.exclude.clients, client)
            without = [
                _test_probabilities(
                    run.spec.changed("exclude", clients=excluded), run.split, scratch
                )
                for run in runs
            ]
            refits.without[client] = _changes(spec.dataset, rows, saved, np.concatenate(without))
            refits.save(folder)
    return refits


def clients_to_refit(summary: Summary) -> list[str]:
    """Return the clients that took part, led by those with the largest share of any class."""
    excluded = option_in(summary["config"], "exclude.clients")
    counts = {
        client: np.array(held)
        for client, held in summary["partition"]["counts"].items()
        if any(held) and client not in excluded
    }
    if len(counts) < 2:
        return []
    totals = np.sum(list(counts.values()), axis=0).clip(min=1)
    return sorted(counts, key=lambda client: -(counts[client] / totals).max())[:MOST_REFITS]


def _test_probabilities(
    spec: RunSpec, split: Split, scratch: Path, saved_in: Path | None = None
) -> Array:
    """Return the test samples' probabilities under a folder's saved model, or else a new fit."""
    prepared = prepare(spec, split, silent, begun_in=saved_in)
    setup = prepared.setup
    with closing(prepared.sites(spec.config.running.workers, scratch, silent)) as sites:
        if saved_in is not None:
            tensors, _ = model_file.split_personal(model_file.load(saved_in)[1])
        else:
            sites.start()
            tensors = setup.learner.fit(prepared.federation(sites), setup.schema).tensors
        found = list(sites.test_predictions(SentModel(tensors)))
    rows = np.concatenate([predictions.rows for predictions in found])
    probabilities = np.concatenate([predictions.probabilities for predictions in found])
    return probabilities[np.argsort(rows)]


def _changes(
    dataset: Dataset, rows: Array, saved: Array, without: Array
) -> dict[str, ClassChanges]:
    """Return each class's changes from the saved model's probabilities to the refitted one's."""
    target = dataset.target
    cases, classes = target.cases_in(dataset.labels[rows])
    groups = (rows if dataset.groups is None else dataset.groups[rows])[cases]

    def hits(probabilities: Array) -> Array:
        answers = usual_decision(target)(probabilities)
        found: Array = target.membership(answers)[cases, classes]
        return found.astype(float)

    def log_likelihoods(probabilities: Array) -> Array:
        of_label = probabilities[cases, classes].astype(float)
        logs: Array = np.log(of_label.clip(min=LEAST_PROBABILITY))
        return logs

    hit_changes = hits(without) - hits(saved)
    likelihood_changes = log_likelihoods(without) - log_likelihoods(saved)
    changes = {}
    for label in np.unique(classes):
        members = classes == label
        recall = mean_difference(hit_changes[members], groups[members], of_hits=True)
        likelihood = mean_difference(likelihood_changes[members], groups[members], of_hits=False)
        changes[dataset.classes[label]] = ClassChanges(
            recall=Change(**recall._asdict()), log_likelihood=Change(**likelihood._asdict())
        )
    return changes
