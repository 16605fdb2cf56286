"""The sums of features that the linear heads are solved from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fedtail.data.targets import NO, YES
from fedtail.direct import items
from fedtail.direct.eigenvectors import eigendecomposition
from fedtail.direct.row_samples import Rows, Sample, draws, remembered, sampled_rows
from fedtail.direct.triangles import add_upper_products, packed, triangle_size, unpacked
from fedtail.models.fixed.feature_map import FeatureMap
from fedtail.models.fixed.kernel_map import KernelMap
from fedtail.models.fixed.layered_map import LayeredPatchMap, MirroredLayeredPatchMap
from fedtail.models.fixed.patch_map import MirroredPatchMap, PatchMap
from fedtail.models.fixed.row_map import RowMap
from fedtail.sums.schema import Schema
from fedtail.sums.site import Site
from fedtail.sums.statistic import Entry, Item, Layout, Statistic, Tensors
from fedtail.sums.steps import Steps, ask

_IMAGE_MAPS = (PatchMap, MirroredPatchMap, LayeredPatchMap, MirroredLayeredPatchMap)
_MAPS = {kind.__name__: kind for kind in (FeatureMap, RowMap, KernelMap, *_IMAGE_MAPS)}
#: Sites keep the features of two layers for the next statistic, if a sample has at most so many.
_MOST_KEPT_ROWS = 20_000
_FOLD_DRAW = -1


@dataclass(frozen=True)
class Moments:
    """Sums over some rows, of which each has its class's weight w."""

    weights: Tensor
    counts: Tensor
    #: Σ φ for each class.
    sums: Tensor
    #: Σ w·φφᵀ.
    products: Tensor
    #: For several labels: Σ [φ, 1] over each one's other rows and its cases, as (side, label, ·).
    label_sums: Tensor | None = None


@dataclass(frozen=True)
class Spectrum:
    """A covariance of the features in its eigenbasis: coordinates are (φ − centre)·basis."""

    centre: Tensor
    basis: Tensor
    #: The eigenvalues.
    values: Tensor
    #: Each class's mean, in coordinates.
    means: Tensor
    counts: Tensor
    #: Each class's share of the weight.
    shares: Tensor
    #: Within classes whose rows weigh differently: one row's share of the weight, by class.
    row_weights: Tensor | None = None


@dataclass(frozen=True)
class FoldMoments:
    """Moments for each fold, along a first dimension. Products are upper triangles."""

    weights: Tensor
    counts: Tensor
    sums: Tensor
    triangles: Tensor
    label_sums: Tensor | None = None

    def without(self, fold: int | None) -> Moments:
        """Return the moments of all rows, or of those outside one fold."""
        kept = torch.tensor([float(index != fold) for index in range(len(self.counts))]).double()
        products = unpacked(kept @ self.triangles, self.sums.shape[2])
        sums = torch.tensordot(kept, self.sums, dims=1)
        by_label = None
        if self.label_sums is not None:
            by_label = torch.tensordot(kept, self.label_sums, dims=1)
        return Moments(self.weights, kept @ self.counts, sums, products, by_label)


@dataclass(frozen=True)
class MapSpec:
    """A feature map in the form in which it travels."""

    #: The name of its class.
    kind: str
    buffers: Tensors

    def build(self) -> FeatureMap:
        """Return the map itself."""
        return _MAPS[self.kind](**self.buffers)


def describe_map(feature_map: FeatureMap) -> MapSpec:
    """Return what a site rebuilds a feature map from."""
    return MapSpec(type(feature_map).__name__, dict(feature_map.state_dict()))


def sampled_features(site: Site, sample: Sample, spec: MapSpec) -> Iterator[tuple[Rows, Tensor]]:
    """Return the sampled rows in chunks, with their features under a map."""
    feature_map = spec.build()
    chunks = sampled_rows(site, sample)
    if not isinstance(feature_map, LayeredPatchMap) or sample.size > _MOST_KEPT_ROWS:
        return ((rows, feature_map(rows.inputs)) for rows in chunks)

    def computed() -> list[Tensor]:
        return [feature_map(rows.inputs) for rows in sampled_rows(site, sample)]

    return zip(chunks, remembered(site, "features", (sample, spec), computed), strict=True)


def sides_of(rows: Rows, like: Tensor) -> Tensor:
    """Return 1 where a row is known to lack a label, and then to have it, as (side, row, label)."""
    assert rows.marks is not None
    return torch.stack([rows.marks == NO, rows.marks == YES]).to(like.dtype)


