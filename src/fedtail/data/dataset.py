"""The form that every reader produces."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from fedtail.config.schema import Kind
from fedtail.data.targets import Target
from fedtail.errors import FedtailError
from fedtail.events import Notice

Array = NDArray[Any]

#: Which side of the split a sample is on.
SIDES = ("train", "validation", "test", "unused")
TRAIN, VALIDATION, TEST, UNUSED = range(4)

#: The owner of a sample that belongs to no client.
NOBODY = -1


#: Names of files and folders that stand for a side.
SIDE_NAMES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}


@dataclass(frozen=True)
class Column:
    """A table's input column. A categorical one holds positions in `categories`."""

    name: str
    categories: Sequence[str] | None = None
    #: `number`, `boolean`, `date` (days since 1970) or `category`.
    type: str = "number"
    #: How the training data wrote dates such as 01/02/2024, if it had any.
    date_order: str | None = None

    @property
    def width(self) -> int:
        """How many of a model's inputs it takes up."""
        return len(self.categories) if self.categories else 1


@dataclass(frozen=True)
class Form:
    """What more samples must look like to go with a data set."""

    kind: Kind
    shape: tuple[int, ...]
    columns: Sequence[Column] = ()
    #: The value that stands for white in images with more than 8 bits a channel.
    white: int | None = None
    #: Whether images are bytes, as files give them, and not floats on the user's own scale.
    pixels: bool = True

    @property
    def channels(self) -> int:
        """How many columns or channels there are to scale."""
        return self.shape[-1 if self.kind == "image" else 0]

    @classmethod
    def of(cls, plain: Mapping[str, Any]) -> "Form":
        """Return the form that `dataclasses.asdict` made these values of."""
        return TypeAdapter(cls).validate_python(plain)


@dataclass(frozen=True)
class Dataset:
    """All samples of a source, before any split.

    `inputs` is (sample, height, width, channel) for images, in bytes or float32; float32
    (sample, channel, time) for signals; and (sample, column) with NaN for empty cells for tables.
    A large one is mapped from the cache.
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
    #: What the reader left out or changed, and why.
    notices: Sequence[Notice] = ()
    #: A hash of each sample's group, such as its patient.
    groups: Array | None = None
    white: int | None = None
    #: A fingerprint to use in place of the content's.
    identity: str | None = None
    #: Text that goes from the input to the predictions unchanged.
    carried: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: For each column that scores are broken down by, every sample's value as text.
    subgroups: Mapping[str, Array] = field(default_factory=dict)
    #: Under a declared schema: a hash of each sample's group, or else of the sample.
    units: Array | None = None

    @property
    def target(self) -> Target:
        return Target(self.classes)

    @property
    def form(self) -> Form:
        pixels = self.inputs.dtype == np.uint8
        return Form(self.kind, self.inputs.shape[1:], self.columns, self.white, pixels)

    @cached_property
    def sample_hashes(self) -> Array:
        """Return a hash of each sample's inputs, for finding duplicates."""
        digests = (hashlib.sha256(sample.tobytes()).digest()[:8] for sample in self.inputs)
        return np.frombuffer(b"".join(digests), "<u8")

    @cached_property
    def fingerprint(self) -> str:
        """Return a hash of the content. It does not depend on where the files are."""
        if self.identity is not None:
            return self.identity
        columns = [(column.name, column.categories) for column in self.columns]
        header = [self.kind, self.inputs.shape, self.classes, self.sites, columns]
        groups = [] if self.groups is None else [self.groups]
        return hash_arrays(header, self.inputs, self.labels, self.sides, self.owners, *groups)


def unlabelled(count: int) -> dict[str, Any]:
    """Return the `labels` and `classes` of samples whose classes are not known."""
    return {"labels": np.zeros(count, np.int64), "classes": [""]}


def hash_arrays(header: object, *arrays: Array | None) -> str:
    """Return a hash of some plain values and arrays."""
    state = hashlib.sha256(json.dumps(header).encode())
    for array in arrays:
        if array is None:
            state.update(b"-")
        else:
            state.update(np.ascontiguousarray(array).data.cast("B"))
    return state.hexdigest()[:32]


def image_set(parts: dict[int, tuple[Array, Array]], classes: Sequence[str] | None) -> Dataset:
    """Return one data set made of the (images, whole-number labels) of each side."""
    shapes = {images.shape[1:] for images, _ in parts.values()}
    if len(shapes) > 1:
        raise FedtailError(f"The splits hold images of different sizes: {sorted(shapes)}.")
    inputs = np.concatenate([images for images, _ in parts.values()])
    if inputs.ndim == 3:
        inputs = inputs[..., None]
    labels = np.concatenate([labels for _, labels in parts.values()]).astype(np.int64)
    if classes is None:
        values, labels = np.unique(labels, return_inverse=True)
        classes = [str(value) for value in values]
    elif len(labels) and not 0 <= labels.min() <= labels.max() < len(classes):
        raise FedtailError(
            f"Labels run from {labels.min()} to {labels.max()}, but the data names "
            f"{len(classes)} classes."
        )
    sides = []
    for side, (images, side_labels) in parts.items():
        if len(images) != len(side_labels):
            raise FedtailError(
                f"The {SIDES[side]} split has {len(images):,} images but {len(side_labels):,} "
                "labels."
            )
        sides.append(np.full(len(images), side, np.int8))
    return Dataset("image", inputs, labels, classes, np.concatenate(sides))
