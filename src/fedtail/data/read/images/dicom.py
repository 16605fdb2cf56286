"""DICOM images, as a viewer would show them.

The extra `dicom` reads a file's first frame through pydicom. A file needs no preamble and no file
ending. The steps are:

- Decoding: uncompressed, RLE, JPEG (also lossless and 12-bit), JPEG-LS or JPEG 2000.
- Padding: pixels with the padding value, or in the padding range, become black and take no part in
  the later steps.
- Rescaling: by the modality table, or else by slope and intercept.
- Window: the first VOI table, or else the first window. With neither, or with a width that the
  standard forbids, the window spans the image's own darkest and brightest values.
- Presentation: by the presentation table. Without one, MONOCHROME1 or a `PresentationLUTShape` of
  INVERSE inverts the image, and both together invert it once.

An enhanced file's rescaling and window come from its functional groups. Overlays and shutters are
not drawn.
"""

import io
from typing import Any

import numpy as np
from PIL import Image

from fedtail.data import limits
from fedtail.data.dataset import Array
from fedtail.errors import FedtailError, first_line, missing_extra

_PIXEL_DATA = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
#: Where an enhanced file keeps its settings: for all frames, and then for each.
_GROUPS = ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
_SETTINGS_IN_GROUPS = ("PixelValueTransformationSequence", "FrameVOILUTSequence")
_FURTHER_SETTINGS = (
    *_GROUPS,
    "PixelPaddingValue",
    "PresentationLUTShape",
    "PresentationLUTSequence",
)


def open_dicom(raw: bytes, where: object, all_settings: bool = True) -> Image.Image:
    """Return a file's first frame with 8 bits a channel.

    A stored model may have been trained without `all_settings`. Its images then ignore functional
    groups, padding and the presentation table, and a window's table spans its own entries.
    """
    try:
        from fedtail.data.read.images import dicom_codecs
    except ImportError:
        raise missing_extra("A DICOM file", "dicom", "pydicom imagecodecs") from None
    dicom_codecs.add_to_pydicom()
    try:
        file = _parsed(raw, where)
        if not all_settings:
            for keyword in _FURTHER_SETTINGS:
                file.pop(keyword, None)
        levels = _levels(file, all_settings)
    except (FedtailError, MemoryError):
        raise
    except Exception as error:  # A damaged file can raise nearly anything.
        reason = " ".join(str(error).split())[:300] or first_line(error)
        raise FedtailError(f"Cannot read an image from the DICOM file {where}: {reason}") from None
    image = Image.fromarray((255 * levels).round().clip(0, 255).astype(np.uint8))
    image.is_animated = int(file.get("NumberOfFrames") or 1) > 1  # type: ignore[attr-defined]
    return image


def _parsed(raw: bytes, where: object) -> Any:
    """Return a file's elements, unless it has no image or too large a one."""
    from pydicom import dcmread, uid

    file = dcmread(io.BytesIO(raw), force=True)
    if "Rows" not in file or not any(keyword in file for keyword in _PIXEL_DATA):
        raise FedtailError(
            f"The DICOM file {where} holds no image. It may be a report, or cut short. Replace or "
            "remove it."
        )
    limits.check(file.Rows * file.Columns, limits.PIXELS, "pixels", where)
    if not file.file_meta.get("TransferSyntaxUID"):
        # A file with no header is uncompressed, and pydicom has found how it writes its tags.
        file.file_meta.TransferSyntaxUID = {
            (True, True): uid.ImplicitVRLittleEndian,
            (False, True): uid.ExplicitVRLittleEndian,
            (False, False): uid.ExplicitVRBigEndian,
        }[file.original_encoding]
    return file


def _levels(file: Any, all_settings: bool) -> Array:
    """Return the brightness of each pixel of the first frame, from 0 to 1."""
    from pydicom import pixels

    stored = pixels.pixel_array(file, index=0)
    if file.PhotometricInterpretation == "PALETTE COLOR":
        if not file.file_meta.TransferSyntaxUID.is_little_endian:
            _swap_palette_bytes(file)
        colours: Array = pixels.apply_color_lut(stored, file)
        return colours / np.iinfo(colours.dtype).max
    if stored.ndim == 3:
        return np.asarray(stored / (2**file.BitsStored - 1))

    _adopt_first_frames_settings(file)
    is_padding = _is_padding(file, stored)
    levels = np.zeros(stored.shape)
    if not is_padding.all():
        values = _rescaled(file, stored[~is_padding])
        levels[~is_padding] = _presented(file, _windowed(file, values, all_settings))
    return levels


