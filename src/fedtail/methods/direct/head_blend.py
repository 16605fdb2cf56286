"""Blending heads: logits = Σ a_k·(head k's calibrated scores) − τ·ln n_c.

Clients sum the held-out loss for a grid of shares, overall scales and τ. The coefficients are the
grid's posterior mean, under a prior that prefers equal shares.
"""

import torch
from torch import Tensor

from fedtail.methods.direct.feature_moments import sampled_features
from fedtail.methods.direct.forest_counts import out_of_bag_votes
from fedtail.methods.direct.held_out_loss import class_offsets, plausibility, summed_losses
from fedtail.methods.direct.linear_heads import LinearHead, held_out_scores, scoring_arguments
from fedtail.methods.direct.questions import Named, Steps, ask, prefixed, under
from fedtail.methods.direct.row_samples import Population
from fedtail.methods.views import Client, Tensors
from fedtail.models.fixed.blended_head import BlendedHead, forest_scores

_SHARE_STEPS = 6
_SCALES = torch.tensor([0.6, 0.8, 1.0, 1.25, 1.6, 2.0], dtype=torch.float64)
#: τ is sought this far from the mean of what the heads want alone.
_TAU_SHIFTS = torch.tensor([-0.3, -0.15, 0.0, 0.15, 0.3], dtype=torch.float64)
#: The log prior is minus this times the squared distance from equal shares.
_PULL = 5.0
#: An absent class's logit, which no class that has samples comes near.
_ABSENT = -1e9


def blend(
    population: Population,
    described_map: Named,
    width: int,
    heads: list[LinearHead],
    forest: Tensors | None = None,
) -> Steps[Tensors]:
    """Return the buffers of the `BlendedHead` over `width` features."""
    if len(heads) == 1 and forest is None:
        coefficients = torch.tensor([heads[0].scale, heads[0].tau], dtype=torch.float64)
    else:
        coefficients = yield from _fit_coefficients(population, described_map, heads, forest)

    present = population.present
    buffers = dict(BlendedHead(len(present)).state_dict())
    weight = torch.zeros(len(present), width, dtype=torch.float64)
    bias = torch.full((len(present),), _ABSENT, dtype=torch.float64)
    bias[present] = coefficients[-1] * class_offsets(population)
    for coefficient, head in zip(coefficients, heads, strict=False):
        weight[present, head.span.start : head.span.stop] += coefficient * head.weight
        bias[present] += coefficient * head.bias
    if forest is not None:
        buffers |= {name: forest[name] for name in ("column", "cut", "child")}
        buffers["forest_weight"] = coefficients[-2:-1].clone()
        buffers["votes"] = forest["votes"].new_zeros(len(forest["votes"]), len(present))
        buffers["votes"][:, present] = forest["votes"]
    return buffers | {"weight": weight, "bias": bias}


def _fit_coefficients(
    population: Population, described_map: Named, heads: list[LinearHead], forest: Tensors | None
) -> Steps[Tensor]:
    """Return a coefficient for each head, then one for the forest if there is one, and then τ."""
    arguments = dict(described_map)
    alone = [(head.scale, head.tau) for head in heads]
    for index, head in enumerate(heads):
        arguments |= prefixed(f"head{index}", head.held_out)
    if forest is not None:
        alone.append((1.0, 0.0))
        arguments |= prefixed("forest", forest)
    candidates, log_prior = _candidates(*torch.tensor(alone, dtype=torch.float64).T)
    arguments["heads"] = torch.tensor([len(heads)])
    totals = yield from ask("blends", arguments | scoring_arguments(population, candidates))
    return plausibility(totals["blend_losses"], population, log_prior) @ candidates


def _candidates(scales: Tensor, taus: Tensor) -> tuple[Tensor, Tensor]:
    """Return the grid of coefficients and its log prior, from each head's own scale and τ."""
    steps = torch.arange(_SHARE_STEPS + 1, dtype=torch.float64)
    parts = torch.cartesian_prod(*[steps] * len(scales))
    simplex = parts[parts.sum(dim=1) == _SHARE_STEPS] / _SHARE_STEPS
    grid = torch.cartesian_prod(torch.arange(len(simplex)).double(), _SCALES, _TAU_SHIFTS)
    shares, overall, shift = simplex[grid[:, 0].long()], grid[:, 1], grid[:, 2]
    tau = overall * (shares @ taus) + shift
    candidates = torch.cat([overall[:, None] * shares * scales, tau[:, None]], dim=1)
    return candidates, -_PULL * (shares - 1 / len(scales)).square().sum(dim=1)


def answer_blends(client: Client, asked: Named) -> Tensors:
    heads = [under(f"head{index}", asked) for index in range(int(asked["heads"]))]
    forest, candidates = under("forest", asked), asked["candidates"]
    losses = candidates.new_zeros(len(candidates), dtype=torch.float64)
    for rows, features in sampled_features(client, asked):
        scores = [held_out_scores(head, rows, features)[0] for head in heads]
        if forest:
            votes, _ = out_of_bag_votes(forest, rows, features, client.groups is not None)
            scores.append(forest_scores(votes))
        losses += summed_losses(scores, asked["offsets"], candidates, rows.labels, asked["weights"])
    return {"blend_losses": losses}
