"""The server's half of secure sums: totals over all sites, from vectors that each look random."""

import math
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count

import numpy as np
import torch
from torch import Tensor

from fedtail.data.dataset import Array
from fedtail.data.preprocessing import Preprocessing
from fedtail.errors import FedtailError, RunStoppedError
from fedtail.federation.blanks import BlankClient, for_splits
from fedtail.federation.job import Job
from fedtail.federation.messages import (
    COLUMN_HISTOGRAMS,
    COLUMN_SUMS,
    Reply,
    Request,
    Scatter,
    Score,
    Upload,
    size,
)
from fedtail.federation.protected.masked import (
    CELLS_PLACE,
    EXTENT_PLACE,
    MASKED,
    NAME_COUNTS,
    SESSION_KEY,
    SIGNATURE,
    WORDS,
    Greet,
    Masked,
)
from fedtail.federation.set_up import USUAL_SUMS
from fedtail.federation.totals import Clients, Total
from fedtail.privacy.fixed_point import FRACTION_BITS, WORD, Place, Slot
from fedtail.privacy.key_roster import KeyRoster
from fedtail.privacy.name_tables import EXTENT, NameCounts, NameTable
from fedtail.privacy.sessions import Offer

#: A site's weighted values may be this many times the largest in the model that it was sent.
_ROOM_TO_GROW = 1024
#: Past this many samples, sums get one bit of room for each doubling.
_SAMPLES_AT_FULL_PRECISION = 1 << 15

SlotsFor = Callable[[Request], list[Slot]]


class SecureClients(Clients):
    """Every site of the roster is in every total. One that has nothing to add sends zeros."""

    def __init__(self, sites: Clients, roster: KeyRoster, slots_for: SlotsFor) -> None:
        self.held_out = sites.held_out
        self.stand_ins = sites.stand_ins
        self._sites = sites
        self._roster = roster
        self._slots_for = slots_for
        self._offers: list[Offer] = []
        self._counter = count()

    @property
    def hosts(self) -> Clients:
        return self._sites.hosts

    def replies(self, request: Request, names: Sequence[str], everyone: bool) -> Iterator[Reply]:
        raise FedtailError("Under --secure, no site's own reply can be seen.")

    def postpone(self, work: Callable[[], None]) -> None:
        self._sites.postpone(work)

    def total(
        self,
        request: Request,
        names: Sequence[str],
        *,
        weights: Mapping[str, float] | None = None,
        everyone: bool = False,
        onto: Total | None = None,
    ) -> Total:
        total = onto or Total()
        # In a simulation, some held-out samples are at no site.
        others = [name for name in names if name in self.held_out and name not in self._roster.keys]
        if len(others) < len(names):
            self._add_up(request, self._slots_for(request), total, weights)
            # Parts draw their random numbers by a client's place, so the order must be as asked.
            asked = {name: place for place, name in enumerate(names)}
            in_order = sorted(total.contributors, key=lambda name: asked.get(name, len(asked)))
            total.contributors = {name: total.contributors[name] for name in in_order}
        if others:
            self._sites.total(request, others, everyone=everyone, onto=total)
            for name in total.contributors.keys() & set(others):
                total.contributors[name].shown = {}
        return total

    def survey(self, request: Request) -> tuple[Total, NameTable]:
        """Return what the sites show of a reply, and a table with room for their counts by name."""
        total = Total()
        extents = self._add_up(request, [Slot(*EXTENT_PLACE, (EXTENT,))], total)[EXTENT_PLACE]
        return total, NameTable.holding(extents, secrets.token_hex(8))

    def counted(
        self, request: Request, slots: Sequence[Slot], table: NameTable
    ) -> tuple[Total, NameCounts]:
        """Return the total of some slots, and of the sites' counts by name."""
        total = Total()
        cells = Slot(*CELLS_PLACE, (table.cells,), table.words, bits=None)
        counts = table.read(self._add_up(request, [*slots, cells], total, table=table)[CELLS_PLACE])
        if counts is None:
            raise RunStoppedError(
                "The sum of the sites' names cannot be read. Start the run again."
            )
        return total, counts

    def _add_up(
        self,
        inner: Request,
        slots: list[Slot],
        total: Total,
        weights: Mapping[str, float] | None = None,
        table: NameTable | None = None,
    ) -> dict[Place, Array]:
        """Add the sites' sums to a total, and return every slot's values."""
        sites = list(self._roster.keys)
        shares = {name: 1.0 if weights is None else weights.get(name, 0.0) for name in sites}
        offers = self._session_offers()
        request = Masked(
            inner, next(self._counter), offers, slots, None if weights is None else shares, table
        )
        vector = np.zeros(request.layout.length, WORD)
        for reply in self._sites.replies(request, sites, everyone=True):
            total.samples += reply.samples
            total.bytes_up += size(reply.tensors())
            request.layout.add(vector, reply.summed.pop(MASKED)[WORDS].numpy().view(WORD))
            if shares[reply.client] > 0:
                total.contributors[reply.client] = reply
        total.weight += sum(shares.values())
        total.bytes_down += request.size() * len(sites)

        values = request.layout.decode(vector, len(sites))
        if values is None:
            raise RunStoppedError(
                f"The masks in the total for {inner.name} did not cancel, so some site had other "
                "keys or another request. Start the run again: it resumes with new keys."
            )
        for (group, key), summed in values.items():
            if group != NAME_COUNTS:
                total.add(group, {key: torch.from_numpy(summed)})
        return values

    def _session_offers(self) -> list[Offer]:
        if not self._offers:
            greeting = Greet(self._roster.text, secrets.token_hex(16))
            self._offers = [
                Offer(reply.client, reply.described[SESSION_KEY], reply.described[SIGNATURE])
                for reply in self._sites.replies(greeting, list(self._roster.keys), everyone=True)
            ]
        return self._offers


