"""Counting patients from sums, so that no bin and no leaf stands for fewer than five.

Without groups, each row is a patient. With groups, one patient's rows may be at several clients, so
clients' counts of distinct patients would not add up. Each patient is therefore hashed to one of 16
buckets, and clients count rows by bucket. The number of buckets that hold rows is never above the
number of patients, and is the same however the rows are spread.
"""

from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from fedtail.methods.direct.forest_counts import bins_of, in_bag
from fedtail.methods.direct.questions import Named, Steps, ask
from fedtail.methods.direct.row_samples import draws, sampled_rows
from fedtail.methods.views import Client, Tensors
from fedtail.models.fixed.blended_head import leaves_of
from fedtail.models.fixed.table_map import BINS

PATIENT_COUNTS = "patient_counts"
_BUCKETS = 16
#: Each column and each tree has its own hash. Their purposes lie below those of bags and folds.
_FIRST_PURPOSE = -2

_Counts = TypeVar("_Counts", Tensor, NDArray[Any])


def rows_by_bucket(arguments: Named) -> Steps[Tensor]:
    """Return the summed rows as (place, bucket).

    `arguments` has a sample and the bins' `edges`. The places are a forest's nodes if it has those
    too, and otherwise each column's bins, one column after another.
    """
    totals = yield from ask("patients", arguments)
    return totals[PATIENT_COUNTS]


def least_patients(by_bucket: _Counts) -> _Counts:
    """Return a lower bound on the patients behind rows that are counted by bucket."""
    patients: _Counts = (by_bucket > 0).sum(-1)
    return patients


def answer_patients(client: Client, asked: Named) -> Tensors:
    """Count the client's rows by bucket, in each bin of each column or else in each leaf."""
    has_forest = "child" in asked
    size = len(asked["child"]) if has_forest else asked["edges"].numel()
    counts = asked["rates"].new_zeros(size * _BUCKETS)
    for rows in sampled_rows(client, asked):
        bins = bins_of(rows, asked["edges"])
        if has_forest:
            places = leaves_of(bins, asked["column"], asked["cut"], asked["child"])
            is_counted = in_bag(rows, asked["bag_rates"])
        else:
            places = bins + BINS * torch.arange(bins.shape[1], device=bins.device)
            is_counted = torch.ones_like(places, dtype=torch.bool)
        purposes = _FIRST_PURPOSE - torch.arange(places.shape[1], device=places.device)
        cells = places * _BUCKETS + draws(rows.keys[:, None], purposes) % _BUCKETS
        counts += cells[is_counted].bincount(minlength=len(counts))
    return {PATIENT_COUNTS: counts.view(size, _BUCKETS).int()}
