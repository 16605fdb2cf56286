"""Filters for images, from summed statistics of their patches. No patch serves as a filter.

Patches are whitened by their covariance plus a ridge. Random directions then take a few steps of
spherical k-means up to sign: each patch adds its response times itself to the filter that it
excites most (Coates and Ng, 2012). Each filter is scaled so that its response has unit variance.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fedtail.direct import items
from fedtail.direct.eigenvectors import eigendecomposition
from fedtail.direct.feature_moments import MapSpec
from fedtail.direct.row_samples import Population, Sample, remembered, sampled_rows
from fedtail.direct.triangles import add_upper_products, packed, triangle_size, unpacked
from fedtail.models.fixed.feature_map import in_pieces
from fedtail.models.fixed.patch_map import PATCH, patch_positions, patch_size, patches
from fedtail.sums.site import Site
from fedtail.sums.statistic import Entry, Layout, Statistic, Tensors
from fedtail.sums.steps import Steps, ask

#: About this many images give patches, and each gives at most this many.
_IMAGES = 2_000
_PATCHES = 100
#: The ridge for patches of pixels, as a share of the mean eigenvalue.
_RIDGE = 0.02
_STEPS = 5
_IMAGES_AT_ONCE = 32

#: The methods of a `LayeredPatchMap` that give the vectors of its stages.
Stage = Literal["grid_responses", "grid_patches", "first_responses", "second_responses"]


@dataclass(frozen=True)
class Vectors:
    """The vectors at some positions of the sampled images: patches of pixels, or a later stage."""

    sample: Sample
    positions: Tensor
    #: The number of values in one.
    width: int
    #: A stage of a `LayeredPatchMap`, and that map as far as it is fitted.
    stage: tuple[Stage, MapSpec] | None = None
    #: With no stage: the side of a patch.
    patch: int = PATCH

    def at(self, site: Site) -> Iterator[Tensor]:
        """Yield a site's vectors in chunks, as (vector, value)."""
        for rows in sampled_rows(site, self.sample):
            for images in rows.inputs.split(_IMAGES_AT_ONCE):
                yield self._of(images)[:, self.positions].flatten(0, 1)

    def _of(self, images: Tensor) -> Tensor:
        if self.stage is None:
            return patches(images, self.patch)
        name, layers = self.stage
        # Images are taken singly, so that each is rounded alike at any site. Otherwise the filter
        # that a patch chooses could depend on where its image is kept.
        return in_pieces(getattr(layers.build(), name), images, 1)


@dataclass(frozen=True)
class PatchMoments(Statistic):
    """The summed products of the patches' values and a constant 1."""

    name = "patches"
    items = (items.PATCH_MOMENTS,)

    vectors: Vectors

    def layout(self) -> Layout:
        return {self.items[0].name: Entry((triangle_size(self.vectors.width + 1),))}

    def compute(self, site: Site) -> Tensors:
        width = self.vectors.width + 1
        moments = torch.zeros(width, width, dtype=torch.float64, device=site.device)
        for values in self.vectors.at(site):
            extended = torch.cat([values, torch.ones_like(values[:, :1])], dim=1).double()
            add_upper_products(moments, extended, extended)
        return {self.items[0].name: packed(moments)}


@dataclass(frozen=True)
class ClusterSums(Statistic):
    """For each filter, the sum of the patches that excite it most, each times its response."""

    name = "clusters"
    items = (items.CLUSTER_SUMS,)

    vectors: Vectors
    mean: Tensor
    #: As (value, filter).
    filters: Tensor

    def layout(self) -> Layout:
        return {self.items[0].name: Entry(tuple(self.filters.T.shape))}

    def compute(self, site: Site) -> Tensors:
        filters = self.filters.double()
        sums = filters.new_zeros(filters.T.shape)
        for values in remembered(
            site, "patches", self.vectors, lambda: list(self.vectors.at(site))
        ):
            centred = values.double() - self.mean
            responses = centred @ filters
            nearest = responses.abs().argmax(dim=1)
            sums.index_add_(0, nearest, responses.gather(1, nearest[:, None]) * centred)
        return {self.items[0].name: sums}


def pixel_patches(
    population: Population, shape: tuple[int, ...], generator: torch.Generator, patch: int = PATCH
) -> Vectors:
    """Choose the patches that shape the filters, for images of this shape."""
    count = patch_positions(shape[1], patch) * patch_positions(shape[2], patch)
    positions = torch.randperm(count, generator=generator)[:_PATCHES]
    return Vectors(population.sample(_IMAGES), positions, patch_size(shape, patch), patch=patch)


def fit_filters(
    vectors: Vectors,
    count: int,
    generator: torch.Generator,
    ridge: float = _RIDGE,
    moments: type[PatchMoments] = PatchMoments,
    clusters: type[ClusterSums] = ClusterSums,
) -> Steps[tuple[Tensor, Tensor]]:
    """Return `count` filters as (value, filter) and their offsets, from these two statistics."""
    (products,) = (yield from ask(moments(vectors))).values()
    mean, covariance = mean_and_covariance(products, vectors.width)
    values, basis = eigendecomposition(covariance)
    whitening = (basis * torch.rsqrt(values + ridge * values.mean() + 1e-8)) @ basis.T

    centres = torch.randn(len(mean), count, generator=generator, dtype=torch.float64)
    centres = centres / centres.norm(dim=0)
    for _ in range(_STEPS):
        (sums,) = (yield from ask(clusters(vectors, mean, whitening @ centres))).values()
        # The old centre keeps the place of a filter that no patch chose.
        centres = centres + whitening @ sums.T
        centres = centres / centres.norm(dim=0)
    filters = whitening @ centres
    variances = (filters * (covariance @ filters)).sum(dim=0)
    filters = filters * torch.rsqrt(variances.clamp_min(1e-4))
    return filters, -mean @ filters


def mean_and_covariance(products: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Return those of vectors with so many values, given the total of `PatchMoments`."""
    moments = unpacked(products / products[-1].clamp_min(1), width + 1)
    mean = moments[-1, :-1]
    return mean, moments[:-1, :-1] - torch.outer(mean, mean)
