"""The clients' half of set-up: what they tell of their data before round one."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch

from fedtail.config.schema import Config
from fedtail.data.dataset import TRAIN, Array, Form
from fedtail.data.names import positions
from fedtail.data.patients.rare_text import nameable_categories
from fedtail.data.preprocessing import Moments, category_counts, moments_of, sums_within
from fedtail.data.screening import channels, column_summaries, value_bins
from fedtail.data.split.assignment import Split
from fedtail.errors import RefusalError
from fedtail.federation.disclosure import CHECK_ITEMS, Exit
from fedtail.federation.messages import (
    CHANNELS_AS_COLUMNS,
    CLASS_COUNTS,
    COLUMN_HISTOGRAMS,
    COLUMN_SUMMARIES,
    COLUMN_SUMS,
    HELD_OUT_COUNTS,
    Describe,
    Headcount,
    Reply,
    Request,
    Scatter,
    sparse_counts,
)
from fedtail.federation.totals import Clients, Total
from fedtail.privacy.accounting import unit_weights

#: The entries of `Reply.described`.
CLASSES, CATEGORIES, CATEGORY_COUNTS, ALLOWED = (
    "classes",
    "categories",
    "category counts",
    "allowed",
)
MIN_COUNT = "minimum count"
#: The tensors of the items `COLUMN_HISTOGRAMS` and `COLUMN_SUMMARIES`.
VALUE_BINS, USUAL_SUMS, SPREAD, LABEL_EVIDENCE = "bins", "sums", "spread", "label"
#: For each column, the categories that may be named.
Nameable = Sequence[Sequence[str]]


def screened_columns(config: Config, form: Form) -> int:
    """Return how many channels or first columns a run looks at, if the clients allow that."""
    are_all_features = config.model.frozen and form.own_columns == len(form.columns)
    if form.kind != "table":
        return 0 if config.model.frozen else form.channels
    return 0 if are_all_features and not form.needs_encoding else form.own_columns


def nameable_before_dealing(split: Split, config: Config) -> Nameable | None:
    """Return the categories that may be named, or None where the clients are the data's own."""
    if split.has_own_sites:
        return None
    excluded = [at for at, name in enumerate(split.clients) if name in config.exclude.clients]
    rows = np.flatnonzero((split.sides == TRAIN) & ~np.isin(split.owners, excluded))
    return nameable_categories(split.dataset, rows)


def screening_items(config: Config, form: Form, allowed: Collection[str]) -> list[str]:
    """Return those of the `allowed` items that the scaling and the check of such data use."""
    if not screened_columns(config, form):
        return []
    if form.kind != "table" and CHANNELS_AS_COLUMNS not in allowed:
        return []
    unused = {"table": CHANNELS_AS_COLUMNS, "image": COLUMN_HISTOGRAMS}.get(form.kind)
    return [item for item in CHECK_ITEMS if item in allowed and item != unused]


