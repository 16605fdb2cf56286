"""How a pretrained backbone wants its colours and its size, as its own image processor shows."""

from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from fedtail.errors import FedtailError, first_line, missing_extra

_DECIMALS = 5
#: A side that no backbone asks for.
_TRIAL_SIDE = 67


class PixelScaling(NamedTuple):
    """For each of the backbone's channels, on values from 0 to 1."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    #: Whether it takes blue, green and red in that order.
    blue_first: bool
    #: The side of the images that it gives, unless it leaves their size as it is.
    side: int | None


def quiet_transformers() -> Any:
    """Return the `transformers` module, with its own messages turned off."""
    try:
        import transformers
    except ImportError:
        raise missing_extra("A pretrained model", "pretrained", "transformers") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


@lru_cache
def measured_scaling(folder: Path, processor_text: str) -> PixelScaling:
    """Return what the folder's processor makes of plain colours. Its text is for the cache."""
    transformers = quiet_transformers()
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        images = [_processed(processor, colour) for colour in ("black", "white", "red")]
    except Exception as error:  # transformers raises many kinds.
        raise FedtailError(
            f"Cannot use the image processor in {folder}: {first_line(error)}"
        ) from error
    _, height, width = images[0].shape
    black, white, red = (image[:, height // 2, width // 2] for image in images)
    deviation = 1 / (white - black)
    return PixelScaling(
        mean=tuple((-black * deviation + 0).round(_DECIMALS).tolist()),
        deviation=tuple(float(f"{value:.{_DECIMALS}g}") for value in deviation),
        blue_first=bool(red[2] > black[2]),
        side=None if height == _TRIAL_SIDE else min(height, width),
    )


def _processed(processor: Any, colour: str) -> Any:
    """Return what a processor makes of an image of one colour, channels first."""
    image = Image.new("RGB", (_TRIAL_SIDE, _TRIAL_SIDE), colour)
    processed = processor(image, return_tensors="pt")
    (pixels,) = processed["pixel_values"].numpy().astype(np.float64)
    return pixels
