"""The features and heads of `direct` for images, signals and pretrained encoders.

No sample serves as a filter or a feature. A head is a classifier on the features.

- Images: up to 192 filters of whitened 5×5 patches, averaged over a 3×3 grid, with a discriminant
  head. With `training.augment=flip`, the features of an image and of its mirror image are summed.
- Colour images of 24 pixels a side or more, if there are at least 1,000: two layers of about 250
  and 1,000 filters in place of that one, narrowed to as many features by principal components. The
  discriminant's covariance weighs each image by 1/√(its class's size).
- Signals: 288 random kernels at eight dilations, with five statistics of each, and with a
  discriminant head and a ridge head.
- Frozen backbones and text: the encoder's output, with a ridge head and a direction head.

The last blend is fitted on a sample of about 20,000 rows, or 4,000 images or signals. Every such
sample keeps the rarest classes whole.
"""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch

from fedtail.direct import items
from fedtail.direct.features.patch_filters import fit_filters, pixel_patches
from fedtail.direct.features.patch_layers import fit_layers, has_two_layers
from fedtail.direct.features.signal_kernels import fit_kernels
from fedtail.direct.fitting import Fit
from fedtail.direct.held_out_risks import Fitted
from fedtail.direct.labels.recorded_labels import partly_known_groups
from fedtail.direct.linear_heads import (
    DIRECTION,
    DISCRIMINANT,
    RIDGE,
    WEIGHTED_DISCRIMINANT,
    Rule,
)
from fedtail.direct.names_head import fit_names_head
from fedtail.direct.row_samples import survey
from fedtail.direct.table_fit import fit_table, own_columns
from fedtail.models.fixed.feature_map import FeatureMap
from fedtail.models.fixed.kernel_map import DILATIONS, KERNEL_FEATURES
from fedtail.models.fixed.patch_map import CELLS, cell_weights
from fedtail.models.fixed.unfitted import unfitted_modules
from fedtail.sums.schema import Schema
from fedtail.sums.statistic import Item
from fedtail.sums.steps import Steps

#: The number of fixed features, unless the user gives one.
_IMAGE_FEATURES, _SIGNAL_FEATURES = 3456, 1440
#: Small patches have room for only so many distinct filters, for each of their values.
_FILTERS_PER_VALUE = 8
#: The features of images and signals are slow to compute, so only about this many calibrate.
_COSTLY_CALIBRATION_ROWS = 4_000

#: What a head is made from: the classes' names, or their training samples.
Source = Literal["names", "samples"]


def fit_direct(
    schema: Schema,
    rng: np.random.Generator,
    allows: Callable[[Item], bool],
    warn: Callable[[str], None],
    features: int | None,
    wants_trees: bool,
    calibrates: bool,
    only: Source | None = None,
) -> Steps[Fitted]:
    """Return the model's tensors, and its held-out risks."""
    form, counts = schema.inputs, schema.counts
    seed = int(rng.integers(1 << 62))
    population = yield from survey(counts, seed, form.grouped, form.multi_label)
    groups = torch.zeros(0, len(counts), dtype=torch.bool)
    if form.multi_label:
        groups = partly_known_groups(counts + schema.others, float(population.counts.sum()))
    calibration_rows = 0
    if calibrates and not form.multi_label and not allows(items.RISK_SUMS):
        warn(f"A site withholds “direct: {items.RISK_SUMS.name}”, so the risks are not calibrated.")
    elif calibrates:
        calibration_rows = population.scored_rows(len(population.counts))
    if form.kind in ("image", "signal"):
        calibration_rows = min(calibration_rows, _COSTLY_CALIBRATION_ROWS)

    fit = Fit(schema, population, features, rng, allows, warn, groups, calibration_rows)
    if form.kind == "table":
        return (yield from fit_table(fit, wants_trees))
    if form.kind == "image":
        return (yield from _fit_images(fit))
    if form.kind == "signal":
        return (yield from _fit_signals(fit))
    return (yield from _fit_features(fit, only))


