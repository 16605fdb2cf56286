"""A table's ridge head, on random units whose metric M is learned.

The features are ReLU(gᵀMx/s + 0.7·c), with g and c standard normal, and 3·Mx/s, where s is the
class-balanced root mean square of ‖Mx‖. After a fit, sites sum JᵀJ, J being the Jacobian of the
scores in x. There are three fits. M is first the identity, then the root of that matrix's diagonal,
and then the root of the mean of the matrix and its diagonal.

M is learned from every row, so it flatters the held-out loss: on a small, wide table, by more than
it gains. Each fit's loss is therefore charged for M's freedom, as in Akaike's criterion, and the
least is kept.

This is the recursive feature machine of Radhakrishnan et al. (2024), with random units in place of
a kernel, since a kernel needs rows as anchors.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtail.direct import items
from fedtail.direct.eigenvectors import eigendecomposition
from fedtail.direct.feature_moments import MapSpec, describe_map, sampled_features
from fedtail.direct.features.quantile_bins import Bins
from fedtail.direct.held_out_loss import balanced_worth
from fedtail.direct.linear_heads import RIDGE, LinearHead, fit_linear
from fedtail.direct.row_samples import Population, Sample
from fedtail.models.fixed.row_map import RowMap
from fedtail.sums.site import Site
from fedtail.sums.statistic import Entry, Layout, Statistic, Tensors
from fedtail.sums.steps import Steps, ask

#: About this many rows give s and JᵀJ.
METRIC_ROWS = 6_000
#: What each form of M is charged for a column, in units of one row's loss.
_CHARGES = {"identity": 0.0, "diagonal": 0.5, "full": 2.0}
#: With more classes, J is taken of this many random mixtures of the scores.
_JACOBIAN_SCORES = 12


def smooth_encoding(bins: Bins, numeric: Tensor, narrowing: Tensors) -> RowMap:
    """Return the map to x alone: the mean of a number's rank and its z-score, or else 0 or 1."""
    ranks = bins.shares.cumsum(dim=1) - bins.shares / 2 - 0.5
    deviations = (bins.shares * ranks.square()).sum(dim=1, keepdim=True).sqrt()
    levels = ranks / deviations.clamp_min(0.1) / 2
    levels[~numeric] = 1
    levels[~numeric, 0] = 0
    nothing = levels.new_empty(len(levels), 0)
    slopes = numeric.double() / 2
    return RowMap(
        edges=bins.edges,
        levels=levels,
        slopes=slopes,
        directions=nothing,
        linear=nothing,
        **narrowing,
    )


def centre_encoding(population: Population, encoding: RowMap, inputs: int) -> Steps[RowMap]:
    """Shift x so that its class-balanced mean is zero. A row has so many inputs."""
    columns = len(encoding.levels)
    mean, _ = yield from _spread(
        population, encoding, range(inputs + columns, inputs + 2 * columns)
    )
    return _changed(encoding, levels=encoding.levels - mean[:, None])


def fit_units(
    population: Population,
    encoding: RowMap,
    inputs: int,
    units: int,
    budget: int,
    generator: torch.Generator,
) -> Steps[tuple[RowMap, LinearHead]]:
    """Return the feature map and ridge head that score best on held-out rows of so many inputs."""
    columns = len(encoding.levels)
    gaussians = _normal(generator, columns, units)
    offsets = 0.7 * _normal(generator, units)
    identity = torch.eye(columns, dtype=torch.float64)
    linear_span = range(inputs + 2 * columns, inputs + 3 * columns)
    linear_and_units = torch.arange(linear_span.start, linear_span.stop + units)

    metric = torch.ones(columns, dtype=torch.float64)
    fits: list[tuple[float, RowMap, LinearHead]] = []
    for form in _CHARGES:
        if fits:
            _, row_map, head = fits[-1]
            metric = yield from _next_metric(population, row_map, head, form == "full", generator)
        directions, linear = _times(metric, gaussians), _times(metric, identity)
        unscaled = _changed(encoding, linear=linear)
        _, squares = yield from _spread(population, unscaled, linear_span)
        size = squares.sum().sqrt().clamp_min(1e-3)
        row_map = _changed(
            encoding, directions=directions / size, offsets=offsets, linear=3 * linear / size
        )
        head = yield from fit_linear(
            RIDGE,
            population,
            describe_map(row_map),
            linear_and_units,
            standardise=False,
            budget=budget,
        )
        charged = head.loss * balanced_worth(population) + _CHARGES[form] * columns
        fits.append((charged, row_map, head))
    _, row_map, head = min(fits, key=lambda fit: fit[0])
    return row_map, head


