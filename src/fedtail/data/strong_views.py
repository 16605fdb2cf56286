"""Strong augmentation of a whole batch of images, with no loop over them.

It has the operations of AutoAugment's CIFAR-10 policy (Cubuk et al., 2019), between a crop and flip
and a blanked square (DeVries and Taylor, 2017). That policy is a table of 25 pairs. Here each
operation has its own chance and a uniform strength, so that an image gets two on average.

The 14 operations are a rotation, two shears, two shifts, equalising, stretching the contrast,
inverting, solarising, posterising, and changes of colour, contrast, brightness and sharpness. The
crop shifts an image by up to an eighth of its side, and the square is half as wide as the image.

Nothing branches on a tensor's values, so it also runs under `torch.vmap`.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

_LEVELS = 256
_MOST_ROTATION = math.radians(30)
_MOST_SHEAR = 0.3
#: As a share of the side.
_MOST_SHIFT = 0.3
#: Colour, contrast, brightness and sharpness are multiplied by 1 ± this.
_MOST_ENHANCEMENT = 0.9
_OPERATIONS_AN_IMAGE = 2


def equalised(images: Tensor, strength: Tensor) -> Tensor:
    """Return images whose channels have flat histograms. The darkest level becomes black."""
    levels = _levels(images).flatten(2)
    empty = images.new_zeros(*levels.shape[:2], _LEVELS)
    histogram = empty.scatter_add(2, levels, torch.ones_like(levels, dtype=images.dtype))
    ranks = histogram.cumsum(dim=2).gather(2, levels)
    return stretched(ranks.reshape(images.shape), strength)


def stretched(images: Tensor, strength: Tensor) -> Tensor:
    """Return images whose channels run from black to white. A flat channel becomes black."""
    darkest = images.amin(dim=(2, 3), keepdim=True)
    brightest = images.amax(dim=(2, 3), keepdim=True)
    return (images - darkest) / (brightest - darkest).clamp_min(1e-6)


def inverted(images: Tensor, strength: Tensor) -> Tensor:
    """Return the images' negatives."""
    return 1 - images


def solarised(images: Tensor, strength: Tensor) -> Tensor:
    """Return images in which values above 1 − |strength| are inverted."""
    return torch.where(images > 1 - strength.abs(), 1 - images, images)


def posterised(images: Tensor, strength: Tensor) -> Tensor:
    """Return images that have lost up to four of their eight bits."""
    width = 2 ** (4 * strength.abs()).round()
    return (_levels(images) / width).floor() * width / (_LEVELS - 1)


def saturated(images: Tensor, strength: Tensor) -> Tensor:
    """Return images that are moved away from their grey versions, or toward them."""
    return _enhanced(images, images.mean(dim=1, keepdim=True), strength)


def contrasted(images: Tensor, strength: Tensor) -> Tensor:
    """Return images that are moved away from their mean values, or toward them."""
    return _enhanced(images, images.mean(dim=(1, 2, 3), keepdim=True), strength)


def brightened(images: Tensor, strength: Tensor) -> Tensor:
    """Return images that are moved away from black, or toward it."""
    return _enhanced(images, images.new_zeros(()), strength)


def sharpened(images: Tensor, strength: Tensor) -> Tensor:
    """Return images that are moved away from their 3×3 means, or toward them."""
    padded = F.pad(images, (1, 1, 1, 1), mode="replicate")
    rows = padded[..., :-2, :] + padded[..., 1:-1, :] + padded[..., 2:, :]
    blurred = (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]) / 9
    return _enhanced(images, blurred, strength)


def _levels(images: Tensor) -> Tensor:
    return (images * (_LEVELS - 1)).round().long().clamp(0, _LEVELS - 1)


def _enhanced(images: Tensor, base: Tensor, strength: Tensor) -> Tensor:
    return (images + _MOST_ENHANCEMENT * strength * (images - base)).clamp(0, 1)


