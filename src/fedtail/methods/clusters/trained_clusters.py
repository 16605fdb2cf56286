"""What the parts share that train a whole model for each cluster."""

from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from fedtail.methods.clusters.linkage import partitions
from fedtail.methods.views import Server, Tensors


def mean_model(server: Server, clients: Sequence[str]) -> Tensors | None:
    """Return the weighted mean of these clients' uploads, or None if none of them has uploaded."""
    uploaded = [name for name in clients if name in server.uploads]
    if not uploaded:
        return None
    shares = torch.tensor([server.weights[name] for name in uploaded], dtype=torch.float64)
    model = {}
    for key, tensor in server.model.items():
        stack = torch.stack([server.uploads[name][key] for name in uploaded]).double()
        mean = torch.tensordot(shares / shares.sum(), stack, dims=1)
        model[key] = (mean if tensor.is_floating_point() else mean.round()).to(tensor.dtype)
    return model


def update_of(server: Server, client: str, start: Mapping[str, Tensor]) -> Tensor:
    """Return as one vector how a client's training moved the parameters from `start`."""
    trained = server.uploads[client]
    return torch.cat([(trained[key] - start[key]).flatten() for key in server.parameters])


def cosines(updates: Sequence[Tensor]) -> Tensor:
    """Return the cosine between each pair of updates."""
    directions = F.normalize(torch.stack(list(updates)), dim=1)
    return directions @ directions.T


def by_direction(
    updates: Mapping[str, Tensor], number: int, linkage: Literal["average", "complete"]
) -> list[list[str]]:
    """Return the clients in so many clusters, by minus the cosine between their updates."""
    names = list(updates)
    (partition,) = partitions(-cosines(list(updates.values())), [number], linkage)
    return [[names[position] for position in cluster] for cluster in partition]
