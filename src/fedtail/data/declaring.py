"""Samples under a declared schema, so that no sample decides how another is treated."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import tomli_w

from fedtail.config.declared import DeclaredColumn, DeclaredImages, DeclaredSchema
from fedtail.data import names
from fedtail.data.dataset import TRAIN, Array, Column, Dataset, Form
from fedtail.data.left_out import Reason, without_rows
from fedtail.data.preprocessing import Preprocessing
from fedtail.errors import FedtailError, listing
from fedtail.events import Notice
from fedtail.migrate import FORMAT

#: A drafted range leaves out this share of the values at each end.
_CLIPPED_SHARE = 0.01
#: A draft does not name a category of fewer rows, which may be one person's.
_FEWEST_NAMED = 10
_DRAFT_HEADER = """\
# A DRAFT, made from data. Whatever stays in it is not covered by a run's ε.
# Have people check each class, category and range against what is known without the data.
# Rows of other classes are left out. Another category sets no input. A number outside its range
# counts as the nearer end, and narrow ranges give better models. Dates are days since 1970.
"""


def form_of(schema: DeclaredSchema) -> Form:
    """Return the form in which samples are read."""
    images = schema.images
    if images is not None:
        shape = (images.height, images.width, images.channels)
        return Form("image", shape, white=images.white, pixels=images.pixels)
    columns = []
    for name, declared in schema.columns.items():
        kind = "category" if declared.categories else declared.type or "number"
        columns.append(Column(name, declared.categories, kind, text_only=False))
    return Form("table", (len(columns),), columns, pixels=False)


def scaling_of(schema: DeclaredSchema, form: Form) -> Preprocessing:
    """Return what takes each range to −1 and 1. `form` is that of a table, or of features."""
    mean, scale = np.zeros(len(form.columns)), np.ones(len(form.columns))
    flagged = []
    for index, declared in enumerate(schema.columns.values()):
        if declared.range not in (None, (0, 1)):
            low, high = declared.range or ()
            mean[index], scale[index] = low / 2 + high / 2, high / 2 - low / 2
        if declared.may_be_empty and declared.categories is None:
            flagged.append(index)
    return Preprocessing(
        kind="table",
        raw_shape=form.shape,
        mean=tuple(mean.tolist()),
        scale=tuple(scale.tolist()),
        columns=tuple(form.columns),
        flagged=tuple(flagged),
        white=form.white,
        pixels=False,
    )


def conformed(
    dataset: Dataset, schema: DeclaredSchema, exact_names: bool, may_be_empty: bool = False
) -> Dataset:
    """Return samples that were read in the schema's form, with its classes and with `units`.

    A real site's `may_be_empty`, since a failure would tell the server that it has no such class.
    """
    _check_distinct(schema.classes, "classes", exact_names)
    for name, declared in schema.columns.items():
        _check_distinct(declared.categories or (), f"categories of {name!r}", exact_names)
    form = form_of(schema)
    if (dataset.kind, dataset.form.shape) != (form.kind, form.shape):
        raise FedtailError(
            f"The schema describes {form.kind}s of shape {form.shape}, and the data has "
            f"{dataset.kind}s of shape {dataset.form.shape}."
        )
    labels = np.array(names.positions(dataset.classes, schema.classes))[dataset.labels]
    is_unlisted = labels < 0
    if is_unlisted.all() and not may_be_empty:
        raise FedtailError(
            f"No sample has one of the schema's classes. The data has {listing(dataset.classes)}."
        )
    notices = list(dataset.notices)
    if is_unlisted.any():
        dataset = without_rows(dataset, is_unlisted, Reason.UNDECLARED_CLASS)
        unlisted = [dataset.classes[label] for label in np.unique(dataset.labels[is_unlisted])]
        text = f"Left out {is_unlisted.sum():,} samples of classes that the schema lacks"
        notices.append(Notice(f"{text}: {listing(unlisted)}."))
    return replace(
        dataset,
        labels=labels.clip(0),
        classes=list(schema.classes),
        notices=notices,
        units=_record_hashes(dataset, form, labels) if dataset.groups is None else dataset.groups,
    )


def drafted(dataset: Dataset) -> DeclaredSchema:
    """Return a schema that suits these samples. Its ranges are rounded outwards."""
    if dataset.target.multi_label or dataset.form.needs_encoding:
        raise FedtailError(
            "--epsilon and its schema need one class a sample, and either a table's columns or "
            "images. They take no free text, joined inputs or several labels."
        )
    classes = tuple(dataset.classes)
    if dataset.kind == "table":
        pairs = zip(dataset.columns, dataset.inputs.T, strict=True)
        columns = {column.name: _drafted_column(column, values) for column, values in pairs}
        return DeclaredSchema(classes=classes, columns=columns)
    form = dataset.form
    if dataset.kind != "image" or form.shape[-1] not in (1, 3):
        raise FedtailError("--epsilon works on tables, and on images under a frozen backbone.")
    sizes = dict(zip(("height", "width", "channels"), form.shape, strict=True))
    images = DeclaredImages.model_validate({**sizes, "white": form.white, "pixels": form.pixels})
    return DeclaredSchema(classes=classes, images=images)


def draft_text(schema: DeclaredSchema) -> str:
    """Return a drafted schema's file."""
    return f"{_DRAFT_HEADER}\n{tomli_w.dumps({'format': FORMAT, **json.loads(schema.text)})}"


