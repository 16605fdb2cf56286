"""The fit of `direct` on a table: bins, then linear heads and boosted trees side by side.

Each number is encoded as the mean of its quantile rank and its clipped z-score. The encoded columns
feed 32 to 384 random units, with more units for more rows. `direct.features` sets their number, and
`direct.forest=false` doubles the usual number. The heads are a ridge regression on the units, a
discriminant on the encoded columns, a discriminant on the plain columns, and boosted trees.

- With more than 64 inputs and one class for each row, a centroid head also reads every column.
- With more than 512 inputs, only 512 feed the units and the trees.
- With more than 2,048 inputs, only 2,048 feed the discriminant on the plain columns.

The bins, the units and the trees read a sample of about 80,000 rows. Beyond that size, time grows
with the rows only for reading them and for the discriminants.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedtail.direct import items
from fedtail.direct.features.quantile_bins import Bins, fit_bins, normal_bins
from fedtail.direct.features.random_units import centre_encoding, fit_units, smooth_encoding
from fedtail.direct.features.screening import Centroids, ColumnSums, fit_centroid_head
from fedtail.direct.fitting import Fit
from fedtail.direct.held_out_risks import Fitted
from fedtail.direct.joined_inputs import fit_components
from fedtail.direct.linear_heads import DISCRIMINANT
from fedtail.direct.row_samples import complete_rows
from fedtail.direct.trees.boosting import boost
from fedtail.direct.trees.generation import Trees
from fedtail.models.fixed.boosted_head import BoostedHead
from fedtail.models.fixed.feature_map import FeatureMap
from fedtail.models.fixed.row_map import RowMap
from fedtail.models.input_form import InputForm
from fedtail.sums.statistic import Tensors
from fedtail.sums.steps import Steps, ask, together

#: The bins, the screening and the ridge head read about this many rows. Rare classes give all.
_ROWS = 80_000
#: About this many rows choose the linear heads' penalties and shares.
_TUNING_ROWS = 2_000
#: At most this many columns get bins, and feed the units and the trees.
_MOST_BINNED = 512
#: At most this many columns have their covariance summed.
_MOST_CORRELATED = 2_048
#: A table with more columns than this also gets the centroid head.
_FEW_COLUMNS = 64
#: The number of units is this times the root of the rows, within the bounds.
_UNITS_BY_ROOT, _LEAST_UNITS, _MOST_UNITS = 2.2, 32, 384


def own_columns(form: InputForm) -> Tensor:
    """Return the positions of a table's inputs that are in no block of features."""
    is_own = torch.ones(form.shape[0], dtype=torch.bool)
    for start, stop in form.blocks:
        is_own[start:stop] = False
    return is_own.nonzero()[:, 0]


def is_screened(form: InputForm) -> bool:
    """Return whether a table is wide enough for the sums of its single columns to be asked for."""
    return len(own_columns(form)) > (_MOST_BINNED if form.multi_label else _FEW_COLUMNS)


def fit_table(fit: Fit, wants_trees: bool) -> Steps[Fitted]:
    """Return the tensors of a `RowMap` and a `BoostedHead`, and their held-out risks."""
    population, form = fit.population, fit.schema.inputs
    (ranked, column_sums), components = yield from together(
        _screen(fit), fit_components(population, form.blocks)
    )
    kept = ranked[:_MOST_BINNED].sort().values
    narrowing = {"kept": kept, **components}
    narrow = replace(population, view=replace(population.view, narrowing=narrowing))
    is_number = torch.tensor(form.numeric, dtype=torch.bool)[kept]
    numeric = torch.cat([is_number, torch.ones(len(components["shift"]), dtype=torch.bool)])
    bins = yield from _fit_bins(replace(fit, population=narrow), numeric)

    has_trees = wants_trees and _trees_are_allowed(fit)
    units = fit.features or _unit_count(fit, has_trees)
    tuning = replace(fit, population=replace(population, most_scored=_TUNING_ROWS))
    encoding = smooth_encoding(bins, numeric, narrowing)
    strands: list[Steps[Any]] = [_fit_linear(tuning, encoding, units, ranked, column_sums)]
    if has_trees:
        rng = np.random.default_rng(fit.generator().initial_seed())
        strands.append(boost(narrow, fit.schema, bins.edges, rng))
    (row_map, heads, shares), *boosted = yield from together(*strands)
    versions: list[Trees] = boosted[0] if boosted else []
    head = BoostedHead(len(fit.schema.target))
    width = form.shape[0] + 3 * len(numeric) + units
    return (yield from fit.model(row_map, head, width, heads, shares, versions))