def folds_of(keys: Tensor, folds: int) -> Tensor:
    """Return the fold of each row, given their `Rows.keys`."""
    return draws(keys, _FOLD_DRAW) % folds


def zeros_for(layout: Layout, site: Site) -> Tensors:
    """Return a site's sums before any row is added."""
    return {
        key: torch.zeros(entry.shape, dtype=entry.dtype, device=site.device)
        for key, entry in layout.items()
    }


def sum_moments(
    sample: Sample,
    described_map: MapSpec,
    columns: Tensor,
    weights: Tensor,
    folds: int,
    row_counts: Tensor | None = None,
) -> Steps[FoldMoments]:
    """Sum the features at these positions.

    With `row_counts`, the rows that one of each class stands for, labels get sums too.
    """
    # Both sides must use the same weights, whichever precision they travel in.
    weights = weights.float().double()
    totals = yield from ask(FeatureSums(sample, described_map, columns, folds, weights, row_counts))
    return FoldMoments(
        weights,
        totals["fold_counts"],
        totals["class_sums"],
        totals["moments"],
        totals.get("label_sums"),
    )


@dataclass(frozen=True)
class FeatureSums(Statistic):
    """The counts, sums and second moments of some features, by fold."""

    name = "moments"
    items = (items.FOLD_COUNTS, items.CLASS_SUMS, items.MOMENTS, items.LABEL_SUMS)

    sample: Sample
    feature_map: MapSpec
    #: The features' positions.
    columns: Tensor
    folds: int
    #: The weight of a row of each class in the second moments.
    weights: Tensor
    #: With several labels: how many rows one of each class stands for.
    row_counts: Tensor | None = None

    @classmethod
    def disclosed(cls, schema: Schema) -> Sequence[Item]:
        return cls.items if schema.target.multi_label else cls.items[:-1]

    def layout(self) -> Layout:
        width, classes = len(self.columns), len(self.weights)
        layout = {
            "fold_counts": Entry((self.folds, classes)),
            "class_sums": Entry((self.folds, classes, width)),
            "moments": Entry((self.folds, triangle_size(width))),
        }
        if self.row_counts is not None:
            labels = len(self.sample.present) - 1
            layout["label_sums"] = Entry((self.folds, 2, labels, width + 1))
        return layout

    def compute(self, site: Site) -> Tensors:
        width, weights = len(self.columns), self.weights.double()
        sums = zeros_for(self.layout(), site)
        products = weights.new_zeros(self.folds, width, width)
        for rows, features in sampled_features(site, self.sample, self.feature_map):
            row_folds = folds_of(rows.keys, self.folds)
            features = features.index_select(1, self.columns)
            for fold in range(self.folds):
                inside = row_folds == fold if self.folds > 1 else slice(None)
                labels, chosen = rows.labels[inside], features[inside].double()
                sums["fold_counts"][fold] += torch.bincount(labels, minlength=len(weights))
                sums["class_sums"][fold].index_add_(0, labels, chosen)
                add_upper_products(products[fold], chosen * weights[labels, None], chosen)
                if self.row_counts is not None:
                    sides = sides_of(rows, chosen)[:, inside] * self.row_counts[labels, None]
                    sums["label_sums"][fold] += sides.mT @ F.pad(chosen, (0, 1), value=1)
        sums["moments"] = packed(products)
        return sums


def decompose(moments: Moments, within: bool, standardise: bool) -> Spectrum:
    """Diagonalise the weighted covariance, about the overall mean or `within` the classes."""
    masses = moments.weights * moments.counts
    total = masses.sum().clamp_min(1e-300)
    shares = masses / total
    means = moments.sums / moments.counts.clamp_min(1)[:, None]
    centre = shares @ means
    means = (means - centre) * (moments.counts > 0)[:, None]
    covariance = moments.products / total - torch.outer(centre, centre)
    variances = covariance.diagonal()
    # What is left of a constant feature is rounding error, so it is dropped.
    varies = variances > 1e-10 * centre.square() + 1e-30
    scales = varies.double()
    if standardise and varies.any():
        scales *= torch.rsqrt(variances.clamp_min(0) + 1e-2 * variances[varies].median())
    if within:
        covariance -= means.T @ (shares[:, None] * means)
    values, vectors = eigendecomposition(covariance * torch.outer(scales, scales))
    basis = scales[:, None] * vectors
    are_unequal = within and bool((moments.weights != moments.weights[0]).any())
    row_weights = moments.weights / total if are_unequal else None
    return Spectrum(
        centre, basis, values.clamp_min(0), means @ basis, moments.counts, shares, row_weights
    )
