"""How text and image features join a table's columns.

Each block of features is scaled to the summed variance of the table's own columns, kept between 8
and 64, so a wide block does not drown the columns. Methods with rounds train an `mlp` on the
result.

`direct` adds each block's 12 leading principal components to the inputs of the random units and the
trees. These can then find interactions, such as a number that matters only when a note has a
certain word. An interaction with a detail outside those components is missed. The linear heads see
every feature. The components are found without labels, so they do not bias held-out scores.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedtail.direct.feature_moments import decompose, describe_map, sum_moments
from fedtail.direct.row_samples import Population
from fedtail.models.fixed.feature_map import FeatureMap
from fedtail.models.fixed.joined_map import COMPONENTS
from fedtail.sums.statistic import Tensors
from fedtail.sums.steps import Steps, together

#: About this many rows give the components.
_ROWS = 10_000


def fit_components(population: Population, blocks: Sequence[tuple[int, int]]) -> Steps[Tensors]:
    """Return the arguments by which `narrowed` turns these blocks of inputs into components."""
    columns = [torch.arange(*block) for block in blocks]
    fitted = yield from together(*(_block_components(population, block) for block in columns))
    # The empty tensors are the result for a table without blocks.
    nothing = torch.empty(0, 0, dtype=torch.float64)
    return {
        "wide": torch.cat([torch.arange(0), *columns]),
        "projection": torch.block_diag(nothing, *(projection for projection, _ in fitted)),
        "shift": torch.cat([nothing.flatten(), *(shift for _, shift in fitted)]),
    }


def _block_components(population: Population, columns: Tensor) -> Steps[tuple[Tensor, Tensor]]:
    """Return the projection and the shift that give one block's components unit variance."""
    sample, unchanged = population.sample(_ROWS), describe_map(FeatureMap())
    weights = 1 / (population.rates(_ROWS) * population.counts.sqrt())
    moments = yield from sum_moments(sample, unchanged, columns, weights, folds=1)
    spectrum = decompose(moments.without(None), within=False, standardise=False)
    values, directions = spectrum.values[-COMPONENTS:], spectrum.basis[:, -COMPONENTS:]
    # An eigenvector's sign is arbitrary, so rounding could otherwise flip it.
    signs = (torch.arange(len(columns)).double().sin() @ directions).sign()
    projection = directions * signs * (values > 1e-6 * values[-1]) / (values + 1e-12).sqrt()
    return projection, -spectrum.centre @ projection