def _fit_images(fit: Fit) -> Steps[Fitted]:
    if not has_two_layers(fit.schema):
        return (yield from _fit_one_layer(fit))
    for item in (items.LAYER_MOMENTS, items.LAYER_CLUSTER_SUMS):
        if not fit.allows(item):
            fit.warn(
                f"A site withholds “direct: {item.name}”, so the images get one layer of filters "
                "in place of two."
            )
            return (yield from _fit_one_layer(fit))
    shape, features = fit.schema.inputs.shape, fit.features or _IMAGE_FEATURES
    kind = _image_map(fit).__name__
    spec, width = yield from fit_layers(fit.population, kind, shape, features, fit.generator())
    layers = spec.build()
    # Standardising principal components would raise the weakest to the level of the strongest.
    heads = yield from fit.heads(layers, torch.arange(width), False, WEIGHTED_DISCRIMINANT)
    return (yield from _blended(fit, layers, width, heads))


def _fit_one_layer(fit: Fit) -> Steps[Fitted]:
    shape, generator = fit.schema.inputs.shape, fit.generator()
    patches, cells = pixel_patches(fit.population, shape, generator), cell_weights(*shape[1:])
    count = max(1, (fit.features or _IMAGE_FEATURES) // (2 * CELLS**2))
    count = min(count, _FILTERS_PER_VALUE * patches.width)
    filters, offsets = yield from fit_filters(patches, count, generator)
    patch_map = _image_map(fit)(filters=filters, offsets=offsets, cells=cells)
    return (yield from _fit_heads(fit, patch_map, 2 * count * len(cells), DISCRIMINANT))


def _image_map(fit: Fit) -> type[FeatureMap]:
    """Return the class of map that suits the images."""
    unfitted, _ = unfitted_modules(fit.schema.inputs, len(fit.schema.target))
    return type(unfitted)


def _fit_signals(fit: Fit) -> Steps[Fitted]:
    kernels = max(1, (fit.features or _SIGNAL_FEATURES) // (DILATIONS * KERNEL_FEATURES))
    channels = fit.schema.inputs.shape[0]
    kernel_map = yield from fit_kernels(fit.population, channels, kernels, fit.generator())
    width = kernels * DILATIONS * KERNEL_FEATURES
    return (yield from _fit_heads(fit, kernel_map, width, DISCRIMINANT, RIDGE))


def _fit_features(fit: Fit, only: Source | None) -> Steps[Fitted]:
    """Fit heads on a frozen encoder's features, and blend in the names' head if there is one."""
    form = fit.schema.inputs
    if form.blocks:
        heads = yield from fit.heads_on_blocks(own_columns(form))
    else:
        heads = yield from fit.heads(FeatureMap(), torch.arange(form.width), True, DIRECTION, RIDGE)
    if fit.schema.names is None or only == "samples":
        return (yield from _blended(fit, FeatureMap(), form.width, heads))
    *_, ridge = heads
    names = yield from fit_names_head(fit.schema, fit.population, ridge.moments)
    heads = [names.for_blend] if only == "names" else [*heads, names.for_blend]
    tensors, risks = yield from _blended(fit, FeatureMap(), form.width, heads)
    for name, tensor in names.described_only.items():
        tensors[f"head.{name}"] = tensor
    return tensors, risks


def _fit_heads(fit: Fit, feature_map: FeatureMap, width: int, *rules: Rule) -> Steps[Fitted]:
    """Fit a head by each rule on all features, and blend them."""
    heads = yield from fit.heads(feature_map, torch.arange(width), True, *rules)
    return (yield from _blended(fit, feature_map, width, heads))


def _blended(fit: Fit, feature_map: FeatureMap, width: int, heads: list[Any]) -> Steps[Fitted]:
    shares = yield from fit.shares(feature_map, heads)
    _, head = unfitted_modules(fit.schema.inputs, len(fit.schema.target))
    return (yield from fit.model(feature_map, head, width, heads, shares))
