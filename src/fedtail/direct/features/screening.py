"""Wide tables: choosing which columns to keep, and a centroid head that reads them all.

Choosing the columns that best fit the labels would bias held-out scores: among 60,000 columns of
noise, the best few hundred separate 200 rows perfectly. So a column is preferred only if its class
means differ beyond chance, at a false discovery rate of 5% (Benjamini and Hochberg, 1995). The
remaining columns are chosen by their variance, and ties at random.

The centroid head treats the columns as independent. With z = (x − mean)/deviation, and a class's
mean δ_c in those units, its scores are

    s_c(z) = δ_cᵀz − ½·δ_cᵀδ_c.

Most of a measured δ is noise, so δ is replaced by its posterior mean under a mixture of normal
priors about zero. The mixture's weights are fitted to all the columns (Stephens, 2017). That suits
a few strong columns as well as many weak ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedtail.direct import items
from fedtail.direct.discriminant_head import UNSEEN
from fedtail.direct.feature_moments import describe_map, folds_of, zeros_for
from fedtail.direct.linear_heads import HeldOutHead, LinearHead, fold_heads, tuned_head
from fedtail.direct.row_samples import Population, Sample, sampled_rows
from fedtail.models.fixed.feature_map import FeatureMap
from fedtail.sums.schema import Schema
from fedtail.sums.site import Site
from fedtail.sums.statistic import Entry, Item, Layout, Statistic, Tensors, under
from fedtail.sums.steps import Steps

_FOLDS = 5
_FALSE_DISCOVERY_RATE = 0.05
#: A column's variance within the classes is raised by this share of the columns' mean.
_VARIANCE_FLOOR = 0.05
#: The priors' variances, in units of the variance of a measured mean.
_PRIOR_VARIANCES = torch.tensor([0, 0.1, 0.3, 1, 2, 4, 10, 30, 100, 1e3, 1e4], dtype=torch.float64)
#: The priors' shares are fitted to a histogram of the means, in standard errors: its bins' width
#: and their number.
_BIN_WIDTH, _BINS = 0.05, 400
_EM_STEPS = 100
#: The powers of ten between which the scores' multiplier is sought.
_SCALES = (-2.0, 0.4)


@dataclass(frozen=True)
class ColumnSums(Statistic):
    """The class counts, some inputs' sums by class, and the sums of their squares.

    Each has a first dimension for the folds, of which there is only one unless it is `by_fold`.
    """

    name = "column sums"
    items = (items.FOLD_COUNTS, items.CLASS_SUMS, items.SPREAD, items.FOLD_SUMS)

    sample: Sample
    columns: Tensor
    by_fold: bool

    @classmethod
    def disclosed(cls, schema: Schema) -> Sequence[Item]:
        return cls.items[:-1] if schema.target.multi_label else cls.items

    def layout(self) -> Layout:
        classes, width = len(self.sample.rates), len(self.columns)
        shapes = {"fold_counts": (classes,), "class_sums": (classes, width), "spread": (width,)}
        if self.by_fold:
            return {items.FOLD_SUMS.key(key): Entry((_FOLDS, *shapes[key])) for key in shapes}
        return {key: Entry((1, *shape)) for key, shape in shapes.items()}

    def compute(self, site: Site) -> Tensors:
        sums = zeros_for(self.layout(), site)
        counts, by_class, squares = sums.values()
        for rows in sampled_rows(site, self.sample):
            values, folds = rows.inputs[:, self.columns].double(), folds_of(rows.keys, len(counts))
            cells = folds * counts.shape[1] + rows.labels
            counts += cells.bincount(minlength=counts.numel()).view_as(counts)
            by_class.flatten(0, 1).index_add_(0, cells, values)
            squares.index_add_(0, folds, values.square())
        return sums


@dataclass(frozen=True)
class Centroids:
    """The class means and the spread of some rows' columns."""

    counts: Tensor
    mean: Tensor
    #: Over all rows, and within the classes.
    variance: Tensor
    deviation: Tensor
    #: δ, as (class, column).
    offsets: Tensor

    @classmethod
    def of(cls, totals: Tensors, without_fold: int | None = None) -> "Centroids":
        """Return those of all rows in the totals of `ColumnSums`, or of those outside a fold."""
        by_key = under(items.FOLD_SUMS, totals) or totals
        kept = [fold for fold in range(len(by_key["spread"])) if fold != without_fold]
        counts, sums, squares = (
            by_key[key][kept].sum(dim=0) for key in ("fold_counts", "class_sums", "spread")
        )
        rows = counts.sum().clamp_min(1)
        mean = sums.sum(dim=0) / rows
        variance = (squares / rows - mean.square()).clamp_min(0)
        offsets = (sums - counts[:, None] * mean) / counts.clamp_min(1)[:, None]
        scatter = (rows * variance - counts @ offsets.square()).clamp_min(0)
        within = scatter / (rows - (counts > 0).sum()).clamp_min(1)
        deviation = (within + _VARIANCE_FLOOR * variance.mean() + 1e-12).sqrt()
        return cls(counts, mean, variance, deviation, offsets / deviation)

    def ranking(self, generator: torch.Generator) -> Tensor:
        """Return the columns' positions, with those to keep first."""
        width = len(self.mean)
        chi_squares = self.counts @ self.offsets.square()
        freedom = ((self.counts > 0).sum() - 1).clamp_min(1).double()
        strongest = chi_squares.float().argsort(descending=True, stable=True)
        p_values = torch.special.gammaincc(freedom / 2, chi_squares[strongest] / 2)
        ranks = torch.arange(1, width + 1)
        discoveries = int((ranks * (p_values <= _FALSE_DISCOVERY_RATE * ranks / width)).max())

        shuffled = torch.randperm(width, generator=generator)
        others = shuffled[~torch.isin(shuffled, strongest[:discoveries])]
        # Only the power of three counts, so that all standardised columns are equals.
        sizes = ((self.variance[others] + 1e-9).log() / 1.1).round()
        return torch.cat([strongest[:discoveries], others[(-sizes).argsort(stable=True)]])

    def head(self) -> tuple[Tensor, Tensor]:
        """Return the centroid head's weights and biases."""
        share = self.counts / self.counts.sum().clamp_min(1)
        errors = ((1 - share).clamp_min(1e-9) / self.counts.clamp_min(1)).sqrt()[:, None]
        offsets = errors * posterior_means(self.offsets / errors)
        weight = offsets / self.deviation
        bias = -weight @ self.mean - offsets.square().sum(dim=1) / 2
        return weight, torch.where(self.counts > 0, bias, UNSEEN)


