"""Filters for images, from summed statistics of their patches. No patch serves as a filter.

Patches are whitened by their covariance plus a ridge. Random directions then take a few steps of
spherical k-means up to sign: each patch adds its response times itself to the filter that it
excites most (Coates and Ng, 2012). Each filter is scaled so that its response has unit variance.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from fedtail.methods.direct.questions import Named, Steps, ask
from fedtail.methods.direct.row_samples import Population, sampled_rows
from fedtail.methods.eigenvectors import eigendecomposition
from fedtail.methods.views import Client, Tensors
from fedtail.models.fixed.patch_map import cell_weights, patches

#: About this many images give patches, and each gives at most this many.
_IMAGES = 2_000
_PATCHES = 100
#: The ridge, as a share of the mean eigenvalue.
_RIDGE = 0.02
_STEPS = 5


def fit_filters(
    population: Population, shape: tuple[int, ...], count: int, generator: torch.Generator
) -> Steps[Tensors]:
    """Return the buffers of a `PatchMap` with `count` filters."""
    cells = cell_weights(*shape[1:])
    positions = torch.randperm(cells.shape[1], generator=generator)[:_PATCHES]
    sample = population.sample(_IMAGES) | {"positions": positions}
    totals = yield from ask("patches", sample)
    moments = totals["patch_moments"] / totals["patch_moments"][-1, -1].clamp_min(1)
    mean = moments[-1, :-1]
    covariance = moments[:-1, :-1] - torch.outer(mean, mean)
    values, vectors = eigendecomposition(covariance)
    whitening = (vectors * torch.rsqrt(values + _RIDGE * values.mean() + 1e-8)) @ vectors.T

    centres = torch.randn(len(mean), count, generator=generator, dtype=torch.float64)
    centres = centres / centres.norm(dim=0)
    for _ in range(_STEPS):
        totals = yield from ask("clusters", sample | {"mean": mean, "filters": whitening @ centres})
        # The old centre keeps the place of a filter that no patch chose.
        centres = centres + whitening @ totals["cluster_sums"].T
        centres = centres / centres.norm(dim=0)
    filters = whitening @ centres
    variances = (filters * (covariance @ filters)).sum(dim=0)
    filters = filters * torch.rsqrt(variances.clamp_min(1e-4))
    return {"filters": filters, "offsets": -mean @ filters, "cells": cells}


def answer_patches(client: Client, asked: Named) -> Tensors:
    """Sum the products of the patches' values and a constant 1."""
    width = patches(client.inputs(slice(0, 1))).shape[2] + 1
    moments = client.labels.new_zeros(width, width, dtype=torch.float64)
    for values in _sampled_patches(client, asked):
        extended = torch.cat([values, torch.ones_like(values[:, :1])], dim=1).double()
        moments += extended.T @ extended
    return {"patch_moments": moments}


def answer_clusters(client: Client, asked: Named) -> Tensors:
    filters = asked["filters"].double()
    sums = filters.new_zeros(filters.T.shape)
    for values in _sampled_patches(client, asked):
        centred = values.double() - asked["mean"]
        responses = centred @ filters
        nearest = responses.abs().argmax(dim=1)
        sums.index_add_(0, nearest, responses.gather(1, nearest[:, None]) * centred)
    return {"cluster_sums": sums}


def _sampled_patches(client: Client, asked: Named) -> Iterator[Tensor]:
    for rows in sampled_rows(client, asked):
        for images in rows.inputs.split(16):
            yield patches(images)[:, asked["positions"]].flatten(0, 1)
