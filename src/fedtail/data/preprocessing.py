"""Scaling and encoding, fitted from the sum of clients' summaries of their training data."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np
from pydantic import BaseModel

from fedtail.config.schema import Kind
from fedtail.data.dataset import Array, Column, Dataset, Form
from fedtail.data.names import positions

_CHUNK_VALUES = 1 << 20


@dataclass(frozen=True)
class Moments:
    """What one client tells about each channel or column. Summaries add up."""

    rows: int
    count: Array
    mean: Array
    #: Squared distances from the mean. Raw squares would lose a column such as a timestamp.
    scatter: Array
    #: Values other than 0 and 1.
    graded: Array
    #: The (column, category) pairs that occur.
    categories: frozenset[tuple[int, int]]

    def __add__(self, other: Self) -> "Moments":
        count = self.count + other.count
        shift, share = other.mean - self.mean, other.count / np.maximum(count, 1)
        return Moments(
            self.rows + other.rows,
            count,
            self.mean + shift * share,
            self.scatter + other.scatter + shift**2 * self.count * share,
            self.graded + other.graded,
            self.categories | other.categories,
        )


def summarise(dataset: Dataset, rows: Array) -> Moments:
    """One client's summary of its training rows."""
    step = max(1, _CHUNK_VALUES // dataset.inputs[0].size)
    chunks = (rows[start : start + step] for start in range(0, len(rows), step))
    return reduce(Moments.__add__, (_summary(dataset, dataset.inputs[chunk]) for chunk in chunks))


def _summary(dataset: Dataset, inputs: Array) -> Moments:
    channels = np.moveaxis(inputs, 1 if dataset.kind == "signal" else -1, 0)
    values = channels.astype(np.float64, order="C").reshape(len(channels), -1)
    known = ~np.isnan(values)
    count = known.sum(axis=1)
    mean = values.sum(axis=1, where=known) / np.maximum(count, 1)
    scatter = np.square(values - mean[:, None]).sum(axis=1, where=known)
    graded = (known & (values != 0) & (values != 1)).sum(axis=1)
    categories = frozenset(
        (index, int(code))
        for index, column in enumerate(dataset.columns)
        if column.categories is not None
        for code in np.unique(values[index])
    )
    return Moments(values.shape[1], count, mean, scatter, graded, categories)


class Preprocessing(BaseModel, frozen=True):
    """How raw inputs become a model's inputs. It is saved with the model.

    Channels and numeric columns are standardised, except columns of only 0 and 1. An empty cell
    becomes the mean, and a column that had any in training gains a flag for them. Categories are
    one-hot, and one that training never saw is all zeros.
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

    @classmethod
    def fit(cls, form: Form, summaries: Iterable[Moments]) -> Self:
        total = reduce(Moments.__add__, summaries)
        deviation = np.sqrt(total.scatter / np.maximum(total.count, 1))
        varies = deviation > 1e-12 * np.abs(total.mean)
        binary = (total.graded == 0) & (form.kind == "table")
        columns = tuple(
            replace(
                column,
                categories=column.categories
                and [n for c, n in enumerate(column.categories) if (i, c) in total.categories],
            )
            for i, column in enumerate(form.columns)
        )
        return cls(
            kind=form.kind,
            raw_shape=form.shape,
            mean=tuple(np.where(binary, 0, total.mean).tolist()),
            scale=tuple(np.where(varies & ~binary, deviation, 1).tolist()),
            columns=columns,
            flagged=tuple(np.flatnonzero(total.count < total.rows).tolist()),
            white=form.white,
            pixels=form.pixels,
        )

    @property
    def form(self) -> Form:
        return Form(self.kind, self.raw_shape, self.columns, self.white, self.pixels)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample as the model sees it, channels first."""
        if self.kind == "table":
            widths = (len(column.categories or "x") for column in self.columns)
            return (sum(widths) + len(self.flagged),)
        if self.kind == "image":
            return (self.raw_shape[-1], *self.raw_shape[:-1])
        return self.raw_shape

    def encode_table(self, values: Array, columns: Iterable[Column], dtype: type) -> Array:
        """Model inputs for a table whose categorical cells are positions in `columns`' lists."""
        encoded: Array = np.empty((len(values), self.shape[0]), dtype)
        at = 0
        for index, (fitted, given) in enumerate(zip(self.columns, columns, strict=True)):
            cells = values[:, index]
            if fitted.categories is None:
                encoded[:, at] = np.nan_to_num((cells - self.mean[index]) / self.scale[index])
                at += 1
                continue
            names = fitted.categories
            own = positions(given.categories or (), names)
            chosen = np.array(own, np.int64)[cells.astype(np.int64)]
            encoded[:, at : at + len(names)] = chosen[:, None] == np.arange(len(names))
            at += len(names)
        encoded[:, at:] = np.isnan(values[:, list(self.flagged)])
        return encoded
