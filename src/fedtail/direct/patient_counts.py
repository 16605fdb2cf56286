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
from fedtail.direct.row_samples import Sample, draws, sampled_rows
from fedtail.models.fixed.table_map import bin_numbers
from fedtail.sums.site import Site
from fedtail.sums.statistic import Entry, Layout, Statistic, Tensors

BUCKETS = 16
#: Each column and each generation of trees has its own hash. Their purposes lie below all others.
_FIRST_PURPOSE = -2

_Counts = TypeVar("_Counts", Tensor, NDArray[Any])


def least_patients(by_bucket: _Counts) -> _Counts:
    """Return a lower bound on the patients behind rows that are counted by bucket."""
    patients: _Counts = (by_bucket > 0).sum(-1)
    return patients


def buckets_of(keys: Tensor, use: int | Tensor) -> Tensor:
    """Return the bucket of each of `Rows.keys`, by a hash that differs between uses."""
    return draws(keys, _FIRST_PURPOSE - use) % BUCKETS


@dataclass(frozen=True)
class BinPatients(Statistic):
    """The rows in each bin of some columns, by bucket."""

    name = "bin patients"
    items = (items.PATIENT_COUNTS,)

    sample: Sample
    columns: Tensor
    #: The edges of those columns' bins.
    edges: Tensor

    def layout(self) -> Layout:
        return {"patient_counts": Entry((*self.edges.shape, BUCKETS), torch.int32)}

    def compute(self, site: Site) -> Tensors:
        counts = self.sample.rates.new_zeros(self.edges.numel() * BUCKETS)
        first_bins = self.edges.shape[1] * torch.arange(len(self.columns), device=site.device)
        for rows in sampled_rows(site, self.sample):
            bins = first_bins + bin_numbers(rows.inputs[:, self.columns], self.edges)
            cells = bins * BUCKETS + buckets_of(rows.keys[:, None], self.columns)
            counts += cells.flatten().bincount(minlength=len(counts))
        return {"patient_counts": counts.view(*self.edges.shape, BUCKETS).int()}
