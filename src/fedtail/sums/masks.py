"""Secure aggregation: totals over all sites, from vectors that each look random.

It is the default of a deployment, and `--secure` runs the same code in a simulation. It takes 3 to
200 sites, each with training samples. Every site is in every total, so the run stops if one is away
or diverges, and can resume. A run never falls back to sending statistics without masks.

- The server can check only the form of a reply, so it cannot notice an oversized or poisoned
  update. Each site compares its own columns with the overall scaling, and warns in its own log. The
  server learns how many sites gave each kind of warning.
- The run warns of a class that under three sites have, for training or for testing, and of a site
  with over half of the samples.
- There are no scores or figures by site, no refits in `explain`, and no effects by class from
  `influence`.
- One sum holds up to 2²⁶ numbers, which rules out the confusion counts of about 8,000 classes.
- A site refuses a request that leaves sites out, gives sites different models or forms of the data,
  misstates its number of samples, or has another layout than its statistics declare.
- A dishonest server can still invent a method's arguments. It could choose bins or a model that
  only one site's rows respond to, vary the weights between rounds, see whose sum is too large to
  mask, or keep a class of under five patients. Only `--epsilon` protects against such a server.
"""

# `Masks` is the server's half, and `sealed` a site's. A statistic's layout decides where each of
# its numbers lies in the vector, and its items' levels decide what is sent in the clear.

import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
import torch

from fedtail.data.dataset import Array
from fedtail.errors import RefusalError, RunStoppedError
from fedtail.privacy import fixed_point
from fedtail.privacy.fixed_point import FRACTION_BITS, WORD, Place, Slot
from fedtail.privacy.key_roster import FEWEST_SITES, KeyRoster
from fedtail.privacy.name_tables import EXTENT, NameCounts, NameTable, extent
from fedtail.privacy.sessions import Offer, Session
from fedtail.sums.arguments import digest_of
from fedtail.sums.checks import NotFiniteError, check_entry, check_layout, check_names
from fedtail.sums.journal import Exchange
from fedtail.sums.policy import Disclosure, Policy
from fedtail.sums.statistic import (
    Entry,
    Item,
    Level,
    RejectedError,
    Reply,
    Request,
    Statistic,
    finite,
    size,
)
from fedtail.sums.total import Total
from fedtail.sums.transport import Transport

SESSION_KEY = Item(
    "session key", "a fresh public key for the masks, signed", "96 bytes", Level.CLEAR
)
#: The key of the masked vector in a reply.
WORDS = "masked words"
#: The places of the table of counts by name, and of what its size depends on.
_EXTENT, _CELLS = (-1, "extent of names"), (-1, "table of names")
#: Past this many samples, sums get one bit of room for each doubling.
_SAMPLES_AT_FULL_PRECISION = 1 << 15


@dataclass(frozen=True)
class Greet(Request):
    """Begin a session with the sites of this roster: sign a fresh key, and send it."""

    name = "greet"
    roster: str
    #: The same in every try of one greeting, and in no other.
    token: str


@dataclass(frozen=True)
class Masked(Request):
    """Answer the inner statistics, and send your share of their totals under masks."""

    name = "masked"
    #: The statistics, which the wire checks by themselves.
    inner: list[Any]
    counter: int
    offers: list[Offer]
    slots: list[Slot]
    #: What each site multiplies its sums by, if not by 1.
    weights: dict[str, float] | None = None
    table: NameTable | None = None

    @cached_property
    def layout(self) -> fixed_point.Layout:
        return fixed_point.Layout(self.slots)

    @cached_property
    def digest(self) -> str:
        return digest_of(self)

    def needs_share_of(self, site: str) -> bool:
        """Return whether a site's sums count. One with no weight masks only zeros."""
        return self.weights is None or bool(self.weights.get(site))


def statistics_in(request: Request) -> list[Statistic]:
    """Return the statistics that a request asks a site to work out."""
    if isinstance(request, Masked):
        return request.inner
    return [request] if isinstance(request, Statistic) else []


def offer_reply(offer: Offer) -> Reply:
    """Return the reply to `Greet`."""
    return Reply(offer.site, names={(SESSION_KEY.name, offer.key, offer.signature): 1})


