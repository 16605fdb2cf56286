"""Narrowing wide blocks of features, so that they can join a table's units and trees.

Each block gives its leading principal components. No label shapes them, so held-out scores stay so.
"""

import torch
from torch import Tensor

from fedtail.direct.feature_moments import decompose, describe_map, sum_moments
from fedtail.direct.row_samples import Population
from fedtail.models.fixed.feature_map import FeatureMap
from fedtail.models.fixed.joined_map import COMPONENTS
from fedtail.sums.schema import Schema
from fedtail.sums.statistic import Tensors
from fedtail.sums.steps import Steps

#: About this many rows give the components.
_ROWS = 10_000


def fit_narrowing(population: Population, schema: Schema) -> Steps[tuple[Tensors, Tensor]]:
    """Return the arguments of `narrowed`, and whether each of its columns is a number."""
    form = schema.inputs
    start, stop = form.blocks[0][0], form.blocks[-1][1]
    sample, unchanged = population.sample(_ROWS), describe_map(FeatureMap())
    weights = 1 / (population.rates(_ROWS) * population.counts.sqrt())
    projections, centres = [], []
    for first, last in form.blocks:
        moments = yield from sum_moments(sample, unchanged, range(first, last), weights, folds=1)
        spectrum = decompose(moments.without(None), within=False, standardise=False)
        values, directions = spectrum.values[-COMPONENTS:], spectrum.basis[:, -COMPONENTS:]
        # An eigenvector's sign is arbitrary, so rounding could otherwise flip it.
        signs = (torch.arange(last - first).double().sin() @ directions).sign()
        projections.append(
            directions * signs * (values > 1e-6 * values[-1]) / (values + 1e-12).sqrt()
        )
        centres.append(spectrum.centre)
    projection = torch.block_diag(*projections)
    kept = torch.tensor([*range(start), *range(stop, form.shape[0])], dtype=torch.int64)
    narrowing = {
        "kept": kept,
        "wide": torch.arange(start, stop),
        "projection": projection,
        "shift": -torch.cat(centres) @ projection,
    }
    is_number = torch.tensor(form.numeric, dtype=torch.bool)[kept]
    return narrowing, torch.cat([is_number, torch.ones(projection.shape[1], dtype=torch.bool)])
