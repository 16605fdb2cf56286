"""Scaling and encoding, fitted from sums over the clients' training samples."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Self

import numpy as np
from pydantic import BaseModel

from fedtail.config.schema import Kind
from fedtail.data.dataset import Array, Column, Dataset, Form
from fedtail.data.limits import FEWEST_PATIENTS

_CHUNK_VALUES = 1 << 20
#: A block of features has the variance of the table's own columns together, within these bounds.
_LEAST_BLOCK_VARIANCE, _MOST_BLOCK_VARIANCE = 8, 64
#: Dividing by this leaves nothing of a value, so that a model sees only whether a cell is empty.
SCALE_THAT_HIDES = 1e30


@dataclass(frozen=True)
class Moments:
    """Some samples' statistics, for each channel or column."""

    #: The values in one channel, and those that are not empty.
    values: int
    count: Array
    mean: Array
    #: Squared distances from the mean. Raw squares would lose a column such as a timestamp.
    scatter: Array
    #: Values other than 0 and 1.
    graded: Array

    def scatter_about(self, centre: Array) -> Array:
        """Return the summed squared distances from another centre."""
        scatter: Array = self.scatter + self.count * np.square(self.mean - centre)
        return scatter


def moments_of(dataset: Dataset, rows: Array) -> Moments:
    """Return the statistics of these rows, which are read a chunk at a time."""
    step = max(1, _CHUNK_VALUES // max(1, dataset.inputs[0].size))
    chunks = [
        _moments(dataset.kind, dataset.inputs[rows[start : start + step]])
        for start in range(0, len(rows), step)
    ]
    if len(chunks) == 1:
        return chunks[0]
    count = np.sum([chunk.count for chunk in chunks], axis=0)
    mean = np.sum([chunk.count * chunk.mean for chunk in chunks], axis=0) / np.maximum(count, 1)
    return Moments(
        values=sum(chunk.values for chunk in chunks),
        count=count,
        mean=mean,
        scatter=np.sum([chunk.scatter_about(mean) for chunk in chunks], axis=0),
        graded=np.sum([chunk.graded for chunk in chunks], axis=0),
    )


def values_by_channel(dataset: Dataset, rows: Array) -> Iterator[Array]:
    """Yield these rows of a table in chunks. Signals give a row for each of their steps."""
    step = max(1, _CHUNK_VALUES // dataset.inputs[0].size)
    for start in range(0, len(rows), step):
        values = dataset.inputs[rows[start : start + step]]
        if dataset.kind == "signal":
            values = values.transpose(0, 2, 1).reshape(-1, values.shape[1])
        yield values


def sums_within(dataset: Dataset, rows: Array, low: Array, centre: Array, high: Array) -> Array:
    """Return four sums over the values of each column or channel that lie in its range.

    They are of 1, of the distance from the centre, of its square, and of being neither 0 nor 1.
    """
    sums = np.zeros((4, len(centre)))
    for values in values_by_channel(dataset, rows):
        inside = (values >= low) & (values <= high)
        distances = np.where(inside, values - centre, 0)
        graded = inside & (values != 0) & (values != 1)
        sums += [terms.sum(axis=0) for terms in (inside, distances, distances**2, graded)]
    return sums


def category_counts(dataset: Dataset, rows: Array) -> list[dict[str, int]]:
    """Return how many of these rows have each category of each column. A number column has none."""
    counted: list[dict[str, int]] = []
    for index, column in enumerate(dataset.columns):
        if column.categories is None:
            counted.append({})
        else:
            codes, counts = np.unique(dataset.inputs[rows, index], return_counts=True)
            names = [column.categories[int(code)] for code in codes]
            counted.append(dict(zip(names, counts.tolist(), strict=True)))
    return counted


def _moments(kind: Kind, inputs: Array) -> Moments:
    channels = np.moveaxis(inputs, 1 if kind == "signal" else -1, 0)
    values = channels.astype(np.float64, order="C")
    values = values.reshape(len(channels), math.prod(channels.shape[1:]))
    known = ~np.isnan(values)
    count = known.sum(axis=1)
    mean = values.sum(axis=1, where=known) / np.maximum(count, 1)
    scatter = np.square(values - mean[:, None]).sum(axis=1, where=known)
    graded = (known & (values != 0) & (values != 1)).sum(axis=1)
    return Moments(values.shape[1], count, mean, scatter, graded)


def has_too_few_values(count: Array, rows: int) -> Array:
    """Return which columns are empty but for so few rows that a mean would be one patient's."""
    too_few: Array = (count > 0) & (count < min(FEWEST_PATIENTS, rows))
    return too_few


class Preprocessing(BaseModel, frozen=True):
    """How raw inputs become a model's inputs. It is saved with the model.

    Channels and numeric columns are standardised, except columns of only 0 and 1. An empty cell
    or a signal's gap becomes the mean, and a column that had any in training gains a flag for them.
    Categories are one-hot, and one that is not listed is all zeros. A block of a text's or an
    image's features is scaled as a whole, so that it weighs about as much as the table's own
    columns do.
    """

    kind: Kind
    #: One raw sample's shape.
    raw_shape: tuple[int, ...]
    mean: tuple[float, ...]
    scale: tuple[float, ...]
    columns: tuple[Column, ...] = ()
    flagged: tuple[int, ...] = ()
    white: int | None = None
    pixels: bool = True
    #: Where histograms were summed: the range of each number column or signal channel, by which it
    #: is scaled and beyond which it is squeezed, and about where its values that are not stray lay.
    ranges: tuple[tuple[float, float] | None, ...] = ()
    seen: tuple[tuple[float, float] | None, ...] = ()
    #: Its stray values such as 9999, each as a column and a narrow span. Each has a flag, and keeps
    #: its order among the other values unless the model `blanks_stand_ins`.
    stand_ins: tuple[tuple[int, float, float], ...] = ()
    blanks_stand_ins: bool = True
    #: Its columns that are empty in most training rows. A free text is listed by its first feature.
    mostly_empty: tuple[int, ...] = ()
    #: For each of a table's own columns, where they were summed: the share of its cells that are
    #: empty, and the share of each category, or of 0 and 1. Only reasons use them.
    empty_shares: tuple[float, ...] = ()
    value_shares: tuple[tuple[float, ...], ...] = ()

    @classmethod
    def fit(cls, form: Form, total: Moments) -> Self:
        """Return the preprocessing for training samples of this form with these statistics."""
        deviation = np.sqrt(total.scatter / np.maximum(total.count, 1))
        varies = deviation > 1e-12 * np.abs(total.mean)
        binary = (total.graded == 0) & (form.kind == "table")
        mean = np.where(binary, 0, total.mean)
        scale = np.where(varies & ~binary, deviation, 1)
        are_hidden = has_too_few_values(total.count, total.values) & ~binary
        mean[are_hidden], scale[are_hidden] = 0, SCALE_THAT_HIDES
        block_variance = np.clip(form.own_columns, _LEAST_BLOCK_VARIANCE, _MOST_BLOCK_VARIANCE)
        mostly_empty_texts = []
        for start, stop in _blocks(form.columns):
            mean[start:stop] = total.mean[start:stop]
            scale[start:stop] = _block_scales(deviation[start:stop], block_variance)
            # An encoder's features are all 0 for an empty text, and for no other.
            filled = total.graded[start:stop].max()
            if form.columns[start].type == "text" and 2 * filled < total.values:
                mostly_empty_texts.append(start)
        has_flag = (total.count < total.values) & (form.kind == "table")
        return cls(
            kind=form.kind,
            raw_shape=form.shape,
            mean=tuple(mean.tolist()),
            scale=tuple(scale.tolist()),
            columns=tuple(form.columns),
            flagged=tuple(np.flatnonzero(has_flag).tolist()),
            mostly_empty=tuple(mostly_empty_texts),
            white=form.white,
            pixels=form.pixels,
        )

    @property
    def form(self) -> Form:
        return Form(self.kind, self.raw_shape, self.columns, self.white, self.pixels)

    @property
    def flags(self) -> int:
        """The number of a table's inputs that follow those of its columns."""
        return len(self.flagged) + len(self.stand_ins)

    @property
    def flag_spans(self) -> list[tuple[int, float, float]]:
        """For each stand-in, its column and the span of the values that set its flag.

        The span begins halfway from the usual range and has no end, so that no value is taken as
        more ordinary than a less extreme one.
        """
        if self.blanks_stand_ins:
            return list(self.stand_ins)
        spans = []
        for index, value, _ in self.stand_ins:
            low, high = self.ranges[index] or (value, value)
            if value > self.mean[index]:
                spans.append((index, min(value, (high + value) / 2), np.inf))
            else:
                spans.append((index, -np.inf, max(value, (low + value) / 2)))
        return spans

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample as the model sees it, channels first."""
        if self.kind == "table":
            return (sum(column.width for column in self.columns) + self.flags,)
        if self.kind == "image":
            return (self.raw_shape[-1], *self.raw_shape[:-1])
        return self.raw_shape

    @property
    def blocks(self) -> tuple[tuple[int, int], ...]:
        """Where each block of features starts and stops among the model's inputs."""
        added = sum(column.width - 1 for column in self.columns)
        return tuple((start + added, stop + added) for start, stop in _blocks(self.columns))

    @property
    def spans(self) -> dict[str, list[int]]:
        """The model's inputs that each of a table's columns makes, or each channel of a signal."""
        if self.kind == "signal":
            return {f"channel {index + 1}": [index] for index in range(self.raw_shape[0])}
        owners = [index for index, column in enumerate(self.columns) for _ in range(column.width)]
        owners += [*self.flagged, *(index for index, _, _ in self.stand_ins)]
        spans: dict[str, list[int]] = {column.name: [] for column in self.columns}
        for position, index in enumerate(owners):
            spans[self.columns[index].name].append(position)
        return spans

    @property
    def standardised(self) -> tuple[bool, ...]:
        """For a table: whether each of the model's inputs is a scaled number, and not a 0 or 1."""
        flags = []
        for index, column in enumerate(self.columns):
            left_as_it_is = (self.mean[index], self.scale[index]) == (0, 1)
            flags += [column.categories is None and not left_as_it_is] * column.width
        return (*flags, *[False] * self.flags)


def _blocks(columns: Sequence[Column]) -> Iterator[tuple[int, int]]:
    """Yield where each block of features starts and stops among the columns."""
    start = 0
    for column, alike in groupby(columns):
        stop = start + len(list(alike))
        if column.is_feature:
            yield start, stop
        start = stop


def _block_scales(deviations: Array, variance: float) -> Array:
    """Return the scales that give a block this summed variance.

    Its features come out nearly equal, but one that hardly varies is not blown up.
    """
    variances = deviations**2
    if variances.sum() < 1e-12:
        return np.ones_like(deviations)
    softened = variances + 0.1 * variances.mean()
    scales: Array = np.sqrt(softened * (variances / softened).sum() / variance)
    return scales
