"""The whole fit of `direct`, for each kind of input."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fedtail.direct import items
from fedtail.direct.feature_moments import describe_map
from fedtail.direct.features.patch_filters import fit_filters
from fedtail.direct.features.quantile_bins import fit_bins, normal_bins
from fedtail.direct.features.random_units import (
    FULL_METRIC_COLUMNS,
    centre_encoding,
    fit_units,
    smooth_encoding,
)
from fedtail.direct.features.signal_kernels import fit_kernels
from fedtail.direct.forest_growth import grow_forest
from fedtail.direct.head_blend import blend
from fedtail.direct.joined_inputs import fit_narrowing
from fedtail.direct.labels.label_blend import blend_labels
from fedtail.direct.labels.label_forest import with_label_votes
from fedtail.direct.labels.label_head import fit_label_head
from fedtail.direct.labels.recorded_labels import partly_known_groups
from fedtail.direct.linear_heads import (
    DIRECTION,
    DISCRIMINANT,
    RIDGE,
    Rule,
    fit_linear,
    scored_rows,
)
from fedtail.direct.row_samples import Population, complete_rows, survey
from fedtail.models.fixed.feature_map import FeatureMap
from fedtail.models.fixed.joined_map import JoinedMap, narrowed_width
from fedtail.models.fixed.kernel_map import DILATIONS, KERNEL_FEATURES
from fedtail.models.fixed.patch_map import CELLS, MirroredPatchMap, PatchMap, patch_size
from fedtail.models.fixed.table_map import TableMap
from fedtail.sums.schema import Schema
from fedtail.sums.statistic import Item, Tensors
from fedtail.sums.steps import Steps, together

if TYPE_CHECKING:
    from fedtail.models.input_form import InputForm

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
#: The features of images and signals are slow to compute, so only about this many calibrate.
_COSTLY_CALIBRATION_ROWS = 4_000


@dataclass(frozen=True)
class _Fit:
    """What every step of one fit is given."""

    schema: Schema
    form: "InputForm"
    population: Population
    features: int
    rng: np.random.Generator
    #: Whether every site allows an item.
    allows: Callable[[Item], bool]
    warn: Callable[[str], None]
    #: With several labels: the groups of those that are often unknown.
    groups: Tensor
    #: About how many rows calibrate the risks, or 0 if the logits stay as they are blended.
    calibration_rows: int

    @property
    def cannot_count_patients(self) -> bool:
        """Whether a site withholds what shows that a bin or a leaf has five patients."""
        return self.population.grouped and not self.allows(items.PATIENT_COUNTS)

    def generator(self) -> torch.Generator:
        """Return a new stream of random numbers."""
        return torch.Generator().manual_seed(int(self.rng.integers(1 << 62)))

    def heads(
        self,
        feature_map: FeatureMap,
        span: range,
        standardise: bool,
        *rules: Rule,
        budget: float = torch.inf,
    ) -> Steps[list[Any]]:
        """Fit a head by each rule on some features. Several labels have one rule, their own."""
        arguments = self.population, describe_map(feature_map), span, standardise
        if self.form.multi_label:
            return [(yield from fit_label_head(*arguments, self.groups, budget))]
        heads = []
        for rule in rules:
            heads.append((yield from fit_linear(rule, *arguments, budget)))
        return heads

    def heads_on_blocks(self, feature_map: FeatureMap, first: int) -> Steps[list[Any]]:
        """Fit heads on inputs that have blocks, which are the features from `first` on.

        Each of several labels weighs the blocks in its own way, so there each block gets a head.
        """
        edges = {0, self.form.shape[0]}
        if self.form.multi_label:
            edges.update(*self.form.blocks)
        heads = []
        for start, stop in pairwise(sorted(edges)):
            span = range(first + start, first + stop)
            heads += yield from self.heads(feature_map, span, False, DIRECTION, RIDGE)
        return heads

    def model(
        self, feature_map: FeatureMap, width: int, heads: list[Any], forest: Tensors | None = None
    ) -> Steps[Tensors]:
        """Blend the heads over so many features, and return the whole model's tensors."""
        blend_all = blend_labels if self.form.multi_label else blend
        head = yield from blend_all(
            self.population, describe_map(feature_map), width, heads, forest, self.calibration_rows
        )
        tensors = {f"backbone.{name}": tensor for name, tensor in feature_map.state_dict().items()}
        tensors |= {f"head.{name}": tensor for name, tensor in head.items()}
        return {name: tensor.contiguous() for name, tensor in tensors.items()}


