"""From a table's cells to a model's inputs. Wide categories stay codes until a batch needs them."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from fedtail.data.dataset import Array, Column
from fedtail.data.names import positions
from fedtail.data.preprocessing import Preprocessing

#: A table is kept as the model takes it, unless that adds more than this many values to a row.
_MOST_ADDED = 256


def keeps_codes(fitted: Preprocessing) -> bool:
    """Return whether a table's categories are only spread over their inputs batch by batch."""
    return fitted.kind == "table" and fitted.shape[0] > _compact_width(fitted) + _MOST_ADDED


def stored_width(fitted: Preprocessing) -> int:
    """Return the number of values in a row of `encode_table`."""
    return _compact_width(fitted) if keeps_codes(fitted) else fitted.shape[0]


def encode_table(
    fitted: Preprocessing, values: Array, columns: Iterable[Column], dtype: type
) -> Array:
    """Return a table, whose categories are positions in `columns`' lists, as it is kept.

    That is as the model's inputs, unless it `keeps_codes`. `Spreader` makes inputs of those.
    """
    compact: Array = np.empty((len(values), _compact_width(fitted)), dtype)
    first_feature = fitted.form.own_columns
    for index, (column, given) in enumerate(
        zip(fitted.columns[:first_feature], columns, strict=False)
    ):
        cells = values[:, index]
        if column.categories is None:
            compact[:, index] = _scaled(fitted, index, cells)
        else:
            places = np.array(positions(given.categories or (), column.categories), np.int64)
            compact[:, index] = places[cells.astype(np.int64)]
    features = slice(first_feature, len(fitted.columns))
    compact[:, features] = values[:, features] - np.array(fitted.mean[features], dtype)
    compact[:, features] /= np.array(fitted.scale[features], dtype)
    flags = compact[:, len(fitted.columns) :]
    flags[:, : len(fitted.flagged)] = np.isnan(values[:, list(fitted.flagged)])
    for flag, (index, low, high) in enumerate(fitted.flag_spans, start=len(fitted.flagged)):
        stands_in = (values[:, index] >= low) & (values[:, index] <= high)
        flags[:, flag] = stands_in
        if fitted.blanks_stand_ins:
            compact[stands_in, index] = 0
    if keeps_codes(fitted) or all(column.categories is None for column in fitted.columns):
        return compact
    return Spreader(fitted, torch.device("cpu"))(torch.from_numpy(compact)).numpy()


def _scaled(fitted: Preprocessing, index: int, cells: Array) -> Array:
    """Return a column's standardised values, in which an empty cell is 0."""
    mean, scale = fitted.mean[index], fitted.scale[index]
    bounds = fitted.ranges[index] if fitted.ranges else None
    if bounds is None:
        scaled = (cells - mean) / scale
    else:
        scaled = squeezed(torch.from_numpy(cells.astype(np.float64)), *bounds, mean, scale).numpy()
    return np.asarray(np.nan_to_num(scaled))


def squeezed(
    values: Tensor,
    low: Tensor | float,
    high: Tensor | float,
    mean: Tensor | float,
    scale: Tensor | float,
) -> Tensor:
    """Return standardised values. Beyond the range they keep their order, and hardly grow.

    An excess of e standard deviations becomes ln(1 + ln(1 + e)).
    """
    inside = values.clamp(min=low).clamp(max=high)
    excess = (values - inside) / scale
    return (inside - mean) / scale + excess.sign() * excess.abs().log1p().log1p()


class Spreader:
    """Turns rows with a code for each category into rows with a 0 or 1 for each."""

    def __init__(self, fitted: Preprocessing, device: torch.device) -> None:
        widths = [column.width for column in fitted.columns] + [1] * fitted.flags
        is_code = [column.categories is not None for column in fitted.columns]
        self._width = sum(widths)
        self._starts = torch.tensor(np.cumsum([0, *widths[:-1]]), device=device)
        self._is_code = torch.tensor(is_code + [False] * fitted.flags, device=device)

    def __call__(self, compact: Tensor) -> Tensor:
        # A category that the model does not know has the code -1, and sets nothing.
        places = self._starts + torch.where(self._is_code, compact.clamp(min=0), 0).long()
        values = torch.where(self._is_code, (compact >= 0).to(compact.dtype), compact)
        return compact.new_zeros(len(compact), self._width).scatter_(1, places, values)


def _compact_width(fitted: Preprocessing) -> int:
    return len(fitted.columns) + fitted.flags
