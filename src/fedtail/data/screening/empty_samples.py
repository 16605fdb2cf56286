"""Signals, images and texts that hold nothing to learn from. They are found where the data is."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedtail.config.schema import Kind
from fedtail.data.dataset import Array, Dataset
from fedtail.data.read.reading import Reading
from fedtail.errors import FedtailError, listing
from fedtail.events import Notice

_CHUNK_VALUES = 1 << 22
#: With fewer rows, a site may have no texts by chance.
_FEWEST_ROWS = 10


def chunks_of(samples: Array) -> Iterator[Array]:
    """Yield the samples a few at a time, since they may be mapped from a large file."""
    step = max(1, _CHUNK_VALUES // max(1, samples[:1].size))
    for start in range(0, max(1, len(samples)), step):
        yield np.asarray(samples[start : start + step])


def are_constant(kind: Kind, samples: Array) -> Array:
    """Return which signals or images have no two values that differ within a channel."""
    found = []
    for chunk in chunks_of(samples):
        if kind == "signal":
            varies = np.fmin.reduce(chunk, axis=2) < np.fmax.reduce(chunk, axis=2)
        else:
            _, height, width, channels = chunk.shape
            pixels = chunk.reshape(len(chunk), height * width * channels)
            varies = pixels[:, channels:] != pixels[:, :-channels]
        found.append(~varies.any(axis=1))
    return np.concatenate(found)


def are_blank(texts: Array) -> Array:
    """Return which texts are empty or only white space."""
    return np.array([not text.strip() for text in texts], bool)


def array_notices(dataset: Dataset) -> list[Notice]:
    """Return notices of an array's constant signals or images, and of its signals' gaps."""
    notices = []
    total = len(dataset.inputs)
    constant = np.flatnonzero(are_constant(dataset.kind, dataset.inputs))
    if len(constant):
        what = "signals are constant" if dataset.kind == "signal" else "images are blank"
        text = f"Warning: {len(constant):,} of the {total:,} {what}"
        notices.append(Notice(f"{text}.", with_cells=f"{text}: samples {listing(constant, 5)}."))
    if dataset.kind == "signal":
        gaps = sum(np.isnan(chunk).any(axis=(1, 2)).sum() for chunk in chunks_of(dataset.inputs))
        if gaps:
            text = f"{gaps:,} of the {total:,} signals have gaps (NaN)."
            notices.append(Notice(f"{text} A gap counts as its channel's mean."))
    return notices


def with_checked_texts(dataset: Dataset, reading: Reading) -> Dataset:
    """Return a table with a warning for each column of free text that is mostly empty.

    One that is empty at a whole site counts too. Training on empty texts alone is refused.
    """
    if not (dataset.texts and reading.labelled and len(dataset.labels)):
        return dataset
    blank = {name: are_blank(texts) for name, texts in dataset.texts.items()}
    has_only_texts = not dataset.columns and dataset.images is None
    if reading.form is None and has_only_texts and all(rows.all() for rows in blank.values()):
        raise FedtailError(
            f"Every cell of {listing(map(repr, blank))} is empty, and there is no other input. "
            "Name another column with --text."
        )
    notices = list(dataset.notices)
    for name, is_blank in blank.items():
        sites = _sites_with_only(is_blank, dataset)
        if sites or is_blank.mean() > 0.5:
            text = f"Warning: {name!r} has no text in {is_blank.sum():,} of {len(is_blank):,} rows"
            where = f", and none at all at {listing(sites, 5)}" if sites else ""
            notices.append(Notice(f"{text}{where}."))
    return replace(dataset, notices=notices)


def _sites_with_only(marked: Array, dataset: Dataset) -> list[str]:
    """Return the sites all of whose rows are marked."""
    sites = []
    for owner, site in enumerate(dataset.sites):
        are_marked = marked[dataset.owners == owner]
        if len(are_marked) >= _FEWEST_ROWS and are_marked.all():
            sites.append(site)
    return sites