class SetUpHost(Clients):
    """Replies to the requests before training for the clients of a split, simulated or real."""

    def __init__(
        self, split: Split, way_out: Exit, config: Config, nameable: Nameable | None = None
    ) -> None:
        """Each client names only the categories that enough of its own patients have.

        Clients that were dealt their rows name those that are `nameable` among all the rows.
        """
        self._nameable = nameable or nameable_before_dealing(split, config)
        self._split = split
        self._exit = way_out
        self._screening = screening_items(config, split.dataset.form, way_out.optional)
        self._moments: dict[str, Moments] = {}

    @cached_property
    def _position(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self._split.clients)}

    def replies(self, request: Request, names: Sequence[str], everyone: bool) -> Iterator[Reply]:
        for name in names:
            if isinstance(request, Scatter):
                reply = self._scatter(name, request)
            elif isinstance(request, Headcount):
                reply = self._headcount(name)
            else:
                assert isinstance(request, Describe)
                reply = self._describe(name)
            yield self._exit.release(request, reply)

    def _describe(self, name: str) -> Reply:
        dataset = self._split.dataset
        held_out = {
            split: torch.from_numpy(dataset.target.tally(dataset.labels[rows]))
            for split, rows in self._split.held_out.get(name, {}).items()
        }
        reply = Reply(name, shown={HELD_OUT_COUNTS: held_out})
        reply.described[CLASSES] = list(dataset.classes)
        if self._exit.optional:
            reply.described[ALLOWED] = self._exit.optional
        if self._exit.min_count is not None:
            reply.described[MIN_COUNT] = self._exit.min_count
        if self._exit.allows(CLASS_COUNTS):
            counts = self._split.tallies[self._position[name]]
            reply.shown[CLASS_COUNTS] = {"training": torch.from_numpy(counts)}
        rows = self._split.shards.get(name)
        if rows is None:
            return reply

        moments = self._moments_of(name)
        sums = [moments.count, moments.count * moments.mean, moments.graded]
        categories = self._named_categories(rows)
        reply.samples = len(rows)
        reply.described[CATEGORIES] = [list(counted) for counted in categories]
        reply.summed[COLUMN_SUMS] = {
            "values": torch.tensor(moments.values),
            "sums": torch.from_numpy(np.stack(sums)),
        }
        if COLUMN_HISTOGRAMS in self._screening:
            reply.summed[COLUMN_HISTOGRAMS] = {VALUE_BINS: self._value_bins(rows)}
            reply.described[CATEGORY_COUNTS] = [list(counted.values()) for counted in categories]
        if COLUMN_SUMMARIES in self._screening:
            self._add_summaries(reply, rows)
        return reply

    def _named_categories(self, rows: Array) -> list[dict[str, int]]:
        """Return how many of these rows have each category that may be named, in each column."""
        dataset = self._split.dataset
        nameable = self._nameable or nameable_categories(dataset, rows)
        named = []
        for counted, allowed in zip(category_counts(dataset, rows), nameable, strict=True):
            places = dict(zip(counted, positions(counted, allowed), strict=True))
            named.append({name: count for name, count in counted.items() if places[name] >= 0})
        return named

    def _value_bins(self, rows: Array) -> torch.Tensor:
        dataset = self._split.dataset
        if dataset.kind == "signal":
            size = dataset.form.channels * value_bins.BINS
            return sparse_counts(*channels.count_channel_values(dataset, rows), size)
        table = dataset.without_features()
        size = len(table.columns) * value_bins.BINS
        return sparse_counts(*value_bins.count_values(table, rows), size)

    def _add_summaries(self, reply: Reply, rows: Array) -> None:
        if self._split.dataset.kind == "table":
            dataset = self._split.dataset.without_features()
        else:
            dataset = channels.sampled_table(self._split.dataset, rows)
            rows = np.arange(len(dataset.labels))
        values, labels = column_summaries.sample_of(dataset, rows)
        is_category = np.array([column.categories is not None for column in dataset.columns])
        evidence = column_summaries.label_evidence(values, labels, is_category)
        reply.summed[COLUMN_SUMMARIES] = {LABEL_EVIDENCE: torch.from_numpy(evidence)}
        if self._split.census.has_real_sites:
            spread = np.where(is_category, 0.0, column_summaries.spread(values))
            reply.shown[COLUMN_SUMMARIES] = {SPREAD: torch.from_numpy(spread)}

    def _headcount(self, name: str) -> Reply:
        dataset = self._split.dataset
        rows = self._split.shards.get(name, np.zeros(0, np.int64))
        weights = unit_weights(None if dataset.groups is None else dataset.groups[rows], len(rows))
        counts = np.bincount(dataset.labels[rows], weights, len(dataset.classes))
        return Reply(name, summed={CLASS_COUNTS: {"training": torch.from_numpy(counts)}})

    def _scatter(self, name: str, request: Scatter) -> Reply:
        scatter = self._moments_of(name).scatter_about(request.mean.numpy())
        reply = Reply(name, summed={COLUMN_SUMS: {"scatter": torch.from_numpy(scatter)}})
        if request.usual is not None:
            if COLUMN_HISTOGRAMS not in self._screening:
                raise RefusalError(f"it does not allow {COLUMN_HISTOGRAMS} of this data")
            rows = self._split.shards[name]
            sums = sums_within(self._split.dataset, rows, *request.usual.numpy())
            reply.summed[COLUMN_HISTOGRAMS] = {USUAL_SUMS: torch.from_numpy(sums)}
        return reply

    def _moments_of(self, name: str) -> Moments:
        if name not in self._moments:
            self._moments[name] = moments_of(self._split.dataset, self._split.shards[name])
        return self._moments[name]


def allowed_by_all(*described: Total) -> list[str]:
    """Return the optional items that every client allows, given their replies to `Describe`."""
    replies = [reply for total in described for reply in total.contributors.values()]
    first, *others = (reply.described.get(ALLOWED, []) for reply in replies)
    return [item for item in first if all(item in allowed for allowed in others)]
