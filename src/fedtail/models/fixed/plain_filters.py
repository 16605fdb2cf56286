"""Image features that need neither a download nor a look at the data."""

import hashlib

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedtail.models.fixed.patch_map import SIDE, PatchMap, cell_weights, patch_size

_FILTERS = 64
#: Neighbouring pixels of a photograph, and its colours, are correlated by about this much.
_NEIGHBOURS, _COLOURS = 0.9, 0.9
#: The ridge of the whitening, as a share of the mean eigenvalue.
_RIDGE = 0.02
#: About the mean and the deviation of a photograph's values.
_MEAN, _DEVIATION = 0.45, 0.25


class PlainFilters(nn.Module):
    """Maps images with values from 0 to 1 to a `PatchMap`'s features, under random filters.

    The filters are whitened for the covariance that photographs usually have. They come from a
    hash, so that they are the same everywhere and in every release.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        size = patch_size((channels, SIDE, SIDE))
        values, vectors = torch.linalg.eigh(_usual_covariance(channels, size // channels))
        whitening = (vectors * torch.rsqrt(values + _RIDGE * values.mean())) @ vectors.T
        drawn = hashlib.shake_256(b"plain filters").digest(size * _FILTERS)
        directions = torch.from_numpy(np.frombuffer(drawn, np.uint8) - 127.5).view(size, _FILTERS)
        filters = whitening @ F.normalize(directions, dim=0)
        self.patch_map = PatchMap(
            filters=filters.float(), offsets=torch.zeros(_FILTERS), cells=cell_weights(SIDE, SIDE)
        )
        self.width = 2 * _FILTERS * len(self.patch_map.cells)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != (SIDE, SIDE):
            # Doubling the side first lets every pixel of a larger image count.
            images = F.avg_pool2d(F.interpolate(images, 2 * SIDE, mode="bilinear"), 2)
        features: Tensor = self.patch_map((images - _MEAN) / _DEVIATION)
        return features


def _usual_covariance(channels: int, pixels: int) -> Tensor:
    """Return the covariance of a square patch's values, channel by channel."""
    places = torch.arange(round(pixels**0.5), dtype=torch.float64)
    along = _NEIGHBOURS ** (places[:, None] - places).abs()
    colours = _COLOURS + (1 - _COLOURS) * torch.eye(channels, dtype=torch.float64)
    return 3 * torch.kron(colours, torch.kron(along, along))
