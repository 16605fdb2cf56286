"""The heads that built-in parts train in place of the linear one."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class CosineHead(nn.Module):
    """Logits s·cos(h, w_c), with no bias."""

    def __init__(self, features: int, classes: int, scale: float) -> None:
        super().__init__()
        self.scale = scale
        self.weight = nn.Parameter(F.normalize(torch.randn(classes, features), dim=1))

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * F.linear(F.normalize(features, dim=-1), F.normalize(self.weight, dim=1))


class FrameHead(nn.Linear):
    """FedETF's head: an affine map, a scale β, and a fixed simplex frame M of class directions.

    `frame_change` is how far a personal model's frame is from M.
    """

    def __init__(self, features: int, classes: int, scale: float) -> None:
        super().__init__(features, classes)
        self.scale = nn.Parameter(torch.tensor([scale]))
        # It gets no gradient and stays zero. As a buffer it would keep clients from being stacked.
        self.frame_change = nn.Parameter(torch.zeros(classes, classes))

    def forward(self, input: Tensor) -> Tensor:
        tensors = {"weight": self.weight, "bias": self.bias, "scale": self.scale}
        return frame_logits(input, tensors | {"frame_change": self.frame_change.detach()})


def frame_logits(features: Tensor, head: Mapping[str, Tensor]) -> Tensor:
    """Return β·Mᵀû for the tensors of a `FrameHead`. û is the affine map's unit output."""
    classes = len(head["bias"])
    unit = F.normalize(F.linear(features, head["weight"], head["bias"]), dim=-1)
    on_simplex = math.sqrt(classes / (classes - 1)) * (unit - unit.mean(dim=-1, keepdim=True))
    return head["scale"] * (on_simplex + unit @ head["frame_change"])
