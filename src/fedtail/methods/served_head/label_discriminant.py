"""`calibrate` for several labels: each label's cases against the rows that are known to lack it.

With their means μ₊ and μ₋, and the shrunk covariance Σ of those rows, w = k·Σ⁻¹(μ₊ − μ₋), and the
logit is zero halfway between the means. Σ still holds the spread between the sides, which the
factor k = 1/(1 − π₊π₋·(μ₊ − μ₋)ᵀΣ⁻¹(μ₊ − μ₋)) takes out. One blend and one scale serve all labels.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from fedtail.data.targets import NO, YES
from fedtail.direct.labels.recorded_labels import records_every_group
from fedtail.methods.views import Tensors

#: At least this share of a direction's variance is taken to lie within the sides.
_LEAST_WITHIN = 0.02


def shrunk(covariance: Tensor, squares: Tensor, shrinkage: float) -> Tensor:
    """Return a covariance pulled toward a sphere. `squares` are the features' mean squares."""
    # The floor covers features with no variance, where what is left of S is rounding error.
    floor = 1e-5 * squares.mean() + 1e-12
    sphere = (shrinkage * covariance.diagonal().mean()).clamp_min(floor)
    return (1 - shrinkage) * covariance + sphere * torch.eye(
        len(covariance), dtype=covariance.dtype
    )


def label_sums(features: Tensor, marks: Tensor) -> Tensors:
    """Return the sums of the features and a constant 1 by side and label, and their moments."""
    extended = F.pad(features, (0, 1), value=1)
    sides = torch.stack([marks == NO, marks == YES]).to(features)
    return {"sums": sides.mT @ extended, "moments": extended.T @ extended}


def group_moments(features: Tensor, marks: Tensor, groups: Tensor) -> Tensors:
    """Return the moments of `label_sums` for each group, over the rows that record it."""
    extended = F.pad(features, (0, 1), value=1)
    by_group = (extended[records_every_group(marks, group[None])] for group in groups)
    return {"moments": torch.stack([rows.T @ rows for rows in by_group])}


def label_discriminant(sums: Tensor, moments: Tensor, shrinkage: float) -> tuple[Tensor, Tensor]:
    """Return the weights and biases, from the total of `label_sums`."""
    counts, rows = sums[..., -1].clamp_min(1), moments[-1, -1]
    means = sums[..., :-1] / counts[..., None]
    products, centre = moments[:-1, :-1] / rows, moments[-1, :-1] / rows
    spread = products - torch.outer(centre, centre)
    covariance = shrunk(spread, products.diagonal(), shrinkage)
    directions = torch.linalg.solve(covariance, (means[1] - means[0]).T).T
    lengths = (directions * (means[1] - means[0])).sum(dim=1)
    between = counts.prod(dim=0) / (counts.sum(dim=0) * rows) * lengths
    bias = -(directions * means.mean(dim=0)).sum(dim=1)
    # The mean of few cases is too long on average, by this much divided by their number.
    noise = torch.linalg.solve(covariance, spread).trace()
    bias += noise * (1 / counts[1] - 1 / counts[0]) / 2
    factors = 1 / (1 - between).clamp_min(_LEAST_WITHIN)
    return factors[:, None] * directions, factors * bias
