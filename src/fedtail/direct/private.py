"""`direct` under `--epsilon`: a discriminant from class sums and one second-moment matrix.

Features φ are at most 1 long, and a unit's rows share a weight of 1. A unit then moves the counts
n_c, the sums Σ φ and the moments Σ φφᵀ by a length of at most 1 each. The matrix is sent as its
upper triangle, with the entries off the diagonal times √2, which keeps that length.

With noise of deviation s on the sums, a mean μ_c is off by v = (s/n_c)² in each direction. Then

    score = (φ − μ)ᵀΣ⁻¹(μ_c − μ) − ½·(μ_c − μ)ᵀΣ⁻¹(μ_c − μ) + v·(½·tr Σ⁻¹ − z·√(½·tr Σ⁻²)).

The last term gives back what the noise adds to a mean's length, or a rare class would never be
predicted. It holds back z deviations of that amount, or a class that is all noise would often win
every row. Σ is the within-class covariance, with its eigenvalues raised to the noise's level.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fedtail.direct.eigenvectors import eigendecomposition
from fedtail.direct.learner import Direct
from fedtail.errors import RefusalError
from fedtail.models.classifier import HEAD_BIAS, HEAD_WEIGHT
from fedtail.models.fixed.unit_map import ClippedUnitMap, UnitMap
from fedtail.privacy.accounting import unit_weights
from fedtail.sums.arguments import in_precision
from fedtail.sums.federation import Federation
from fedtail.sums.learner import Model
from fedtail.sums.noise import COUNT_SHARE
from fedtail.sums.schema import Schema
from fedtail.sums.site import Site
from fedtail.sums.statistic import Entry, Item, Layout, Statistic, Tensors

SUMS, MOMENTS = "class_sums", "moments"
_CHUNK_ROWS = 4096
#: Without noise to speak of, Σ is still raised by this share of a unit variance.
_LEAST_FLOOR = 1e-4


@dataclass(frozen=True)
class Estimator:
    """The choices of the fit. `benchmarks/privacy` tries others."""

    sum_share: float = 0.8
    #: The least eigenvalue of Σ, as a multiple of the largest that noise alone would give.
    floor: float = 1.0
    #: z. With None, the noise is left in the bias.
    caution: float | None = 1.0
    #: A class counts as at least this many deviations of its count's noise.
    least_count: float = 3.0

    @property
    def shares(self) -> dict[str, float]:
        return {SUMS: self.sum_share, MOMENTS: 1 - COUNT_SHARE - self.sum_share}

    def solve(self, counts: Tensor, totals: Mapping[str, Tensor], noise: float) -> Tensors:
        """Return the head. `noise` is the deviation in a total that has the whole budget."""
        sums = totals[SUMS]
        width = sums.shape[1]
        counts = counts.double().clamp_min(
            max(1.0, self.least_count * noise / math.sqrt(COUNT_SHARE))
        )
        samples = counts.sum()
        errors = noise**2 / self.shares[SUMS] / counts.square()
        means = _no_longer_than(sums / counts[:, None], (1 + width * errors).sqrt())

        between = means.T @ (counts[:, None] * means) - (counts @ errors) * torch.eye(width)
        values, vectors = eigendecomposition((_square(totals[MOMENTS], width) - between) / samples)
        by_noise = noise * math.sqrt(2 * width / self.shares[MOMENTS]) / float(samples)
        values = values.clamp_min(self.floor * by_noise + _LEAST_FLOOR / width)

        centre = sums.sum(dim=0) / samples
        weight = (means - centre) @ (vectors / values) @ vectors.T
        bias = -(weight * (means + centre)).sum(dim=1) / 2
        if self.caution is not None:
            added, deviation = (0.5 / values).sum(), (0.5 / values.square()).sum().sqrt()
            bias += errors * (added - self.caution * deviation)
        return {HEAD_WEIGHT: weight, HEAD_BIAS: bias}


@dataclass(frozen=True)
class BoundedSums(Statistic):
    """Class sums and second moments of features that are at most 1 long."""

    #: Privacy ledgers store this name.
    name = "query"
    items = (
        Item(
            SUMS,
            "each class's summed features, once and with noise",
            "a number for each class and feature",
            budget_share=Estimator().shares[SUMS],
        ),
        Item(
            MOMENTS,
            "one second-moment matrix of its features, once and with noise",
            "a number for each pair of features",
            budget_share=Estimator().shares[MOMENTS],
        ),
    )

    classes: int
    width: int
    is_table: bool

    @classmethod
    def of(cls, schema: Schema) -> "BoundedSums":
        """Return the only one that suits a schema."""
        form = schema.inputs
        return cls(len(schema.target), math.prod(form.shape), form.kind == "table")

    def layout(self) -> Layout:
        triangle = self.width * (self.width + 1) // 2
        return {SUMS: Entry((self.classes, self.width)), MOMENTS: Entry((triangle,))}

    def compute(self, site: Site) -> Tensors:
        if self != self.of(site.schema):
            raise RefusalError("the sums that are asked for do not have the schema's shape")
        feature_map = ClippedUnitMap() if self.is_table else UnitMap()
        training = site.rows()
        labels = training.labels.cpu()
        groups = None if training.groups is None else training.groups.cpu().numpy()
        weights = torch.from_numpy(unit_weights(groups, len(labels)))
        totals: Tensors = {}
        # A site with no rows answers as any other does, with zeros.
        for rows in torch.arange(len(labels)).split(_CHUNK_ROWS):
            features = feature_map(training.inputs(rows).cpu().double()).nan_to_num(0.0)
            sums = bounded_sums(features, labels[rows], weights[rows], self.classes)
            totals = {key: totals.get(key, 0) + tensor for key, tensor in sums.items()}
        return totals


class PrivateDirect(Direct):
    """Fit a discriminant from one exchange of sums with noise."""

    #: The share of the budget for the sums by class, whose noise decides which classes it learns.
    class_sum_share: ClassVar[float] = Estimator().sum_share

    def supports_multi_label(self) -> bool:
        return False

    def statistics(self, schema: Schema) -> Sequence[type[Statistic]]:
        return [BoundedSums]

    def fit(self, federation: Federation, schema: Schema) -> Model:
        (totals,) = federation.sum(BoundedSums.of(schema))
        head = Estimator().solve(schema.counts, totals, schema.noise)
        tensors = in_precision({**self.network(schema).state_dict(), **head}, schema.dtype)
        return Model(schema, tensors, schema.target.balanced_mix)


def bounded_sums(features: Tensor, labels: Tensor, weights: Tensor, classes: int) -> Tensors:
    """Return some rows' class sums and second moments, in the form that they are released in."""
    width = features.shape[1]
    weighted = weights[:, None] * features
    sums = features.new_zeros(classes, width).index_add_(0, labels, weighted)
    rows, columns, scales = _triangle(width)
    return {SUMS: sums, MOMENTS: (weighted.T @ features)[rows, columns] * scales}


def _square(triangle: Tensor, width: int) -> Tensor:
    rows, columns, scales = _triangle(width)
    matrix = triangle.new_empty(width, width)
    matrix[rows, columns] = matrix[columns, rows] = triangle / scales
    return matrix


def _triangle(width: int) -> tuple[Tensor, Tensor, Tensor]:
    rows, columns = torch.triu_indices(width, width)
    return rows, columns, (1 + (rows != columns).double()).sqrt()


def _no_longer_than(rows: Tensor, lengths: Tensor) -> Tensor:
    """Shorten means that are longer than any can be, as those of an underrated count are."""
    excess = (rows.square().sum(dim=1).sqrt() / lengths).clamp_min(1)
    return rows / excess[:, None]