def fit_direct(
    schema: Schema,
    rng: np.random.Generator,
    allows: Callable[[Item], bool],
    warn: Callable[[str], None],
    features: int | None,
    forest: bool,
    calibrates: bool,
) -> Steps[Tensors]:
    """Return the model's tensors."""
    form, counts = schema.inputs, schema.counts
    seed = int(rng.integers(1 << 62))
    population = yield from survey(counts, seed, form.grouped, form.multi_label)
    groups = torch.zeros(0, len(counts), dtype=torch.bool)
    if form.multi_label:
        groups = partly_known_groups(counts + schema.others, float(population.counts.sum()))
    features = features or FEATURES.get(form.kind, 0)
    calibration_rows = 0
    if calibrates and not form.multi_label and not allows(items.RISK_SUMS):
        warn(f"A site withholds “direct: {items.RISK_SUMS.name}”, so the risks are not calibrated.")
    elif calibrates:
        calibration_rows = scored_rows(len(population.counts))
    if form.kind in ("image", "signal"):
        calibration_rows = min(calibration_rows, _COSTLY_CALIBRATION_ROWS)
    fit = _Fit(schema, form, population, features, rng, allows, warn, groups, calibration_rows)
    if form.kind == "table" and form.blocks:
        steps = _fit_joined(fit, forest)
    elif form.kind == "table":
        steps = _fit_table(fit, forest)
    elif form.kind == "image":
        steps = _fit_images(fit)
    elif form.kind == "signal":
        steps = _fit_signals(fit)
    else:
        steps = _fit_heads(fit, FeatureMap(), int(np.prod(form.shape)), DIRECTION, RIDGE)
    return (yield from steps)


def table_columns(schema: Schema) -> int:
    """Return the number of a table's inputs, once any blocks of features are narrowed."""
    return narrowed_width(schema.inputs.shape[0], schema.inputs.blocks)


def has_numbers(schema: Schema) -> bool:
    """Return whether a table has inputs other than 0 and 1, which need bins."""
    return any(schema.inputs.numeric) or bool(schema.inputs.blocks)


def why_no_forest(schema: Schema) -> str | None:
    """Return the reason, if any, why a table is too large for a forest."""
    classes = len(schema.target) if schema.tally is None else int((schema.counts > 0).sum())
    # With several labels, the rows that have none are one more class to the forest.
    if classes + schema.target.multi_label > FOREST_CLASSES:
        return f"there are more than {FOREST_CLASSES} classes"
    if table_columns(schema) > MOST_COLUMNS:
        return f"there are more than {MOST_COLUMNS:,} inputs"
    return None


def _fit_table(fit: _Fit, forest_wanted: bool) -> Steps[Tensors]:
    table_map, heads, forest = yield from _fit_columns(fit, forest_wanted)
    width = heads[0].span.stop + len(fit.form.numeric)
    return (yield from fit.model(table_map, width, heads, forest))


def _fit_joined(fit: _Fit, forest_wanted: bool) -> Steps[Tensors]:
    """Fit a table with its blocks narrowed, then linear heads on all the inputs, and blend them."""
    narrowing, numeric = yield from fit_narrowing(fit.population, fit.schema)
    view = replace(fit.population.view, narrowing=narrowing)
    narrow = replace(
        fit,
        form=replace(fit.form, numeric=tuple(numeric.tolist())),
        population=replace(fit.population, view=view),
    )
    table_map, (on_units, *_), forest = yield from _fit_columns(narrow, forest_wanted)
    joined_map = JoinedMap(**table_map.state_dict(), **narrowing)
    heads = yield from fit.heads_on_blocks(joined_map, on_units.span.stop)
    width = heads[-1].span.stop + len(numeric)
    return (yield from fit.model(joined_map, width, [on_units, *heads], forest))


