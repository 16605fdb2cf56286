"""The whole fit of `direct`, for each kind of input, as a function of a way to ask for totals."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedtail.methods.direct.feature_moments import describe_map
from fedtail.methods.direct.features.patch_filters import fit_filters
from fedtail.methods.direct.features.quantile_bins import fit_bins, normal_bins
from fedtail.methods.direct.features.random_units import (
    FULL_METRIC_COLUMNS,
    centre_encoding,
    fit_units,
    smooth_encoding,
)
from fedtail.methods.direct.features.signal_kernels import fit_kernels
from fedtail.methods.direct.forest_growth import grow_forest
from fedtail.methods.direct.head_blend import blend
from fedtail.methods.direct.linear_heads import (
    DIRECTION,
    DISCRIMINANT,
    RIDGE,
    LinearHead,
    Rule,
    fit_linear,
)
from fedtail.methods.direct.questions import Query, Steps, carry_out, prefixed, together
from fedtail.methods.direct.row_samples import Population, survey
from fedtail.methods.views import InputForm, Tensors
from fedtail.models.fixed.feature_map import FeatureMap
from fedtail.models.fixed.kernel_map import DILATIONS, KERNEL_FEATURES
from fedtail.models.fixed.patch_map import CELLS, MirroredPatchMap, PatchMap, patch_size
from fedtail.models.fixed.table_map import TableMap

#: The disclosures that the fit can do without.
HISTOGRAMS, SPLIT_COUNTS = "histograms", "split_counts"

#: A table's bins, ridge head and forest read about this many rows. The rarest classes give all.
TABLE_ROWS = 80_000
#: A table with more columns has neither a forest nor a discriminant head.
MOST_COLUMNS = 2_048
#: A table with more classes has no forest.
FOREST_CLASSES = 50
#: The number of fixed features, unless the user gives one.
FEATURES = {"table": 768, "image": 3456, "signal": 1440}
#: Small patches have room for only so many distinct filters, for each of their values.
_FILTERS_PER_VALUE = 8


@dataclass(frozen=True)
class _Fit:
    """What every step of one fit is given."""

    form: InputForm
    population: Population
    features: int
    rng: np.random.Generator
    withheld: Collection[str]
    warn: Callable[[str], None]

    def generator(self) -> torch.Generator:
        """Return a new stream of random numbers."""
        return torch.Generator().manual_seed(int(self.rng.integers(1 << 62)))


def fit_direct(
    query: Query,
    counts: Tensor,
    form: InputForm,
    rng: np.random.Generator,
    withheld: Collection[str],
    warn: Callable[[str], None],
    features: int | None = None,
    forest: bool = True,
) -> Tensors:
    """Return the model's tensors. `counts` are the class counts of the rows that `query` sums."""
    seed = int(rng.integers(1 << 62))
    population = carry_out(survey(counts.cpu(), seed, form.grouped), query)
    fit = _Fit(form, population, features or FEATURES.get(form.kind, 0), rng, withheld, warn)
    if form.kind == "table":
        steps = _fit_table(fit, forest)
    elif form.kind == "image":
        steps = _fit_images(fit)
    elif form.kind == "signal":
        steps = _fit_signals(fit)
    else:
        steps = _fit_heads(fit, FeatureMap(), int(np.prod(form.shape)), DIRECTION, RIDGE)
    return carry_out(steps, query)


def _fit_table(fit: _Fit, forest_wanted: bool) -> Steps[Tensors]:
    numeric = torch.tensor(fit.form.numeric, dtype=torch.bool)
    if HISTOGRAMS in fit.withheld:
        fit.warn("A site withholds histograms, so direct takes each number for normally spread.")
        bins = normal_bins(numeric)
    else:
        bins = yield from fit_bins(fit.population, numeric, TABLE_ROWS)
    strands: list[Steps[object]] = [_fit_table_heads(fit, smooth_encoding(bins, numeric))]
    if forest_wanted and _forest_is_possible(fit):
        strands.append(grow_forest(fit.population, bins.edges, TABLE_ROWS, fit.generator()))
    (table_map, heads), *forest = yield from together(*strands)
    width = heads[0].span.stop + len(numeric)
    head = yield from blend(fit.population, describe_map(table_map), width, heads, *forest)
    return _model(table_map, head)


def _fit_table_heads(fit: _Fit, encoding: TableMap) -> Steps[tuple[TableMap, list[LinearHead]]]:
    """Fit a ridge head on random units, and a discriminant head on the encoded columns."""
    columns = len(fit.form.numeric)
    if columns > FULL_METRIC_COLUMNS:
        fit.warn(
            f"With more than {FULL_METRIC_COLUMNS} inputs, direct learns how much each matters, "
            "but not which combinations do."
        )
    encoding = yield from centre_encoding(fit.population, encoding)
    table_map, ridge = yield from fit_units(
        fit.population, encoding, fit.features, TABLE_ROWS, fit.generator()
    )
    if columns > MOST_COLUMNS:
        fit.warn(f"With more than {MOST_COLUMNS:,} inputs, direct has no discriminant head.")
        return table_map, [ridge]
    discriminant = yield from fit_linear(
        DISCRIMINANT, fit.population, describe_map(encoding), range(columns), standardise=False
    )
    return table_map, [ridge, discriminant]


def _forest_is_possible(fit: _Fit) -> bool:
    """Return whether a forest can be grown, with a notice if not."""
    if SPLIT_COUNTS in fit.withheld:
        reason = "a site withholds its counts"
    elif len(fit.population.counts) > FOREST_CLASSES:
        reason = f"there are more than {FOREST_CLASSES} classes"
    elif len(fit.form.numeric) > MOST_COLUMNS:
        reason = f"there are more than {MOST_COLUMNS:,} inputs"
    else:
        return True
    fit.warn(f"direct does without its forest, because {reason}.")
    return False


def _fit_images(fit: _Fit) -> Steps[Tensors]:
    filters = max(1, fit.features // (2 * CELLS**2))
    filters = min(filters, _FILTERS_PER_VALUE * patch_size(fit.form.shape))
    buffers = yield from fit_filters(fit.population, fit.form.shape, filters, fit.generator())
    patch_map = MirroredPatchMap(**buffers) if fit.form.mirrors else PatchMap(**buffers)
    width = 2 * filters * len(patch_map.cells)
    return (yield from _fit_heads(fit, patch_map, width, DISCRIMINANT))


def _fit_signals(fit: _Fit) -> Steps[Tensors]:
    kernels = max(1, fit.features // (DILATIONS * KERNEL_FEATURES))
    kernel_map = yield from fit_kernels(fit.population, fit.form.shape[0], kernels, fit.generator())
    width = kernels * DILATIONS * KERNEL_FEATURES
    return (yield from _fit_heads(fit, kernel_map, width, DISCRIMINANT, RIDGE))


def _fit_heads(fit: _Fit, feature_map: FeatureMap, width: int, *rules: Rule) -> Steps[Tensors]:
    """Fit a head by each rule on all standardised features, and blend them."""
    described = describe_map(feature_map)
    heads = []
    for rule in rules:
        steps = fit_linear(rule, fit.population, described, range(width), standardise=True)
        heads.append((yield from steps))
    head = yield from blend(fit.population, described, width, heads)
    return _model(feature_map, head)


def _model(feature_map: FeatureMap, head: Tensors) -> Tensors:
    tensors = prefixed("backbone", feature_map.state_dict()) | prefixed("head", head)
    return {name: tensor.contiguous() for name, tensor in tensors.items()}
