"""Decoding image files of any size, colour mode and rotation.

EXIF rotation is applied, and transparent parts become white. 16-bit grey is scaled by the bits that
are in use, so 12-bit scans keep their contrast.

Small images of one size stay as they are. Others are resized to a square of their median side,
without keeping their proportions. That side is at most 64 pixels for the built-in models, 224 for
your own network, and a pretrained backbone's own size. `data.image_size` overrides it. Images that
need more than 2 GiB, or more than an eighth of the memory, are read from the cache as needed.

Training and prediction both warn of files that decode to only one or two levels, and of 16-bit
files whose brightest value is above white or below a sixteenth of white. The warnings count the
images. File names appear only in the terminal of whoever holds the files.
"""

import io
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fedtail.data import limits
from fedtail.data.cache import allocate, remembered
from fedtail.data.dataset import Array, Dataset, Form
from fedtail.data.read.images.dicom import open_dicom
from fedtail.data.read.reading import Reading
from fedtail.data.read.user_files import UserFile, is_dicom
from fedtail.errors import FedtailError, listing
from fedtail.events import Notice, NoticeKind, texts

ImageSource = UserFile | bytes | Image.Image
#: Gives each image's place, for messages, and the image. It is called twice.
Pictures = Callable[[], Iterable[tuple[object, ImageSource]]]

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000")
_GREY = ("1", "L", "LA", "La")
_TURNED = (5, 6, 7, 8)
#: An image of 12 bits stays within this share of the white of one with 16.
_LEAST_SHARE_OF_WHITE = 1 / 16


@dataclass(frozen=True)
class LabelledImages:
    """Images that have been found and labelled, and are not yet decoded."""

    pictures: Pictures
    #: Keywords for the `Dataset`, with the labels among them.
    fields: Mapping[str, Any]
    notices: Sequence[Notice]
    #: The files that it is made from. Without any, it is not cached.
    files: Sequence[UserFile] = ()
    #: The column of a table that lists them, if one does.
    column: str | None = None

    @classmethod
    def of_files(
        cls, files: Sequence[UserFile], fields: Mapping[str, Any], notices: Sequence[Notice]
    ) -> "LabelledImages":
        """Return the images that these files hold, one each."""
        return cls(lambda: ((file, file) for file in files), fields, notices, files)

    def read(self, reading: Reading) -> Dataset:
        """Return the decoded images, from the cache where possible."""

        def read() -> Dataset:
            form = reading.form or common_form([survey(self.pictures)], reading)
            count = len(self.fields["labels"])
            if reading.each_alone:
                images, notices = _decoded_or_black(self.pictures, count, form)
            else:
                images, notices = decode(self.pictures, count, form, reading.all_dicom_settings)
            notices = [*self.notices, *notices]
            return Dataset("image", images, notices=notices, white=form.white, **self.fields)

        if not (reading.cached and self.files):
            return read()
        digests = [file.digest() for file in self.files]
        return remembered(["images", digests, reading.identity(), texts(self.notices)], read)


@dataclass(frozen=True)
class Survey:
    """What a first look at some images found. It is enough to choose their common form."""

    #: [height, width, how many images have that size].
    sizes: list[list[int]]
    coloured: bool
    #: The largest value in any image with more than 8 bits a channel.
    brightest: float | None


def survey(pictures: Pictures) -> Survey:
    """Return the sizes, colour and depth of some images, decoding as few as possible."""
    sizes: Counter[tuple[int, int]] = Counter()
    coloured = False
    brightest = None
    for where, source in pictures():
        with _opened(where, source) as image:
            sizes[_upright_size(image)] += 1
            if _is_deep(image):
                brightest = max(brightest or 0.0, float(_deep_values(image, where).max()))
            elif image.mode not in _GREY:
                coloured = True
    return Survey([[*size, count] for size, count in sizes.items()], coloured, brightest)


def _upright_size(image: Image.Image) -> tuple[int, int]:
    """Return an image's height and width once it is turned as its EXIF says."""
    # A TIFF's size is already turned. Asking a PNG with no EXIF for it would decode it.
    ask_exif = image.format not in ("PNG", "TIFF") or "exif" in image.info
    if ask_exif and image.getexif().get(ExifTags.Base.Orientation) in _TURNED:
        return image.width, image.height
    return image.height, image.width


def common_form(surveys: Iterable[Survey], reading: Reading) -> Form:
    """Return the form that all the images will take.

    Small images of one size stay as they are. Others become squares of their median side.
    """
    surveys = list(surveys)
    heights, widths, counts = np.array([size for found in surveys for size in found.sizes]).T
    height = int(heights[0])
    width = int(widths[0])
    one_size = (heights == height).all() and (widths == width).all()
    if reading.options.image_size:
        height = width = reading.options.image_size
    elif not one_size or max(height, width) > reading.largest_side:
        median = np.median(np.repeat(np.sqrt(heights * widths), counts))
        height = width = min(max(round(float(median)), 8), reading.largest_side)
    channels = 3 if any(found.coloured for found in surveys) else 1

    white = None
    brightest = [found.brightest for found in surveys if found.brightest is not None]
    if brightest:
        # Scanners often fill only 12 of 16 bits, so white is the top of the bits that are in use.
        bits = max(1, math.ceil(max(brightest)).bit_length())
        white = 2**bits - 1
    return Form("image", (height, width, channels), white=white)


