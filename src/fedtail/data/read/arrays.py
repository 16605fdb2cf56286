"""Arrays: `.npz` files, NumPy arrays and tensors, and torch data sets.

An `.npz` file holds `x` and `y`; or Keras's `x_train`, `y_train`, `x_test` and so on; or MedMNIST's
`train_images`, `train_labels` and so on. Several labels are a 2-D array of 0, 1 and NaN, whose
columns an array `classes` can name.

- A 2-D array is a table.
- A 3-D array is grey images if it holds bytes or its samples are square. Otherwise it is signals,
  with time on the longer axis.
- A 4-D array is images, except that (sample, channel, 1, time) is signals.

A gap in a signal is NaN, and counts as its channel's mean. A torch data set is read once.
"""

import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fedtail.data import limits, names
from fedtail.data.cache import allocate
from fedtail.data.dataset import TEST, TRAIN, VALIDATION, Array, Column, Dataset, Form, unlabelled
from fedtail.data.read.images.decode import LabelledImages
from fedtail.data.read.reading import Reading
from fedtail.data.read.tables.label_marks import empty_mark
from fedtail.data.read.user_files import open_zip
from fedtail.data.screening.empty_samples import array_notices, chunks_of
from fedtail.errors import FedtailError, listing
from fedtail.events import Notice, NoticeKind

#: The names of a side's samples and labels in an `.npz` file: Keras's, then MedMNIST's.
_LAYOUTS = (("x_{}", "y_{}"), ("{}_images", "{}_labels"), ("{}_x", "{}_y"))
_SIDES = {"train": TRAIN, "val": VALIDATION, "valid": VALIDATION, "test": TEST}
_WHOLE_SETS = (("x", "y"), ("images", "labels"))
#: The array that names the columns of 2-D labels.
_LABEL_NAMES = "classes"
_CHANNELS = (1, 3)
#: In a private run: the class of a sample with no usable label, which no schema lists.
_NO_CLASS = "(no class)"


def read_npz(path: Path, reading: Reading) -> dict[int, Dataset]:
    """Return a data set for each side. Arrays of Python objects, being pickles, are refused."""
    open_zip(path, path, whole=True).close()
    layouts = [
        (side, samples_key.format(word), labels_key.format(word))
        for word, side in _SIDES.items()
        for samples_key, labels_key in _LAYOUTS
    ]
    layouts += [(TRAIN, samples_key, labels_key) for samples_key, labels_key in _WHOLE_SETS]
    found = {}
    try:
        with np.load(path, allow_pickle=False) as stored:
            spelling = {name.lower(): name for name in stored}
            for side, samples_key, labels_key in layouts:
                if samples_key not in spelling:
                    continue
                name = spelling[samples_key]
                if reading.labelled and labels_key not in spelling:
                    raise FedtailError(f"{path} has {name} but no {labels_key}.")
                labels = stored[spelling[labels_key]] if reading.labelled else None
                where = f"{name} in {path}"
                if reading.each_alone and labels is not None:
                    columns = stored[spelling[_LABEL_NAMES]] if _LABEL_NAMES in spelling else None
                    labels = _class_texts(labels, columns)
                    found[side] = _images_one_by_one(stored[name], labels, where, reading)
                    continue
                found[side] = from_arrays(stored[name], labels, where, reading)
                if _LABEL_NAMES in spelling and found[side].target.multi_label:
                    found[side] = _named(found[side], stored[spelling[_LABEL_NAMES]], path)
    except MemoryError as error:
        raise FedtailError(f"{path} is damaged, or too large for this machine: {error}") from None
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise FedtailError(f"Cannot read {path}: {error}") from None
    if not found:
        raise FedtailError(
            f"{path} holds {listing(spelling.values())}. It needs x_train and y_train (Keras), "
            "train_images and train_labels (MedMNIST), or x and y."
        )
    return dict(sorted(found.items()))


