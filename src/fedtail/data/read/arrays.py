"""Arrays: `.npz` files, NumPy arrays and tensors, and torch data sets."""

import zipfile
import zlib
from collections.abc import Iterator, Sized
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fedtail.data import limits, names
from fedtail.data.cache import allocate
from fedtail.data.dataset import TEST, TRAIN, VALIDATION, Array, Column, Dataset, Form, unlabelled
from fedtail.data.read.images.labelled import LabelledImages
from fedtail.data.read.reading import Reading
from fedtail.data.read.user_files import open_zip
from fedtail.errors import FedtailError, listing

#: The names of a side's samples and labels in an `.npz` file: Keras's, then MedMNIST's.
_LAYOUTS = (("x_{}", "y_{}"), ("{}_images", "{}_labels"), ("{}_x", "{}_y"))
_SIDES = {"train": TRAIN, "val": VALIDATION, "valid": VALIDATION, "test": TEST}
_WHOLE_SETS = (("x", "y"), ("images", "labels"))
_CHANNELS = (1, 3)


def read_npz(path: Path, wanted: Reading) -> dict[int, Dataset]:
    """A data set for each side. Arrays of Python objects are refused, since they are pickles."""
    open_zip(path, path, whole=True).close()
    pairs = [(side, x.format(n), y.format(n)) for n, side in _SIDES.items() for x, y in _LAYOUTS]
    found = {}
    try:
        with np.load(path, allow_pickle=False) as stored:
            known = {name.lower(): name for name in stored}
            for side, x, y in [*pairs, *((TRAIN, *pair) for pair in _WHOLE_SETS)]:
                if x in known and (y in known or not wanted.labelled):
                    labels = stored[known[y]] if wanted.labelled else None
                    where = f"{known[x]} in {path}"
                    found[side] = from_arrays(stored[known[x]], labels, where, wanted)
                elif x in known:
                    raise FedtailError(f"{path} has {known[x]} but no {y}.")
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise FedtailError(f"Cannot read {path}: {error}") from None
    if not found:
        raise FedtailError(
            f"{path} holds {listing(known.values())}. It needs x_train and y_train (Keras), "
            "train_images and train_labels (MedMNIST), or x and y."
        )
    return dict(sorted(found.items()))


def from_arrays(samples: Any, labels: Any, where: str, wanted: Reading) -> Dataset:
    """Rows make a table. Bytes or squares are images, and other matrices are signals."""
    values, like = as_array(samples, where), wanted.like
    if values.dtype.kind not in "buif" or not 2 <= values.ndim <= 4:
        raise FedtailError(
            f"{where} holds {values.dtype} of shape {values.shape}. Give numbers of shape (sample, "
            "column), (sample, channel, time) or (sample, height, width, channel), or a DataFrame."
        )
    fields = label_fields(labels, len(values), where, wanted)
    if values.ndim == 2:
        _check_finite(values, where, gaps=True)
        digits = len(str(values.shape[1] - 1))
        columns = [Column(f"x{index:0{digits}}") for index in range(values.shape[1])]
        if like is not None and [c.name for c in like.columns] != [c.name for c in columns]:
            needed = (
                f"the columns {listing(c.name for c in like.columns)}"
                if like.columns
                else f"samples of shape {like.shape}"
            )
            raise FedtailError(f"The model takes {needed}, and {where} has shape {values.shape}.")
        return Dataset("table", values.astype(np.float64), columns=columns, **fields)

    _check_finite(values, where, gaps=False)
    pictures = values.ndim == 4 or values.dtype == np.uint8 or values.shape[1] == values.shape[2]
    if like.kind != "image" if like else not pictures:
        longest_last = values.ndim == 4 or (
            values.shape[1:] == like.shape if like else values.shape[1] < values.shape[2]
        )
        values = values if longest_last else values.transpose(0, 2, 1)
        return _checked(
            Dataset("signal", values.astype(np.float32, order="C"), **fields), like, where
        )

    values = values[..., None] if values.ndim == 3 else values
    if values.shape[-1] not in _CHANNELS and (like is None or values.shape[1:] != like.shape):
        if values.shape[1] in _CHANNELS or values.shape[2] == values.shape[3] > values.shape[1]:
            values = values.transpose(0, 2, 3, 1)
        elif values.shape[1] == values.shape[2] == values.shape[3]:
            raise FedtailError(f"{where} holds volumes of shape {values.shape[1:]}, not images.")
    pixels = values.size == 0 or (values.min() >= 0 and values.max() <= 255)
    pixels = pixels and (values.dtype.kind != "f" or bool(like and (values % 1 == 0).all()))
    if like is not None and like.pixels != pixels and (like.pixels or values.dtype == np.uint8):
        needed = "whole numbers from 0 to 255" if like.pixels else "floats, scaled as in training"
        raise FedtailError(f"The model takes images as {needed}, and {where} holds others.")
    dtype = np.uint8 if (like.pixels if like else pixels) else np.float32
    return _checked(Dataset("image", values.astype(dtype, order="C"), **fields), like, where)