def _swap_palette_bytes(file: Any) -> None:
    """Make a big-endian palette little-endian, since pydicom takes every palette to be so."""
    for colour in ("Red", "Green", "Blue"):
        keyword = f"{colour}PaletteColorLookupTableData"
        if keyword in file:
            file[keyword].value = np.frombuffer(file[keyword].value, ">u2").astype("<u2").tobytes()


def _adopt_first_frames_settings(file: Any) -> None:
    """Move an enhanced file's rescaling and window to where other files have them."""
    for keyword in _GROUPS:
        for group in (file.get(keyword) or [])[:1]:
            for name in _SETTINGS_IN_GROUPS:
                for settings in (group.get(name) or [])[:1]:
                    file.update(settings)


def _is_padding(file: Any, stored: Array) -> Array:
    """Return which pixels lie outside what was scanned."""
    first = file.get("PixelPaddingValue")
    if first is None or stored.dtype.kind == "f":
        return np.asarray(~np.isfinite(stored))
    last = file.get("PixelPaddingRangeLimit")
    # A signed value is often written as an unsigned one with the same bits.
    ends = np.array([first, first if last is None else last]).astype(stored.dtype)
    return np.asarray((stored >= ends.min()) & (stored <= ends.max()))


def _rescaled(file: Any, stored: Array) -> Array:
    """Return values in the modality's units, such as Hounsfield's."""
    from pydicom import pixels

    if file.get("ModalityLUTSequence"):
        _widen(file.ModalityLUTSequence[0])
        stored = stored.astype(np.int64)
    elif file.get("RescaleSlope") is None or file.get("RescaleIntercept") is None:
        return stored.astype(np.float64)
    return np.asarray(pixels.apply_modality_lut(stored, file), np.float64)


def _windowed(file: Any, values: Array, all_settings: bool) -> Array:
    """Return values from 0 to 1 by the file's first table or window, or else their own range."""
    from pydicom import Dataset, pixels

    if file.get("VOILUTSequence") and file.VOILUTSequence[0].get("LUTData"):
        table = file.VOILUTSequence[0]
        _widen(table)
        size, first, _ = table.LUTDescriptor
        entries = pixels.apply_voi(first + np.arange(size or 2**16), file)
        # Many tables state more bits than they use, so white is the top of those in use.
        black, white = 0, 2 ** int(entries.max()).bit_length() - 1
        if not all_settings:
            black, white = int(entries.min()), int(entries.max())
        inside = values.round().clip(first, first + len(entries) - 1).astype(np.int64)
        return np.asarray((pixels.apply_voi(inside, file) - black) / max(white - black, 1))

    if _has_usable_window(file):
        # pydicom's output spans the stored bits, and with one bit that is 0 to 1.
        window = Dataset()
        window.update({"BitsStored": 1, "PixelRepresentation": 0})
        for keyword in ("PhotometricInterpretation", "WindowCenter", "WindowWidth"):
            window.add(file[keyword])
        window.VOILUTFunction = file.get("VOILUTFunction") or "LINEAR"
        return np.asarray(pixels.apply_windowing(values, window))
    return np.asarray((values - values.min()) / (np.ptp(values) or 1))


def _has_usable_window(file: Any) -> bool:
    """Return whether a file has a window that the standard allows."""
    if file.get("WindowCenter") is None or file.get("WindowWidth") is None:
        return False
    width = float(np.ravel(file.WindowWidth)[0])
    if file.get("VOILUTFunction") in ("LINEAR_EXACT", "SIGMOID"):
        return width > 0
    return width >= 1


def _widen(table: Any) -> None:
    """Give a lookup table entries of 16 bits. pydicom misreads some tables of other depths."""
    size, first, _ = table.LUTDescriptor
    if isinstance(table.LUTData, bytes) and len(table.LUTData) < 2 * (size or 2**16):
        table.add_new("LUTData", "US", list(table.LUTData))  # One byte for each entry.
    table.LUTDescriptor = [size, first, 16]


def _presented(file: Any, levels: Array) -> Array:
    """Return levels from 0 to 1 after the file's presentation table, or any inversion."""
    from pydicom import pixels

    if file.get("PresentationLUTSequence"):
        # pydicom stretches its input over the table, so black and white go along.
        shown = pixels.apply_presentation_lut(np.append(levels, [0, 1]), file)[:-2]
        return np.asarray(shown / (2 ** file.PresentationLUTSequence[0].LUTDescriptor[2] - 1))
    # A radiograph says both of these, and is inverted once.
    is_inverse = file.get("PresentationLUTShape") == "INVERSE"
    if is_inverse or file.PhotometricInterpretation == "MONOCHROME1":
        return 1 - levels
    return levels
