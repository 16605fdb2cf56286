"""The form that every reader produces."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from fedtail.config.schema import FeaturePrecision, Kind
from fedtail.data.names import key
from fedtail.data.targets import Target, target_of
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
    #: `number`, `boolean`, `date` (days since 1970) or `category`; or `text`, `words` or `image`
    #: for one of a block of features, which share their name.
    type: str = "number"
    #: How the training data wrote dates such as 01/02/2024, if it had any.
    date_order: str | None = None
    #: The label that the training file gave each code. An empty label says that the code is a gap.
    value_labels: dict[str, str] = field(default_factory=dict, hash=False)
    #: The unit that stood behind its numbers, such as `kg`.
    unit: str | None = None
    #: Whether it had words such as "Don't know" among its numbers. Any word is then a gap.
    has_words: bool = False
    #: Whether training saw only a file's text: value labels in place of their codes, a merged cell
    #: in its first place alone, and one header row. New rows must then be read in that way too.
    text_only: bool = True

    def with_categories(self, kept: Sequence[str]) -> "Column":
        """Return the column with only these categories, and no value label that names another."""
        dropped = set(map(key, self.categories or ())) - set(map(key, kept))
        labels = self.value_labels.items()
        kept_labels = {
            code: label for code, label in labels if not label or key(label) not in dropped
        }
        return replace(self, categories=kept, value_labels=kept_labels)

    @property
    def is_feature(self) -> bool:
        return self.type in ("text", "words", "image")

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
    #: Whether a sample may have any number of the classes.
    multi_label: bool = False
    #: A table's columns of free text, and the form of any images that a column lists.
    texts: tuple[str, ...] = ()
    image: "Form | None" = None
    image_column: str | None = None

    @property
    def needs_encoding(self) -> bool:
        """Whether a table has texts or images, which training sees as features."""
        return bool(self.texts) or self.image is not None

    @property
    def input_names(self) -> list[str]:
        """The columns that a table's rows need."""
        listed_images = [] if self.image_column is None else [self.image_column]
        return [*(column.name for column in self.columns), *self.texts, *listed_images]

    @property
    def own_columns(self) -> int:
        """How many of a table's columns come before any features."""
        return sum(not column.is_feature for column in self.columns)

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
    A large one is mapped from the cache. `labels` has a position among the classes for each sample,
    or with several labels a row of marks.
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
    #: How many rows were dropped in reading or are on the side `UNUSED`, by their `Reason`.
    left_out: Mapping[str, int] = field(default_factory=dict)
    #: A hash of each sample's group, such as its patient.
    groups: Array | None = None
    #: Where sites are left out in turn, `groups` are found at each alone, and these over them all.
    groups_over_sites: Array | None = None
    #: The columns that may say whose a row is, with a hash of each cell, or 0 for an empty one.
    identifiers: Mapping[str, Array] = field(default_factory=dict)
    #: Once they are looked for: each sample's patient, or 0 where that is not known, and the
    #: column that the groups come from.
    patients: Array | None = None
    group_column: str | None = None
    white: int | None = None
    #: A fingerprint to use in place of the content's.
    identity: str | None = None
    #: Text that goes from the input to the predictions unchanged, such as the user's ids.
    carried: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: Where it is asked for: the text of each input's cells, before any correction.
    typed: Mapping[str, Array] = field(default_factory=dict)
    #: For each column that scores are broken down by, every sample's value as text.
    subgroups: Mapping[str, Array] = field(default_factory=dict)
    #: Under a declared schema: a hash of each sample's group, or else of the sample.
    units: Array | None = None
    #: Beside a table's columns: each column of free text, and the images that one column lists.
    texts: Mapping[str, Array] = field(default_factory=dict)
    images: Array | None = None
    image_column: str | None = None
    #: Whether it is a published benchmark, whose own split must stay as others have used it.
    is_benchmark: bool = False
    #: Where features stand for images or texts: a hash of each sample before it was encoded. Unlike
    #: the features, it is the same on every processor and in every precision.
    hashes_as_read: Array | None = None
    #: The precision of those features, as a model records it.
    feature_precision: FeaturePrecision = "float32"

    @property
    def target(self) -> Target:
        return target_of(self.classes, self.labels.ndim == 2)

    @property
    def form(self) -> Form:
        image = None
        if self.images is not None:
            image = Form("image", self.images.shape[1:], white=self.white)
        return Form(
            self.kind,
            self.inputs.shape[1:],
            self.columns,
            self.white,
            pixels=self.inputs.dtype == np.uint8,
            multi_label=self.target.multi_label,
            texts=tuple(self.texts),
            image=image,
            image_column=self.image_column,
        )

    def with_inputs_of(self, rows: Array | slice) -> "Dataset":
        """Return the data set with only these samples' inputs, and all else as it is."""
        return replace(
            self,
            inputs=self.inputs[rows],
            texts={name: texts[rows] for name, texts in self.texts.items()},
            images=None if self.images is None else self.images[rows],
            hashes_as_read=None if self.hashes_as_read is None else self.hashes_as_read[rows],
        )

    def without_features(self) -> "Dataset":
        """Return a table with only its own columns."""
        count = self.form.own_columns
        return replace(self, inputs=self.inputs[:, :count], columns=self.columns[:count])

    @cached_property
    def attachment_hashes(self) -> Array | None:
        """Return a hash of each row's texts and image, or None if it has neither."""
        if not self.form.needs_encoding:
            return None
        return _short_hashes(map(self._attachments, range(len(self.inputs))))

    def _attachments(self, row: int) -> bytes:
        written = json.dumps([texts[row] for texts in self.texts.values()]).encode()
        return written if self.images is None else written + self.images[row].tobytes()

    @cached_property
    def sample_hashes(self) -> Array:
        """Return a hash of each sample's inputs, for finding duplicates."""
        if self.hashes_as_read is not None:
            return self.hashes_as_read
        hashes = _short_hashes(sample.tobytes() for sample in self.inputs)
        return hashes if self.attachment_hashes is None else hashes ^ self.attachment_hashes

    @cached_property
    def fingerprint(self) -> str:
        """Return a hash of the content. It does not depend on where the files are."""
        if self.identity is not None:
            return self.identity
        columns = [(column.name, column.categories) for column in self.columns]
        header = [self.kind, self.inputs.shape, self.classes, self.sites, columns]
        others = [array for array in (self.groups, self.attachment_hashes) if array is not None]
        inputs = self.inputs if self.hashes_as_read is None else self.hashes_as_read
        return hash_arrays(header, inputs, self.labels, self.sides, self.owners, *others)


def _short_hashes(contents: Iterable[bytes]) -> Array:
    digests = (hashlib.sha256(content).digest()[:8] for content in contents)
    return np.frombuffer(b"".join(digests), "<u8")


def unlabelled(count: int) -> dict[str, Any]:
    """Return the `labels` and `classes` of samples whose classes are not known."""
    return {"labels": np.zeros(count, np.int64), "classes": [""]}


def hash_arrays(header: object, *arrays: Array | None) -> str:
    """Return a hash of some plain values and arrays."""
    state = hashlib.sha256(json.dumps(header).encode())
    for array in arrays:
        if array is None:
            state.update(b"-")
        elif array.size:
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
