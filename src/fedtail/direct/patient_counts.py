"""Counting patients from sums, so that no bin and no leaf stands for fewer than five.

Without groups, each row is a patient. With groups, one patient's rows may be at several sites, so
sites' counts of distinct patients would not add up. Each patient is therefore hashed to one of 16
buckets, and sites count rows by bucket. The number of buckets that hold rows is never above the
number of patients, and is the same however the rows are spread.
"""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from fedtail.direct import items
from fedtail.direct.forest_counts import Bags, bins_of, in_bag
from fedtail.direct.row_samples import Rows, Sample, draws, sampled_rows
from fedtail.models.fixed.blended_head import leaves_of
from fedtail.models.fixed.table_map import BINS
from fedtail.sums.site import Site
from fedtail.sums.statistic import Entry, Layout, Statistic, Tensors

_BUCKETS = 16
#: Each column and each tree has its own hash. Their purposes lie below those of bags and folds.
_FIRST_PURPOSE = -2

_Counts = TypeVar("_Counts", Tensor, NDArray[Any])


def least_patients(by_bucket: _Counts) -> _Counts:
    """Return a lower bound on the patients behind rows that are counted by bucket."""
    patients: _Counts = (by_bucket > 0).sum(-1)
    return patients


@dataclass(frozen=True)
class BinPatients(Statistic):
    """The rows in each bin of each column, by bucket."""

    name = "bin patients"
    items = (items.PATIENT_COUNTS,)

    sample: Sample
    edges: Tensor

    def layout(self) -> Layout:
        return {"patient_counts": Entry((len(self.edges), BINS, _BUCKETS), torch.int32)}

    def compute(self, site: Site) -> Tensors:
        counts = self.sample.rates.new_zeros(self.edges.numel() * _BUCKETS)
        for rows in sampled_rows(site, self.sample):
            bins = bins_of(rows, self.edges)
            places = bins + BINS * torch.arange(bins.shape[1], device=bins.device)
            counts += _cells(rows, places).flatten().bincount(minlength=len(counts))
        return {"patient_counts": counts.view(-1, BINS, _BUCKETS).int()}


@dataclass(frozen=True)
class LeafPatients(Statistic):
    """The bagged rows that end in each node of a forest, by bucket."""

    name = "leaf patients"
    items = (items.PATIENT_COUNTS,)

    bags: Bags
    #: The arguments of `leaves_of`.
    nodes: Tensors

    def layout(self) -> Layout:
        return {"patient_counts": Entry((len(self.nodes["child"]), _BUCKETS), torch.int32)}

    def compute(self, site: Site) -> Tensors:
        counts = self.bags.rates.new_zeros(len(self.nodes["child"]) * _BUCKETS)
        nodes = self.nodes
        for rows in sampled_rows(site, self.bags.sample):
            leaves = leaves_of(
                bins_of(rows, self.bags.edges), nodes["column"], nodes["cut"], nodes["child"]
            )
            cells = _cells(rows, leaves)[in_bag(rows, self.bags.rates)]
            counts += cells.bincount(minlength=len(counts))
        return {"patient_counts": counts.view(-1, _BUCKETS).int()}


def _cells(rows: Rows, places: Tensor) -> Tensor:
    """Return the position of each row's bucket in each of its places, which are (row, place)."""
    purposes = _FIRST_PURPOSE - torch.arange(places.shape[1], device=places.device)
    return places * _BUCKETS + draws(rows.keys[:, None], purposes) % _BUCKETS
