"""DICOM images, as a viewer would show them."""

import io
from typing import Any

import numpy as np
from PIL import Image

from fedtail.data import limits
from fedtail.data.dataset import Array
from fedtail.errors import FedtailError, first_line, missing_extra

_FAR_BEYOND = np.array([-(2**30), 2**30])


def open_dicom(raw: bytes, where: object) -> Image.Image:
    """Return a file's first frame with 8 bits a channel.

    Grey values are rescaled, put through the file's first window and, for MONOCHROME1, inverted. A
    file with no window spans its own darkest to brightest value.
    """
    try:
        import pydicom
    except ImportError:
        raise missing_extra("A DICOM file", "dicom", "pydicom") from None
    try:
        file = pydicom.dcmread(io.BytesIO(raw))
        limits.check(file.Rows * file.Columns, limits.PIXELS, "pixels", where)
        levels = _levels(file, pydicom.pixels.pixel_array(file, index=0))
    except (FedtailError, MemoryError):
        raise
    except Exception as error:  # A damaged file can raise nearly anything.
        reason = " ".join(str(error).split())[:300] or first_line(error)
        raise FedtailError(f"Cannot read an image from the DICOM file {where}: {reason}") from None
    image = Image.fromarray((255 * levels).round().astype(np.uint8))
    image.is_animated = int(file.get("NumberOfFrames") or 1) > 1  # type: ignore[attr-defined]
    return image


def _levels(file: Any, stored: Array) -> Array:
    """Return the brightness of each stored value, from 0 to 1."""
    from pydicom import pixels

    if file.PhotometricInterpretation == "PALETTE COLOR":
        colours: Array = pixels.apply_color_lut(stored, file)
        return colours / np.iinfo(colours.dtype).max
    if stored.ndim == 3:
        return np.asarray(stored / (2**file.BitsStored - 1))
    values = pixels.apply_modality_lut(stored, file)
    if file.get("VOILUTSequence"):
        values = values.round().astype(np.int64)
    if file.get("VOILUTSequence") or file.get("WindowWidth"):
        values = pixels.apply_voi_lut(values, file)
        ends = pixels.apply_voi_lut(_FAR_BEYOND, file)
    else:
        ends = values
    darkest, brightest = float(ends.min()), float(ends.max())
    levels: Array = ((values - darkest) / ((brightest - darkest) or 1)).clip(0, 1)
    return 1 - levels if file.PhotometricInterpretation == "MONOCHROME1" else levels
