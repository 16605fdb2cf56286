"""Choosing how to weigh scores, from their summed loss on rows that did not shape them.

A candidate is a list of coefficients: one for each head's scores, and τ for the offset −ln n_c. Its
loss is the class-balanced mean of −ln(p + floor), where p is the true class's probability. The
floor keeps one odd row of a tiny class from deciding."""

import math

import torch
from torch import Tensor

from fedtail.direct.row_samples import Population

_CHUNK_VALUES = 1 << 18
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
    # Relative to the true class's logit and in base two, p is 1/Σ 2^logit.
    terms = (terms - terms.gather(1, labels.expand(len(terms), 1, -1))) / math.log(2)
    classes, row_weights = len(offsets), weights[labels].double()
    size = max(1, _CHUNK_VALUES // (len(candidates) * classes))
    losses = candidates.new_zeros(len(candidates), dtype=torch.float64)
    for start in range(0, len(labels), size):
        logits = torch.tensordot(candidates, terms[:, :, start : start + size], dims=1)
        # The bounds change no loss, and keep the power off its slow path for extreme results.
        chances = logits.clamp_(-50, 50).exp2_().sum(dim=1).reciprocal_()
        losses -= chances.add_(_FLOOR / classes).log_().double() @ row_weights[start : start + size]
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
