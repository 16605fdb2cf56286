"""Image features that need neither a download nor a look at the data."""

import math
from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedtail.models.fixed.patch_map import SIDE, PatchMap, cell_weights

_PLACES = torch.arange(-2, 3, dtype=torch.float64)
#: The waves of brightness have these radians a pixel. Those of colour have only the first.
_FREQUENCIES = (0.9, 1.6, 2.5)
_DIRECTIONS = 8
#: Red against blue, and green against both.
_HUES = F.normalize(torch.tensor([[1, 0, -1], [1, -2, 1]], dtype=torch.float64), dim=1)
#: Neighbouring pixels of a photograph, and its colours, are correlated by about this much.
_NEIGHBOURS, _COLOURS = 0.9, 0.9
#: The ridge of the whitening, as a share of the mean eigenvalue.
_RIDGE = 0.02
#: About the mean and the deviation of a photograph's values.
_MEAN, _DEVIATION = 0.45, 0.25


class PlainFilters(nn.Module):
    """Maps images with values from 0 to 1 to a `PatchMap`'s features, under Gabor filters.

    The filters are whitened for the covariance that photographs usually have. A saved model does
    not hold them, so they must stay as they are.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        values, vectors = torch.linalg.eigh(_usual_covariance(channels))
        whitening = (vectors * torch.rsqrt(values + _RIDGE * values.mean())) @ vectors.T
        patterns = torch.stack([pattern.flatten() for pattern in _patterns(channels)], dim=1)
        filters = (whitening @ F.normalize(patterns, dim=0)).float()
        cells = cell_weights(SIDE, SIDE)
        self.patch_map = PatchMap(
            filters=filters, offsets=torch.zeros_like(filters[0]), cells=cells
        )
        self.width = 2 * filters.shape[1] * len(cells)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != (SIDE, SIDE):
            # Doubling the side first lets every pixel of a larger image count.
            images = F.avg_pool2d(F.interpolate(images, 2 * SIDE, mode="bilinear"), 2)
        features: Tensor = self.patch_map((images - _MEAN) / _DEVIATION)
        return features


def _patterns(channels: int) -> Iterator[Tensor]:
    """Yield waves of brightness, and then of colour and flat colours, as (channel, y, x)."""
    for wave in _waves(_FREQUENCIES, _DIRECTIONS):
        yield wave.expand(channels, -1, -1)
    flat = torch.ones(channels, len(_PLACES), len(_PLACES), dtype=torch.float64)
    if channels == 1:
        yield flat
        return
    for hue, wave in product(_HUES, _waves(_FREQUENCIES[:1], directions=2)):
        yield hue[:, None, None] * wave
    for step in range(_DIRECTIONS):
        angle = math.pi * step / _DIRECTIONS
        colour = math.cos(angle) * _HUES[0] + math.sin(angle) * _HUES[1] + 0.3 * (-1) ** step
        yield colour[:, None, None] * flat


def _waves(frequencies: tuple[float, ...], directions: int) -> Iterator[Tensor]:
    """Yield a bar and an edge for each frequency and direction, fading toward the patch's rim."""
    down, across = _PLACES[:, None], _PLACES
    window = torch.exp(-(down**2 + across**2) / 5)
    for frequency, step, phase in product(frequencies, range(directions), (0, math.pi / 2)):
        angle = math.pi * step / directions
        along = across * math.cos(angle) + down * math.sin(angle)
        yield window * torch.cos(frequency * along + phase)


def _usual_covariance(channels: int) -> Tensor:
    """Return the covariance of a patch's values, channel by channel."""
    along = _NEIGHBOURS ** (_PLACES[:, None] - _PLACES).abs()
    colours = _COLOURS + (1 - _COLOURS) * torch.eye(channels, dtype=torch.float64)
    return 3 * torch.kron(colours, torch.kron(along, along))
