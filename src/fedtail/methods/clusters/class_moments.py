"""Clients' class means and covariances: the distances between clients, and a cluster's head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtail.data.limits import FEWEST_PATIENTS
from fedtail.methods.served_head.calibrate import discriminant


@dataclass(frozen=True)
class ClassMoments:
    """Sums of features over some rows. Those of several clients have a first dimension for them."""

    #: The rows and the patients of each class.
    counts: Tensor
    patients: Tensor
    #: Σ φ for each class, and Σ φφᵀ over all of them.
    sums: Tensor
    products: Tensor

    def summed(self, clients: list[int] | slice = slice(None)) -> "ClassMoments":
        """Return the sums over some of the clients."""
        chosen = (tensor[clients] for tensor in vars(self).values())
        return ClassMoments(*(tensor.sum(dim=0, dtype=torch.float64) for tensor in chosen))

    @property
    def means(self) -> Tensor:
        return self.sums / self.counts.clamp_min(1)[..., None]

    @property
    def scatter(self) -> Tensor:
        """The summed products of the rows' differences from their class means."""
        return self.products - self.sums.mT @ self.means

    @property
    def degrees_of_freedom(self) -> Tensor:
        """The number of rows, less one for each class that has any."""
        return (self.counts - 1).clamp_min(0).sum()


def mean_distances(clients: ClassMoments) -> Tensor:
    """Return the squared distance between each two clients' class means, less its sampling noise.

    The means of a and b rows from one distribution are t·(1/a + 1/b) apart on average, where t is
    the variance within a class, summed over the features. That is taken off, and the classes are
    weighed by 1/(1/a + 1/b). Clients that have no class in common get the mean distance.
    """
    means, counts = clients.means.transpose(0, 1), clients.counts.T
    squares = clients.products.diagonal(dim1=1, dim2=2).sum() - (clients.sums * clients.means).sum()
    variance = squares / clients.degrees_of_freedom.clamp_min(1)
    a, b = counts[:, :, None], counts[:, None, :]
    weights = a * b / (a + b).clamp_min(1)
    excess = weights * torch.cdist(means, means).square() - variance * (weights > 0)
    distances = excess.sum(dim=0) / weights.sum(dim=0)
    between = distances.clone().fill_diagonal_(torch.nan)
    return distances.nan_to_num(float(between.nanmean().nan_to_num()))


def share_distances(clients: ClassMoments) -> Tensor:
    """Return the Hellinger distance between each two clients' class shares."""
    roots = (clients.counts / clients.counts.sum(dim=1, keepdim=True).clamp_min(1)).sqrt()
    return torch.cdist(roots, roots) / 2**0.5


def shrunken_head(own: ClassMoments, whole: ClassMoments, pooling: float, ridge: float) -> Tensor:
    """Return a cluster's linear discriminant as (class, feature + 1), with the biases last.

    Its class means and covariance come from its `own` rows, plus the `whole` federation's at the
    weight `pooling`. The federation's means are first moved by the cluster's mean offset from them.
    A class of under five patients in the cluster is described by the federation's rows alone.
    """
    counts = own.counts * (own.patients >= FEWEST_PATIENTS)
    if not counts.any():
        own, counts = whole, whole.counts
    offset = counts @ (own.means - whole.means) / counts.sum().clamp_min(1)
    own_shares = counts / (counts + pooling * whole.counts).clamp_min(1)
    means = torch.lerp(whole.means + offset, own.means, own_shares[:, None])
    degrees = own.degrees_of_freedom + pooling * whole.degrees_of_freedom
    covariance = (own.scatter + pooling * whole.scatter) / degrees.clamp_min(1)

    # Each mean is as precise as a plain mean of this many rows.
    squares = own_shares.square()
    rows = 1 / (squares / counts.clamp_min(1) + (1 - squares) / whole.counts.clamp_min(1))
    sums = rows[:, None] * means
    weight, bias = discriminant(rows, sums, rows.sum() * covariance + sums.T @ means, ridge)
    return torch.cat([weight, bias[:, None]], dim=1)
