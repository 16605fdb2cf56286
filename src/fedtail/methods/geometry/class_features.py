"""Sums and means of features by class."""

from torch import Tensor
from torch.nn import functional as F

from fedtail.methods.views import Client


def class_sums(features: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Return the sum of each class's features, as (class, feature)."""
    return F.one_hot(labels, classes).to(features).T @ features


def class_means(features: Tensor, client: Client) -> Tensor:
    """Return each class's mean of a client's features, which is zero for a class that it lacks."""
    sums = class_sums(features, client.labels, len(client.counts))
    return sums / client.counts.clamp_min(1)[:, None]
