"""`compact`: a network for small images that learns much in few steps on a CPU.

A fixed first layer rewrites each 2×2 patch as means and differences across space and colour, which
whitens the input without reading any data. Four 3×3 convolutions follow, with the `model.widths`
32, 64, 96 and 96. Each starts as the identity on its inputs, and the first two are pooled.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedtail.errors import FedtailError

#: The stem and two poolings each halve a side.
_LEAST_SIDE = 8
_POOLED_LAYERS = 2


def _cosine_basis(size: int) -> Tensor:
    """Return orthonormal rows: the mean, and then ever finer differences."""
    places = torch.arange(size) + 0.5
    waves = torch.cos(torch.outer(torch.arange(size), places) * torch.pi / size)
    return nn.functional.normalize(waves, dim=1)


class _Stem(nn.Module):
    """Rewrites each 2×2 patch as means and differences, across space and colour.

    Neighbouring pixels and colours are nearly equal, which slows gradient descent. Their
    differences are nearly uncorrelated, so scaling each one whitens the input without a look at
    anyone's data.
    """

    filters: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        spatial = torch.kron(_cosine_basis(2), _cosine_basis(2))
        filters = torch.kron(_cosine_basis(channels), spatial).reshape(-1, channels, 2, 2)
        # With both signs, the ReLU that follows loses nothing.
        self.register_buffer("filters", torch.cat([filters, -filters]), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return nn.functional.conv2d(images, self.filters, stride=2)


def _passing_on(before: int, after: int) -> nn.Conv2d:
    """Return a 3×3 convolution whose first outputs start as copies of its inputs."""
    convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
    nn.init.dirac_(convolution.weight[:before])
    return convolution


def compact(shape: tuple[int, ...], widths: Sequence[int]) -> tuple[nn.Module, int]:
    """Return a fixed stem, a convolution for each width, and global average pooling."""
    channels, height, breadth = shape
    if min(height, breadth) < _LEAST_SIDE:
        raise FedtailError(
            f"Images of {breadth}×{height} are too small for the model compact. Use --model mlp."
        )
    stem = _Stem(channels)
    before = len(stem.filters)
    layers: list[nn.Module] = [stem, nn.BatchNorm2d(before), nn.ReLU(inplace=True)]
    for depth, width in enumerate(widths):
        layers.append(_passing_on(before, width))
        if depth < _POOLED_LAYERS:
            layers.append(nn.MaxPool2d(2))
        layers += [nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
        before = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()), before
