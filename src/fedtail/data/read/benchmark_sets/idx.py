"""Folders of IDX files, the format of MNIST and Fashion-MNIST."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from fedtail.data.cache import cached
from fedtail.data.dataset import TEST, TRAIN, Array, Dataset, image_set
from fedtail.errors import FedtailError

_PREFIXES = {TRAIN: ("train",), TEST: ("t10k", "test")}
_UNSIGNED_BYTES = b"\0\0\x08"

# IDX files carry no class names, so Fashion-MNIST is recognised by the checksum of its labels.
_FASHION_LABELS_CRC = 0x2ED6E46A
_FASHION = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)


def find_idx(folder: Path) -> dict[int, tuple[Path, Path]]:
    """Return the (images, labels) files of each side, or nothing if none are for training."""
    found = {}
    for side in _PREFIXES:
        images = _first_file(folder, side, "images")
        labels = _first_file(folder, side, "labels")
        if images and labels:
            found[side] = (images, labels)
        elif images:
            raise FedtailError(f"{images} has no labels file beside it.")
        elif labels:
            raise FedtailError(f"{labels} has no images file beside it.")
    return found if TRAIN in found else {}


def _first_file(folder: Path, side: int, content: str) -> Path | None:
    """Return the first file, by name, that holds a side's images or labels."""
    paths = [
        path
        for prefix in _PREFIXES[side]
        for path in folder.glob(f"*{prefix}-{content}[-.]idx*ubyte*")
        if path.is_file() and not path.name.startswith(".")
    ]
    return min(paths, default=None)


def read_idx(found: dict[int, tuple[Path, Path]]) -> Dataset:
    """Return the data set in the files that `find_idx` found. They may be gzipped."""

    def read() -> Dataset:
        parts = {
            side: (_array(images, 3), _array(labels, 1)) for side, (images, labels) in found.items()
        }
        fashion = zlib.crc32(parts[TRAIN][1].tobytes()) == _FASHION_LABELS_CRC
        return image_set(parts, _FASHION if fashion else None)

    return cached([path for pair in found.values() for path in pair], "idx", read)


def _array(path: Path, dimensions: int) -> Array:
    """Return the bytes of an IDX file in the shape that its header gives."""
    raw = path.read_bytes()
    try:
        if raw.startswith(b"\x1f\x8b"):
            raw = gzip.decompress(raw)
    except (OSError, EOFError, zlib.error) as error:
        raise FedtailError(f"{path} is damaged: {error}.") from None
    start = 4 + 4 * dimensions
    if len(raw) < start or raw[:4] != _UNSIGNED_BYTES + bytes([dimensions]):
        raise FedtailError(f"{path} is not an IDX file of bytes in {dimensions} dimensions.")
    shape = np.frombuffer(raw, ">u4", dimensions, 4).tolist()
    if len(raw) - start != math.prod(shape):
        raise FedtailError(
            f"{path} is damaged: its header promises {math.prod(shape):,} values and it holds "
            f"{len(raw) - start:,}."
        )
    return np.frombuffer(raw, np.uint8, offset=start).reshape(shape)
