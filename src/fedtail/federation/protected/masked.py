"""The requests of secure sums, and a site's replies. All that it sends unmasked is listed here."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from fedtail.data.dataset import Array
from fedtail.errors import RefusalError
from fedtail.federation.disclosure import Exit
from fedtail.federation.messages import (
    CATEGORY_NAMES,
    CLASS_COUNTS,
    CLASS_COUNTS_BY_SITE,
    CONFUSION_COUNTS,
    SCORES_BY_SITE,
    Query,
    Reply,
    Request,
    Score,
    Shuffle,
    Upload,
)
from fedtail.federation.set_up import ALLOWED, CATEGORIES, CLASSES, MIN_COUNT
from fedtail.privacy.fixed_point import Layout, Place, Slot
from fedtail.privacy.key_roster import FEWEST_SITES
from fedtail.privacy.name_tables import NameCounts, NameTable, extent
from fedtail.privacy.sessions import Offer, Session, framed

#: The group and key of a reply's masked vector.
MASKED, WORDS = "masked sums", "words"
#: The group of a table of names, and of what its size depends on.
NAME_COUNTS = "counts by name"
EXTENT_PLACE, CELLS_PLACE = (NAME_COUNTS, "extent"), (NAME_COUNTS, "cells")
#: The entries of a reply to `Greet`.
SESSION_KEY, SIGNATURE = "session key", "signature"


@dataclass(frozen=True)
class Greet(Request):
    """Begin a session with the sites of this roster: sign a fresh key, and send it."""

    name = "greet"
    roster: str
    #: The same in every try of one greeting, and in no other.
    token: str


@dataclass(frozen=True)
class Masked(Request):
    """Carry out the inner request, and send your share of its total under masks."""

    name = "masked"
    #: A `Request`, which the wire checks by itself.
    inner: Any
    counter: int
    offers: list[Offer]
    slots: list[Slot]
    #: For an upload: what each site multiplies its model by.
    weights: dict[str, float] | None = None
    table: NameTable | None = None

    def size(self) -> int:
        return int(self.inner.size())

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.slots)

    @cached_property
    def digest(self) -> str:
        return digest_of(self)


def digest_of(request: Request) -> str:
    """Return a hash of all that is in a request."""
    state = hashlib.sha256()
    for piece in _pieces(request):
        state.update(piece)
    return state.hexdigest()


def unwrapped(request: Request) -> Request:
    """Return what a request asks a client to work out."""
    inner: Request = request.inner if isinstance(request, Masked) else request
    return inner


def has_a_share(request: Masked, site: str, held_out: Mapping[str, Any]) -> bool:
    """Return whether a site with these held-out splits adds more than zeros to a total."""
    inner = request.inner
    if isinstance(inner, Upload):
        return bool((request.weights or {}).get(site))
    if isinstance(inner, Score):
        return bool(held_out)
    if isinstance(inner, Shuffle):
        return "test" in held_out
    return not isinstance(inner, Query) or inner.rows == "training" or inner.rows in held_out


def offer_reply(offer: Offer) -> Reply:
    """Return the reply to `Greet`."""
    return Reply(offer.site, described={SESSION_KEY: offer.key, SIGNATURE: offer.signature})


def sealed(
    request: Masked, reply: Reply, counts: NameCounts, session: Session, way_out: Exit
) -> Reply:
    """Return a reply with its sums and its `counts` masked, and of the rest only what may show."""
    weight = _weight(request, session)
    if any(reply.described.get(CATEGORIES, ())) and not way_out.allows(CATEGORY_NAMES):
        raise RefusalError(f"its `allow` list does not have {CATEGORY_NAMES}")
    values: dict[Place, Array] = {EXTENT_PLACE: extent(counts)}
    if request.table is not None:
        values[CELLS_PLACE] = request.table.filled(counts)
    for slot in request.slots:
        tensor = reply.summed.get(slot.group, {}).get(slot.key)
        if tensor is not None:
            values[slot.group, slot.key] = weight * tensor.to_dense().double().numpy()
    vector = request.layout.encode(values, len(session.sites))
    session.mask(vector, request.layout, request.counter, request.digest)

    outgoing = _clear_part(reply, way_out)
    outgoing.summed = {MASKED: {WORDS: torch.from_numpy(vector.view(np.int64))}}
    return outgoing


def _clear_part(reply: Reply, way_out: Exit) -> Reply:
    """Return the site's size and consents, each part's one number, and any item by site."""
    described = {
        key: reply.described[key] for key in (ALLOWED, MIN_COUNT) if key in reply.described
    }
    shown = {part: reply.shown[part] for part in way_out.reporters if part in reply.shown}
    if way_out.names(SCORES_BY_SITE) and CONFUSION_COUNTS in reply.shown:
        shown[CONFUSION_COUNTS] = reply.shown[CONFUSION_COUNTS]
    if way_out.names(CLASS_COUNTS_BY_SITE) and CLASS_COUNTS in reply.shown:
        counts = reply.shown[CLASS_COUNTS]["training"][: len(reply.described[CLASSES])].tolist()
        described[CLASS_COUNTS_BY_SITE] = dict(zip(reply.described[CLASSES], counts, strict=True))
    return Reply(reply.client, shown=shown, samples=reply.samples, described=described)


def _weight(request: Masked, session: Session) -> float:
    weights = request.weights
    if weights is None and not isinstance(request.inner, Upload):
        return 1.0
    if weights is None or sorted(weights) != session.sites:
        raise RefusalError("it takes part only in totals over every site of its roster")
    if sum(weight > 0 for weight in weights.values()) < FEWEST_SITES:
        raise RefusalError(f"a secure sum needs {FEWEST_SITES} sites with a weight above zero")
    return weights[session.name]


def _pieces(value: object) -> Iterator[bytes]:
    """Yield bytes that are the same for equal values, at the server and after any transport."""
    if isinstance(value, torch.Tensor):
        yield framed("tensor", str(value.dtype), str(list(value.shape)))
        yield value.contiguous().flatten().view(torch.uint8).numpy().tobytes()
    elif is_dataclass(value):
        yield framed(getattr(value, "name", ""))
        yield from _pieces({field.name: getattr(value, field.name) for field in fields(value)})
    elif isinstance(value, Mapping):
        yield from _pieces(sorted(value.items()))
    elif isinstance(value, list | tuple):
        yield framed("list", str(len(value)))
        for item in value:
            yield from _pieces(item)
    else:
        yield framed(repr(value))
