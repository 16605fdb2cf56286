"""Fixed features of signals, after ROCKET (Dempster, Petitjean and Webb, 2020)."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from fedtail.models.fixed.feature_map import FeatureMap, in_pieces

KERNEL_LENGTH = 9
DILATIONS = 8
#: A signal of twice this length or more is averaged down, by a whole factor.
_LENGTH = 1024
_THRESHOLDS = (0.0, 0.7, 1.8)
KERNEL_FEATURES = 2 + len(_THRESHOLDS)


class KernelMap(FeatureMap):
    """Return each kernel's largest and least response, and √(share above each of three thresholds).

    `kernels` is (dilation, kernel, channel, tap).
    """

    kernels: Tensor

    @staticmethod
    def unfitted() -> dict[str, Tensor]:
        return {"kernels": torch.empty(0, 0, 0, 0)}

    def responses(self, signals: Tensor) -> Iterator[Tensor]:
        """Return the responses at each dilation, as (signal, kernel, time)."""
        factor = signals.shape[2] // _LENGTH
        if factor > 1:
            signals = F.avg_pool1d(signals, factor)
        widest = max(1.0, signals.shape[2] / (2 * KERNEL_LENGTH))
        for index in range(DILATIONS):
            dilation = round(widest ** (index / (DILATIONS - 1)))
            reach = dilation * (KERNEL_LENGTH // 2)
            padded = F.pad(signals, (reach, reach), mode="replicate")
            yield F.conv1d(padded, self.kernels[index], dilation=dilation)

    def forward(self, inputs: Tensor) -> Tensor:
        return in_pieces(self._features, inputs, max(4, 8192 // inputs.shape[2]))

    def _features(self, signals: Tensor) -> Tensor:
        features = []
        for response in self.responses(signals):
            features += [response.amax(dim=2), response.amin(dim=2)]
            for threshold in _THRESHOLDS:
                # A steep ramp in place of a step, so that rounding cannot flip a flat stretch.
                above = (response - threshold).clamp(0.0, 0.1).mean(dim=2) * 10
                features.append(torch.sqrt(above + 1e-3))
        return torch.cat(features, dim=1)
