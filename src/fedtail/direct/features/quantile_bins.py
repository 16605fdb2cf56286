"""Quantile bins of a table's columns, from summed histograms.

The first histogram has the same edges in every column, evenly spaced in asinh. Each later one puts
its edges at the quantiles that the earlier ones suggest, so that it zooms in where the rows are.
Half of the weight is shared equally among the classes: rare classes often lie in a column's tails.

The edges are in the model file, so bins are then joined until each holds at least five patients.
No edge then marks one patient's value, such as the highest.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedtail.data.limits import FEWEST_PATIENTS
from fedtail.direct import items
from fedtail.direct.patient_counts import BinPatients, least_patients
from fedtail.direct.row_samples import Population, Sample, sampled_rows
from fedtail.models.fixed.table_map import BINS, NO_EDGE
from fedtail.sums.site import Site
from fedtail.sums.statistic import Entry, Layout, Statistic, Tensors
from fedtail.sums.steps import Steps, ask

_HISTOGRAMS = 3
#: A histogram has this many probes for each bin that is wanted.
_PROBES_A_BIN = 2
#: One bin is sought for this many rows, but at least the second number of bins.
_ROWS_A_BIN, _LEAST_BINS = 8, 64
#: Weights are whole numbers that add up to about this, so that their sums are exact.
_TOTAL_WEIGHT = 1 << 30

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Bins:
    """Each column's bins, with `BINS` entries in a row."""

    #: Upper edges, and then `NO_EDGE`.
    edges: Tensor
    #: The share of the weight in each bin.
    shares: Tensor

    def set_column(self, column: Tensor, edges: Floats, shares: Floats) -> None:
        """Give a column these inner edges, and these shares for the bins between them."""
        self.edges[column], self.shares[column] = NO_EDGE, 0
        self.edges[column, : len(edges)] = torch.from_numpy(edges)
        self.shares[column, : len(shares)] = torch.from_numpy(shares)


def normal_bins(numeric: Tensor) -> Bins:
    """Return the bins that need no histogram: a normal's quantiles, or two for a 0/1 column."""
    edges = torch.full((len(numeric), BINS), NO_EDGE, dtype=torch.float64)
    shares = torch.zeros_like(edges)
    # The shift keeps an edge off zero, where the empty cells are.
    levels = torch.arange(1, _LEAST_BINS).double() / _LEAST_BINS
    edges[numeric, : len(levels)] = torch.special.ndtri(levels) + 1e-4
    shares[numeric, :_LEAST_BINS] = 1 / _LEAST_BINS
    edges[~numeric, 0] = 0.5
    shares[~numeric, :2] = 0.5
    return Bins(edges, shares)


def fit_bins(population: Population, numeric: Tensor, budget: int) -> Steps[Bins]:
    """Return bins of about equal weight for the numeric columns, of which there must be one."""
    count = int(np.clip(float(population.counts.sum()) / _ROWS_A_BIN, _LEAST_BINS, BINS))
    bins = normal_bins(numeric)
    columns = numeric.nonzero().flatten()
    sample = population.sample(budget)
    plain = 1 / (population.counts.sum() * population.rates(budget))
    weights = (_TOTAL_WEIGHT * (plain + sample.balance) / 2).ceil().long()
    probes = np.tile(np.sinh(np.linspace(-14, 14, _PROBES_A_BIN * count)) / 100, (len(columns), 1))
    points = below = np.empty((len(columns), 0))
    for _ in range(_HISTOGRAMS):
        announced = torch.from_numpy(probes).float()
        totals = yield from ask(Histograms(sample, columns, announced, weights))
        running = totals["histograms"].cumsum(dim=1).numpy()
        points = np.hstack([points, announced.numpy()])
        below = np.hstack([below, running[:, :-1] / running[:, -1:].clip(1)])
        order = points.argsort(axis=1, kind="stable")
        points, below = np.take_along_axis(points, order, 1), np.take_along_axis(below, order, 1)
        probes = np.stack(
            [_next_probes(*known, probes.shape[1]) for known in zip(points, below, strict=True)]
        )
    for index, column in enumerate(columns):
        bins.set_column(column, *_column_bins(points[index], below[index], count))
    return (yield from _without_small_bins(population, sample, bins, columns, count))


def _without_small_bins(
    population: Population, sample: Sample, bins: Bins, columns: Tensor, count: int
) -> Steps[Bins]:
    """Join neighbours among these columns' first `count` bins, until each has enough patients."""
    if population.grouped:
        totals = yield from ask(BinPatients(sample, columns, bins.edges[columns, :count]))
        counts = totals["patient_counts"].numpy()
    else:
        ones = torch.ones_like(sample.rates)
        totals = yield from ask(Histograms(sample, columns, bins.edges[columns, : count - 1], ones))
        counts = totals["histograms"].numpy()
    for column, in_bins in zip(columns, counts, strict=True):
        last_bins = _last_of_joined_bins(in_bins)
        below = bins.shares[column].cumsum(dim=0)[last_bins].numpy()
        edges = bins.edges[column, last_bins].numpy()
        bins.set_column(column, edges, np.diff(below, prepend=0, append=1))
    return bins


def _last_of_joined_bins(counts: Floats) -> list[int]:
    """Return the bins whose upper edges stay, given each bin's rows, or its rows by bucket."""
    last_bins = []
    gathered = np.zeros_like(counts[0])
    for place, rows in enumerate(counts):
        gathered = gathered + rows
        patients = least_patients(gathered) if counts.ndim == 2 else gathered
        if patients >= FEWEST_PATIENTS:
            last_bins.append(place)
            gathered = np.zeros_like(gathered)
    # The highest of the joined bins takes any rows that are left, and has no upper edge.
    return last_bins[:-1]


@dataclass(frozen=True)
class Histograms(Statistic):
    """The weight of the rows between each two neighbouring probes of some columns."""

    name = "histograms"
    items = (items.HISTOGRAMS,)

    sample: Sample
    columns: Tensor
    #: As (column, probe), in rising order.
    probes: Tensor
    #: The weight of a row of each class, as a whole number.
    weights: Tensor

    def layout(self) -> Layout:
        return {"histograms": Entry((len(self.probes), self.probes.shape[1] + 1), torch.int64)}

    def compute(self, site: Site) -> Tensors:
        probes = self.probes.contiguous()
        histograms = self.weights.new_zeros(len(probes), probes.shape[1] + 1)
        for rows in sampled_rows(site, self.sample):
            values = rows.inputs[:, self.columns].T.contiguous()
            places = torch.searchsorted(probes, values)
            histograms.scatter_add_(1, places, self.weights[rows.labels].expand_as(places))
        return {"histograms": histograms}


def _next_probes(points: Floats, below: Floats, count: int) -> Floats:
    """Interpolate evenly spaced quantiles, given the share of the weight at or below each point."""
    return np.sort(np.interp((np.arange(count) + 0.5) / count, below, points))


def _column_bins(points: Floats, below: Floats, count: int) -> tuple[Floats, Floats]:
    """Return one column's inner edges, each in the middle of a gap, and its bins' shares."""
    inside = (below > 0) & (below < 1)
    points = points[inside]
    shares, first, repeats = np.unique(below[inside], return_index=True, return_counts=True)
    edges = (points[first] + points[first + repeats - 1]) / 2
    if len(edges) >= count:
        wanted = np.arange(1, count) / count
        nearest = np.unique(np.abs(shares - wanted[:, None]).argmin(axis=1))
        edges, shares = edges[nearest], shares[nearest]
    return edges, np.diff(shares, prepend=0, append=1)
