"""A client with blank samples, from which a server learns the shapes that replies must have."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np
import torch

from fedtail.data.preprocessing import Preprocessing
from fedtail.data.table_encoding import stored_width
from fedtail.federation.client import ClientHost
from fedtail.federation.disclosure import Exit
from fedtail.federation.job import Job, float_type
from fedtail.federation.memory import Memory
from fedtail.federation.messages import (
    BUNDLED_COUNTS,
    SCORE_HISTOGRAMS,
    SUBGROUP_COUNTS,
    Grouped,
    ModelRequest,
    Reply,
    Request,
    Train,
    Upload,
    upload_reply,
)
from fedtail.federation.workspace import Samples, Workspace

_SPLITS = ("validation", "test")


def blank_samples(job: Job, preprocessing: Preprocessing, labels: list[int]) -> Samples:
    """Return all-zero samples of these classes, which a job's first clients hold on every side."""
    shape = preprocessing.raw_shape
    if preprocessing.kind == "table":
        shape = (stored_width(preprocessing),)
    inputs = torch.zeros(len(labels), *shape, dtype=float_type(job.training)).numpy()
    rows = np.arange(len(labels))
    names = job.order[:2]
    return Samples(
        preprocessing,
        inputs,
        job.target.of_classes(labels),
        shards=dict.fromkeys(names, rows),
        held_out={name: dict.fromkeys(_SPLITS, rows) for name in names},
        groups=rows.astype(np.uint64) if job.task.form.grouped else None,
        subgroups=defaultdict(lambda: np.full(len(labels), "")),
    )


class BlankClient:
    """The one client on blank samples. Only the shapes of its replies are ever used."""

    def __init__(self, job: Job, preprocessing: Preprocessing, labels: list[int]) -> None:
        samples = blank_samples(job, preprocessing, labels)
        self._job = job
        self._host = ClientHost(Workspace(job, samples, torch.device("cpu")), Exit(job.method))

    def reply(self, request: Request) -> Reply:
        """Return a reply of the right form, without training."""
        name, workspace = self._job.order[0], self._host.workspace
        if isinstance(request, Upload):
            return upload_reply(name, request, self._job.packing.pack(workspace.received))
        assert isinstance(request, ModelRequest)
        memory = Memory.initial(self._job)
        if isinstance(request, Train):
            workspace.receive(request.broadcast)
            return self._host.report(name, workspace.received, memory, steps_taken=1)
        return self._host.reply(request, [name], {name: memory})[0]


def for_splits(template: Grouped, splits: Collection[str]) -> Grouped:
    """Return a blank client's scores as those of a holder that has only these splits."""
    kept = {}
    for group, tensors in template.items():
        if group not in (SCORE_HISTOGRAMS, BUNDLED_COUNTS, SUBGROUP_COUNTS):
            kept[group] = {split: tensors[split] for split in splits}
        elif "test" in splits:
            kept[group] = tensors
    return kept
