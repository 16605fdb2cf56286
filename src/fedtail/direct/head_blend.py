"""Blending heads: logits = Σ a_k·(head k's calibrated scores) − τ·ln n_c.

Sites sum the held-out loss for a grid of shares, overall scales and τ. The coefficients are the
grid's posterior mean, under a prior that prefers equal shares.

A forest is scored with and without its narrow splits, which describe few patients. They stay only
if the held-out rows are clearly more likely with them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtail.direct import items
from fedtail.direct.feature_moments import MapSpec
from fedtail.direct.forest_pruning import without_narrow_splits
from fedtail.direct.held_out_blend import HeldOutBlend
from fedtail.direct.held_out_loss import (
    balanced_worth,
    class_offsets,
    plausibility,
)
from fedtail.direct.linear_heads import LinearHead, Trial, trial_of
from fedtail.direct.risk_calibration import fit_calibration
from fedtail.direct.row_samples import Population
from fedtail.models.fixed.blended_head import BlendedHead, is_leaf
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
#: An absent class's logit, which no class that has samples comes near.
_ABSENT = -1e9


def blend(
    population: Population,
    described_map: MapSpec,
    width: int,
    heads: list[LinearHead],
    forest: Tensors | None = None,
    calibration_rows: int = 0,
) -> Steps[Tensors]:
    """Return the buffers of the `BlendedHead` over `width` features.

    About `calibration_rows` rows then calibrate its logits. With none, they stay as blended.
    """
    coefficients, forest = yield from _fit_coefficients(population, described_map, heads, forest)
    intercepts = torch.zeros_like(population.counts)
    if calibration_rows:
        held_out = tuple(head.held_out for head in heads)
        scoring = HeldOutBlend(described_map, held_out, () if forest is None else (forest,))
        scale, intercepts = yield from fit_calibration(
            population, scoring, coefficients, calibration_rows
        )
        coefficients = scale * coefficients

    present = population.present
    buffers = dict(BlendedHead(len(present)).state_dict())
    weight = torch.zeros(len(present), width, dtype=torch.float64)
    bias = torch.full((len(present),), _ABSENT, dtype=torch.float64)
    bias[present] = coefficients[-1] * class_offsets(population) + intercepts
    for coefficient, head in zip(coefficients, heads, strict=False):
        weight[present, head.span.start : head.span.stop] += coefficient * head.weight
        bias[present] += coefficient * head.bias
    if forest is not None:
        buffers |= {name: forest[name] for name in ("column", "cut", "child")}
        buffers["forest_weight"] = coefficients[-2:-1].clone()
        buffers["votes"] = forest["votes"].new_zeros(len(forest["votes"]), len(present))
        # Only leaves vote. A split's vote, less its leaves', would describe any pruned rows.
        buffers["votes"][:, present] = forest["votes"] * is_leaf(forest["child"])[:, None]
    return buffers | {"weight": weight, "bias": bias}


def _fit_coefficients(
    population: Population, described_map: MapSpec, heads: list[LinearHead], forest: Tensors | None
) -> Steps[tuple[Tensor, Tensors | None]]:
    """Return the coefficients of the heads, of any forest and of τ, and the forest to keep."""
    alone = [(head.scale, head.tau) for head in heads]
    forests = []
    if forest is not None:
        alone.append((1.0, 0.0))
        forests = [without_narrow_splits(forest), forest]
    scales_and_taus = torch.tensor(alone, dtype=torch.float64)
    if len(alone) == 1:
        return scales_and_taus[0], None
    candidates, log_prior = _candidates(*scales_and_taus.T)
    scoring = HeldOutBlend(described_map, tuple(head.held_out for head in heads), tuple(forests))
    totals = yield from ask(BlendLosses(trial_of(population, candidates), scoring))
    losses = totals["blend_losses"]
    evidence = torch.logsumexp(log_prior - balanced_worth(population) * losses, dim=1)
    chosen = int(evidence[-1] > evidence[0] + _CLEAR_EVIDENCE)
    coefficients = plausibility(losses[chosen], population, log_prior) @ candidates
    return coefficients, forests[chosen] if forests else None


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
    """Each candidate's held-out loss, in a row for each forest, or in one row if there is none."""

    name = "blends"
    items = (items.BLEND_LOSSES,)

    trial: Trial
    blend: HeldOutBlend

    def layout(self) -> Layout:
        return {
            "blend_losses": Entry((max(len(self.blend.forests), 1), len(self.trial.candidates)))
        }

    def compute(self, site: Site) -> Tensors:
        shape = self.layout()["blend_losses"].shape
        losses = torch.zeros(shape, dtype=torch.float64, device=site.device)
        for rows, by_head, by_forest in self.blend.terms(site, self.trial.sample):
            for index in range(len(losses)):
                losses[index] += self.trial.losses(by_head + by_forest[index : index + 1], rows)
        return {"blend_losses": losses}
