"""What a finished run leaves behind: its model and its scores."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedtail.data.dataset import Array
from fedtail.data.split.census import Census
from fedtail.methods.method import Method
from fedtail.methods.views import Tensors
from fedtail.runs.rounds import RoundRunner
from fedtail.runs.server_setup import ServerSetup
from fedtail.scoring.class_mix import shares_of
from fedtail.scoring.scores import settled
from fedtail.store import model_file, run_folder, trust


def conclude(
    setup: ServerSetup, training: RoundRunner, served: Tensors, personal: Tensors, folder: Path
) -> dict[str, Any]:
    """Write the model. Gives what a finished run adds to its summary."""
    job, census, progress, state = setup.job, setup.census, training.progress, training.state
    weighings = [{name: 1.0} for name in job.order] if personal else [progress.weights]
    about = model_file.ModelMetadata(
        classes=job.task.classes,
        clients=tuple(job.order),
        preprocessing=setup.preprocessing,
        model=setup.config.model,
        parts=job.method.options,
        class_mix=np.stack([assumed_mix(job.method, census, own) for own in weighings]).tolist(),
        training_mix=shares_of(census.counts_of(job.order).sum(axis=0)).tolist(),
        head_from=next(iter(job.method.choosing_head()), None),
        pretrained=setup.network.pretrained,
        images=setup.form if setup.network.frozen else None,
        reading=setup.config.data.model_dump(include=model_file.READING, exclude_defaults=True),
    )
    model_file.save(folder / run_folder.MODEL, about, served, personal)
    trust.remember(about)
    scores = {
        name: {"final": own[-1], "settled": settled(own)} for name, own in progress.window.items()
    }
    mix = dict(zip(about.classes, about.class_mix[0], strict=True))
    return {
        "status": run_folder.FINISHED,
        "resumed_from": training.resumed_from,
        "bytes": {"up": state.bytes_up, "down": state.bytes_down},
        "samples_trained": state.samples,
        "seconds": training.seconds(),
        "class_mix": None if personal else mix,
        "final": scores["test"]["final"] | {"auc": None, "own_mix": None},
        "settled": scores["test"]["settled"],
        "best": progress.best,
        "validation": scores.get("validation"),
        "confusion": progress.confusion,
    }


def assumed_mix(method: Method, census: Census, weights: Mapping[str, float]) -> Array:
    """Equal shares if a part balances the model. Otherwise clients' mixes, as they were weighed."""
    if any(part.balances() for part in method.parts.values()):
        return shares_of(np.ones(len(census.classes)))
    names = sorted(name for name, weight in weights.items() if weight > 0)
    own, counts = np.array([weights[name] for name in names]), census.counts_of(names)
    sizes = counts.sum(axis=1)
    return shares_of(own / own.sum() / sizes @ counts * sizes.sum())
