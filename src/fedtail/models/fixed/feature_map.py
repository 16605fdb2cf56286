"""What the fixed feature maps share."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class FeatureMap(nn.Module):
    """A map from inputs to features that its buffers define. This one keeps its inputs."""

    def __init__(self, **buffers: Tensor) -> None:
        super().__init__()
        for name, tensor in (self.unfitted() | buffers).items():
            self.register_buffer(name, tensor)

    @staticmethod
    def unfitted() -> dict[str, Tensor]:
        """Return an empty tensor for each buffer, with its type and number of dimensions."""
        return {}

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.flatten(1)


def in_pieces(compute: Callable[[Tensor], Tensor], inputs: Tensor, size: int) -> Tensor:
    """Apply a function to a few samples at a time, so that its work stays in the cache."""
    if torch.compiler.is_exporting():
        return compute(inputs)
    return torch.cat([compute(piece) for piece in inputs.split(size)])