def _class_texts(labels: Array, columns: Array | None) -> list[str]:
    """Return each sample's class, whatever the others' are. `columns` name one-hot labels."""
    if labels.ndim != 2 or labels.shape[1] == 1:
        texts = [
            label.decode(errors="replace") if isinstance(label, bytes) else str(label)
            for label in labels.ravel().tolist()
        ]
        return [_NO_CLASS if text in ("", "nan") else text for text in texts]
    classes = (np.arange(labels.shape[1]) if columns is None else columns.ravel()).astype(str)
    is_one_hot = ((labels == 1).sum(axis=1) == 1) & ((labels != 0).sum(axis=1) == 1)
    return list(np.where(is_one_hot, classes[(labels == 1).argmax(axis=1)], _NO_CLASS))


def _images_one_by_one(images: Array, labels: list[str], where: str, reading: Reading) -> Dataset:
    """Return a private run's images, in which one with values that cannot be used is black."""
    assert reading.form is not None
    is_unusable = np.zeros(len(images), bool)
    if images.dtype.kind in "iuf" and images.dtype != np.uint8:
        for index, image in enumerate(images):
            is_unusable[index] = not (np.abs(image) <= np.finfo(np.float32).max).all()
            if reading.form.pixels:
                is_unusable[index] |= not np.isin(image, range(256)).all()
        images[is_unusable] = 0
    dataset = from_arrays(images, labels, where, reading)
    if not is_unusable.any():
        return dataset
    needed = "whole numbers from 0 to 255" if reading.form.pixels else "finite numbers"
    text = (
        f"Warning: {is_unusable.sum():,} of {len(images):,} images are not all {needed}, and count "
        "as black."
    )
    return replace(dataset, notices=[*dataset.notices, Notice(text, NoticeKind.DOUBTFUL_CELLS)])


def _named(dataset: Dataset, classes: Array, path: Path) -> Dataset:
    """Return the samples with these names for their several labels."""
    written = classes.astype(str).ravel().tolist()
    if not len(set(map(names.key, written))) == len(written) == len(dataset.classes):
        raise FedtailError(f"{path} needs {len(dataset.classes)} distinct names in {_LABEL_NAMES}.")
    return replace(dataset, classes=written)


def from_arrays(samples: Any, labels: Any, where: str, reading: Reading) -> Dataset:
    """Return rows as a table, bytes or squares as images, and other matrices as signals."""
    values = as_array(samples, where)
    form = reading.form
    if values.dtype.kind not in "buif" or not 2 <= values.ndim <= 4:
        raise FedtailError(
            f"{where} holds {values.dtype} of shape {values.shape}. Give numbers of shape (sample, "
            "column), (sample, channel, time) or (sample, height, width, channel), or a DataFrame."
        )
    fields = label_fields(labels, len(values), where, reading)
    if 0 in values.shape[1:]:
        raise FedtailError(f"The samples of {where} hold no values: its shape is {values.shape}.")
    if values.ndim == 2:
        limits.check(values.shape[1], limits.COLUMNS, "columns", where)
        _check_finite(values, where, gaps=True)
        columns = _numbered_columns(values, form, where)
        return Dataset("table", values.astype(np.float64), columns=columns, **fields)

    is_one_row_high = values.ndim == 4 and values.shape[2] == 1 and values.shape[3] not in _CHANNELS
    if is_one_row_high and (not form or form.kind == "signal"):
        # Sensor windows for a 2-D convolution are (sample, channel, 1, time).
        values = values[:, :, 0].astype(np.float32)
        are_images = False
    elif form is None:
        square = values.shape[1] == values.shape[2]
        are_images = values.ndim == 4 or values.dtype == np.uint8 or square
    else:
        are_images = form.kind == "image"
    if are_images:
        dataset = Dataset("image", _as_images(values, form, where), **fields)
    else:
        dataset = Dataset("signal", _as_signals(values, form), **fields)
    _check_size(dataset.form, where)
    _check_finite(dataset.inputs, where, gaps=dataset.kind == "signal")
    if form is not None and dataset.inputs.shape[1:] != form.shape:
        raise FedtailError(
            f"The model takes samples of shape {form.shape}, and {where} has "
            f"{dataset.inputs.shape[1:]}."
        )
    if not reading.labelled:
        return dataset  # A prediction has a warning for each such sample.
    return replace(dataset, notices=array_notices(dataset))


