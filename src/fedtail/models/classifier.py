"""The backbone-and-head form that every method works with."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

Tensors = dict[str, Tensor]

HEAD_WEIGHT, HEAD_BIAS = "head.weight", "head.bias"
#: What the names of parameters start with if only training uses them.
EXTRAS = "extras."
#: The name of the module that only the served model has.
COMPANION = "companion"


def channels_first(inputs: Tensor) -> Tensor:
    """Return a copy in the usual layout, for networks that fedtail did not write.

    `contiguous` would leave a grey image's strides, which convolutions read as channels-last.
    """
    return inputs.clone(memory_format=torch.contiguous_format)


class Classifier(nn.Module):
    """Maps inputs to (features, logits).

    `extras` holds parameters that only training uses. Only a served model has a `companion`, which
    has the last word on the logits.
    """

    def __init__(self, backbone: nn.Module, head: nn.Module, features: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.features = features
        self.extras = nn.ParameterDict()
        self.companion: nn.Module | None = None

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        features = self.backbone(inputs)
        logits = self.head(features)
        if self.companion is not None:
            logits = self.companion(inputs, logits)
        return features, logits

    def placed(self, device: torch.device, dtype: torch.dtype) -> "Classifier":
        """Move to a device, with image convolutions in the faster channels-last layout."""
        self.to(device=device, dtype=dtype)
        if getattr(self.backbone, "channels_last", True):
            for layer in self.modules():
                if isinstance(layer, nn.Conv2d):
                    layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return self

    def resize_buffers(self, tensors: Mapping[str, Tensor]) -> None:
        """Give each buffer the shape of the tensor with its name, so that those can be loaded."""
        for name, buffer in list(self.named_buffers()):
            if name in tensors and tensors[name].shape != buffer.shape:
                owner, _, attribute = name.rpartition(".")
                setattr(self.get_submodule(owner), attribute, buffer.new_empty(tensors[name].shape))
