"""Choosing how to weigh scores, from their summed loss on rows that did not shape them.

A candidate is a list of coefficients: one for each head's scores, and τ for the offset −ln n_c. Its
loss is the class-balanced mean of −ln(p + floor), where p is the true class's probability. The
floor keeps one odd row of a tiny class from deciding."""

import torch
from torch import Tensor

from fedtail.direct.row_samples import Population

_CHUNK_VALUES = 1 << 20
_FLOOR = 0.02


def class_offsets(population: Population) -> Tensor:
    """Return −ln n_c about its mean. A fitted head knows a large class better than a small one."""
    logs = population.counts.log()
    return logs.mean() - logs


def loss_weights(population: Population, budget: int) -> Tensor:
    """Return a row's weight by class. A class's only row has nothing to be recognised by."""
    scored = population.counts > 1
    sampled = population.counts * population.rates(budget)
    return scored / (sampled * scored.sum().clamp_min(1))


def summed_losses(
    scores: list[Tensor], offsets: Tensor, candidates: Tensor, labels: Tensor, weights: Tensor
) -> Tensor:
    """Return each candidate's weighted loss, summed over rows. Each score is (row, class)."""
    terms = torch.stack([*scores, offsets.expand_as(scores[0])]).transpose(1, 2)
    classes = len(offsets)
    size = max(1, _CHUNK_VALUES // (len(candidates) * classes))
    losses = candidates.new_zeros(len(candidates), dtype=torch.float64)
    for start in range(0, len(labels), size):
        truth = labels[start : start + size]
        logits = torch.tensordot(candidates, terms[:, :, start : start + size], dims=1)
        # The bound changes no loss, and keeps the exponential off its slow path for tiny results.
        odds = (logits - logits.amax(dim=1, keepdim=True)).clamp_min(-30).exp()
        found = odds.gather(1, truth.expand(len(candidates), 1, -1))[:, 0] / odds.sum(dim=1)
        losses -= torch.log(found + _FLOOR / classes).double() @ weights[truth].double()
    return losses


def balanced_worth(population: Population) -> float:
    """Return the number of equally weighted rows that the class-balanced loss is worth."""
    sizes = population.counts[population.counts > 1]
    return float(len(sizes) ** 2 / (1 / sizes).sum().clamp_min(1e-12))


def plausibility(losses: Tensor, population: Population, log_prior: Tensor) -> Tensor:
    """Return each candidate's posterior weight, ∝ prior·exp(−worth·loss).

    With tiny classes the worth is small, and an average by these weights stays near the prior.
    Unlike the candidate of least loss, that average never jumps.
    """
    return torch.softmax(log_prior - balanced_worth(population) * losses, dim=0)
