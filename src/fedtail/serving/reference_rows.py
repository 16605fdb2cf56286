"""The invented rows that a patient is compared with, to give the reasons for a risk.

There are up to 32 reference rows, and their mean log-odds is the `baseline`. Wide tables get fewer,
and a table with more than 256 columns gets only the row of means.

The rows come from each column's stored mean, spread, range, and shares of categories and of empty
cells. A column's distribution is cut into equal slices, and each row takes the mean of one slice,
so the rows have the training means. The slices are paired across columns at random with a fixed
seed (a Latin hypercube), which treats the columns as independent.

A model that stores no shares, such as one with differential privacy, has 0 in each column of 0 and
1, and equally common categories. With differential privacy, numbers are centred on their declared
ranges.
"""

import numpy as np

from fedtail.data.dataset import Array
from fedtail.data.preprocessing import SCALE_THAT_HIDES, Preprocessing
from fedtail.seeds import generator

#: The levels of the quantiles that stand for a column of numbers.
_LEVELS = (np.arange(64) + 0.5) / 64
#: A beta distribution whose two shapes add up to this has almost all its mass at its two ends.
_LEAST_SHAPES = 0.02


def reference_rows(fitted: Preprocessing, count: int) -> Array:
    """Return so many rows of a model's inputs. A text's or an image's features are their means."""
    rows = np.zeros((count, *fitted.shape))
    rng, spans = generator(0, "reference rows"), fitted.spans
    for index, column in enumerate(fitted.columns[: fitted.form.own_columns]):
        if column.categories is None:
            slices = _number_slices(fitted, index, count)
        else:
            shares = fitted.value_shares[index] if fitted.value_shares else ()
            slices = _slice_shares(np.array(shares or [1.0] * column.width), count)
        # The last of a column's inputs may be flags of stray values, which stay 0.
        rows[:, spans[column.name][: slices.shape[1]]] = rng.permutation(slices)
    return rows


def _number_slices(fitted: Preprocessing, index: int, count: int) -> Array:
    """Return the slices of a column of numbers: its scaled value, and any flag of empty cells."""
    values, shares = _scaled_values(fitted, index)
    if index not in fitted.flagged:
        return _slice_shares(shares, count) @ values[:, None]
    empty = fitted.empty_shares[index] if fitted.empty_shares else index in fitted.mostly_empty
    slices = _slice_shares(np.append(shares * (1 - empty), empty), count)
    return np.column_stack([slices[:, :-1] @ values, slices[:, -1]])


def _scaled_values(fitted: Preprocessing, index: int) -> tuple[Array, Array]:
    """Return values that stand for a column's filled cells, with the share of each.

    A model that stores no shares has 0 for every column of 0 and 1.
    """
    mean, scale = fitted.mean[index], fitted.scale[index]
    if (mean, scale) == (0, 1):
        shares = fitted.value_shares[index] if fitted.value_shares else ()
        return np.array([0.0, 1.0]), np.array(shares or (1.0, 0.0))
    if scale in (1, SCALE_THAT_HIDES):  # The column never varied, or its values are hidden.
        return np.zeros(1), np.ones(1)
    usual, seen = (known[index] if known else None for known in (fitted.ranges, fitted.seen))
    if usual is None or seen is None:
        quantiles = _normal_quantiles()
    else:
        low, high = max(usual[0], seen[0]), min(usual[1], seen[1])
        quantiles = _beta_quantiles((low - mean) / scale, (high - mean) / scale)
    return quantiles - quantiles.mean(), np.full(len(quantiles), 1 / len(quantiles))


def _normal_quantiles() -> Array:
    from scipy.special import ndtri

    return np.asarray(ndtri(_LEVELS))


def _beta_quantiles(low: float, high: float) -> Array:
    """Return quantiles of the beta distribution on this range with a mean of 0 and a spread of 1.

    It is skewed where the mean lies near one end, as with most laboratory values.
    """
    from scipy.special import betaincinv

    if not low < 0 < high:
        return np.zeros(1)
    shapes, mean_place = max(-low * high - 1, _LEAST_SHAPES), -low / (high - low)
    places = betaincinv(shapes * mean_place, shapes * (1 - mean_place), _LEVELS)
    return np.asarray(low + (high - low) * places)


def _slice_shares(shares: Array, count: int) -> Array:
    """Return how much of each of `count` equal slices each value fills, as (slice, value)."""
    ends = count * np.cumsum(shares) / shares.sum()
    filled = (ends - np.arange(count)[:, None]).clip(0, 1)
    return np.asarray(np.diff(filled, axis=1, prepend=0))
