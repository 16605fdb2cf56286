"""Fixed features of images, after Coates, Ng and Lee's single-layer networks (2011)."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from fedtail.models.fixed.feature_map import FeatureMap, in_pieces

#: A side of twice this length or more is averaged down, by a whole factor.
SIDE = 32
#: Responses are averaged over this many cells along each side.
CELLS = 3
#: The side of a patch in pixels. Small images get smaller patches.
PATCH = 5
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
        pooled = torch.cat(rectified(responses, self.cells.matmul, _THRESHOLD), dim=1)
        return root(pooled.flatten(1))


class MirroredPatchMap(PatchMap):
    """Return the summed features of an image and its mirror."""

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs) + super().forward(inputs.flip(-1))


def rectified(
    responses: Tensor, average: Callable[[Tensor], Tensor], threshold: float
) -> tuple[Tensor, Tensor]:
    """Return the average of ReLU(h − threshold) for the responses h, and the same for −h."""
    # max(h, t) − t is ReLU(h − t), and leaves the subtraction until after the averaging.
    above = average(responses.clamp_min(threshold)) - threshold
    below = -average(responses.clamp_max(-threshold)) - threshold
    return above, below


def root(pooled: Tensor) -> Tensor:
    """Return the square root of averaged responses, with a floor that limits its slope at zero."""
    return torch.sqrt(pooled.clamp_min(0) + 1e-3)


def patches(images: Tensor, patch: int = PATCH) -> Tensor:
    """Return every patch at unit contrast, as (image, position, value)."""
    factors = [max(1, side // SIDE) for side in images.shape[2:]]
    if max(factors) > 1:
        images = F.avg_pool2d(images, factors)
    height, width = (_patch_side(side, patch) for side in images.shape[2:])
    values = F.unfold(images, (height, width))
    brightness = values.mean(dim=1, keepdim=True)
    variance = (values - brightness).square().mean(dim=1, keepdim=True)
    return (values * torch.rsqrt(variance + _CONTRAST_FLOOR)).transpose(1, 2)


def cell_weights(height: int, width: int) -> Tensor:
    """Return each overlapping cell's averaging weights over the patches of such an image."""
    down, across = patch_positions(height), patch_positions(width)
    return torch.kron(windows(down, CELLS), windows(across, CELLS))


def patch_size(shape: tuple[int, ...], patch: int = PATCH) -> int:
    """Return the number of values in a patch of images of this shape, which has channels first."""
    channels, height, width = shape
    return channels * _patch_side(height, patch) * _patch_side(width, patch)


def patch_positions(side: int, patch: int = PATCH) -> int:
    """Return the number of patches along a side of an image that has so many pixels."""
    side //= max(1, side // SIDE)
    return side - _patch_side(side, patch) + 1


def _patch_side(side: int, patch: int) -> int:
    return min(patch, side // 4 + 1)


def windows(positions: int, cells: int) -> Tensor:
    """Return the averaging weights of overlapping cells along one side, as (cell, position)."""
    cells = min(cells, positions)
    places = (torch.arange(positions) + 0.5) / positions * cells
    centres = torch.arange(cells) + 0.5
    weights = (1 - (places - centres[:, None]).abs()).clamp_min(0)
    return weights / weights.sum(dim=1, keepdim=True)