def sealed(request: Masked, replies: Sequence[Reply], session: Session, policy: Policy) -> Reply:
    """Return a site's replies as one, with the sums masked, and of the rest only what may show."""
    weight = 1.0 if request.weights is None else request.weights[session.name]
    outgoing = Reply(session.name)
    hidden_names = NameCounts()
    for reply in replies:
        for key, tensor in reply.shown.items():
            if policy.disclosure.item(key).level is Level.CLEAR:
                outgoing.shown[key] = tensor
        for path, number in reply.names.items():
            is_clear = policy.disclosure.item(path[0]).level is Level.CLEAR
            (outgoing.names if is_clear else hidden_names)[path] = number
    values: dict[Place, Array] = {_EXTENT: extent(hidden_names)}
    if request.table is not None:
        values[_CELLS] = request.table.filled(hidden_names)
    for slot in request.slots:
        summed = replies[slot.statistic].summed if slot.statistic >= 0 else {}
        if slot.key in summed:
            values[slot.statistic, slot.key] = weight * summed[slot.key].to_dense().double().numpy()
    vector = request.layout.encode(values, len(session.sites))
    session.mask(vector, request.layout, request.counter, request.digest)
    outgoing.summed = {WORDS: torch.from_numpy(vector.view(np.int64))}
    return outgoing


def check_request(request: Masked, session: Session) -> None:
    """Refuse a request whose total could be that of one or two sites, before any work is done."""
    if not all(statistic.treats_alike(session.sites) for statistic in request.inner):
        raise RefusalError("under masks it answers only what is asked of every site alike")
    _check_slots(request)
    weights = request.weights
    if weights is None:
        return
    if sorted(weights) != session.sites:
        raise RefusalError("it takes part only in totals over every site of its roster")
    if not all(0 <= weight <= 1 for weight in weights.values()):
        raise RefusalError("a secure sum needs weights from 0 to 1")
    if sum(weight > 0 for weight in weights.values()) < FEWEST_SITES:
        raise RefusalError(f"a secure sum needs {FEWEST_SITES} sites with a weight above zero")


def _check_slots(request: Masked) -> None:
    """Refuse slots other than the statistics' own.

    A site fails if its sum does not fit, so slots of a chosen size would measure that sum.
    """
    if request.table is not None:
        allowed = [[_table_slot(request.table)]]
    else:
        given_bits = {slot.bits for slot in request.slots} | {FRACTION_BITS}
        choices = [bits for bits in given_bits if bits is not None and bits <= FRACTION_BITS]
        allowed = [_slots_of(request.inner, bits) for bits in choices]
    if request.slots not in allowed:
        raise RefusalError("the request does not have the layout of its statistics")


def _slots_of(statistics: Sequence[Statistic], fraction_bits: int) -> list[Slot]:
    """Return the places of these statistics' sums in a masked vector."""
    slots = [
        _slot(position, key, entry, fraction_bits)
        for position, statistic in enumerate(statistics)
        for key, entry in statistic.layout().items()
    ]
    if any(map(_hidden_names, statistics)):
        slots.append(Slot(*_EXTENT, (EXTENT,)))
    return slots


def _slot(position: int, key: str, entry: Entry, fraction_bits: int) -> Slot:
    if entry.any_scale:
        return Slot.wide(position, key, entry.shape)
    if entry.fraction_bits is not None:
        return Slot(position, key, entry.shape, bits=entry.fraction_bits)
    if entry.dtype.is_floating_point:
        return Slot(position, key, entry.shape, bits=fraction_bits)
    return Slot(position, key, entry.shape, bits=0, paired=entry.dtype == torch.int32)


def _table_slot(table: NameTable) -> Slot:
    return Slot(*_CELLS, (table.cells,), table.words, bits=None)


def check_masked(request: Greet | Masked, reply: Reply, disclosure: Disclosure) -> None:
    """Raise `RejectedError` unless the reply has the right form. Its sums cannot be checked."""
    if not finite(reply.tensors()):
        raise NotFiniteError
    if isinstance(request, Greet):
        check_names(reply.names, [SESSION_KEY.name])
        if reply.tensors() or [len(path) for path in reply.names] != [3]:
            raise RejectedError("it did not send one signed key")
        return
    check_layout(reply.summed, {WORDS: Entry((request.layout.length,), torch.int64)}, ())
    statistics = statistics_in(request)
    named = [item for statistic in statistics for item in statistic.named_items()]
    check_names(reply.names, [item.name for item in named if item.level is Level.CLEAR])
    shown = {key: entry for each in statistics for key, entry in each.shown_layout().items()}
    clear = {key for key in shown if disclosure.item(key).level is Level.CLEAR}
    if reply.shown.keys() != clear:
        raise RejectedError("its reply does not have the entries that were asked for")
    for key, tensor in reply.shown.items():
        check_entry(tensor, shown[key], key)


