"""The form that every reader produces."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedtail.config.schema import Kind
from fedtail.errors import FedtailError

Array = NDArray[Any]

#: Which side of the split a sample is on.
SIDES = ("train", "validation", "test", "unused")
TRAIN, VALIDATION, TEST, UNUSED = range(4)

#: The owner of a sample that belongs to no client.
NOBODY = -1


@dataclass(frozen=True)
class Column:
    """A table's input column. A categorical one holds positions in `categories`."""

    name: str
    categories: Sequence[str] | None = None


@dataclass(frozen=True)
class Dataset:
    """All samples of a source, before any split.

    `inputs` is uint8 (sample, height, width, channel) for images, float32 (sample, channel, time)
    for signals, and float64 (sample, column) with NaN for empty cells for tables.
    """

    kind: Kind
    inputs: Array
    labels: Array
    classes: Sequence[str]
    #: The source's own split, if it has one.
    sides: Array | None = None
    #: Natural clients, and each sample's position among them.
    sites: Sequence[str] = ()
    owners: Array | None = None
    columns: Sequence[Column] = ()
    #: What the reader left out, and why.
    notices: Sequence[str] = ()

    def __post_init__(self) -> None:
        if len(self.inputs) != len(self.labels):
            raise FedtailError(
                f"The data has {len(self.inputs):,} samples but {len(self.labels):,} labels."
            )
        present = np.unique(self.labels)
        if len(present) < 2:
            found = f"only the class {self.classes[present[0]]!r}" if len(present) else "no samples"
            raise FedtailError(f"The data has {found}. Training needs two classes or more.")

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the content. It does not depend on where the files are."""
        columns = [(column.name, column.categories) for column in self.columns]
        about = [self.kind, self.inputs.shape, self.classes, self.sites, columns]
        return hash_arrays(about, self.inputs, self.labels, self.sides, self.owners)


def hash_arrays(about: object, *arrays: Array | None) -> str:
    """A hash of some plain values and arrays."""
    state = hashlib.sha256(json.dumps(about).encode())
    for array in arrays:
        state.update(b"-" if array is None else np.ascontiguousarray(array).data.cast("B"))
    return state.hexdigest()[:32]


def ordered_names(names: Iterable[str]) -> list[str]:
    """Distinct names in label order: by value if all are numbers, otherwise by name."""
    distinct = sorted(set(names))
    try:
        numbers = [float(name) for name in distinct]
    except ValueError:
        return distinct
    return sorted(distinct, key=float) if np.isfinite(numbers).all() else distinct


def encode(values: Sequence[str] | Array) -> tuple[Array, list[str]]:
    """Each value's position among the ordered distinct names, and those names."""
    names = ordered_names(values)
    position = {name: index for index, name in enumerate(names)}
    return np.fromiter((position[value] for value in values), np.int64, len(values)), names


def image_set(parts: dict[int, tuple[Array, Array]], classes: Sequence[str] | None) -> Dataset:
    """Join the (images, whole-number labels) of each side into one data set."""
    shapes = {images.shape[1:] for images, _ in parts.values()}
    if len(shapes) > 1:
        raise FedtailError(f"The splits hold images of different sizes: {sorted(shapes)}.")
    inputs = np.concatenate([images for images, _ in parts.values()])
    labels = np.concatenate([labels for _, labels in parts.values()]).astype(np.int64)
    if classes is None:
        values, labels = np.unique(labels, return_inverse=True)
        classes = [str(value) for value in values]
    elif len(labels) and not 0 <= labels.min() <= labels.max() < len(classes):
        raise FedtailError(
            f"Labels run from {labels.min()} to {labels.max()}, but the data names "
            f"{len(classes)} classes."
        )
    for side, (images, own) in parts.items():
        if len(images) != len(own):
            raise FedtailError(
                f"The {SIDES[side]} split has {len(images):,} images but {len(own):,} labels."
            )
    sides = np.concatenate([np.full(len(own), side, np.int8) for side, (_, own) in parts.items()])
    return Dataset(
        "image", inputs[..., None] if inputs.ndim == 3 else inputs, labels, classes, sides
    )
