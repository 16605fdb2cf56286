"""What a finished run leaves behind: its model, its predictions and its scores."""

from pathlib import Path
from typing import Any

import numpy as np

from fedtail import files
from fedtail.data.dataset import Array
from fedtail.data.partition import class_groups
from fedtail.experiments import folder as layout
from fedtail.experiments import model_file, trust
from fedtail.experiments.class_mix import assumed_mix, shares_of
from fedtail.experiments.predictions import prediction_text
from fedtail.experiments.prepare import Prepared
from fedtail.experiments.scores import areas_under_roc, at_own_mix, settled
from fedtail.experiments.training import Training
from fedtail.federation.messages import Broadcast
from fedtail.runtimes.local import LocalClients


def finish(
    prepared: Prepared, clients: LocalClients, training: Training, folder: Path
) -> dict[str, Any]:
    """Train to the end and write the outputs. Gives what a finished run adds to its summary."""
    served, job, split = training.finish(), prepared.job, prepared.split
    progress, state, personal = training.progress, training.state, clients.personal()
    counts, recipe = split.counts_of(job.order), prepared.recipe
    if personal:
        mixes = np.stack([assumed_mix(job.method, split, {name: 1.0}) for name in job.order])
    else:
        mixes = assumed_mix(job.method, split, progress.weights)[None]
    about = model_file.About(
        classes=job.task.classes,
        clients=tuple(job.order),
        preprocessing=prepared.simulator.samples.preprocessing,
        model=recipe.config.model,
        parts=job.method.options,
        class_mix=mixes.tolist(),
        training_mix=shares_of(counts.sum(axis=0)).tolist(),
        head_from=next(iter(job.method.choosing_head()), None),
        pretrained=recipe.network.pretrained,
        images=recipe.source.form if recipe.network.frozen else None,
        reading=recipe.config.data.model_dump(include=model_file.READING, exclude_defaults=True),
    )
    model_file.save(folder / layout.MODEL, about, served, personal)
    trust.remember(about)

    probabilities, _ = clients.predict(Broadcast(state.round, job.layout.pack(served)), "test")
    files.write(folder / layout.PREDICTIONS, _predictions(prepared, probabilities))
    labels = split.dataset.labels[prepared.held_out["test"].rows]
    scores = {
        name: {"final": own[-1], "settled": settled(own)} for name, own in progress.window.items()
    }
    from_probabilities = {
        "auc": areas_under_roc(
            labels, probabilities, about.classes, class_groups(split.counts.sum(axis=0))
        ),
        "own_mix": None if personal else at_own_mix(labels, probabilities, mixes[0], counts),
    }
    return {
        "status": layout.FINISHED,
        "bytes": {"up": state.bytes_up, "down": state.bytes_down},
        "samples_trained": state.samples,
        "seconds": training.seconds(),
        "class_mix": None
        if personal
        else dict(zip(about.classes, about.class_mix[0], strict=True)),
        "final": scores["test"]["final"] | from_probabilities,
        "settled": scores["test"]["settled"],
        "best": progress.best,
        "validation": scores.get("validation"),
        "confusion": progress.confusion,
    }


def _predictions(prepared: Prepared, probabilities: Array) -> str:
    held, dataset = prepared.held_out["test"], prepared.split.dataset
    leading = {
        "sample": held.rows.tolist(),
        "client": held.owners.tolist(),
        "label": np.array(dataset.classes, object)[dataset.labels[held.rows]].tolist(),
    }
    return prediction_text(leading, dataset.classes, probabilities)
