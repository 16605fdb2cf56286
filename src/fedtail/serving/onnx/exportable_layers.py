"""Stand-ins for layers that torch cannot write as ONNX."""

import math
from typing import Any

import torch
from torch import Tensor, nn

_POOLS = {nn.AdaptiveMaxPool1d: 1, nn.AdaptiveMaxPool2d: 2, nn.AdaptiveMaxPool3d: 3}


class _WindowMaxima(nn.Module):
    """Adaptive max pooling, as the maximum of each window along one axis after another."""

    def __init__(self, sizes: tuple[int | None, ...]) -> None:
        super().__init__()
        self._sizes = sizes

    def forward(self, values: Tensor) -> Tensor:
        for axis, size in enumerate(self._sizes, start=-len(self._sizes)):
            length = values.shape[axis]
            windows = size or length
            maxima = []
            for index in range(windows):
                start, stop = index * length // windows, math.ceil((index + 1) * length / windows)
                maxima.append(values.narrow(axis, start, stop - start).amax(axis, keepdim=True))
            values = torch.cat(maxima, axis)
        return values


def replace_adaptive_max_pools(model: nn.Module) -> None:
    """Put a layer that gives the same values in the place of each adaptive max pool."""
    for parent in list(model.modules()):
        layers: dict[str, Any] = dict(parent.named_children())
        for name, layer in layers.items():
            if type(layer) in _POOLS and not layer.return_indices:
                size = layer.output_size
                sizes = (size,) * _POOLS[type(layer)] if isinstance(size, int) else tuple(size)
                setattr(parent, name, _WindowMaxima(sizes))