def decode(
    pictures: Pictures, count: int, form: Form, all_dicom_settings: bool = True
) -> tuple[Array, list[Notice]]:
    """Return the images in this form, and notices. Transparent parts become white."""
    if not form.pixels:
        raise FedtailError("The model was trained on arrays of floats, so it cannot take files.")
    height, width, channels = form.shape
    images = allocate((count, *form.shape), np.uint8)
    scaled = 0
    animated, flat, other_depth = [], [], []
    for index, (where, source) in enumerate(pictures()):
        with _opened(where, source, all_dicom_settings) as image:
            if image.format != "MPO" and getattr(image, "is_animated", False):
                animated.append(where)
            if _is_deep(image) and not _suits_white(image, where, form.white):
                other_depth.append(where)
            most_levels = 1 if image.mode == "1" else 2  # Some formats only have two.
            image = _eight_bit(ImageOps.exif_transpose(image), where, form.white)
            image = image.convert("L" if channels == 1 else "RGB")
            if image.getcolors(most_levels) is not None:
                flat.append(where)
            if image.size != (width, height):
                image = image.resize((width, height), Image.Resampling.BILINEAR)
                scaled += 1
            images[index] = np.asarray(image).reshape(form.shape)
    notices = []
    if scaled:
        notices.append(Notice(f"Scaled {scaled:,} of {count:,} images to {width}×{height}."))
    if animated:
        text = f"Used only the first frame of {len(animated):,} of {count:,} images"
        notices.append(notice_of_files(text, animated))
    if flat:
        text = f"Warning: {len(flat):,} of {count:,} images are blank or have only two levels"
        notices.append(notice_of_files(text, flat, NoticeKind.DOUBTFUL_CELLS))
    if other_depth:
        text = (
            f"Warning: {len(other_depth):,} of {count:,} images come out very dark or clipped, and "
            "may have another bit depth than the training images"
        )
        notices.append(notice_of_files(text, other_depth, NoticeKind.DOUBTFUL_CELLS))
    return images, notices


def _decoded_or_black(pictures: Pictures, count: int, form: Form) -> tuple[Array, list[Notice]]:
    """Return the images in this form, with black for any that cannot be decoded, and a notice."""
    images, _ = decode(list, count, form)
    damaged = []
    for index, picture in enumerate(pictures()):
        try:
            images[index] = decode(partial(list, [picture]), 1, form)[0][0]
        except Exception:  # A damaged file can make a decoder raise nearly anything.
            images[index] = 0
            damaged.append(picture[0])
    if not damaged:
        return images, []
    text = f"Warning: {len(damaged):,} of {count:,} images cannot be decoded, and count as black"
    return images, [notice_of_files(text, damaged, NoticeKind.DOUBTFUL_CELLS)]


def notice_of_files(
    text: str, files: Iterable[object], kind: NoticeKind = NoticeKind.CAUTION
) -> Notice:
    """Return a notice that names some files, but only to whoever holds them."""
    return Notice(f"{text}.", kind, with_cells=f"{text}: {listing(files, 3)}.")


@contextmanager
def _opened(
    where: object, source: ImageSource, all_dicom_settings: bool = True
) -> Iterator[Image.Image]:
    """Open an image, and turn any failure to decode it into a message that names it."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Odd metadata, or a size that is checked here.
            if isinstance(source, UserFile):
                source = source.read()
            if isinstance(source, Image.Image):
                image = source
            elif is_dicom(source):
                image = open_dicom(source, where, all_dicom_settings)
            else:
                image = Image.open(io.BytesIO(source), formats=_FORMATS)
            limits.check(image.width * image.height, limits.PIXELS, "pixels", where)
            yield image
    except Image.DecompressionBombError:
        raise FedtailError(
            f"{where} has over {limits.PIXELS:,} pixels, which is the most that fedtail takes."
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError) as error:
        state = "damaged" if isinstance(error, UnidentifiedImageError) else f"damaged ({error})"
        raise FedtailError(f"The image {where} is {state}. Replace or remove it.") from None


def _is_deep(image: Image.Image) -> bool:
    """Return whether an image has more than 8 bits a channel."""
    return image.mode.startswith(("I", "F"))


def _deep_values(image: Image.Image, where: object) -> Array:
    """Return a deep image's values, which must be finite and not negative."""
    values = np.asarray(image)
    if not (np.isfinite(values).all() and values.min() >= 0):
        raise FedtailError(
            f"The image {where} has negative or infinite values. Rescale it to finite values "
            "from 0 up."
        )
    return values


def _white_of(image: Image.Image, white: int | None) -> int:
    """Return the value that stands for white in a deep image."""
    if white is not None:
        return white
    return 1 if image.mode == "F" else 65535


def _suits_white(image: Image.Image, where: object, white: int | None) -> bool:
    """Return whether a deep image's brightest value is within a few bits below white."""
    share = float(_deep_values(image, where).max()) / _white_of(image, white)
    return _LEAST_SHARE_OF_WHITE < share <= 1


def _eight_bit(image: Image.Image, where: object, white: int | None) -> Image.Image:
    """Return an opaque image with 8 bits a channel."""
    if _is_deep(image):
        levels = _deep_values(image, where).astype(np.float32) * (255 / _white_of(image, white))
        return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
