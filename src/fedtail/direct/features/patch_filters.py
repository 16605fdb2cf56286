"""Filters for images, from summed statistics of their patches. No patch serves as a filter.

Patches are whitened by their covariance plus a ridge. Random directions then take a few steps of
spherical k-means up to sign: each patch adds its response times itself to the filter that it
excites most (Coates and Ng, 2012). Each filter is scaled so that its response has unit variance.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedtail.direct import items
from fedtail.direct.eigenvectors import eigendecomposition
from fedtail.direct.row_samples import Population, Sample, sampled_rows
from fedtail.models.fixed.patch_map import cell_weights, patch_size, patches
from fedtail.sums.site import Site
from fedtail.sums.statistic import Entry, Layout, Statistic, Tensors
from fedtail.sums.steps import Steps, ask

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
    sample = population.sample(_IMAGES)
    totals = yield from ask(PatchMoments(sample, positions, patch_size(shape)))
    moments = totals["patch_moments"] / totals["patch_moments"][-1, -1].clamp_min(1)
    mean = moments[-1, :-1]
    covariance = moments[:-1, :-1] - torch.outer(mean, mean)
    values, vectors = eigendecomposition(covariance)
    whitening = (vectors * torch.rsqrt(values + _RIDGE * values.mean() + 1e-8)) @ vectors.T

    centres = torch.randn(len(mean), count, generator=generator, dtype=torch.float64)
    centres = centres / centres.norm(dim=0)
    for _ in range(_STEPS):
        totals = yield from ask(ClusterSums(sample, positions, mean, whitening @ centres))
        # The old centre keeps the place of a filter that no patch chose.
        centres = centres + whitening @ totals["cluster_sums"].T
        centres = centres / centres.norm(dim=0)
    filters = whitening @ centres
    variances = (filters * (covariance @ filters)).sum(dim=0)
    filters = filters * torch.rsqrt(variances.clamp_min(1e-4))
    return {"filters": filters, "offsets": -mean @ filters, "cells": cells}


@dataclass(frozen=True)
class PatchMoments(Statistic):
    """The summed products of the patches' values and a constant 1."""

    name = "patches"
    items = (items.PATCH_MOMENTS,)

    sample: Sample
    #: Which patches of each image count.
    positions: Tensor
    patch_values: int

    def layout(self) -> Layout:
        return {"patch_moments": Entry((self.patch_values + 1, self.patch_values + 1))}

    def compute(self, site: Site) -> Tensors:
        width = self.patch_values + 1
        moments = torch.zeros(width, width, dtype=torch.float64, device=site.device)
        for values in _sampled_patches(site, self.sample, self.positions):
            extended = torch.cat([values, torch.ones_like(values[:, :1])], dim=1).double()
            moments += extended.T @ extended
        return {"patch_moments": moments}


@dataclass(frozen=True)
class ClusterSums(Statistic):
    """For each filter, the sum of the patches that excite it most, each times its response."""

    name = "clusters"
    items = (items.CLUSTER_SUMS,)

    sample: Sample
    positions: Tensor
    mean: Tensor
    #: As (value, filter).
    filters: Tensor

    def layout(self) -> Layout:
        return {"cluster_sums": Entry(tuple(self.filters.T.shape))}

    def compute(self, site: Site) -> Tensors:
        filters = self.filters.double()
        sums = filters.new_zeros(filters.T.shape)
        for values in _sampled_patches(site, self.sample, self.positions):
            centred = values.double() - self.mean
            responses = centred @ filters
            nearest = responses.abs().argmax(dim=1)
            sums.index_add_(0, nearest, responses.gather(1, nearest[:, None]) * centred)
        return {"cluster_sums": sums}


def _sampled_patches(site: Site, sample: Sample, positions: Tensor) -> Iterator[Tensor]:
    for rows in sampled_rows(site, sample):
        for images in rows.inputs.split(16):
            yield patches(images)[:, positions].flatten(0, 1)
