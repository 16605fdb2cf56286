"""New samples for a saved model, brought to the raw form of its training data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedtail.data.dataset import Array, Column, encode
from fedtail.data.preprocessing import Preprocessing
from fedtail.data.table import to_numbers
from fedtail.errors import FedtailError, listing


def raw_inputs(inputs: Any, preprocessing: Preprocessing) -> tuple[Array, Sequence[Column]]:
    """The samples as a reader would give them, with a table's own category lists."""
    if preprocessing.kind == "table":
        return _table(inputs, preprocessing.columns)
    values, shape = np.asarray(inputs).copy(), preprocessing.raw_shape
    if preprocessing.kind == "image" and values.ndim == 3:
        values = values[..., None]
    if values.shape[1:] != shape:
        raise FedtailError(f"The model takes samples of shape {shape}, and got {values.shape[1:]}.")
    if not np.isfinite(values).all():
        raise FedtailError("The inputs hold NaN or infinity.")
    return values, ()


def _table(inputs: Any, fitted: Sequence[Column]) -> tuple[Array, Sequence[Column]]:
    import pandas as pd

    names = [column.name for column in fitted]
    if not isinstance(inputs, pd.DataFrame):
        raise FedtailError(f"The model takes a DataFrame with the columns {listing(names)}.")
    if missing := [name for name in names if name not in inputs.columns]:
        raise FedtailError(f"The input lacks these columns: {listing(missing)}.")
    values, columns = [], []
    for column in fitted:
        cells = inputs[column.name].astype("string").fillna("").str.strip()
        if column.categories is None:
            numbers, words = to_numbers(cells)
            if (bad := words | np.isinf(numbers)).any():
                raise FedtailError(
                    f"{cells[bad].iloc[0]!r} in {column.name!r} is not a finite number."
                )
            values.append(numbers)
            columns.append(column)
        else:
            codes, categories = encode(cells.to_numpy(object))
            values.append(codes.astype(np.float64))
            columns.append(Column(column.name, categories))
    return np.stack(values, axis=1), columns
