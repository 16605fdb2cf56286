"""The channels of signals and images as a table's columns, so that they get a table's checks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedtail.data.dataset import Array, Column, Dataset, Form, unlabelled
from fedtail.data.preprocessing import values_by_channel
from fedtail.data.screening import column_summaries, value_bins
from fedtail.data.screening.usual_values import UsualValues
from fedtail.seeds import generator

_MOST_SAMPLES, _STEPS_OF_A_SIGNAL = 300, 16
#: A signal's range is measured without this share of its values at each end.
_RARE_SHARE = 0.001


def checked_columns(form: Form) -> Sequence[Column]:
    """Return a table's columns, or a column for each channel of a signal or an image."""
    if form.kind == "table":
        return form.columns
    return [Column(f"channel {index + 1}") for index in range(form.channels)]


def count_channel_values(signals: Dataset, rows: Array) -> tuple[Array, Array]:
    """Return what `value_bins.count_values` does, with a row for every step of these signals."""
    cells = counts = np.zeros(0, np.int64)
    for values in values_by_channel(signals, rows):
        table = _as_table(values, signals.form)
        new_cells, new_counts = value_bins.count_values(table, np.arange(len(values)))
        cells, places = np.unique(np.concatenate([cells, new_cells]), return_inverse=True)
        counts = np.bincount(places, np.concatenate([counts, new_counts])).astype(np.int64)
    return cells, counts


def sampled_table(dataset: Dataset, rows: Array) -> Dataset:
    """Return a table of some steps of these signals, or of some images' mean brightness.

    The table is all empty if there are too few samples to describe.
    """
    random = generator(0, "check of the channels")
    samples = dataset.inputs[np.sort(random.permutation(rows)[:_MOST_SAMPLES])]
    if dataset.kind == "image":
        values = samples.mean(axis=(1, 2), dtype=np.float64)
    else:
        count, channels, length = samples.shape
        steps = random.integers(length, size=(count, _STEPS_OF_A_SIGNAL))
        values = samples[np.arange(count)[:, None], :, steps].reshape(-1, channels)
    if len(rows) < column_summaries.FEWEST_VALUES:
        values = np.full(values.shape, np.nan)
    return _as_table(values, dataset.form)


def _as_table(values: Array, form: Form) -> Dataset:
    columns = checked_columns(form)
    return Dataset("table", values.astype(np.float64), columns=columns, **unlabelled(len(values)))


def with_room_for_peaks(usual: UsualValues | None) -> UsualValues | None:
    """Return a signal's usual values with a range that holds its peaks.

    A table's range goes by the 10th and 90th percentile, which would cut off an ECG's R waves.
    This one reaches its own width beyond all but the rarest values, and stops before any strays.
    """
    if usual is None:
        return None
    body = usual.body
    middle = body[body.bin_at(_RARE_SHARE) : body.bin_at(1 - _RARE_SHARE) + 1]
    if len(middle) == 1:
        middle = body  # The signal is at rest nearly always, so its rare values are its peaks.
    low = middle.lows[0] - middle.width
    high = middle.highs[-1] + middle.width
    if len(usual.below):
        low = max(low, body.lows[0])
    if len(usual.above):
        high = min(high, body.highs[-1])
    return replace(usual, low=float(low), high=float(high))
