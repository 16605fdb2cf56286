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
    """The (images, labels) files of each side."""
    found = {}
    for side, prefixes in _PREFIXES.items():
        images, labels = (
            sorted(
                path
                for prefix in prefixes
                for path in folder.glob(f"*{prefix}-{content}[-.]idx*ubyte*")
                if path.is_file() and not path.name.startswith(".")
            )
            for content in ("images", "labels")
        )
        if images and labels:
            found[side] = (images[0], labels[0])
        elif images or labels:
            missing = "labels" if images else "images"
            raise FedtailError(f"{(images or labels)[0]} has no {missing} file beside it.")
    return found if TRAIN in found else {}


def read_idx(found: dict[int, tuple[Path, Path]]) -> Dataset:
    """Decode the files that `find_idx` found. They may be gzipped."""

    def read() -> Dataset:
        parts = {side: (_array(pair[0], 3), _array(pair[1], 1)) for side, pair in found.items()}
        fashion = zlib.crc32(parts[TRAIN][1].tobytes()) == _FASHION_LABELS_CRC
        return image_set(parts, _FASHION if fashion else None)

    return cached([path for pair in found.values() for path in pair], "idx", read)


def _array(path: Path, dimensions: int) -> Array:
    raw = path.read_bytes()
    try:
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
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
