"""Standardising a model's features, and narrowing wide ones to their main directions."""

import torch
from torch import Tensor

from fedtail.methods.views import Server, Tensors

#: A client's second moments, and the server's work, grow with the square of this number.
MOST_DIRECTIONS = 256


def fit_projection(server: Server, width: int) -> Tensors:
    """Return the `centre` and `basis` for `projected`, from one exchange or two.

    Wide features are narrowed to the span of C·Ω, with their correlations C and a random Ω. That
    holds most of their variance (Halko, Martinsson and Tropp, 2011).
    """
    rows, sums, squares = server.ask()["spread"]
    centre = sums / rows
    variances = (squares / rows - centre.square()).clamp_min(0)
    # What is left of a constant feature is rounding error, so it is dropped.
    varies = variances > 1e-5 * centre.square()
    scales = torch.zeros_like(centre)
    scales[varies] = (variances[varies] + 1e-2 * variances[varies].median()).rsqrt()
    if width <= MOST_DIRECTIONS:
        return {"centre": centre, "basis": scales.diag()}
    random = torch.from_numpy(server.rng.standard_normal((width, MOST_DIRECTIONS)))
    sketch = server.ask(centre=centre, sketch=scales[:, None] * random)["sketch"]
    directions = torch.linalg.qr(scales[:, None] * sketch).Q
    return {"centre": centre, "basis": scales[:, None] * directions}


def projection_sums(features: Tensor, announced: Tensors) -> Tensors:
    """Return a client's answer to either question of `fit_projection`."""
    if "sketch" not in announced:
        features = features.cpu().double()
        return {"spread": torch.stack([features.pow(power).sum(dim=0) for power in range(3)])}
    centred = features - announced["centre"]
    return {"sketch": centred.T @ (centred @ announced["sketch"])}


def projected(features: Tensor, projection: Tensors) -> Tensor:
    """Return the features' coordinates."""
    return (features - projection["centre"]) @ projection["basis"]
