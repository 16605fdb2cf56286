"""Comparing clients' head gradients with the global one, for CRePA and FedLT-CI."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fedtail.methods.views import Server

GLOBAL_GRADIENT = "global gradient"


def unit_rows(matrix: Tensor) -> Tensor:
    """Return rows scaled to length one. A zero row stays zero, so its cosines are all 0."""
    return F.normalize(matrix, dim=-1, eps=torch.finfo(matrix.dtype).tiny)


def head_gradients(server: Server) -> Tensor:
    """Return G_k for the clients in `server.weights`, as (client, class, feature)."""
    return torch.stack([server.head_gradients[name] for name in server.weights]).double()


def row_cosines(server: Server, reference: Tensor | None = None) -> Tensor:
    """Return each row's cosine between G_k and `reference` or G_g, as (client, class)."""
    gradients = head_gradients(server)
    if reference is None:
        reference = server.state.get(GLOBAL_GRADIENT, torch.zeros_like(gradients[0]))
    return (unit_rows(gradients) * unit_rows(reference)).sum(dim=-1)


def remember_global_gradient(server: Server) -> None:
    """Set G_g ← Σ_k p_k·G_k, with the shares that this round's average used."""
    if server.mean_head_gradient is not None:
        server.state[GLOBAL_GRADIENT] = server.mean_head_gradient
        return
    shares = torch.tensor(list(server.weights.values()), dtype=torch.float64)
    server.state[GLOBAL_GRADIENT] = torch.tensordot(shares, head_gradients(server), dims=1)


def standardised(values: Tensor) -> Tensor:
    """Return the values with zero mean and unit deviation, or zeros if they are all equal."""
    deviation = values.std(correction=0)
    if deviation > 1e-12:
        return (values - values.mean()) / deviation
    return torch.zeros_like(values)
