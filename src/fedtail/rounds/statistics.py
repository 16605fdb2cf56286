"""The statistics of a round: training, the upload, a part's answers and the personal models.

A part names the tensors that it sends, but not their shapes. So where masks or checks need a
layout, the server finds it with a `Probe`, and puts it into the statistic.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fedtail.agreement.counts import SAMPLE_COUNT
from fedtail.errors import RefusalError
from fedtail.methods.views import Rows
from fedtail.rounds.client import client_host, memory_after
from fedtail.rounds.items import (
    HEAD_GRADIENT,
    PERSONAL_TENSORS,
    TRAINED_MODEL,
    VALIDATION_ANSWERS,
)
from fedtail.rounds.packing import FLOATS
from fedtail.rounds.workspace import Broadcast
from fedtail.sums.checks import counted
from fedtail.sums.site import Site
from fedtail.sums.statistic import Entry, Item, Layout, Reply, SideSizes, Statistic, Tensors

#: A part that resamples may train on up to this many times a site's samples.
_MOST_RESAMPLED = 1000
#: The detail under which a secure run's upload has the head's gradient.
MEAN_HEAD_GRADIENT = "head gradient"


@dataclass(frozen=True)
class SentEntry:
    """An `Entry` that can cross the network."""

    shape: tuple[int, ...]
    #: The name of its type in torch.
    dtype: str
    fraction_bits: int | None = None
    varies: bool = False

    @classmethod
    def like(
        cls, tensor: Tensor, fraction_bits: int | None = None, varies: bool = False
    ) -> "SentEntry":
        """Return the entry that has this tensor's shape and type."""
        dtype = str(tensor.dtype).removeprefix("torch.")
        return cls(tuple(tensor.shape), dtype, fraction_bits, varies)

    def entry(self) -> Entry:
        """Return the entry that it stands for."""
        dtype = getattr(torch, self.dtype)
        return Entry(self.shape, dtype, fraction_bits=self.fraction_bits, varies=self.varies)


@dataclass(frozen=True, kw_only=True)
class RoundStatistic(Statistic):
    """A statistic whose layout depends on the method's parts."""

    summed: dict[str, SentEntry] = field(default_factory=dict)
    shown: dict[str, SentEntry] = field(default_factory=dict)

    def layout(self) -> Layout:
        # A sum fails if it does not fit its bits, so a free choice of those would measure it.
        entries = {key: sent.entry() for key, sent in self.summed.items()}
        return {key: replace(entry, fraction_bits=None) for key, entry in entries.items()}

    def shown_layout(self) -> Layout:
        return {key: sent.entry() for key, sent in self.shown.items()}

    def sends_once(self) -> bool:
        return False


@dataclass(frozen=True)
class Upload(RoundStatistic):
    """The model that a client trained in this round."""

    name = "upload"
    items = (TRAINED_MODEL,)
    round: int
    #: Whether some part sees each model, and not only their average.
    by_site: bool = False
    #: Under masks, for the mean head gradient: where the head's weight starts among the packed
    #: floats. Each client subtracts its own from the weight that it was sent.
    head: Tensor | None = None
    head_at: int = 0

    def layout(self) -> Layout:
        """Return a layout with the server's choice of bits. A site takes one choice a round."""
        return {key: sent.entry() for key, sent in self.summed.items()}

    def replies(self, sites: Sequence[Site]) -> list[Reply]:
        if any(site.memory.get("round") != self.round for site in sites):
            raise RefusalError("it has no model from this round")
        return [self.carrying(site.name, site.memory["model"]) for site in sites]

    def carrying(self, client: str, packed: Tensors) -> Reply:
        """Return the reply that carries a client's packed model."""
        sent = {TRAINED_MODEL.key(vector): values for vector, values in packed.items()}
        if self.by_site:
            return Reply(client, shown=sent)
        if self.head is not None:
            trained = packed[FLOATS][self.head_at :][: self.head.numel()]
            sent[TRAINED_MODEL.key(MEAN_HEAD_GRADIENT)] = self.head - trained.view(self.head.shape)
        return Reply(client, sent)


@dataclass(frozen=True)
class Train(RoundStatistic):
    """Train this model, give the parts' reports and tallies, and keep the result for `Upload`."""

    name = "train"
    items = (SAMPLE_COUNT, HEAD_GRADIENT)
    broadcast: Broadcast
    epochs: int = 1
    #: At real sites, if no part can drop a client: the upload that may share this exchange.
    upload: Upload | None = None

    def replies(self, sites: Sequence[Site]) -> list[Reply]:
        return [self._trained(site) for site in sites]

    def _trained(self, site: Site) -> Reply:
        before = memory_after(site, self.broadcast.round - 1)
        trained = client_host(site.holdings).train(self.broadcast, [site.name], before)
        site.memory.update(
            round=self.broadcast.round,
            before=before.stored(),
            after=trained.memory.stored(),
            model={vector: stack[0].cpu() for vector, stack in trained.models.items()},
        )
        return trained.replies[0]

    def check(self, reply: Reply, sizes: SideSizes) -> None:
        if SAMPLE_COUNT.name in reply.shown:
            most = _MOST_RESAMPLED * sizes["training"] * self.epochs
            counted(int(reply.shown[SAMPLE_COUNT.name]), 0, most, "samples trained")


@dataclass(frozen=True)
class PartAnswer(RoundStatistic):
    """What one part's `answer` hook gives."""

    name = "query"
    items = (VALIDATION_ANSWERS,)
    broadcast: Broadcast
    part: str
    rows: Rows = "training"
    #: Whether the round's training is still to come.
    before_training: bool = False

    def is_for(self, site: str, sides: Collection[str]) -> bool:
        return self.rows in sides

    def implied_items(self) -> Sequence[Item]:
        return () if self.rows == "training" else (VALIDATION_ANSWERS,)

    def rows_counted(self, sizes: SideSizes) -> int:
        return sizes[self.rows]

    def replies(self, sites: Sequence[Site]) -> list[Reply]:
        host = client_host(sites[0].holdings)
        rounds = self.broadcast.round - self.before_training
        return [
            host.answer(self.broadcast, self.part, self.rows, site, memory_after(site, rounds)[0])
            for site in sites
        ]


@dataclass(frozen=True)
class Personal(RoundStatistic):
    """The tensors in which a client's own model differs from this one."""

    name = "personal"
    rejects_outliers = False
    items = (PERSONAL_TENSORS,)
    broadcast: Broadcast

    def replies(self, sites: Sequence[Site]) -> list[Reply]:
        host = client_host(sites[0].holdings)
        return [
            host.personal(self.broadcast, site, memory_after(site, self.broadcast.round)[0])
            for site in sites
        ]


ROUND_STATISTICS = (Train, Upload, PartAnswer, Personal)
