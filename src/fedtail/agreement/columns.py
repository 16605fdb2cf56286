"""The statistics of a table's columns, or of the channels of signals and images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedtail.agreement.counts import IMPOSSIBLE, SetUpStatistic
from fedtail.data.dataset import Array
from fedtail.data.names import positions
from fedtail.data.preprocessing import category_counts, sums_within
from fedtail.data.screening import channels, column_summaries, value_bins
from fedtail.sums.site import Site
from fedtail.sums.statistic import (
    Entry,
    Item,
    Layout,
    RejectedError,
    Reply,
    SideSizes,
    Tensors,
    listed_values,
    sparse_counts,
)

COLUMN_SUMS = Item(
    "column sums",
    "each column's or channel's count, sum and summed squares, from which the scaling is found",
    "a few numbers for each column",
)
CATEGORY_NAMES = Item(
    "category names",
    "the names of the categories that five of its training patients have",
    "a name for each such category",
)
COLUMN_HISTOGRAMS = Item(
    "column histograms",
    "counts of each column's values and categories, which can show single ones",
    "a count for each step of 2% in a column's values, and for each category",
    optional=True,
)
COLUMN_SUMMARIES = Item(
    "column summaries",
    "three percentiles of each column, and how the label changes along it",
    "a few numbers for each column",
    optional=True,
)
CHANNELS_AS_COLUMNS = Item(
    "channels as columns",
    "histograms and three percentiles of each channel of its signals or images",
    "as for a table with a column for each channel",
    optional=True,
)

#: The keys of the statistics' tensors.
VALUES, SUMS, SCATTER = map(COLUMN_SUMS.key, ("values", "sums", "scatter"))
VALUE_BINS, USUAL_SUMS = map(COLUMN_HISTOGRAMS.key, ("bins", "sums"))
LABEL_EVIDENCE, SPREAD = map(COLUMN_SUMMARIES.key, ("label", "spread"))
_BINS_A_BLOCK = 32


def _zeros(layout: Layout) -> Tensors:
    """Return the answer of a site that has no training samples."""
    return {key: torch.zeros(entry.shape, dtype=entry.dtype) for key, entry in layout.items()}


@dataclass(frozen=True)
class ColumnSums(SetUpStatistic):
    """For each column: the cells that are filled, their sum, and those that are neither 0 nor 1."""

    name = "column sums"
    items = (COLUMN_SUMS,)
    columns: int

    def layout(self) -> Layout:
        return {
            VALUES: Entry((), torch.int64, any_scale=True),
            SUMS: Entry((3, self.columns), any_scale=True),
        }

    def compute(self, site: Site) -> Tensors:
        if not len(site.raw.rows(site.name)):
            return _zeros(self.layout())
        moments = site.raw.moments(site.name)
        sums = np.stack([moments.count, moments.count * moments.mean, moments.graded])
        return {VALUES: torch.tensor(moments.values), SUMS: torch.from_numpy(sums)}

    def check(self, reply: Reply, sizes: SideSizes) -> None:
        filled, _, graded = reply.summed[SUMS]
        if min(filled.min(), graded.min()) < 0 or filled.max() > reply.summed[VALUES]:
            raise RejectedError(IMPOSSIBLE)


@dataclass(frozen=True)
class Scatter(SetUpStatistic):
    """Each column's summed squared distances from its mean over all sites.

    It takes an exchange of its own, since raw squares would lose a column such as a timestamp.
    """

    name = "scatter"
    items = (COLUMN_SUMS,)
    mean: Tensor

    def layout(self) -> Layout:
        return {SCATTER: Entry((len(self.mean),), any_scale=True)}

    def compute(self, site: Site) -> Tensors:
        if not len(site.raw.rows(site.name)):
            return _zeros(self.layout())
        scatter = site.raw.moments(site.name).scatter_about(self.mean.numpy())
        return {SCATTER: torch.from_numpy(scatter)}

    def check(self, reply: Reply, sizes: SideSizes) -> None:
        if reply.summed[SCATTER].min() < 0:
            raise RejectedError(IMPOSSIBLE)


@dataclass(frozen=True)
class Categories(SetUpStatistic):
    """The categories that a site may name, under (column's position, name)."""

    name = "categories"
    items = (CATEGORY_NAMES, COLUMN_HISTOGRAMS)
    #: Whether the rows of each are counted too, as a part of the columns' histograms.
    counts_rows: bool

    def named_items(self) -> Sequence[Item]:
        return self.items if self.counts_rows else (CATEGORY_NAMES,)

    def reply(self, site: Site) -> Reply:
        reply, rows = Reply(site.name), site.raw.rows(site.name)
        if not len(rows):
            return reply
        by_column = category_counts(site.raw.dataset, rows)
        for column, nameable in enumerate(site.raw.nameable(site.name)):
            counted = by_column[column]
            for name, position in zip(counted, positions(counted, nameable), strict=True):
                if position >= 0:
                    reply.names[CATEGORY_NAMES.name, str(column), name] = 1
                if position >= 0 and self.counts_rows:
                    reply.names[COLUMN_HISTOGRAMS.name, str(column), name] = counted[name]
        return reply

    def check(self, reply: Reply, sizes: SideSizes) -> None:
        if any(len(path) != 3 or not path[1].isdecimal() for path in reply.names):
            raise RejectedError(IMPOSSIBLE)


@dataclass(frozen=True)
class _Screening(SetUpStatistic):
    """A closer look at a table's own columns, or at channels."""

    columns: int
    are_channels: bool

    def implied_items(self) -> Sequence[Item]:
        return (CHANNELS_AS_COLUMNS,) if self.are_channels else ()

    def _check_kind(self, site: Site) -> None:
        """Hold the site's consent to what its data is, whatever the request calls it."""
        if site.raw.dataset.kind != "table":
            site.policy.check_allowed(CHANNELS_AS_COLUMNS)


@dataclass(frozen=True)
class ColumnHistograms(_Screening):
    """Each column's values in the fixed bins of `value_bins`, one column after another."""

    name = "column histograms"
    items = (COLUMN_HISTOGRAMS, CHANNELS_AS_COLUMNS)

    def layout(self) -> Layout:
        # Every step of a signal is a value, so its counts can pass what 32 bits hold.
        dtype = torch.int64 if self.are_channels else torch.int32
        return {VALUE_BINS: Entry((self._length(),), dtype)}

    def compute(self, site: Site) -> Tensors:
        self._check_kind(site)
        dataset, rows = site.raw.dataset, site.raw.rows(site.name)
        if not len(rows):
            cells = counts = np.zeros(0, np.int64)
        elif dataset.kind == "signal":
            cells, counts = channels.count_channel_values(dataset, rows)
        else:
            cells, counts = value_bins.count_values(dataset.without_features(), rows)
        entry = self.layout()[VALUE_BINS]
        vector = sparse_counts(*self._placed(cells, counts), entry.shape[0])
        return {VALUE_BINS: vector.to(entry.dtype)}

    def check(self, reply: Reply, sizes: SideSizes) -> None:
        if (listed_values(reply.summed[VALUE_BINS]) < 0).any():
            raise RejectedError(IMPOSSIBLE)

    def _length(self) -> int:
        """Return the number of counts in the answer."""
        return self.columns * value_bins.BINS

    def _placed(self, cells: Array, counts: Array) -> tuple[Array, Array]:
        """Return the places in the answer of some bins' counts, and the counts at those places."""
        return cells, counts


@dataclass(frozen=True)
class CoarseHistograms(ColumnHistograms):
    """The count in each block of neighbouring bins.

    Masks make every bin cost four bytes, and nearly all bins are empty. So a secure run first
    finds the blocks that hold values, and then asks for `FineHistograms` of those.
    """

    name = "coarse histograms"

    def _length(self) -> int:
        return math.ceil(self.columns * value_bins.BINS / _BINS_A_BLOCK)

    def _placed(self, cells: Array, counts: Array) -> tuple[Array, Array]:
        blocks, starts = np.unique(cells // _BINS_A_BLOCK, return_index=True)
        return blocks, np.add.reduceat(counts, starts)


@dataclass(frozen=True)
class FineHistograms(ColumnHistograms):
    """The count in each bin of some blocks of `CoarseHistograms`."""

    name = "fine histograms"
    #: In rising order.
    blocks: Tensor

    def cells(self) -> Array:
        """Return the bin that each count of the answer is for."""
        firsts = _BINS_A_BLOCK * self.blocks.numpy()
        cells: Array = (firsts[:, None] + np.arange(_BINS_A_BLOCK)).ravel()
        return cells

    def _length(self) -> int:
        return len(self.blocks) * _BINS_A_BLOCK

    def _placed(self, cells: Array, counts: Array) -> tuple[Array, Array]:
        _, places, asked = np.intersect1d(self.cells(), cells, return_indices=True)
        return places, counts[asked]


@dataclass(frozen=True)
class UsualSums(_Screening):
    """The sums of `sums_within`, over the values of each column that are not outliers."""

    name = "usual sums"
    items = (COLUMN_HISTOGRAMS, CHANNELS_AS_COLUMNS)
    #: Each column's low end, centre and high end.
    bounds: Tensor

    def layout(self) -> Layout:
        return {USUAL_SUMS: Entry((4, self.columns), any_scale=True)}

    def compute(self, site: Site) -> Tensors:
        self._check_kind(site)
        sums = sums_within(site.raw.dataset, site.raw.rows(site.name), *self.bounds.numpy())
        return {USUAL_SUMS: torch.from_numpy(sums)}


@dataclass(frozen=True)
class ColumnSummaries(_Screening):
    """How the label changes along each column, which finds columns that give the label away."""

    name = "column summaries"
    items = (COLUMN_SUMMARIES, CHANNELS_AS_COLUMNS)
    #: Whether each site also shows its percentiles, so that their units can be compared.
    compares_sites: bool

    def layout(self) -> Layout:
        return {LABEL_EVIDENCE: Entry((4, self.columns))}

    def shown_layout(self) -> Layout:
        return {SPREAD: Entry((5, self.columns))} if self.compares_sites else {}

    def reply(self, site: Site) -> Reply:
        self._check_kind(site)
        dataset, rows = site.raw.dataset, site.raw.rows(site.name)
        if not len(rows):
            return Reply(site.name, _zeros(self.layout()), _zeros(self.shown_layout()))
        if dataset.kind == "table":
            dataset = dataset.without_features()
        else:
            dataset = channels.sampled_table(dataset, rows)
            rows = np.arange(len(dataset.labels))
        values, labels = column_summaries.sample_of(dataset, rows)
        is_category = np.array([column.categories is not None for column in dataset.columns])
        evidence = column_summaries.label_evidence(values, labels, is_category)
        reply = Reply(site.name, {LABEL_EVIDENCE: torch.from_numpy(evidence).double()})
        if self.compares_sites:
            spread = np.where(is_category, 0.0, column_summaries.spread(values))
            reply.shown[SPREAD] = torch.from_numpy(spread)
        return reply
