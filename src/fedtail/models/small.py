"""Backbones that train quickly on a CPU."""

import math
from collections.abc import Sequence
from itertools import pairwise

from torch import nn

Shape = tuple[int, ...]

#: Kernel and stride of each convolution of `cnn`.
_CONVOLUTIONS = ((4, 2), (3, 2), (3, 1), (3, 2))
_MAP = 4


def mlp(shape: Shape, widths: Sequence[int]) -> tuple[nn.Module, int]:
    """Flatten, then a linear layer and ReLU for each width. With no widths this is `linear`."""
    sizes = [math.prod(shape), *widths]
    layers: list[nn.Module] = [nn.Flatten()]
    for before, after in pairwise(sizes):
        layers += [nn.Linear(before, after), nn.ReLU()]
    return nn.Sequential(*layers), sizes[-1]


def cnn(shape: Shape, widths: Sequence[int]) -> tuple[nn.Module, int]:
    """Four convolutions with BatchNorm, a map of at most 4×4, and one hidden layer."""
    channels, *size = shape
    layers: list[nn.Module] = []
    for width, (kernel, stride) in zip(widths[:-1], _CONVOLUTIONS, strict=True):
        convolution = nn.Conv2d(channels, width, kernel, stride, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
        channels, size = width, [(side + 2 - kernel) // stride + 1 for side in size]
    if max(size) > _MAP:
        size = [min(side, _MAP) for side in size]
        layers.append(nn.AdaptiveAvgPool2d((size[0], size[1])))
    hidden = nn.Linear(channels * math.prod(size), widths[-1])
    return nn.Sequential(*layers, nn.Flatten(), hidden, nn.ReLU()), widths[-1]
