"""Directions that are spread evenly, one for each class."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F


def frame(start: Tensor) -> Tensor:
    """Return a unit column for each class, far from the others, from a random (d, C) matrix."""
    features, classes = start.shape
    if features >= classes:
        basis: Tensor = torch.linalg.qr(start).Q
        return math.sqrt(classes / (classes - 1)) * (basis - basis.mean(dim=1, keepdim=True))
    return spread_out(start, torch.ones_like(start, dtype=torch.bool))


def spread_out(start: Tensor, is_free: Tensor) -> Tensor:
    """Return unit columns that have repelled each other. Entries that are not free are zero."""
    columns = F.normalize(start * is_free, dim=0)
    for step in range(500):
        # Move each column away from its nearest neighbours, in ever smaller steps.
        nearness = (20 * columns.T @ columns).fill_diagonal_(-torch.inf).softmax(dim=0)
        moved = columns - 0.5 / (1 + step / 50) * columns @ nearness
        columns = F.normalize(moved * is_free, dim=0)
    return columns
