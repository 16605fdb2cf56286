"""The precision in which frozen backbones and text encoders compute features.

In bfloat16 the matrix products are rounded, and the features are still returned in float32. That
is faster on a processor with instructions for it, and several times slower on any other.
"""

from contextlib import AbstractContextManager

import torch

from fedtail.config.schema import FeaturePrecision


def has_bfloat16(device: torch.device) -> bool:
    """Return whether a device has instructions for bfloat16, and need not emulate them."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    # Without oneDNN, PyTorch makes no use of the instructions.
    uses_onednn = device.type == "cpu" and torch.backends.mkldnn.is_available()
    return uses_onednn and torch.cpu._is_avx512_bf16_supported()


def uses_bfloat16(precision: FeaturePrecision, device: torch.device) -> bool:
    """Return whether features of this precision are computed in bfloat16 on a device."""
    if precision == "auto":
        return has_bfloat16(device)
    return precision == "bfloat16"


def settled_precision(asked: FeaturePrecision | None, device: torch.device) -> FeaturePrecision:
    """Return the precision of a run's features, which its model records and predicts with.

    It stays `auto` only where that means bfloat16. So a model that was fitted on float32 features
    gets those on every processor, and no processor emulates bfloat16 unless that was asked for.
    """
    if asked is not None and asked != "auto":
        return asked
    return "auto" if has_bfloat16(device) else "float32"


def computing_in(
    precision: FeaturePrecision, device: torch.device
) -> AbstractContextManager[object]:
    """Return the context in which an encoder's forward pass has this precision."""
    return torch.autocast(device.type, torch.bfloat16, enabled=uses_bfloat16(precision, device))
