"""Fixed features of images, after Coates, Ng and Lee's single-layer networks (2011)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fedtail.models.fixed.feature_map import FeatureMap, in_pieces

#: A side of twice this length or more is averaged down, by a whole factor.
SIDE = 32
#: Responses are averaged over this many cells along each side.
CELLS = 3
_PATCH = 5
_THRESHOLD = 0.7
#: Added to a patch's variance, so that the noise of a flat patch is not blown up.
_CONTRAST_FLOOR = 0.1


class PatchMap(FeatureMap):
    """Return √(mean of ReLU(±h − 0.7)) in each cell, for each filter's response h to the patches.

    `filters` has a column for each filter, and `cells` a row of weights over positions.
    """

    filters: Tensor
    offsets: Tensor
    cells: Tensor

    @staticmethod
    def unfitted() -> dict[str, Tensor]:
        return {"filters": torch.empty(0, 0), "offsets": torch.empty(0), "cells": torch.empty(0, 0)}

    def forward(self, inputs: Tensor) -> Tensor:
        return in_pieces(self._features, inputs, 4)

    def _features(self, images: Tensor) -> Tensor:
        responses = F.linear(patches(images), self.filters.T, self.offsets)
        # max(h, t) − t is ReLU(h − t), and leaves the subtraction until after the averaging.
        above = self.cells @ responses.clamp_min(_THRESHOLD) - _THRESHOLD
        below = -(self.cells @ responses.clamp_max(-_THRESHOLD)) - _THRESHOLD
        pooled = torch.cat([above, below], dim=1).flatten(1)
        return torch.sqrt(pooled.clamp_min(0) + 1e-3)


class MirroredPatchMap(PatchMap):
    """Return the summed features of an image and its mirror."""

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs) + super().forward(inputs.flip(-1))


def patches(images: Tensor) -> Tensor:
    """Return every patch at unit contrast, as (image, position, value)."""
    factors = [max(1, side // SIDE) for side in images.shape[2:]]
    if max(factors) > 1:
        images = F.avg_pool2d(images, factors)
    height, width = (_patch_side(side) for side in images.shape[2:])
    values = F.unfold(images, (height, width))
    brightness = values.mean(dim=1, keepdim=True)
    variance = (values - brightness).square().mean(dim=1, keepdim=True)
    return (values * torch.rsqrt(variance + _CONTRAST_FLOOR)).transpose(1, 2)


def cell_weights(height: int, width: int) -> Tensor:
    """Return each overlapping cell's averaging weights over the patches of such an image."""
    return torch.kron(_windows(height), _windows(width))


def patch_size(shape: tuple[int, ...]) -> int:
    """Return the number of values in a patch of images of this shape, which has channels first."""
    channels, height, width = shape
    return channels * _patch_side(height) * _patch_side(width)


def _patch_side(side: int) -> int:
    return min(_PATCH, side // 4 + 1)


def _windows(side: int) -> Tensor:
    side //= max(1, side // SIDE)
    positions = side - _patch_side(side) + 1
    cells = min(CELLS, positions)
    places = (torch.arange(positions) + 0.5) / positions * cells
    centres = torch.arange(cells) + 0.5
    weights = (1 - (places - centres[:, None]).abs()).clamp_min(0)
    return weights / weights.sum(dim=1, keepdim=True)