def _check_size(form: Form, where: str) -> None:
    """Refuse signals or images that are larger than fedtail takes."""
    sample = f"Each sample of {where}"
    limits.check(form.channels, limits.COLUMNS, "channels", sample)
    if form.kind == "signal":
        limits.check(math.prod(form.shape), limits.SIGNAL_VALUES, "values", sample)
    else:
        limits.check(math.prod(form.shape[:2]), limits.PIXELS, "pixels", sample)


def _numbered_columns(values: Array, form: Form | None, where: str) -> list[Column]:
    """Return the columns x0, x1 and so on. A model must have been trained on just those."""
    digits = len(str(values.shape[1] - 1))
    numbered = [f"x{index:0{digits}}" for index in range(values.shape[1])]
    if form is not None:
        trained_on = [column.name for column in form.columns]
        if trained_on != numbered:
            needed = (
                f"the columns {listing(trained_on)}"
                if trained_on
                else f"samples of shape {form.shape}"
            )
            raise FedtailError(f"The model takes {needed}, and {where} has shape {values.shape}.")
    return [Column(name) for name in numbered]


def _as_signals(values: Array, form: Form | None) -> Array:
    """Return (sample, channel, time). Unless the form says otherwise, time is the longer axis."""
    if values.ndim == 3:
        time_is_last = values.shape[1:] == form.shape if form else values.shape[1] < values.shape[2]
        if not time_is_last:
            values = values.transpose(0, 2, 1)
    return values.astype(np.float32, order="C")


def _as_images(values: Array, form: Form | None, where: str) -> Array:
    """Return (sample, height, width, channel), as bytes or as floats on the user's own scale."""
    if values.ndim == 3:
        values = values[..., None]
    _, first, second, third = values.shape
    fits_form = form is not None and values.shape[1:] == form.shape
    if third not in _CHANNELS and not fits_form:
        if first in _CHANNELS or second == third > first:
            values = values.transpose(0, 2, 3, 1)
        elif first == second == third:
            raise FedtailError(f"{where} holds volumes of shape {values.shape[1:]}, not images.")

    are_bytes = values.size == 0 or (values.min() >= 0 and values.max() <= 255)
    if are_bytes and values.dtype.kind == "f":
        # Floats count as bytes only for a model, and only if they are whole.
        are_bytes = form is not None and bool((values % 1 == 0).all())
    if form is None:
        return values.astype(np.uint8 if are_bytes else np.float32, order="C")
    if form.pixels != are_bytes and (form.pixels or values.dtype == np.uint8):
        needed = "whole numbers from 0 to 255" if form.pixels else "floats, scaled as in training"
        raise FedtailError(f"The model takes images as {needed}, and {where} holds others.")
    return values.astype(np.uint8 if form.pixels else np.float32, order="C")


def from_items(items: Any, where: str, reading: Reading) -> Dataset | LabelledImages:
    """Return the (sample, label) pairs or bare samples of a torch data set or a list."""
    pairs = list(_pairs(items, reading))
    if not pairs:
        raise FedtailError(f"{where} has no samples.")
    samples, given_labels = zip(*pairs, strict=True)
    labels = None
    if reading.labelled:
        if any(label is None for label in given_labels):
            raise FedtailError(f"{where} must give a (sample, label) pair for each item.")
        labels = np.stack([as_array(label, where) for label in given_labels])
        classes = getattr(items, "classes", None)
        are_positions = labels.size == len(labels) and labels.dtype.kind in "iu"
        if classes is not None and are_positions and labels.max() < len(classes):
            labels = np.array([str(name) for name in classes])[labels]
    if not all(isinstance(sample, Image.Image) for sample in samples):
        return from_arrays(_stacked(samples, where), labels, where, reading)

    def pictures() -> Iterator[tuple[str, Image.Image]]:
        return ((f"{index} of {where}", sample) for index, sample in enumerate(samples))

    return LabelledImages(pictures, label_fields(labels, len(samples), where, reading), [])


