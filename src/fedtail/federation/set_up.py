"""Before round one: what clients tell of their data, and the scaling that the server fits to it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from fedtail.data.dataset import Column, Form
from fedtail.data.join import united
from fedtail.data.preprocessing import Moments, Preprocessing, moments_of, seen_categories
from fedtail.data.split.assignment import Split
from fedtail.errors import FedtailError, listing
from fedtail.federation.disclosure import Exit
from fedtail.federation.messages import (
    CLASS_COUNTS,
    COLUMN_SUMS,
    HELD_OUT_COUNTS,
    Reply,
    Request,
    Scatter,
)
from fedtail.federation.totals import Clients, Total
from fedtail.methods.views import Tensors

#: The entries of `Reply.described`.
CLASSES, CATEGORIES, ALLOWED = "classes", "categories", "allowed"


class SetUpHost(Clients):
    """Replies to `Describe` and `Scatter` for the clients of a split, simulated or real."""

    def __init__(self, split: Split, way_out: Exit) -> None:
        self._split = split
        self._exit = way_out
        self._moments: dict[str, Moments] = {}

    @cached_property
    def _position(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self._split.clients)}

    def replies(self, request: Request, names: Sequence[str], everyone: bool) -> Iterator[Reply]:
        for name in names:
            if isinstance(request, Scatter):
                reply = self._scatter(name, request)
            else:
                reply = self._describe(name)
            yield self._exit.release(request, reply)

    def _describe(self, name: str) -> Reply:
        dataset = self._split.dataset
        held_out = {
            split: torch.from_numpy(dataset.target.counts(dataset.labels[rows]))
            for split, rows in self._split.held_out.get(name, {}).items()
        }
        reply = Reply(name, shown={HELD_OUT_COUNTS: held_out})
        reply.described[CLASSES] = list(dataset.classes)
        if self._exit.optional:
            reply.described[ALLOWED] = self._exit.optional
        if self._exit.allows(CLASS_COUNTS):
            counts = self._split.counts[self._position[name]]
            reply.shown[CLASS_COUNTS] = {"training": torch.from_numpy(counts)}
        rows = self._split.shards.get(name)
        if rows is not None:
            moments = self._moments_of(name)
            sums = [moments.count, moments.count * moments.mean, moments.graded]
            reply.samples = len(rows)
            reply.described[CATEGORIES] = seen_categories(dataset, rows)
            reply.summed[COLUMN_SUMS] = {
                "values": torch.tensor(moments.values),
                "sums": torch.from_numpy(np.stack(sums)),
            }
        return reply

    def _scatter(self, name: str, request: Scatter) -> Reply:
        scatter = self._moments_of(name).scatter_about(request.mean.numpy())
        return Reply(name, summed={COLUMN_SUMS: {"scatter": torch.from_numpy(scatter)}})

    def _moments_of(self, name: str) -> Moments:
        if name not in self._moments:
            self._moments[name] = moments_of(self._split.dataset, self._split.shards[name])
        return self._moments[name]


def allowed_by_all(described: Total) -> list[str]:
    """Return the optional items that every client allows, given their replies to `Describe`."""
    first, *others = (reply.described.get(ALLOWED, []) for reply in described.contributors.values())
    return [item for item in first if all(item in allowed for allowed in others)]


def fit_scaling(clients: Clients, described: Total, form: Form, exact: bool) -> Preprocessing:
    """Return the preprocessing for all clients' training rows, given their replies to `Describe`.

    The scatter takes a second total, about the mean. A sum of raw squares would lose a column such
    as a timestamp.
    """
    training = [reply for reply in described.contributors.values() if reply.samples]
    sums = _column_sums(described)
    count, total, graded = sums["sums"].numpy()
    mean = total / np.maximum(count, 1)
    names = [reply.client for reply in training]
    scattered = clients.total(Scatter(torch.from_numpy(mean)), names, everyone=True)
    scatter = _column_sums(scattered)["scatter"].numpy()

    columns = [
        _with_categories(column, [reply.described[CATEGORIES][index] for reply in training], exact)
        for index, column in enumerate(form.columns)
    ]
    moments = Moments(int(sums["values"]), count, mean, scatter, graded)
    return Preprocessing.fit(replace(form, columns=columns), moments)


def _column_sums(total: Total) -> Tensors:
    if total.invalid:
        raise FedtailError(
            f"Some values at {listing(total.invalid, 5)} are too large to sum. Rescale them."
        )
    return total.sums[COLUMN_SUMS]


def _with_categories(column: Column, seen: Sequence[Sequence[str]], exact: bool) -> Column:
    """Return a column with the categories that any client has, in its own order if it has one."""
    if column.categories is None:
        return column
    if not column.categories:
        return replace(column, categories=united(seen, exact)[0])
    anywhere = {name for names in seen for name in names}
    return replace(column, categories=[name for name in column.categories if name in anywhere])
