"""Finding the shapes of what parts send, which they do not declare, from a try on blank rows."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from fedtail.data.table_encoding import stored_width
from fedtail.privacy.fixed_point import FRACTION_BITS
from fedtail.rounds.client import client_host
from fedtail.rounds.items import PERSONAL_TENSORS
from fedtail.rounds.memory import Memory
from fedtail.rounds.statistics import PartAnswer, Personal, RoundStatistic, SentEntry, Train, Upload
from fedtail.rounds.workspace import workspace_of
from fedtail.sums.learner import Learner
from fedtail.sums.policy import Disclosure, Policy
from fedtail.sums.schema import Schema
from fedtail.sums.site import Holdings, Samples, Site
from fedtail.sums.statistic import HELD_OUT, Reply, Tensors

#: A site's weighted values may be this many times the largest in the model that it was sent.
_ROOM_TO_GROW = 1024

Asked = TypeVar("Asked", bound=RoundStatistic)


def blank_samples(schema: Schema, labels: list[int]) -> Samples:
    """Return all-zero samples of these classes, which the first two clients hold on every side."""
    preprocessing = schema.preprocessing
    shape = preprocessing.raw_shape
    if preprocessing.kind == "table":
        shape = (stored_width(preprocessing),)
    rows = np.arange(len(labels))
    names = schema.order[:2]
    return Samples(
        torch.zeros(len(labels), *shape, dtype=schema.dtype).numpy(),
        schema.target.of_classes(labels),
        shards=dict.fromkeys(names, rows),
        held_out={name: dict.fromkeys(HELD_OUT, rows) for name in names},
        groups=rows.astype(np.uint64) if schema.inputs.grouped else None,
        teacher_logits=np.zeros((len(labels), len(schema.target)), np.float32),
        subgroups=defaultdict(lambda: np.full(len(labels), "")),
    )


class Probe:
    """Two clients with different blank samples. Only the shapes of their replies are ever used."""

    def __init__(self, schema: Schema, learner: Learner, disclosure: Disclosure) -> None:
        self._schema = schema
        self._sites = [
            Site(
                schema.order[0],
                Policy(disclosure),
                Holdings(schema, blank_samples(schema, labels), learner=learner),
            )
            for labels in ([0, 1], [0, 0, 0])
        ]

    def with_layout(self, statistic: Asked) -> Asked:
        """Return a statistic with the layout that its replies must have."""
        first = self._reply(statistic, self._sites[0])
        second = first
        if first.shown and isinstance(statistic, Train):
            second = self._reply(statistic, self._sites[1])
        job = workspace_of(self._sites[0].holdings).job
        are_fitted = isinstance(statistic, Personal) and job.fits_alone
        shown = {
            key: SentEntry.like(
                tensor, varies=are_fitted or tensor.shape != second.shown[key].shape
            )
            for key, tensor in first.shown.items()
        }
        summed = {key: SentEntry.like(tensor) for key, tensor in first.summed.items()}
        return replace(statistic, summed=summed, shown=shown)

    def with_upload_layout(self, upload: Upload, packed: Tensors) -> Upload:
        """Return an upload with its layout, given the packed model that clients were sent."""
        reply = upload.carrying("", packed)
        summed = {key: SentEntry.like(t, self._upload_bits(t)) for key, t in reply.summed.items()}
        shown = {key: SentEntry.like(tensor) for key, tensor in reply.shown.items()}
        return replace(upload, summed=summed, shown=shown)

    def _upload_bits(self, sent: Tensor) -> int:
        """Return the precision under masks for a model like the one that was sent out.

        With only 32 bits, a mean would often round to another float32 than the plain one, and
        training magnifies that.
        """
        if not sent.is_floating_point():
            return FRACTION_BITS
        room = len(self._schema.order) * max(1.0, float(sent.abs().max())) * _ROOM_TO_GROW
        return max(FRACTION_BITS, 62 - math.ceil(math.log2(room)))

    @staticmethod
    def _reply(statistic: RoundStatistic, site: Site) -> Reply:
        """Return a reply of the right form, without training or fitting."""
        workspace = workspace_of(site.holdings)
        memory = Memory.initial(workspace.job)
        if isinstance(statistic, Train):
            workspace.take(statistic.broadcast)
            return client_host(site.holdings).report(site.name, workspace.received, memory, 1, 1)
        if isinstance(statistic, Personal) and workspace.job.fits_alone:
            kept = {PERSONAL_TENSORS.key(name): tensor for name, tensor in memory.kept.items()}
            return Reply(site.name, shown=kept)
        assert isinstance(statistic, PartAnswer | Personal)
        return statistic.replies([site])[0]
