"""Image files of any size, mode and rotation, as one array of bytes."""

import io
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fedtail.data import limits
from fedtail.data.cache import allocate
from fedtail.data.dataset import Array, Form
from fedtail.data.read.reading import Reading
from fedtail.errors import FedtailError, listing

#: Gives each image's place, for messages, and its file's bytes or the image. It is called twice.
Pictures = Callable[[], Iterable[tuple[object, bytes | Image.Image]]]

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000")
_GREY = ("1", "L", "LA", "La")
_TURNED = (5, 6, 7, 8)


@dataclass(frozen=True)
class Survey:
    """What a first look at some images found. It is enough to choose their common form."""

    #: [height, width, how many images have that size].
    sizes: list[list[int]]
    coloured: bool
    #: The largest value in any image with more than 8 bits a channel.
    brightest: float | None


def survey(pictures: Pictures) -> Survey:
    sizes: dict[tuple[int, int], int] = {}
    coloured, brightest = False, None
    for where, source in pictures():
        with _opened(where, source) as image:
            # A TIFF's size is already turned. Asking a PNG with no EXIF for it would decode it.
            known = image.format not in ("PNG", "TIFF") or "exif" in image.info
            turned = known and image.getexif().get(ExifTags.Base.Orientation) in _TURNED
            size = image.size if turned else image.size[::-1]
            sizes[size] = sizes.get(size, 0) + 1
            if _is_deep(image):
                brightest = max(brightest or 0.0, float(_deep_values(image, where).max()))
            else:
                coloured = coloured or image.mode not in _GREY
    return Survey([[*size, count] for size, count in sizes.items()], coloured, brightest)


def common_form(surveys: Iterable[Survey], wanted: Reading) -> Form:
    """Small images of one size stay as they are. Others become squares of their median side."""
    found = list(surveys)
    sizes = np.array([size for own in found for size in own.sizes])
    height, width = sizes[0, :2].tolist()
    if side := wanted.options.image_size:
        height, width = side, side
    elif (sizes[:, :2] != (height, width)).any() or max(height, width) > wanted.largest_side:
        median = np.median(np.repeat(np.sqrt(sizes[:, 0] * sizes[:, 1]), sizes[:, 2]))
        height = width = min(max(round(float(median)), 8), wanted.largest_side)
    deep = [own.brightest for own in found if own.brightest is not None]
    # Scanners often fill only 12 of 16 bits, so white is the top of the bits that are in use.
    white = 2 ** max(1, math.ceil(max(deep)).bit_length()) - 1 if deep else None
    return Form(
        "image", (height, width, 3 if any(own.coloured for own in found) else 1), white=white
    )


def decode(pictures: Pictures, count: int, form: Form) -> tuple[Array, list[str]]:
    """The images in this form, and notices. Transparent parts become white."""
    if not form.pixels:
        raise FedtailError("The model was trained on arrays of floats, so it cannot take files.")
    height, width, channels = form.shape
    images, scaled, layered = allocate((count, *form.shape), np.uint8), 0, []
    for index, (where, source) in enumerate(pictures()):
        with _opened(where, source) as image:
            if image.format != "MPO" and getattr(image, "is_animated", False):
                layered.append(where)
            image = _eight_bit(ImageOps.exif_transpose(image), where, form.white)
            image = image.convert("L" if channels == 1 else "RGB")
            if image.size != (width, height):
                image, scaled = image.resize((width, height), Image.Resampling.BILINEAR), scaled + 1
            images[index] = np.asarray(image).reshape(form.shape)
    notices = [f"Scaled {scaled:,} of {count:,} images to {width}×{height}."] * bool(scaled)
    return images, notices + [f"Used only the first frame of {listing(layered, 3)}."] * bool(
        layered
    )


@contextmanager
def _opened(where: object, source: bytes | Image.Image) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Odd metadata, or a size that is checked here.
            image = (
                source
                if isinstance(source, Image.Image)
                else Image.open(io.BytesIO(source), formats=_FORMATS)
            )
            limits.check(image.width * image.height, limits.PIXELS, "pixels", where)
            yield image
    except Image.DecompressionBombError:
        raise FedtailError(
            f"{where} has over {limits.PIXELS:,} pixels, which is the most that fedtail takes."
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError) as error:
        reason = "" if isinstance(error, UnidentifiedImageError) else f" ({error})"
        raise FedtailError(f"The image {where} is damaged{reason}. Replace or remove it.") from None


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _deep_values(image: Image.Image, where: object) -> Array:
    values = np.asarray(image)
    if not (np.isfinite(values).all() and values.min() >= 0):
        raise FedtailError(f"The image {where} has negative or infinite values. Window it first.")
    return values


def _eight_bit(image: Image.Image, where: object, white: int | None) -> Image.Image:
    if _is_deep(image):
        values = _deep_values(image, where).astype(np.float32)
        levels = values * (255 / (white or (1 if image.mode == "F" else 65535)))
        return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
