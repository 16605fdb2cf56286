"""Blending the heads: first the linear heads, and then their blend with any trees.

The linear blend is Σ a_k·(head k's calibrated scores) − τ·ln n_c, where n_c is the size of class c.
Sites sum its class-balanced held-out loss over a grid of weights, overall scales and τ. The
coefficients are the posterior mean over that grid, under a prior that prefers equal weights. The
final calibration then weighs the linear blend against the trees.

The trees are tried with and without their narrow splits, which describe few patients. Narrow splits
are kept only if they clearly raise the likelihood of the held-out rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedtail.direct import items
from fedtail.direct.feature_moments import MapSpec, sampled_features, zeros_for
from fedtail.direct.held_out_blend import HeldOutBlend
from fedtail.direct.held_out_loss import (
    class_offsets,
    plausibility,
)
from fedtail.direct.held_out_risks import BlendRisks, Fitted
from fedtail.direct.linear_heads import HeldOutHead, LinearHead, Trial, trial_of
from fedtail.direct.risk_calibration import fit_calibration
from fedtail.direct.row_samples import Population
from fedtail.direct.trees.generation import Trees
from fedtail.direct.trees.gradient_sums import MODELS
from fedtail.sums.site import Site
from fedtail.sums.statistic import Entry, Layout, Statistic, Tensors
from fedtail.sums.steps import Steps, ask

_SHARE_STEPS = 6
_SCALES = torch.tensor([0.6, 0.8, 1.0, 1.25, 1.6, 2.0], dtype=torch.float64)
#: τ is sought this far from the mean of what the heads want alone.
_TAU_SHIFTS = torch.tensor([-0.3, -0.15, 0.0, 0.15, 0.3], dtype=torch.float64)
#: The log prior is minus this times the squared distance from equal shares.
_PULL = 5.0
#: Narrow splits must raise the log of the held-out rows' likelihood by this much.
_CLEAR_EVIDENCE = 2.0
#: A row's held-out steps come from one model, and the mean of five is better than one. So the
#: steps' share of the blend gets this many times the odds that were fitted.
_MEAN_OF_MODELS = 2.5
#: An absent class's logit, which no class that has samples comes near.
ABSENT = -1e9


def fit_shares(
    population: Population, described_map: MapSpec, heads: list[LinearHead]
) -> Steps[Tensor]:
    """Return the coefficients of the linear heads, and then τ."""
    scales_and_taus = torch.tensor([(head.scale, head.tau) for head in heads], dtype=torch.float64)
    if len(heads) == 1:
        return scales_and_taus[0]
    candidates, log_prior = _candidates(*scales_and_taus.T)
    held_out = tuple(head.held_out for head in heads)
    totals = yield from ask(BlendLosses(trial_of(population, candidates), described_map, held_out))
    return plausibility(totals["blend_losses"], population, log_prior) @ candidates


def blend(
    population: Population,
    described_map: MapSpec,
    width: int,
    heads: list[LinearHead],
    versions: Sequence[Trees],
    shares: Tensor,
    calibration_rows: int,
) -> Steps[Fitted]:
    """Return the fitted buffers of a head over `width` features, and its held-out risks.

    About `calibration_rows` rows fit the last blend. With none, its terms have equal shares.
    """
    offsets, held_out = class_offsets(population), tuple(head.held_out for head in heads)
    sample = population.sample(calibration_rows)
    scoring = HeldOutBlend(sample, described_map, held_out, shares, offsets, tuple(versions))
    _, terms = scoring.shape
    scales, intercepts = shares.new_full((terms,), 1 / terms), torch.zeros_like(offsets)
    chosen, risks = 0, None
    if calibration_rows:
        fitted = yield from fit_calibration(population, scoring, calibration_rows)
        chosen = int(fitted.losses[-1] < fitted.losses[0] - _CLEAR_EVIDENCE)
        scales, intercepts = fitted.scales[chosen], fitted.intercepts[chosen]
        risks = BlendRisks(scoring, chosen, scales, intercepts + population.counts.log())
    if versions:
        favoured = scales * torch.tensor([1, _MEAN_OF_MODELS, 1])
        scales = favoured * scales.sum() / favoured.sum().clamp_min(1e-12)

    present, coefficients = population.present, scales[0] * shares
    weight = torch.zeros(len(offsets), width, dtype=torch.float64)
    bias = coefficients[-1] * offsets + intercepts
    for coefficient, head in zip(coefficients, heads, strict=False):
        weight[:, head.columns] += coefficient * head.weight
        bias += coefficient * head.bias
    buffers = {"weight": _by_class(weight.T, present).T, "bias": _by_class(bias, present, ABSENT)}
    if not versions:
        return buffers, risks
    trees = versions[chosen]
    steps, votes = (
        _by_class(trees.steps * scales[1] / MODELS, present),
        _by_class(trees.votes, present),
    )
    weighted = {"steps": steps, "votes": votes, "vote_weight": scales[2:].clone()}
    return buffers | vars(trees) | weighted, risks


def _by_class(values: Tensor, present: Tensor, absent: float = 0.0) -> Tensor:
    """Return the values with the absent classes added along the last dimension."""
    widened = values.new_full((*values.shape[:-1], len(present)), absent)
    widened[..., present] = values
    return widened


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


@dataclass(frozen=True)
class BlendLosses(Statistic):
    """The held-out loss of each candidate blend of linear heads."""

    name = "blends"
    items = (items.BLEND_LOSSES,)

    trial: Trial
    feature_map: MapSpec
    heads: tuple[HeldOutHead, ...]

    def layout(self) -> Layout:
        return {"blend_losses": Entry((len(self.trial.candidates),))}

    def compute(self, site: Site) -> Tensors:
        sums = zeros_for(self.layout(), site)
        for rows, features in sampled_features(site, self.trial.sample, self.feature_map):
            scores = [head.scores(rows, features)[0] for head in self.heads]
            sums["blend_losses"] += self.trial.losses(scores, rows)
        return sums
