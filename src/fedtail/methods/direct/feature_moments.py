"""The sums of features that the linear heads are solved from."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fedtail.data.targets import NO, YES
from fedtail.methods.direct.questions import Named, Steps, ask, prefixed, under
from fedtail.methods.direct.row_samples import Rows, draws, sampled_rows
from fedtail.methods.eigenvectors import eigendecomposition
from fedtail.methods.views import Client, Tensors
from fedtail.models.fixed.feature_map import FeatureMap
from fedtail.models.fixed.joined_map import JoinedMap
from fedtail.models.fixed.kernel_map import KernelMap
from fedtail.models.fixed.patch_map import MirroredPatchMap, PatchMap
from fedtail.models.fixed.table_map import TableMap

_MAPS = (FeatureMap, TableMap, PatchMap, MirroredPatchMap, KernelMap, JoinedMap)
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
        width = self.sums.shape[2]
        products = self.sums.new_empty(width, width)
        for index, row in enumerate((kept @ self.triangles).split(list(range(width, 0, -1)))):
            products[index, index:] = products[index:, index] = row
        sums = torch.tensordot(kept, self.sums, dims=1)
        by_label = None
        if self.label_sums is not None:
            by_label = torch.tensordot(kept, self.label_sums, dims=1)
        return Moments(self.weights, kept @ self.counts, sums, products, by_label)


def describe_map(feature_map: FeatureMap) -> Tensors:
    """Return the announcement from which a client rebuilds a feature map."""
    kind = torch.tensor([_MAPS.index(type(feature_map))])
    return {"kind": kind} | prefixed("map", feature_map.state_dict())


def sampled_features(client: Client, asked: Named) -> Iterator[tuple[Rows, Tensor]]:
    """Return the sampled rows in chunks, with their features under the announced map."""
    feature_map = _MAPS[int(asked["kind"])](**under("map", asked))
    for rows in sampled_rows(client, asked):
        yield rows, feature_map(rows.inputs)


def sides_of(rows: Rows, like: Tensor) -> Tensor:
    """Return 1 where a row is known to lack a label, and then to have it, as (side, row, label)."""
    assert rows.marks is not None
    return torch.stack([rows.marks == NO, rows.marks == YES]).to(like.dtype)


def folds_of(rows: Rows, folds: int) -> Tensor:
    return draws(rows.keys, _FOLD_DRAW) % folds


def sum_moments(source: Named, span: range, weights: Tensor, folds: int) -> Steps[FoldMoments]:
    """Sum the features in `span`. `source` announces a sample and a feature map.

    If it also gives `row_counts`, the rows that one of each class stands for, labels get sums too.
    """
    # Both sides must use the same weights, whichever precision they travel in.
    weights = weights.float().double()
    sizes = torch.tensor([span.start, span.stop, folds])
    totals = yield from ask("moments", {**source, "sizes": sizes, "weights": weights})
    by_label = totals["label_sums"] if "row_counts" in source else None
    return FoldMoments(
        weights, totals["fold_counts"], totals["class_sums"], totals["moments"], by_label
    )


def answer_moments(client: Client, asked: Named) -> Tensors:
    start, stop, folds = asked["sizes"].tolist()
    weights = asked["weights"].double()
    counts = weights.new_zeros(folds, len(weights))
    sums = weights.new_zeros(folds, len(weights), stop - start)
    products = weights.new_zeros(folds, stop - start, stop - start)
    by_label = {}
    if "row_counts" in asked:
        by_label["label_sums"] = weights.new_zeros(folds, 2, len(client.counts), stop - start + 1)
    for rows, features in sampled_features(client, asked):
        row_folds = folds_of(rows, folds)
        for fold in range(folds):
            inside = row_folds == fold
            labels, chosen = rows.labels[inside], features[inside, start:stop].double()
            counts[fold] += torch.bincount(labels, minlength=len(weights))
            sums[fold].index_add_(0, labels, chosen)
            _add_upper_products(products[fold], chosen * weights[labels, None], chosen)
            if by_label:
                sides = sides_of(rows, chosen)[:, inside] * asked["row_counts"][labels, None]
                by_label["label_sums"][fold] += sides.mT @ F.pad(chosen, (0, 1), value=1)
    triangles = torch.cat([products[:, index, index:] for index in range(stop - start)], dim=1)
    return {"fold_counts": counts, "class_sums": sums, "moments": triangles} | by_label


def _add_upper_products(total: Tensor, left: Tensor, right: Tensor, block: int = 256) -> None:
    """Add leftᵀ·right to `total`, skipping the blocks below the diagonal."""
    for start in range(0, len(total), block):
        band = slice(start, start + block)
        total[band, start:].addmm_(left[:, band].T, right[:, start:])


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
    return Spectrum(centre, basis, values.clamp_min(0), means @ basis, moments.counts, shares)