def _screen(fit: Fit) -> Steps[tuple[Tensor, Tensors | None]]:
    """Return the table's own columns with those to keep first, and any `ColumnSums` by fold."""
    columns = own_columns(fit.schema.inputs)
    if not is_screened(fit.schema.inputs):
        return columns, None
    by_fold = not fit.schema.target.multi_label
    if by_fold and not fit.allows(items.FOLD_SUMS):
        name = items.FOLD_SUMS.name
        fit.warn(f"A site withholds “direct: {name}”, so direct does without its centroid head.")
        by_fold = False
    totals = yield from ask(ColumnSums(fit.population.sample(_ROWS), columns, by_fold))
    return columns[Centroids.of(totals).ranking(fit.generator())], totals if by_fold else None


def _fit_bins(fit: Fit, numeric: Tensor) -> Steps[Bins]:
    if not numeric.any():
        return normal_bins(numeric)
    withheld = fit.first_withheld(items.HISTOGRAMS)
    if withheld is not None:
        fit.warn(f"A site withholds {withheld}, so direct takes each number for normally spread.")
        return normal_bins(numeric)
    return (yield from fit_bins(fit.population, numeric, _ROWS))


def _trees_are_allowed(fit: Fit) -> bool:
    """Return whether every site allows what the trees need, with a notice if not."""
    withheld = fit.first_withheld(items.SPLIT_COUNTS, items.GRADIENT_SUMS)
    if withheld is not None:
        fit.warn(f"A site withholds {withheld}, so direct does without its trees.")
    return withheld is None


def _unit_count(fit: Fit, has_trees: bool) -> int:
    """Return the number of random units. The traffic grows with its square."""
    units = min(_UNITS_BY_ROOT * math.sqrt(fit.population.counts.sum()), _MOST_UNITS)
    if not has_trees:
        units *= 2
    if fit.population.needs_folds:
        # Five folds' moments then cost what one matrix and its eigenvectors do otherwise.
        units *= math.sqrt(2 / 5)
    return max(round(units), _LEAST_UNITS)


def _fit_linear(
    fit: Fit, encoding: RowMap, units: int, ranked: Tensor, column_sums: Tensors | None
) -> Steps[tuple[RowMap, list[Any], Tensor | None]]:
    """Return the feature map, the linear heads on it, and their `Fit.shares`."""
    form = fit.schema.inputs
    encoding = yield from centre_encoding(fit.population, encoding, form.shape[0])
    correlated = ranked[:_MOST_CORRELATED].sort().values
    strands: list[Steps[Any]] = [_fit_on_units(fit, encoding, units)]
    if form.blocks:
        strands.append(fit.heads_on_blocks(correlated))
    else:
        encoded = form.shape[0] + len(encoding.levels) + torch.arange(len(encoding.levels))
        strands.append(fit.heads(encoding, encoded, False, DISCRIMINANT))
        strands.append(fit.heads(FeatureMap(), correlated, False, DISCRIMINANT))
    if column_sums is not None:
        strands.append(together(fit_centroid_head(fit.population, own_columns(form), column_sums)))
    (row_map, heads), *others = yield from together(*strands)
    heads += [head for some in others for head in some]
    return row_map, heads, (yield from fit.shares(row_map, heads))


def _fit_on_units(fit: Fit, encoding: RowMap, units: int) -> Steps[tuple[RowMap, list[Any]]]:
    """Return the map with random units, and the head on them."""
    # Units that other rows shaped would take an unknown label for an absent one.
    shaping = yield from complete_rows(fit.population, fit.label_groups)
    inputs = fit.schema.inputs.shape[0]
    row_map, ridge = yield from fit_units(shaping, encoding, inputs, units, _ROWS, fit.generator())
    if not fit.schema.target.multi_label:
        return row_map, [ridge]
    # The ridge head on the rows' rarest labels has served only to shape the units.
    return row_map, (yield from fit.heads(row_map, ridge.columns, False, budget=_ROWS))
