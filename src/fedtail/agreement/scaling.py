"""The scaling and the categories, from the sites' totals."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from fedtail.agreement.columns import (
    SCATTER,
    SUMS,
    USUAL_SUMS,
    VALUES,
    ColumnSums,
    Scatter,
    UsualSums,
)
from fedtail.agreement.description import Description, check_summable
from fedtail.config.schema import Config
from fedtail.data.dataset import Array, Column, Form
from fedtail.data.join import united
from fedtail.data.limits import FEWEST_PATIENTS
from fedtail.data.names import key, positions
from fedtail.data.preprocessing import Moments, Preprocessing, has_too_few_values
from fedtail.data.screening.channels import with_room_for_peaks
from fedtail.data.screening.usual_values import UsualValues, rounded_outward
from fedtail.data.small_cells import is_small, with_cover
from fedtail.models.frozen import brightest
from fedtail.models.network import Network
from fedtail.sums.federation import Federation
from fedtail.sums.statistic import Statistic


def fit_preprocessing(
    federation: Federation, description: Description, form: Form, config: Config, network: Network
) -> Preprocessing:
    """Return the preprocessing for samples that have this form after any frozen encoders."""
    if network.pretrained is None or network.frozen:
        return fit_scaling(federation, description, form, bool(config.data.exact_names))
    # A backbone that is fine-tuned standardises its images itself.
    channels = form.shape[-1]
    return Preprocessing(
        kind="image",
        raw_shape=form.shape,
        mean=(0.0,) * channels,
        scale=(brightest(form),) * channels,
        white=form.white,
        pixels=form.pixels,
    )


def fit_scaling(
    federation: Federation, description: Description, form: Form, exact: bool
) -> Preprocessing:
    """Return the preprocessing for the sites' training rows, from one more exchange."""
    sums = description.totals[ColumnSums].sums
    values, (count, total, graded) = int(sums[VALUES]), sums[SUMS].numpy()
    mean = total / np.maximum(count, 1)
    usual = _usual_values(description, form, has_too_few_values(count, values))
    bounds = _bounds(usual or [])

    statistics: list[Statistic] = [Scatter(torch.from_numpy(mean))]
    if bounds is not None:
        statistics.append(UsualSums(form.channels, form.kind != "table", torch.from_numpy(bounds)))
    totals = federation.totals(statistics, description.scaled_by)
    for summed in totals:
        check_summable(summed)
    moments = Moments(values, count, mean, totals[0].sums[SCATTER].numpy(), graded)

    spellings = description.spellings(len(form.columns))
    columns = [_with_categories(*pair, exact) for pair in zip(form.columns, spellings, strict=True)]
    fitted = Preprocessing.fit(replace(form, columns=columns), _with_rare_codes_hidden(moments))
    if form.kind == "table":
        fitted = _with_shares(fitted, moments, description.rows_by_category(len(columns)))
    if usual is None:
        return fitted
    if bounds is not None:
        within = totals[1].sums[USUAL_SUMS].numpy()
        usual_moments = _without_outliers(moments, bounds, within)
        robust = Preprocessing.fit(fitted.form, _with_rare_codes_hidden(usual_moments))
        fitted = fitted.model_copy(update={"mean": robust.mean, "scale": robust.scale})
    if form.kind == "signal":
        ranges = tuple(found and found.rounded_range for found in usual)
        seen = tuple(found and rounded_outward(*found.extent) for found in usual)
        return fitted.model_copy(update={"ranges": ranges, "seen": seen})
    empty = [_empty_rows(rows, exact) for rows in description.rows_by_category(len(columns))]
    return _with_usual_values(fitted, usual, 2 * (count - empty) < values)


def _with_rare_codes_hidden(moments: Moments) -> Moments:
    """Return the moments as if five rows or more had each value of any column of 1 and 2.

    The table of patients hides a smaller count, which the column's stored mean would give away.
    """
    rows, twos = np.maximum(moments.count, 1), moments.graded
    has_such_mean = np.isclose(moments.mean, 1 + twos / rows, rtol=1e-9)
    has_such_scatter = np.isclose(moments.scatter, twos * (1 - twos / rows))
    is_rare = has_such_mean & has_such_scatter & is_small(np.minimum(twos, rows - twos))
    fewest = np.minimum(FEWEST_PATIENTS, rows / 2)
    share = twos.clip(fewest, rows - fewest) / rows
    return replace(
        moments,
        mean=np.where(is_rare, 1 + share, moments.mean),
        scatter=np.where(is_rare, rows * share * (1 - share), moments.scatter),
    )


def _with_shares(
    fitted: Preprocessing, moments: Moments, rows_by_category: Sequence[Mapping[str, int]]
) -> Preprocessing:
    """Return a table's preprocessing with each column's shares of empty cells and of its values."""
    empty_shares, value_shares = [], []
    for index, column in enumerate(fitted.columns[: fitted.form.own_columns]):
        filled = moments.count[index]
        by_value: Array = np.zeros(0)
        if column.categories is not None:
            counted = rows_by_category[index]
            places = np.array(positions(counted, column.categories), np.int64)
            # The first bin takes the names that the column does not list.
            by_value = np.bincount(places + 1, list(counted.values()), column.width + 1)[1:]
        elif moments.graded[index] == 0:
            by_value = filled * np.array([1 - moments.mean[index], moments.mean[index]])
        rows = np.array([*by_value, filled - by_value.sum(), moments.values - filled])
        *named, _, empty = _without_small_cells(rows.round())
        value_shares.append(_shares(np.array(named)))
        empty_shares.append(round(empty / max(moments.values, 1), 6))
    shares = {"empty_shares": tuple(empty_shares), "value_shares": tuple(value_shares)}
    return fitted.model_copy(update=shares)


def _without_small_cells(rows: Array) -> Array:
    """Return counts in which those of under five rows have gone to the count that hides them.

    The table of patients hides that count as well, and shows only the sum. Shares of the exact
    counts would give it away, and with it the small ones.
    """
    small = is_small(rows)
    is_cover = with_cover(small, rows) & ~small
    kept: Array = np.where(small, 0, rows + is_cover * (rows > 0) * rows[small].sum())
    return kept


def _shares(rows: Array) -> tuple[float, ...]:
    """Return counts as shares, or none if all are 0."""
    return tuple((rows / rows.sum()).round(6).tolist()) if rows.any() else ()


def _usual_values(
    description: Description, form: Form, are_hidden: Array
) -> list[UsualValues | None] | None:
    """Return each column's usual values, or None without histograms. Features have none."""
    usual = description.usual_values(form.channels)
    if usual is None:
        return None
    usual = [None if hidden else found for hidden, found in zip(are_hidden, usual, strict=True)]
    if form.kind == "signal":
        return [with_room_for_peaks(found) for found in usual]
    return usual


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


def _empty_rows(rows_by_category: Mapping[str, int], exact: bool) -> int:
    """Return how many rows have an empty cell in a column of categories."""
    return sum(rows for name, rows in rows_by_category.items() if not key(name, exact))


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


def _with_categories(column: Column, seen: Sequence[Sequence[str]], exact: bool) -> Column:
    """Return a column with the categories that any client names, in its own order if it has one."""
    if column.categories is None:
        return column
    if not column.categories:
        return replace(column, categories=united(seen, exact)[0] or [""])
    anywhere = {name for names in seen for name in names}
    named = [name for name in column.categories if name in anywhere]
    return column.with_categories(named or [""])