def posterior_means(measured: Tensor) -> Tensor:
    """Return the means behind measurements with standard normal errors. Each row has own priors."""
    variances = 1 + _PRIOR_VARIANCES
    sizes = _BIN_WIDTH * torch.arange(_BINS + 1, dtype=torch.float64)
    densities = (-(sizes[:, None].square() / variances + variances.log()) / 2).softmax(dim=1)
    # Each measurement is shared between two bins, so that rounding errors cannot move the result.
    places = (measured.abs() / _BIN_WIDTH).clamp_max(_BINS - 1)
    below, upper_share = places.long(), places.frac()
    histograms = measured.new_zeros(len(measured), _BINS + 1)
    histograms.scatter_add_(1, below, 1 - upper_share).scatter_add_(1, below + 1, upper_share)

    # The narrow priors are hard to tell apart, so they stay near this start, which favours zero.
    shares = measured.new_full((len(measured), len(variances)), 0.01)
    shares[:, 0] = 1
    for _ in range(_EM_STEPS):
        shares = shares * ((histograms / (shares @ densities.T)) @ densities) / measured.shape[1]
        shares = shares.clamp_min(1e-12)
    kept = (shares * _PRIOR_VARIANCES / variances) @ densities.T / (shares @ densities.T)
    return measured * kept.gather(1, below).lerp(kept.gather(1, below + 1), upper_share)


def fit_centroid_head(
    population: Population, columns: Tensor, totals: Tensors
) -> Steps[LinearHead]:
    """Fit the centroid head on these inputs, from their `ColumnSums` by fold."""
    by_fold = (Centroids.of(totals, fold).head() for fold in range(_FOLDS))
    heads = fold_heads([(weight[None], bias[None]) for weight, bias in by_fold])
    held_out = HeldOutHead(columns, "centroids", penalties=torch.zeros(1), by_fold=heads)
    whole = Centroids.of(totals).head()
    unchanged = describe_map(FeatureMap())
    return (yield from tuned_head(population, unchanged, held_out, _SCALES, lambda _: whole))
