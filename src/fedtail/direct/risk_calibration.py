"""Fitting the last blend to the log loss, so that Bayes' rule makes risks of its logits.

The terms z_k are the blend of the linear heads, and for a table the trees' steps and votes. With
the classes' shares π of the training rows, the risks are

    softmax(Σ s_k·z_k + b + ln π).

The scales s and the intercepts b minimise the plain log loss of the held-out terms, under a normal
prior that holds them near equal shares and 0. Sites sum its gradient and Hessian for a few Newton
steps. The model's logits leave ln π out, so the largest is the best answer for equally common
classes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fedtail.direct import items
from fedtail.direct.feature_moments import zeros_for
from fedtail.direct.held_out_blend import HeldOutBlend
from fedtail.direct.held_out_loss import class_offsets
from fedtail.direct.row_samples import Population
from fedtail.sums.site import Site
from fedtail.sums.statistic import Entry, Layout, Statistic, Tensors
from fedtail.sums.steps import Steps, ask

#: The Newton steps for one term, and for several, whose start is further from their end.
NEWTON_STEPS, _BLEND_STEPS = 2, 4
#: The prior's deviations: of a scale, and of an intercept.
_SCALE_DEVIATION, _INTERCEPT_DEVIATION = 0.5, 0.5
#: No step changes a scale by more than this. A single scale stays above the second value.
_LONGEST_STEP, _LEAST_SCALE = 0.5, 0.25
#: With more classes, the intercepts are one multiple of −ln n_c, which keeps the Hessian small.
_MOST_FREE_INTERCEPTS = 256
_DERIVATIVES, _LOSSES = items.RISK_SUMS.key("derivatives"), items.RISK_SUMS.key("losses")


@dataclass(frozen=True)
class Calibration:
    """The fit of each version of the blend, along a first dimension."""

    scales: Tensor
    intercepts: Tensor
    #: The summed log loss before the last step.
    losses: Tensor


def fit_calibration(population: Population, blend: HeldOutBlend, budget: int) -> Steps[Calibration]:
    """Return s and b for a blend whose sample has about `budget` rows."""
    counts, directions = population.counts, _intercept_directions(population)
    weights = (counts > 1) / population.rates(budget)
    versions, terms = blend.shape
    change = torch.zeros(versions, terms + directions.shape[1], dtype=torch.float64)
    for _ in range(NEWTON_STEPS if terms == 1 else _BLEND_STEPS):
        scales, intercepts = 1 / terms + change[:, :terms], change[:, terms:] @ directions.T
        totals = yield from ask(
            RiskSums(blend, weights, directions, scales, intercepts + counts.log())
        )
        change = newton_step(change, totals[_DERIVATIVES], terms)
    scales, intercepts = 1 / terms + change[:, :terms], change[:, terms:] @ directions.T
    return Calibration(scales, intercepts, totals[_LOSSES])


def newton_step(change: Tensor, sums: Tensor, terms: int = 1) -> Tensor:
    """Return the next change in so many scales and then in the intercepts, along the last axis.

    The scales start at 1/terms. `sums` has the log loss's gradient at the present change, and under
    it the Hessian.
    """
    is_scale = torch.arange(change.shape[-1]) < terms
    pull = torch.where(is_scale, _SCALE_DEVIATION**-2, _INTERCEPT_DEVIATION**-2).double()
    gradient = sums[..., 0, :] + pull * change
    # Where the model is sure, the loss is nearly straight, and a plain step would go far too far.
    # Adding each intercept's slope to its curvature keeps its step to about 1 at most.
    hessian = sums[..., 1:, :] + torch.diag_embed(pull + gradient.abs() * ~is_scale)
    step = torch.linalg.solve(hessian, gradient)

    # A scale that would pass its bound is held there by a stiff spring, and the rest solved again.
    room = 1 / terms + change - (_LEAST_SCALE if terms == 1 else 0)
    stiffness = torch.zeros_like(change)
    for _ in range(terms):
        stiffness[is_scale & (step > room)] = 1e12
        step = torch.linalg.solve(hessian + stiffness.diag_embed(), gradient + stiffness * room)
    longest = step[..., :terms].abs().amax(dim=-1, keepdim=True)
    moved: Tensor = change - step / (longest / _LONGEST_STEP).clamp_min(1)
    return moved


def _intercept_directions(population: Population) -> Tensor:
    """Return the ways in which the intercepts may move, as (class, direction).

    A class's only row has nothing to be recognised by, so that class's intercept stays.
    """
    is_scored = (population.counts > 1).double()
    if len(is_scored) > _MOST_FREE_INTERCEPTS:
        return class_offsets(population)[:, None]
    return is_scored.diag()


@dataclass(frozen=True)
class RiskSums(Statistic):
    """For each version of a blend: its log loss, and that loss's gradient above its Hessian."""

    name = "risks"
    items = (items.RISK_SUMS,)

    blend: HeldOutBlend
    #: The weight of a row of each class.
    weights: Tensor
    #: The ways in which the intercepts may move, as (class, direction).
    directions: Tensor
    #: As (version, term) and (version, class).
    scales: Tensor
    intercepts: Tensor

    def layout(self) -> Layout:
        versions, terms = self.scales.shape
        size = terms + self.directions.shape[1]
        return {_DERIVATIVES: Entry((versions, 1 + size, size)), _LOSSES: Entry((versions,))}

    def compute(self, site: Site) -> Tensors:
        sums, directions = zeros_for(self.layout(), site), self.directions.double()
        for labels, by_version, _ in self.blend.terms(site):
            weights = self.weights[labels].double()
            for version, terms in enumerate(by_version.double()):
                logits = terms @ self.scales[version].double() + self.intercepts[version]
                losses = F.cross_entropy(logits, labels, reduction="none")
                sums[_LOSSES][version] += weights @ losses
                sums[_DERIVATIVES][version] += derivatives(
                    terms, logits.softmax(dim=1), labels, weights, directions
                )
        return sums


def derivatives(
    terms: Tensor, risks: Tensor, labels: Tensor, weights: Tensor, directions: Tensor
) -> Tensor:
    """Return a weighted log loss's gradient above its Hessian. Terms are (row, class, term)."""
    is_label = F.one_hot(labels, risks.shape[1])
    centred = terms - (risks[..., None] * terms).sum(dim=1, keepdim=True)
    by_scales = -weights @ centred[torch.arange(len(labels)), labels]
    by_intercepts = weights @ (risks - is_label) @ directions
    gradient = torch.cat([by_scales, by_intercepts])

    weighted, moved = (weights[:, None] * risks)[..., None] * centred, risks @ directions
    of_scales = weighted.flatten(0, 1).T @ centred.flatten(0, 1)
    crossed = weighted.sum(dim=0).T @ directions
    of_intercepts = directions.T * (weights @ risks) @ directions - moved.T * weights @ moved
    upper, lower = torch.cat([of_scales, crossed], 1), torch.cat([crossed.T, of_intercepts], 1)
    return torch.cat([gradient[None], upper, lower])