def _fit_columns(
    fit: _Fit, forest_wanted: bool
) -> Steps[tuple[TableMap, list[Any], Tensors | None]]:
    """Return a table's feature map, its linear heads, and its forest if it has one."""
    numeric = torch.tensor(fit.form.numeric, dtype=torch.bool)
    if not numeric.any():
        bins = normal_bins(numeric)
    elif not fit.allows(items.HISTOGRAMS):
        fit.warn("A site withholds histograms, so direct takes each number for normally spread.")
        bins = normal_bins(numeric)
    elif fit.cannot_count_patients:
        fit.warn(
            f"A site withholds “direct: {items.PATIENT_COUNTS.name}”, so direct takes each "
            "number for normally spread."
        )
        bins = normal_bins(numeric)
    else:
        bins = yield from fit_bins(fit.population, numeric, TABLE_ROWS)
    # Units and splits that other rows shaped would take an unknown label for an absent one.
    shaping = yield from complete_rows(fit.population, fit.groups)
    strands: list[Steps[object]] = [_fit_table_heads(fit, shaping, smooth_encoding(bins, numeric))]
    if forest_wanted and _forest_is_possible(fit):
        strands.append(_fit_forest(fit, shaping, bins.edges, fit.generator()))
    (table_map, heads), *forest = yield from together(*strands)
    return table_map, heads, next(iter(forest), None)


def _fit_forest(
    fit: _Fit, shaping: Population, edges: Tensor, generator: torch.Generator
) -> Steps[Tensors]:
    population = fit.population
    if not fit.form.multi_label:
        return (yield from grow_forest(shaping, edges, TABLE_ROWS, generator))
    forest = yield from grow_forest(shaping, edges, TABLE_ROWS, generator, broad_only=True)
    labels = len(population.present) - 1
    return (yield from with_label_votes(forest, population.sample(TABLE_ROWS), edges, labels))


def _fit_table_heads(
    fit: _Fit, shaping: Population, encoding: TableMap
) -> Steps[tuple[TableMap, list[Any]]]:
    """Fit a ridge head on random units, and a discriminant head on the encoded columns."""
    columns = len(fit.form.numeric)
    if columns > FULL_METRIC_COLUMNS:
        fit.warn(
            f"With more than {FULL_METRIC_COLUMNS} inputs, direct learns how much each matters, "
            "but not which combinations do."
        )
    encoding = yield from centre_encoding(fit.population, encoding)
    table_map, ridge = yield from fit_units(
        shaping, encoding, fit.features, TABLE_ROWS, fit.generator()
    )
    heads = [ridge]
    if fit.form.multi_label:
        # The ridge head on the rows' rarest labels has served only to shape the units.
        heads = yield from fit.heads(table_map, ridge.span, False, budget=TABLE_ROWS)
    if columns > MOST_COLUMNS:
        fit.warn(f"With more than {MOST_COLUMNS:,} inputs, direct has no discriminant head.")
    elif not fit.form.blocks:
        heads += yield from fit.heads(encoding, range(columns), False, DISCRIMINANT)
    return table_map, heads


def _forest_is_possible(fit: _Fit) -> bool:
    """Return whether a forest can be grown, with a notice if not."""
    reason = why_no_forest(fit.schema)
    if reason is None and (not fit.allows(items.SPLIT_COUNTS) or fit.cannot_count_patients):
        reason = "a site withholds its counts"
    if reason is None:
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
    """Fit a head by each rule on all features, and blend them."""
    if fit.form.blocks:
        heads = yield from fit.heads_on_blocks(feature_map, 0)
    else:
        heads = yield from fit.heads(feature_map, range(width), True, *rules)
    return (yield from fit.model(feature_map, width, heads))