#: Each takes images and a strength from −1 to 1 for each, which the first three do without.
_TONE_CHANGES: tuple[Callable[[Tensor, Tensor], Tensor], ...] = (
    *(equalised, stretched, inverted, solarised, posterised),
    *(saturated, contrasted, brightened, sharpened),
)
#: A rotation, and a shear and a shift along each axis.
_MOVES = 5
_OPERATIONS = _MOVES + len(_TONE_CHANGES)
#: Uniform draws for each image: two for the crop, one for the flip, two for the square, and then
#: one for each operation.
STRONG_DRAWS = 5 + _OPERATIONS


def strong_view(images: Tensor, draws: Tensor) -> Tensor:
    """Return a strongly altered copy of images of (sample, channel, height, width).

    Values run from 0 to 1. An image with values outside that range is altered within its own.
    """
    crops, flips, squares, choices = draws.split([2, 1, 2, _OPERATIONS], dim=1)
    # A low draw chooses an operation, and how low it is gives the strength.
    chance = _OPERATIONS_AN_IMAGE / _OPERATIONS
    chosen = (choices < chance)[..., None, None, None]
    strengths = (2 * choices / chance - 1)[..., None, None, None] * chosen

    black = images.amin(dim=(1, 2, 3), keepdim=True).clamp_max(0)
    span = images.amax(dim=(1, 2, 3), keepdim=True).clamp_min(1) - black
    view = _moved((images - black) / span, crops, flips, strengths[:, :_MOVES, 0])
    for index, change in enumerate(_TONE_CHANGES, start=_MOVES):
        view = torch.where(chosen[:, index], change(view, strengths[:, index]), view)
    return _with_blank_square(view, squares) * span + black


def _moved(images: Tensor, crops: Tensor, flips: Tensor, strengths: Tensor) -> Tensor:
    """Return the images after all their moves, in one look-up of the nearest pixels."""
    height, width = images.shape[2:]
    rotation, shear_x, shear_y, shift_x, shift_y = strengths.unbind(1)
    y, x = _positions(images)
    y, x = y - (height - 1) / 2, x - (width - 1) / 2

    cosine, sine = (_MOST_ROTATION * rotation).cos(), (_MOST_ROTATION * rotation).sin()
    y, x = sine * x + cosine * y, cosine * x - sine * y
    x = x + _MOST_SHEAR * shear_x * y + _MOST_SHIFT * shift_x * width
    y = y + _MOST_SHEAR * shear_y * x + _MOST_SHIFT * shift_y * height
    x = torch.where(flips[..., None] < 0.5, -x, x)
    pad = crop_padding(height, width)
    down, right = ((crops * (2 * pad + 1)).floor().clamp_max(2 * pad) - pad).unbind(1)

    # Whatever falls outside the image is read from a black border.
    rows = (y + (height - 1) / 2 + down[:, None, None]).round().clamp(-1, height).long() + 1
    columns = (x + (width - 1) / 2 + right[:, None, None]).round().clamp(-1, width).long() + 1
    sources = (rows * (width + 2) + columns).flatten(1)[:, None].expand(-1, images.shape[1], -1)
    return F.pad(images, (1, 1, 1, 1)).flatten(2).gather(2, sources).reshape(images.shape)


def _with_blank_square(images: Tensor, centres: Tensor) -> Tensor:
    """Return the images with a black square of half their side, which may stick out of them."""
    height, width = images.shape[2:]
    y, x = _positions(images)
    reach = min(height, width) / 4
    near_y = (y + 0.5 - height * centres[:, 0, None, None]).abs() < reach
    near_x = (x + 0.5 - width * centres[:, 1, None, None]).abs() < reach
    return images * ~(near_y & near_x)[:, None]


def _positions(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row numbers as a column, and the column numbers as a row."""
    rows, columns = (torch.arange(side, device=images.device) for side in images.shape[2:])
    return rows[:, None].to(images.dtype), columns.to(images.dtype)


def crop_padding(height: int, width: int) -> int:
    """Return how far a random crop may reach outside an image: an eighth of the side."""
    return max(1, min(height, width) // 8)