class Masks:
    """Every site of the roster is in every total. One that has nothing to add sends zeros."""

    def __init__(self, transport: Transport, roster: KeyRoster, samples: int = 0) -> None:
        """`samples` is the number of training samples at all sites, once that is known."""
        self.sites = list(roster.keys)
        self._transport = transport
        self._roster = roster
        self._fraction_bits = FRACTION_BITS - (samples // _SAMPLES_AT_FULL_PRECISION).bit_length()
        self._offers: list[Offer] = []
        self._counter = count()

    def add_up(
        self,
        statistics: Sequence[Statistic],
        order: Sequence[str],
        weights: Mapping[str, float] | None,
        totals: Sequence[Total],
        exchange: Exchange,
    ) -> None:
        """Put the sums into the statistics' totals, with what the sites in `order` showed."""
        shares = {name: 1.0 if weights is None else weights.get(name, 0.0) for name in self.sites}
        slots = _slots_of(statistics, self._fraction_bits)
        naming = [each for each in statistics if _hidden_names(each)]
        given = None if weights is None else shares
        values, clear = self._summed(statistics, slots, given, None, exchange)
        names = self._names(naming, values[_EXTENT], exchange) if naming else NameCounts()
        for position, (statistic, total) in enumerate(zip(statistics, totals, strict=True)):
            total.add({key: torch.from_numpy(values[position, key]) for key in statistic.layout()})
            total.weight += sum(shares.values())
            total.names.update(_names_for(statistic, names))
            for name in order:
                if shares[name] > 0:
                    total.include(_part_for(statistic, clear[name]), weight=0.0)

    def _names(
        self, statistics: Sequence[Statistic], extents: Array, exchange: Exchange
    ) -> NameCounts:
        """Return the total of the sites' counts by name, from a table that has room for them."""
        table = NameTable.holding(extents, secrets.token_hex(8))
        values, _ = self._summed(statistics, [_table_slot(table)], None, table, exchange)
        names = table.read(values[_CELLS])
        if names is None:
            raise RunStoppedError(
                "The sum of the sites' names cannot be read. Start the run again."
            )
        return Counter(dict(sorted(names.items())))

    def _summed(
        self,
        statistics: Sequence[Statistic],
        slots: list[Slot],
        weights: dict[str, float] | None,
        table: NameTable | None,
        exchange: Exchange,
    ) -> tuple[dict[Place, Array], dict[str, Reply]]:
        """Return every slot's total from one trip, and what each site sent in the clear."""
        offers = self._session_offers(exchange)
        request = Masked(list(statistics), next(self._counter), offers, slots, weights, table)
        vector = np.zeros(request.layout.length, WORD)
        clear = {}
        for (reply,) in self._transport.exchange([request], self.sites, everyone=True):
            exchange.bytes_up += size(reply.tensors())
            request.layout.add(vector, reply.summed.pop(WORDS).numpy().view(WORD))
            clear[reply.site] = reply
        values = request.layout.decode(vector, len(self.sites))
        if values is None:
            raise RunStoppedError(
                f"The masks in the total for {statistics[0].name} did not cancel, so some site had "
                "other keys or another request. Start the run again: it resumes with new keys."
            )
        return values, clear

    def _session_offers(self, exchange: Exchange) -> list[Offer]:
        if not self._offers:
            greeting = Greet(self._roster.text, secrets.token_hex(16))
            for (reply,) in self._transport.exchange([greeting], self.sites, everyone=True):
                ((_, key, signature),) = reply.names
                self._offers.append(Offer(reply.site, key, signature))
            exchange.items.add(SESSION_KEY.name)
        return self._offers


def _hidden_names(statistic: Statistic) -> bool:
    """Return whether a statistic has counts by name that must be masked."""
    return any(item.level is not Level.CLEAR for item in statistic.named_items())


def _names_for(
    statistic: Statistic, names: Mapping[tuple[str, ...], int]
) -> dict[tuple[str, ...], int]:
    items = {item.name for item in statistic.named_items()}
    return {path: number for path, number in names.items() if path[0] in items}


def _part_for(statistic: Statistic, clear: Reply) -> Reply:
    """Return what belongs to one statistic, of all that a site sent in the clear."""
    layout = statistic.shown_layout()
    shown = {key: tensor for key, tensor in clear.shown.items() if key in layout}
    return Reply(clear.site, shown=shown, names=_names_for(statistic, clear.names))