def _drafted_column(column: Column, values: Array) -> DeclaredColumn:
    if column.categories is not None:
        counts = np.bincount(values.astype(np.int64), minlength=len(column.categories))
        common = np.array(column.categories, object)[counts >= _FEWEST_NAMED]
        return DeclaredColumn(categories=tuple(common) or ("",))
    filled = values[~np.isnan(values)]
    may_be_empty = len(filled) < len(values)
    if column.type == "boolean":
        return DeclaredColumn(type="boolean", may_be_empty=may_be_empty)
    kind = {"type": "date"} if column.type == "date" else {}
    return DeclaredColumn.model_validate(
        {"range": _rounded_range(filled), "may_be_empty": may_be_empty, **kind}
    )


def _rounded_range(values: Array) -> tuple[float, float]:
    if np.isin(values, (0, 1)).all():
        return 0.0, 1.0
    low, high = np.quantile(values, [_CLIPPED_SHARE, 1 - _CLIPPED_SHARE])
    if low == high:
        low, high = values.min(), values.max()
    if low == high:
        high = low + max(abs(low), 1)
    step = 10.0 ** math.floor(math.log10((high - low) / 3))
    ends = math.floor(low / step) * step, math.ceil(high / step) * step
    return float(f"{ends[0]:.15g}"), float(f"{ends[1]:.15g}")


def _record_hashes(dataset: Dataset, form: Form, labels: Array) -> Array:
    """Return a hash of each record. Equal records are numbered, or all would go to one side."""
    sides = np.full(len(labels), TRAIN) if dataset.sides is None else dataset.sides
    contents = _content_hashes(dataset, form)
    seen: Counter[tuple[int, ...]] = Counter()
    digests = []
    for record in zip(contents.tolist(), labels.tolist(), sides.tolist(), strict=True):
        seen[record] += 1
        digests.append(hashlib.sha256(repr((record, seen[record])).encode()).digest()[:8])
    return np.frombuffer(b"".join(digests), "<u8")


def _content_hashes(dataset: Dataset, form: Form) -> Array:
    """Return a hash of each sample that does not depend on which categories the others have."""
    if dataset.kind != "table":
        return dataset.sample_hashes
    rows = np.nan_to_num(dataset.inputs, nan=np.inf)
    for index, (given, declared) in enumerate(zip(dataset.columns, form.columns, strict=True)):
        if declared.categories is not None:
            places = np.array(names.positions(given.categories or (), declared.categories))
            rows[:, index] = places[rows[:, index].astype(np.int64)]
    digests = (hashlib.sha256(row.tobytes()).digest()[:8] for row in rows)
    return np.frombuffer(b"".join(digests), "<u8")


def _check_distinct(listed: Iterable[str], what: str, exact: bool) -> None:
    """Refuse names that a reader would merge, since the commoner spelling would take all rows."""
    seen: dict[str, str] = {}
    for name in listed:
        key = names.key(name, exact)
        if key in seen:
            raise FedtailError(
                f"The schema has {seen[key]!r} and {name!r} among its {what}. Keep one, or if they "
                "differ, add --set data.exact_names=true."
            )
        seen[key] = name
