"""Fitting the two layers of a `LayeredPatchMap`, one step after another, from sums.

Each layer's filters are found as in `patch_filters`. The axes are principal components of
responses, from their summed second moments. No step reads the labels, apart from sampling the
classes evenly, so the features do not flatter held-out scores.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedtail.direct import items
from fedtail.direct.eigenvectors import eigendecomposition
from fedtail.direct.feature_moments import MapSpec
from fedtail.direct.features.patch_filters import (
    ClusterSums,
    PatchMoments,
    Stage,
    Vectors,
    fit_filters,
    mean_and_covariance,
    pixel_patches,
)
from fedtail.direct.row_samples import Population
from fedtail.models.fixed.layered_map import (
    FIRST_PATCH,
    GRID,
    SECOND_CELLS,
    SECOND_PATCH,
    suits_two_layers,
)
from fedtail.models.fixed.patch_map import CELLS, patch_positions, windows
from fedtail.sums.schema import Schema
from fedtail.sums.statistic import Tensors
from fedtail.sums.steps import Steps, ask, together

#: With fewer training images, a filter or an axis of the second layer would describe very few.
_LEAST_IMAGES = 1_000
#: The share of the features that comes from the first layer.
_FIRST_SHARE = 0.25
#: Each layer has this many filters for each component that is kept.
_FIRST_FILTERS, _SECOND_FILTERS = 8 / 3, 1.6
#: The second layer reads at most this many components of the grid.
_GRID_COMPONENTS = 32
#: An image gives this many of its grid points, and of its patches of them.
_GRID_POINTS, _GRID_PATCHES = 25, 40
#: About this many images give the second layer's axes.
_AXES_IMAGES = 4_000
#: The ridge of the second layer's whitening, as a share of the mean eigenvalue.
_SECOND_RIDGE = 0.25


@dataclass(frozen=True)
class LayerMoments(PatchMoments):
    """The summed products of a layer's responses, or of patches of them, and a constant 1."""

    name = "layers"
    items = (items.LAYER_MOMENTS,)


@dataclass(frozen=True)
class LayerClusterSums(ClusterSums):
    """For each filter of the second layer, the weighted sum of the patches that excite it most."""

    name = "layer clusters"
    items = (items.LAYER_CLUSTER_SUMS,)


def has_two_layers(schema: Schema) -> bool:
    """Return whether the images suit two layers, and are enough to fit them."""
    return suits_two_layers(schema.inputs) and sum(schema.sizes.values()) >= _LEAST_IMAGES


def fit_layers(
    population: Population,
    kind: str,
    shape: tuple[int, ...],
    features: int,
    generator: torch.Generator,
) -> Steps[tuple[MapSpec, int]]:
    """Return a map of this `kind` with about so many features, and their exact number."""
    first_components = max(1, int(features * _FIRST_SHARE) // CELLS**2)
    second_components = max(1, int(features * (1 - _FIRST_SHARE)) // SECOND_CELLS**2)
    first_count = round(_FIRST_FILTERS * first_components)
    second_count = round(_SECOND_FILTERS * second_components)
    grid_components = min(_GRID_COMPONENTS, 2 * first_count)
    second_side = GRID - SECOND_PATCH + 1

    buffers: Tensors = {
        "down": windows(patch_positions(shape[1], FIRST_PATCH), GRID),
        "across": windows(patch_positions(shape[2], FIRST_PATCH), GRID),
        "cells": _square_cells(GRID, CELLS),
        "second_cells": _square_cells(second_side, SECOND_CELLS),
    }
    pixels = pixel_patches(population, shape, generator, FIRST_PATCH)
    buffers["filters"], buffers["offsets"] = yield from fit_filters(pixels, first_count, generator)

    def vectors(stage: Stage, positions: Tensor, width: int) -> Vectors:
        return Vectors(pixels.sample, positions, width, (stage, MapSpec(kind, dict(buffers))))

    points = torch.randperm(GRID**2, generator=generator)[:_GRID_POINTS]
    on_grid = vectors("grid_responses", points, 2 * first_count)
    in_cells = vectors("first_responses", torch.arange(CELLS**2), 2 * first_count)
    buffers["grid_axes"], buffers["first_axes"] = yield from together(
        _principal_axes(on_grid, grid_components, standardise=False),
        _principal_axes(in_cells, first_components, standardise=True),
    )

    positions = torch.randperm(second_side**2, generator=generator)[:_GRID_PATCHES]
    patches = vectors("grid_patches", positions, SECOND_PATCH**2 * grid_components)
    buffers["second_filters"], buffers["second_offsets"] = yield from fit_filters(
        patches, second_count, generator, _SECOND_RIDGE, LayerMoments, LayerClusterSums
    )

    in_cells = vectors("second_responses", torch.arange(SECOND_CELLS**2), 2 * second_count)
    in_cells = replace(in_cells, sample=population.sample(_AXES_IMAGES))
    buffers["second_axes"] = yield from _principal_axes(
        in_cells, second_components, standardise=True
    )
    width = CELLS**2 * first_components + SECOND_CELLS**2 * second_components
    return MapSpec(kind, buffers), width


def _square_cells(side: int, cells: int) -> Tensor:
    along = windows(side, cells)
    return torch.kron(along, along)


def _principal_axes(responses: Vectors, count: int, standardise: bool) -> Steps[Tensor]:
    """Return the map to the responses' leading principal components, as (response, component)."""
    totals = yield from ask(LayerMoments(responses))
    _, covariance = mean_and_covariance(totals[items.LAYER_MOMENTS.name], responses.width)
    variances = covariance.diagonal().clamp_min(0)
    scales = torch.ones_like(variances)
    if standardise:
        scales = torch.rsqrt(variances + 1e-2 * variances.median() + 1e-8)
    _, vectors = eigendecomposition(covariance * torch.outer(scales, scales))
    leading = vectors.flip(1)[:, :count]
    # Rounding can flip an eigenvector's sign, which would change the filters that are found next.
    leans_up = torch.linspace(1, 2, len(leading), dtype=leading.dtype) @ leading >= 0
    return scales[:, None] * torch.where(leans_up, leading, -leading)