def _pairs(items: Any, reading: Reading) -> Iterator[tuple[Any, Any]]:
    """Yield each item's sample, and its label or None. Each item is read once."""
    each = items
    if isinstance(items, Sized) and hasattr(items, "__getitem__"):
        each = map(items.__getitem__, range(len(items)))
    label_key = reading.options.label or "label"
    for item in each:
        if isinstance(item, dict):
            sample = next(value for name, value in item.items() if name != label_key)
            yield sample, item.get(label_key)
        elif isinstance(item, tuple) or (reading.labelled and isinstance(item, list)):
            yield item[0], item[1] if len(item) > 1 else None
        else:
            yield item, None


def _stacked(samples: Sequence[Any], where: str) -> Array:
    """Return the samples as one array, which is on disk if it is large."""
    shape = as_array(samples[0], where).shape
    dtype = np.result_type(*{as_array(sample, where).dtype for sample in samples})
    values = allocate((len(samples), *shape), dtype)
    for index, sample in enumerate(samples):
        array = as_array(sample, where)
        if array.shape != shape:
            raise FedtailError(
                f"Sample {index} of {where} has shape {array.shape}, and the first has {shape}."
            )
        values[index] = array
    return values


def as_array(value: Any, where: str) -> Array:
    """Return a tensor, list or array as a NumPy array."""
    try:
        return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except ValueError:
        raise FedtailError(f"The samples of {where} do not all have one shape.") from None


def label_fields(labels: Any, count: int, where: str, reading: Reading) -> dict[str, Any]:
    """Return `labels` and `classes`, from names, numbers or rows of 0 and 1."""
    if labels is None:
        if reading.labelled:
            raise FedtailError(f"{where} has no labels. Give the pair (samples, labels).")
        return unlabelled(count)
    values = as_array(labels, where)
    has_marks = values.ndim == 2 and values.shape[1] > 1
    if not has_marks:
        values = values.reshape(-1)
    if len(values) != count:
        raise FedtailError(f"{where} has {count:,} samples but {len(values):,} labels.")
    if has_marks:
        classes = [str(name) for name in getattr(labels, "columns", range(values.shape[1]))]
        return {"labels": _marks(values, where, reading), "classes": classes}
    texts = [text.decode() if isinstance(text, bytes) else text for text in values.tolist()]
    for index, text in enumerate(texts):
        if text is None or str(text) in ("nan", "<NA>"):
            raise FedtailError(f"Sample {index} of {where} has no label.")
    codes, classes = names.encode_all(map(str, texts), reading.exact)
    if values.dtype.kind == "f" and (values % 1).any() and len(classes) > limits.GRADES:
        raise FedtailError(f"The labels of {where} are continuous, and fedtail needs classes.")
    return {"labels": codes, "classes": classes}


def _marks(values: Array, where: str, reading: Reading) -> Array:
    """Return the marks in rows of 0 and 1, where NaN or None is an empty cell."""
    import pandas as pd

    limits.check(values.shape[1], limits.LABELS, "labels", where)
    is_empty = pd.isna(values)
    filled = np.where(is_empty, 0, values)
    if filled.dtype.kind in "US" or not ((filled == 0) | (filled == 1)).all():
        raise FedtailError(
            f"{where} has several labels a sample, so each must be 0, 1, or NaN for unknown."
        )
    return np.where(is_empty, empty_mark(reading.options), filled).astype(np.int8)


def _check_finite(values: Array, where: str, gaps: bool) -> None:
    """Refuse infinity, and NaN too unless the samples may have gaps."""
    if values.dtype.kind != "f":
        return
    start = 0
    for chunk in chunks_of(values):
        bad = np.isinf(chunk) if gaps else ~np.isfinite(chunk)
        if bad.any():
            sample = f"Sample {start + np.unravel_index(bad.argmax(), bad.shape)[0]} of {where}"
            if gaps:
                raise FedtailError(f"{sample} holds infinity. Give a missing value as NaN.")
            raise FedtailError(f"{sample} holds NaN or infinity, and an image cannot have gaps.")
        start += len(chunk)
