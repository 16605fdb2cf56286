"""What fedtail made of the data, in words."""

from collections.abc import Sequence

import numpy as np

from fedtail.data.dataset import NOBODY, Array, Column, Dataset, Form
from fedtail.errors import listing

_TYPES = {"number": "Numbers", "boolean": "Booleans", "date": "Dates", "category": "Categories"}


def describe(dataset: Dataset) -> list[str]:
    """Return sentences on a data set's samples, classes, clients and columns."""
    sizes = None
    if dataset.owners is not None:
        owners = dataset.owners[dataset.owners != NOBODY]
        sizes = np.bincount(owners, minlength=len(dataset.sites))
    counts = dataset.target.counts(dataset.labels)
    return sentences(dataset.form, dataset.classes, counts, dataset.sites, sizes)


def sentences(
    form: Form, classes: Sequence[str], counts: Array, sites: Sequence[str], sizes: Array | None
) -> list[str]:
    """Return what `describe` does, from totals alone."""
    if form.kind == "table":
        what = f"rows of {len(form.columns):,} input columns"
    elif form.kind == "signal":
        what = f"signals of {form.shape[0]} channels and {form.shape[1]:,} steps"
    else:
        height, width, channels = form.shape
        colours = {1: "grey", 3: "colour"}.get(channels, f"{channels}-channel")
        what = f"{colours} images of {width}×{height}"
    lines = [f"Read {counts.sum():,} {what}.", _counted("Classes", classes, counts)]
    if sizes is not None:
        lines.append(_counted("Clients", sites, sizes))
    for kind, title in _TYPES.items():
        found = [_column(column) for column in form.columns if column.type == kind]
        if found:
            lines.append(f"{title} ({len(found):,}): {listing(found)}.")
    return lines


def _counted(title: str, names: Sequence[str], counts: Array) -> str:
    """Return a sentence that lists names with their counts, largest first."""
    order = np.argsort(-counts, kind="stable")
    entries = (f"{names[index]} ({counts[index]:,})" for index in order)
    return f"{title} ({len(names):,}): {listing(entries)}."


def _column(column: Column) -> str:
    """Return a column's name, with its order of dates or its number of categories."""
    if column.date_order:
        return f"{column.name} ({column.date_order})"
    if column.categories:
        return f"{column.name} ({len(column.categories)})"
    return column.name
