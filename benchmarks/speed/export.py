"""Write out the job that fedtail would run, so that every contender does the same work."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from fedtail.api.planning import one_spec
from fedtail.config.layers import read_options
from fedtail.data.dataset import TEST
from fedtail.runs.prepare import prepare, split_for


def export(options: dict[str, Any], folder: Path) -> float:
    """Gives the multiply and add operations that training spends on one sample."""
    spec = one_spec(read_options(None, options | {"method": "fedavg"}), "run")
    prepared = prepare(spec, split_for(spec), lambda _: None)
    job, samples = prepared.setup.learner.job, prepared.simulator.holdings.samples
    scaling = job.schema.preprocessing
    model, shards = job.new_model(), [samples.shards[name] for name in sorted(samples.shards)]
    weights = {f"weight_{i}": w.numpy() for i, w in enumerate(model.state_dict().values())}
    np.savez(
        folder / "data.npz",
        inputs=samples.inputs,
        labels=samples.labels,
        train=np.concatenate(shards),
        sizes=[len(shard) for shard in shards],
        test=np.flatnonzero(prepared.split.sides == TEST),
        mean=np.float32(scaling.mean),
        scale=np.float32(scaling.scale),
        **weights,
    )
    about = {"images": spec.dataset.kind == "image", "classes": len(job.task.classes)}
    about |= {"weights": len(weights), "options": options}
    (folder / "job.json").write_text(json.dumps(job.training.model_dump() | about))
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(2, *scaling.shape))[1].sum().backward()
    return counter.get_total_flops() / 2