def _next_metric(
    population: Population,
    row_map: RowMap,
    head: LinearHead,
    full: bool,
    generator: torch.Generator,
) -> Steps[Tensor]:
    """Return M, or only its diagonal if it is not to be `full`."""
    weight = head.weight
    if len(weight) > _JACOBIAN_SCORES:
        weight = _normal(generator, _JACOBIAN_SCORES, len(weight)) @ weight
    sample = population.sample(METRIC_ROWS)
    totals = yield from ask(GradientProducts(sample, describe_map(row_map), weight, full))
    products = totals["gradient_products"]
    diagonal = products.diagonal() if full else products
    scale = diagonal.mean().clamp_min(1e-30)
    if not full:
        return (products / scale).sqrt()
    values, vectors = eigendecomposition((products + diagonal.diag()) / (2 * scale))
    metric: Tensor = (vectors * values.clamp_min(0).sqrt()) @ vectors.T
    return metric


@dataclass(frozen=True)
class GradientProducts(Statistic):
    """The class-balanced sum of JᵀJ, or only its diagonal if it is not to be `full`."""

    name = "gradients"
    items = (items.GRADIENT_PRODUCTS,)

    sample: Sample
    feature_map: MapSpec
    #: The scores' weights on the linear features and then the units.
    weight: Tensor
    full: bool

    def layout(self) -> Layout:
        columns = len(self.feature_map.buffers["directions"])
        return {"gradient_products": Entry((columns, columns) if self.full else (columns,))}

    def compute(self, site: Site) -> Tensors:
        directions, weight = self.feature_map.buffers["directions"], self.weight
        columns, units = directions.shape
        through_linear = weight[:, :columns] @ self.feature_map.buffers["linear"].T
        products = weight.new_zeros(self.layout()["gradient_products"].shape, dtype=torch.float64)
        for rows, features in sampled_features(site, self.sample, self.feature_map):
            # A steep ramp stands for the ReLU's step, so that rounding cannot switch a unit.
            active = (100 * features[:, -units:]).clamp_max(1)
            roots = self.sample.balance[rows.labels, None].sqrt()
            for score in range(len(weight)):
                gradients = (active * weight[score, columns:]) @ directions.T + through_linear[
                    score
                ]
                gradients = (roots * gradients).double()
                products += gradients.T @ gradients if self.full else gradients.square().sum(dim=0)
        return {"gradient_products": products}


def _spread(population: Population, row_map: RowMap, span: range) -> Steps[tuple[Tensor, Tensor]]:
    """Return the class-balanced means of some features and of their squares."""
    sample = population.sample(METRIC_ROWS)
    totals = yield from ask(Spread(sample, describe_map(row_map), span.start, span.stop))
    weight, sums, squares = totals["spread"]
    return sums / weight.clamp_min(1e-30), squares / weight.clamp_min(1e-30)


@dataclass(frozen=True)
class Spread(Statistic):
    """The class-balanced sums of 1, of the features from `start` to `stop`, and of squares."""

    name = "spread"
    items = (items.SPREAD,)

    sample: Sample
    feature_map: MapSpec
    start: int
    stop: int

    def layout(self) -> Layout:
        return {"spread": Entry((3, self.stop - self.start))}

    def compute(self, site: Site) -> Tensors:
        balance = self.sample.balance.double()
        powers = balance.new_zeros(3, self.stop - self.start)
        for rows, features in sampled_features(site, self.sample, self.feature_map):
            chosen = features[:, self.start : self.stop].double()
            for power in range(3):
                powers[power] += balance[rows.labels] @ chosen**power
        return {"spread": powers}


def _changed(row_map: RowMap, **buffers: Tensor) -> RowMap:
    return RowMap(**(row_map.state_dict() | buffers))


def _times(metric: Tensor, matrix: Tensor) -> Tensor:
    return metric[:, None] * matrix if metric.ndim == 1 else metric @ matrix


def _normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float64)
