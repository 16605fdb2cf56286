"""The server's half of set-up: the scaling and the categories, from the clients' sums."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from fedtail.data.dataset import Array, Column, Form
from fedtail.data.join import united
from fedtail.data.names import key
from fedtail.data.preprocessing import Moments, Preprocessing, has_too_few_values
from fedtail.data.screening.channels import with_room_for_peaks
from fedtail.data.screening.usual_values import UsualValues, rounded_outward, usual_values
from fedtail.data.screening.value_bins import by_column
from fedtail.errors import FedtailError, listing
from fedtail.federation.messages import (
    COLUMN_HISTOGRAMS,
    COLUMN_SUMS,
    Reply,
    Scatter,
    counted_cells,
)
from fedtail.federation.set_up import CATEGORIES, CATEGORY_COUNTS, USUAL_SUMS, VALUE_BINS
from fedtail.federation.totals import Clients, Total
from fedtail.methods.views import Tensors


def training_replies(described: Total) -> list[Reply]:
    """Return the replies to `Describe` of the clients that have training samples."""
    return [reply for reply in described.contributors.values() if reply.samples]


def usual_by_column(described: Total, columns: int) -> list[UsualValues | None] | None:
    """Return each column's usual values, or None unless every client sent histograms."""
    replies = training_replies(described)
    if not replies or not all(CATEGORY_COUNTS in reply.described for reply in replies):
        return None
    cells, counts = counted_cells(described.sums[COLUMN_HISTOGRAMS][VALUE_BINS])
    return [usual_values(histogram) for histogram in by_column(cells, counts, columns)]


def fit_scaling(clients: Clients, described: Total, form: Form, exact: bool) -> Preprocessing:
    """Return the preprocessing for the clients' training rows, given their replies to `Describe`.

    The scatter takes a second total, about the mean. A sum of raw squares would lose a column such
    as a timestamp.
    """
    training = training_replies(described)
    sums = _column_sums(described)
    count, total, graded = sums["sums"].numpy()
    mean = total / np.maximum(count, 1)
    # Features have no histograms, so nothing is usual or stray in them.
    usual = usual_by_column(described, form.channels)
    if usual is not None:
        too_few = has_too_few_values(count, int(sums["values"]))
        usual = [None if hidden else values for hidden, values in zip(too_few, usual, strict=True)]
    if usual is not None and form.kind == "signal":
        usual = [with_room_for_peaks(values) for values in usual]
    bounds = _bounds(usual or [])
    request = Scatter(torch.from_numpy(mean), None if bounds is None else torch.from_numpy(bounds))
    scattered = clients.total(request, [reply.client for reply in training], everyone=True)
    moments = Moments(
        int(sums["values"]), count, mean, _column_sums(scattered)["scatter"].numpy(), graded
    )

    columns = [
        _with_categories(column, [reply.described[CATEGORIES][index] for reply in training], exact)
        for index, column in enumerate(form.columns)
    ]
    fitted = Preprocessing.fit(replace(form, columns=columns), moments)
    if usual is None:
        return fitted
    if bounds is not None:
        within = scattered.sums[COLUMN_HISTOGRAMS][USUAL_SUMS].numpy()
        robust = Preprocessing.fit(fitted.form, _without_outliers(moments, bounds, within))
        fitted = fitted.model_copy(update={"mean": robust.mean, "scale": robust.scale})
    if form.kind == "signal":
        ranges = tuple(values and values.rounded_range for values in usual)
        seen = tuple(values and rounded_outward(*values.extent) for values in usual)
        return fitted.model_copy(update={"ranges": ranges, "seen": seen})
    filled = [
        n - _rows_by_category(training, index, exact)[""] if column.categories else n
        for index, (column, n) in enumerate(zip(columns, count, strict=True))
    ]
    return _with_usual_values(fitted, usual, 2 * np.array(filled) < moments.values)


def _with_usual_values(
    fitted: Preprocessing, usual: Sequence[UsualValues | None], is_mostly_empty: Array
) -> Preprocessing:
    stand_ins = [
        (index, mark, mark)
        for index, values in enumerate(usual)
        for mark in (values.marks if values else ())
    ]
    additions = {
        "ranges": tuple(values and values.rounded_range for values in usual),
        "seen": tuple(values and values.rounded_extent for values in usual),
        "blanks_stand_ins": False,
        "stand_ins": tuple(stand_ins),
        "mostly_empty": (*np.flatnonzero(is_mostly_empty).tolist(), *fitted.mostly_empty),
    }
    return fitted.model_copy(update=additions)


def _rows_by_category(training: Sequence[Reply], column: int, exact: bool) -> Counter[str]:
    rows: Counter[str] = Counter()
    for reply in training:
        names, counts = reply.described[CATEGORIES], reply.described[CATEGORY_COUNTS]
        for name, count in zip(names[column], counts[column], strict=True):
            rows[key(name, exact)] += count
    return rows


def _bounds(usual: Sequence[UsualValues | None]) -> Array | None:
    """Return the low end, centre and high end of each column that has outliers, if any has.

    Other columns get an empty range, so that nothing more is summed for them.
    """
    bounds = np.tile([[1.0], [0.0], [-1.0]], len(usual))
    for index, values in enumerate(usual):
        if values is not None and values.has_outliers:
            bounds[:, index] = values.low, values.median, values.high
    return bounds if (bounds[0] <= bounds[2]).any() else None


def _without_outliers(moments: Moments, bounds: Array, within: Array) -> Moments:
    """Return the moments, with those of the usual values in each column that has outliers."""
    count, distances, squares, graded = within
    shift = distances / np.maximum(count, 1)
    bounded = count > 0
    return Moments(
        moments.values,
        count=np.where(bounded, count, moments.count),
        mean=np.where(bounded, bounds[1] + shift, moments.mean),
        scatter=np.where(bounded, (squares - shift * distances).clip(0), moments.scatter),
        graded=np.where(bounded, graded, moments.graded),
    )


def _column_sums(total: Total) -> Tensors:
    if total.invalid:
        raise FedtailError(
            f"Some values at {listing(total.invalid, 5)} are too large to sum. Rescale them."
        )
    return total.sums[COLUMN_SUMS]


def _with_categories(column: Column, seen: Sequence[Sequence[str]], exact: bool) -> Column:
    """Return a column with the categories that any client names, in its own order if it has one."""
    if column.categories is None:
        return column
    if not column.categories:
        return replace(column, categories=united(seen, exact)[0] or [""])
    anywhere = {name for names in seen for name in names}
    named = [name for name in column.categories if name in anywhere]
    return column.with_categories(named or [""])