def scatter_slots(request: Request) -> list[Slot]:
    """Return the slots of the one total before training that follows from its request alone."""
    assert isinstance(request, Scatter)
    slots = [Slot.wide(COLUMN_SUMS, "scatter", (len(request.mean),))]
    if request.usual is not None:
        slots.append(Slot.wide(COLUMN_HISTOGRAMS, USUAL_SUMS, (4, len(request.mean))))
    return slots


def job_slots(job: Job, preprocessing: Preprocessing, clients: Clients) -> SlotsFor:
    """Return what gives the slots for any of a job's requests."""
    blank = BlankClient(job, preprocessing, [0, 1])
    splits = {split for sizes in clients.held_out.values() for split in sizes}

    def slots_for(request: Request) -> list[Slot]:
        summed = blank.reply(request).summed
        if isinstance(request, Score):
            summed = for_splits(summed, sorted(splits))
        return [
            Slot(group, key, tuple(tensor.shape), bits=_fraction_bits(job, request, tensor))
            for group, tensors in summed.items()
            for key, tensor in tensors.items()
        ]

    return slots_for


def _fraction_bits(job: Job, request: Request, blank: Tensor) -> int:
    """Return the precision for a tensor like a blank client's, from what is public alone."""
    if not isinstance(request, Upload):
        doublings = (sum(job.task.sizes.values()) // _SAMPLES_AT_FULL_PRECISION).bit_length()
        return FRACTION_BITS - doublings if blank.is_floating_point() else 0
    if not blank.is_floating_point():
        return FRACTION_BITS
    # With only 32 bits, a mean would often round to another float32 than the plain one, and
    # training magnifies that. The blank client's model is the one that was sent out to be trained.
    room = len(job.order) * max(1.0, float(blank.abs().max())) * _ROOM_TO_GROW
    return max(FRACTION_BITS, 62 - math.ceil(math.log2(room)))
