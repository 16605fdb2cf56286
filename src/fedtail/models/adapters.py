"""Fine-tuning a pretrained backbone through low-rank adapters (LoRA), which peft provides.

Each linear layer and convolution of weight W computes with W + s·BA, where A has `rank` rows and B
starts at zero. Only A and B are trained, sent, averaged and saved. The backbone's own weights stay
in its files, which every site and every user of the model loads and checks against their hash.

Two choices let plain SGD train the adapters. The layer that takes the pixels gets none, since its
gradient is so much larger than the others' that it would set the learning rate for all. And a
BatchNorm layer without weights standardises the features, since images of one kind share most of
their features' length. Its running means and variances are sent and averaged with the adapters.
"""

from typing import Self

from torch import Tensor, nn

from fedtail.errors import missing_extra
from fedtail.models.pretrained import Encoder

#: s is this over the square root of the rank, so that one learning rate suits every rank.
_SCALE = 8
#: Added to each feature's variance, so that a batch of a few similar images has no huge gradient.
_LEAST_VARIANCE = 1e-3
_COLOURS = 3


class AdaptedEncoder(nn.Module):
    """An encoder whose `state_dict` holds its adapters and its features' scaling, and no more."""

    channels_last = False

    def __init__(self, encoder: Encoder, features: int, rank: int) -> None:
        super().__init__()
        try:
            import peft
        except ImportError:
            raise missing_extra("--adapters", "pretrained", "peft") from None
        layers = [name for name, layer in encoder.named_modules() if _takes_an_adapter(layer)]
        options = peft.LoraConfig(r=rank, lora_alpha=_SCALE, use_rslora=True, target_modules=layers)
        peft.inject_adapter_in_model(options, encoder)
        for module in encoder.modules():
            _leave_fixed_tensors_out_of_state(module)
        self.encoder = encoder
        self.scaling = nn.BatchNorm1d(features, eps=_LEAST_VARIANCE, affine=False)

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.scaling(self.encoder(images))
        return features

    def train(self, mode: bool = True) -> Self:
        """Set the mode, except the backbone's: its BatchNorm statistics must stay as they came."""
        super().train(mode)
        self.encoder.network.eval()
        return self


def _takes_an_adapter(layer: nn.Module) -> bool:
    """Return whether a layer is linear, or a plain convolution of something other than pixels."""
    if type(layer) is nn.Conv2d:
        return layer.groups == 1 and layer.dilation == (1, 1) and layer.in_channels > _COLOURS
    return type(layer) is nn.Linear


def _leave_fixed_tensors_out_of_state(module: nn.Module) -> None:
    """Turn a module's own buffers and untrained parameters into buffers that are never saved."""
    fixed: dict[str, Tensor] = dict(module.named_buffers(recurse=False))
    for name, parameter in module.named_parameters(recurse=False):
        if not parameter.requires_grad:
            fixed[name] = parameter
    for name, tensor in fixed.items():
        delattr(module, name)
        module.register_buffer(name, tensor.detach(), persistent=False)
