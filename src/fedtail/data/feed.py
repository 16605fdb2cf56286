"""Samples kept on the training device or streamed from disk, and the batches cut from them."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedtail.data.dataset import Array, Column
from fedtail.data.preprocessing import Preprocessing
from fedtail.data.strong_views import STRONG_DRAWS, crop_padding, strong_view
from fedtail.data.table_encoding import Spreader, encode_table, keeps_codes, squeezed

#: Uniform draws that `augmented` uses for each image: two for the crop and one for the flip.
_CROP_FLIP_DRAWS = 3
#: The end of the range of a channel that has none, in standard deviations.
_NO_BOUND = 1e30


def augment_draws(augment: str) -> int:
    """Return how many uniform draws an augmentation takes for each image."""
    return STRONG_DRAWS if augment == "strong" else _CROP_FLIP_DRAWS


def mirrors(augment: str) -> bool:
    """Return whether an augmentation mirrors images."""
    return augment in ("flip", "crop-flip", "strong")


def storable(
    preprocessing: Preprocessing, inputs: Array, columns: Iterable[Column], dtype: torch.dtype
) -> Array:
    """Return inputs as a `Feed` keeps them. Tables are encoded once; images stay as bytes."""
    if preprocessing.kind != "table":
        return inputs
    precision = np.float64 if dtype == torch.float64 else np.float32
    return encode_table(preprocessing, inputs, columns, precision)


class SignalGuard(nn.Module):
    """Fills the gaps in standardised signals, and squeezes values beyond their channel's range."""

    lows: Tensor
    highs: Tensor

    def __init__(self, fitted: Preprocessing) -> None:
        super().__init__()
        self._has_ranges = bool(fitted.ranges)
        ends = np.tile([-_NO_BOUND, _NO_BOUND], (len(fitted.mean), 1))
        for index, known in enumerate(fitted.ranges):
            if known is not None:
                ends[index] = (np.array(known) - fitted.mean[index]) / fitted.scale[index]
        lows, highs = torch.from_numpy(ends).float().split(1, dim=1)
        self.register_buffer("lows", lows.clone(), persistent=False)
        self.register_buffer("highs", highs.clone(), persistent=False)

    def forward(self, signals: Tensor) -> Tensor:
        signals = torch.where(signals.isnan(), 0.0, signals)
        if not self._has_ranges:
            return signals
        return squeezed(signals, self.lows, self.highs, mean=0.0, scale=1.0)


class Feed:
    """Gathers, augments and scales whole batches at once."""

    def __init__(
        self,
        preprocessing: Preprocessing,
        stored: Array,
        device: torch.device,
        dtype: torch.dtype,
        augment: str = "none",
    ) -> None:
        self._kind = preprocessing.kind
        self._dtype = dtype
        self._augment = augment
        self._white = 255.0 if preprocessing.pixels else 1.0
        self._device = device
        self._spread = Spreader(preprocessing, device) if keeps_codes(preprocessing) else None
        self._guard = None
        if self._kind == "signal":
            self._guard = SignalGuard(preprocessing).to(device, dtype)
        self._stored = (
            stored if isinstance(stored, np.memmap) else torch.from_numpy(stored).to(device)
        )
        scale = 1 / torch.tensor(preprocessing.scale, dtype=torch.float64)
        shift = -torch.tensor(preprocessing.mean, dtype=torch.float64) * scale
        if self._kind == "image":
            # A value for each pixel of a row lets the arithmetic run along whole rows.
            scale = scale.repeat(stored.shape[2], 1)
            shift = shift.repeat(stored.shape[2], 1)
        else:
            scale = scale[:, None]
            shift = shift[:, None]
        self._scale = scale.to(dtype).to(device)
        self._shift = shift.to(dtype).to(device)

    def batch(self, rows: Tensor, draws: Tensor | None = None) -> Tensor:
        """Return model inputs for these rows. Images are augmented when `draws` are given."""
        if isinstance(self._stored, Tensor):
            inputs = self._stored.index_select(0, rows)
        else:
            inputs = torch.from_numpy(np.asarray(self._stored)[rows.cpu().numpy()]).to(self._device)
        if self._kind == "table":
            return inputs if self._spread is None else self._spread(inputs)
        if draws is not None and self._augment == "strong":
            pixels = inputs.permute(0, 3, 1, 2).to(self._dtype) / self._white
            inputs = (strong_view(pixels, draws) * self._white).permute(0, 2, 3, 1).contiguous()
        elif draws is not None:
            inputs = augmented(inputs, draws, self._augment)
        inputs = inputs.to(self._dtype).mul_(self._scale).add_(self._shift)
        if self._guard is not None:
            return self._guard.forward(inputs)
        # Images keep their layout in memory, which makes the batch channels-last.
        return inputs.permute(0, 3, 1, 2)


def augmented(images: Tensor, draws: Tensor, augment: str) -> Tensor:
    """Return the images cropped at random, and half of them mirrored.

    They are first padded with black by an eighth of the side (4 on CIFAR).
    """
    count, height, width, channels = images.shape
    if "crop" in augment:
        pad = crop_padding(height, width)
        padded = F.pad(images, (0, 0, pad, pad, pad, pad))
        # Every run of `width` pixels is a row of this view, so a crop is a choice of rows.
        line = width + 2 * pad
        runs = padded.view(-1).unfold(0, width * channels, channels)
        top, left = (draws[:, :2] * (2 * pad + 1)).long().clamp_(max=2 * pad).unbind(1)
        first = (torch.arange(count, device=images.device) * (height + 2 * pad) + top) * line + left
        starts = first[:, None] + torch.arange(height, device=images.device) * line
        images = runs[starts.view(-1)].view(images.shape)
    if "flip" in augment:
        # Listing the mirrored images would make the host wait for a GPU. So all are mirrored,
        # and each is then taken from one half or the other.
        both = torch.cat([images, images.flip(2)])
        chosen = torch.arange(count, device=images.device) + count * (draws[:, 2] < 0.5)
        images = both.index_select(0, chosen)
    return images
