"""What fedtail made of the data, in words."""

from collections.abc import Sequence

import numpy as np

from fedtail.data.dataset import Array, Column, Dataset, Form
from fedtail.errors import listing

_TYPES = {"number": "Numbers", "boolean": "Booleans", "date": "Dates", "category": "Categories"}


def describe(dataset: Dataset) -> list[str]:
    sizes = (
        None
        if dataset.owners is None
        else np.bincount(dataset.owners + 1, minlength=len(dataset.sites) + 1)[1:]
    )
    counts = np.bincount(dataset.labels, minlength=len(dataset.classes))
    return sentences(dataset.form, dataset.classes, counts, dataset.sites, sizes)


def sentences(
    form: Form, classes: Sequence[str], counts: Array, sites: Sequence[str], sizes: Array | None
) -> list[str]:
    if form.kind == "table":
        what = f"rows of {len(form.columns):,} input columns"
    elif form.kind == "signal":
        what = f"signals of {form.shape[0]} channels and {form.shape[1]:,} steps"
    else:
        height, width, channels = form.shape
        colours = {1: "grey", 3: "colour"}.get(channels, f"{channels}-channel")
        what = f"{colours} images of {width}×{height}"
    lines = [f"Read {counts.sum():,} {what}.", _counted("Classes", classes, counts)]
    lines += [] if sizes is None else [_counted("Clients", sites, sizes)]
    for kind, title in _TYPES.items():
        if found := [_column(column) for column in form.columns if column.type == kind]:
            lines.append(f"{title} ({len(found):,}): {listing(found)}.")
    return lines


def _counted(title: str, names: Sequence[str], counts: Array) -> str:
    order = np.argsort(-counts, kind="stable")
    return f"{title} ({len(names):,}): {listing(f'{names[at]} ({counts[at]:,})' for at in order)}."


def _column(column: Column) -> str:
    detail = column.date_order or (column.categories and len(column.categories))
    return f"{column.name} ({detail})" if detail else column.name