def from_items(items: Any, where: str, wanted: Reading) -> Dataset | LabelledImages:
    """A torch data set or a list: (sample, label) pairs, or bare samples. Each is read once."""

    def each() -> Iterator[tuple[Any, Any]]:
        indexed = isinstance(items, Sized) and hasattr(items, "__getitem__")
        for item in (items[i] for i in range(len(items))) if indexed else items:
            if isinstance(item, dict):
                label = wanted.options.label or "label"
                item = next(own for name, own in item.items() if name != label), item.get(label)
            if isinstance(item, tuple) or (wanted.labelled and isinstance(item, list)):
                yield item[0], item[1] if len(item) > 1 else None
            else:
                yield item, None

    pairs = list(each())
    if not pairs:
        raise FedtailError(f"{where} has no samples.")
    samples, labels = zip(*pairs, strict=True)
    if wanted.labelled and any(label is None for label in labels):
        raise FedtailError(f"{where} must give a (sample, label) pair for each item.")
    targets = np.stack([as_array(label, where) for label in labels]) if wanted.labelled else None
    known = getattr(items, "classes", None)
    if (
        targets is not None
        and known is not None
        and targets.dtype.kind in "iu"
        and targets.max() < len(known)
    ):
        targets = np.array([str(name) for name in known])[targets]
    if all(isinstance(sample, Image.Image) for sample in samples):
        fields = label_fields(targets, len(samples), where, wanted)
        return LabelledImages(
            lambda: ((f"{i} of {where}", s) for i, s in enumerate(samples)), fields, []
        )
    first = as_array(samples[0], where)
    values = allocate(
        (len(samples), *first.shape), np.result_type(*{as_array(s, where).dtype for s in samples})
    )
    for index, sample in enumerate(samples):
        if (own := as_array(sample, where)).shape != first.shape:
            raise FedtailError(
                f"Sample {index} of {where} has shape {own.shape}, and the first has {first.shape}."
            )
        values[index] = own
    return from_arrays(values, targets, where, wanted)


def as_array(value: Any, where: str) -> Array:
    try:
        return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except ValueError:
        raise FedtailError(f"The samples of {where} do not all have one shape.") from None


def label_fields(labels: Any, count: int, where: str, wanted: Reading) -> dict[str, Any]:
    """`labels` and `classes`, from names, numbers or one-hot rows."""
    if labels is None:
        if wanted.labelled:
            raise FedtailError(f"{where} has no labels. Give the pair (samples, labels).")
        return unlabelled(count)
    values = as_array(labels, where)
    if values.ndim == 2 and values.shape[1] > 1:
        if not (np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all()):
            raise FedtailError(f"{where} has several labels a sample, and fedtail needs one class.")
        values = values.argmax(axis=1)
    values = values.reshape(-1)
    if len(values) != count:
        raise FedtailError(f"{where} has {count:,} samples but {len(values):,} labels.")
    texts = [text.decode() if isinstance(text, bytes) else text for text in values.tolist()]
    if gaps := [
        index for index, text in enumerate(texts) if str(text) in ("nan", "<NA>") or text is None
    ]:
        raise FedtailError(f"Sample {gaps[0]} of {where} has no label.")
    codes, classes = names.encode_all(map(str, texts), wanted.exact)
    if values.dtype.kind == "f" and (values % 1).any() and len(classes) > limits.GRADES:
        raise FedtailError(f"The labels of {where} are continuous, and fedtail needs classes.")
    return {"labels": codes, "classes": classes}


def _check_finite(values: Array, where: str, gaps: bool) -> None:
    if values.dtype.kind == "f":
        bad = np.isinf(values) if gaps else ~np.isfinite(values)
        if bad.any():
            sample, what = np.unravel_index(bad.argmax(), bad.shape)[0], "" if gaps else "NaN or "
            raise FedtailError(f"Sample {sample} of {where} holds {what}infinity.")


def _checked(dataset: Dataset, like: Form | None, where: str) -> Dataset:
    if like is not None and dataset.inputs.shape[1:] != like.shape:
        raise FedtailError(
            f"The model takes samples of shape {like.shape}, and {where} has "
            f"{dataset.inputs.shape[1:]}."
        )
    return dataset
