"""What fedtail made of the data, in words."""

from collections.abc import Sequence

import numpy as np

from fedtail.data.dataset import NOBODY, Array, Column, Dataset, Form
from fedtail.data.targets import Target
from fedtail.errors import listing

_TYPES = {"number": "Numbers", "boolean": "Booleans", "date": "Dates", "category": "Categories"}


def describe(dataset: Dataset) -> list[str]:
    """Return sentences on a data set's samples, classes, clients and columns."""
    sizes = None
    if dataset.owners is not None:
        owners = dataset.owners[dataset.owners != NOBODY]
        sizes = np.bincount(owners, minlength=len(dataset.sites))
    target = dataset.target
    return sentences(dataset.form, target, target.tally(dataset.labels), dataset.sites, sizes)


def sentences(
    form: Form, target: Target, tally: Array, sites: Sequence[str], sizes: Array | None
) -> list[str]:
    """Return what `describe` does, from totals alone."""
    if form.kind == "table":
        what = _rows(form)
    elif form.kind == "signal":
        what = f"signals of {form.shape[0]} channels and {form.shape[1]:,} steps"
    else:
        what = _images(form)
    title = "Labels, of which a sample has any number" if target.multi_label else "Classes"
    lines = [f"Read {target.samples(tally):,} {what}."]
    lines.append(_counted(title, target.classes, target.cases(tally)))
    unknown = target.unknown(tally)
    if unknown.any():
        partly_known = np.array(target.classes, object)[unknown > 0].tolist()
        lines.append(_counted("Unknown in some samples", partly_known, unknown[unknown > 0]))
    if sizes is not None:
        lines.append(_counted("Sites", sites, sizes))
    for kind, title in _TYPES.items():
        found = [_column(column) for column in form.columns if column.type == kind]
        if found:
            lines.append(f"{title} ({len(found):,}): {listing(found)}.")
    if form.texts:
        lines.append(f"Free text ({len(form.texts):,}): {listing(form.texts)}.")
    return lines


def _rows(form: Form) -> str:
    what = f"rows of {len(form.columns) + len(form.texts):,} input columns"
    return what if form.image is None else f"{what}, with {_images(form.image)}"


def _images(form: Form) -> str:
    height, width, channels = form.shape
    colours = {1: "grey", 3: "colour"}.get(channels, f"{channels}-channel")
    return f"{colours} images of {width}×{height}"


def _counted(title: str, names: Sequence[str], counts: Array) -> str:
    """Return a sentence that lists names with their counts, largest first."""
    order = np.argsort(-counts, kind="stable")
    entries = (f"{names[index]} ({counts[index]:,})" for index in order)
    return f"{title} ({len(names):,}): {listing(entries) or 'none'}."


def _column(column: Column) -> str:
    """Return a column's name, with its order of dates or its number of categories."""
    if column.date_order:
        return f"{column.name} ({column.date_order})"
    if column.categories:
        return f"{column.name} ({len(column.categories)})"
    return column.name
