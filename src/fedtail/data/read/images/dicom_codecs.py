"""Decoders for the DICOM formats that Pillow lacks.

They come from imagecodecs, which has a permissive licence. pydicom's own plugins for lossless JPEG
are not used, because pylibjpeg-libjpeg is under the GPL, and GDCM ends the whole process on some
damaged files.
"""

from functools import cache
from importlib.util import find_spec
from typing import Any

from pydicom import pixels, uid

_JPEG = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
_JPEG_2000 = (
    uid.JPEG2000Lossless,
    uid.JPEG2000,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.HTJ2K,
)
_SYNTAXES = (*_JPEG, *uid.JPEGLSTransferSyntaxes, *_JPEG_2000)
#: pydicom reads this name, and calls `is_available`.
DECODER_DEPENDENCIES = dict.fromkeys(_SYNTAXES, ("imagecodecs",))


def is_available(_syntax: str) -> bool:
    """Return whether the plugin can decode anything."""
    return find_spec("imagecodecs") is not None


@cache
def add_to_pydicom() -> None:
    """Have pydicom try this plugin after its own."""
    for syntax in _SYNTAXES:
        pixels.get_decoder(syntax).add_plugin("fedtail", (__name__, decode_frame.__name__))


def decode_frame(encoded: bytes, runner: Any) -> bytes:
    """Return a frame's values pixel by pixel, and tell pydicom's runner how they are laid out."""
    import imagecodecs

    syntax = runner.transfer_syntax
    # A damaged frame may claim any size. One that does not fit in here is refused.
    room: Any = bytearray(4 * runner.rows * runner.columns * runner.samples_per_pixel)
    if syntax in _JPEG:
        # Naming one colour space twice turns the conversion off, which is pydicom's job.
        space = "RGB" if runner.samples_per_pixel == 3 else "GRAYSCALE"
        frame = imagecodecs.jpeg8_decode(encoded, colorspace=space, outcolorspace=space, out=room)
    elif syntax in uid.JPEGLSTransferSyntaxes:
        frame = imagecodecs.jpegls_decode(encoded, out=room)
    else:
        frame = imagecodecs.jpeg2k_decode(encoded, out=room)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
    runner.set_option("bits_allocated", 8 * frame.itemsize)
    runner.set_option("planar_configuration", 0)
    return bytes(frame.tobytes())
