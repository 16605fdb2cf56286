"""Calibrating the blended logits, so that Bayes' rule makes risks of them.

The blend z was chosen for a class-balanced loss, so it can be too sure or too timid about the
common classes. With the classes' shares π of the training rows, the risks are

    softmax(s·z + b + ln π).

The scale s and the intercepts b minimise the plain log loss of the held-out scores, under a normal
prior that holds them near 1 and 0. Sites sum its gradient and Hessian for two Newton steps. The
model's logits become s·z + b, so the largest is still the best answer for equally common classes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fedtail.direct import items
from fedtail.direct.held_out_blend import HeldOutBlend
from fedtail.direct.held_out_loss import class_offsets
from fedtail.direct.row_samples import Population, Sample
from fedtail.sums.site import Site
from fedtail.sums.statistic import Entry, Layout, Statistic, Tensors
from fedtail.sums.steps import Steps, ask

NEWTON_STEPS = 2
#: The prior's deviations: of the scale, and of an intercept.
_SCALE_DEVIATION, _INTERCEPT_DEVIATION = 0.5, 0.5
#: No step changes the scale by more than this, and the scale stays above the second value.
_LONGEST_STEP, _LEAST_SCALE = 0.5, 0.25
#: With more classes, the intercepts are one multiple of −ln n_c, which keeps the Hessian small.
_MOST_FREE_INTERCEPTS = 256
#: A logit counts as at most this far below its row's largest.
_LOWEST_LOGIT = -30.0


def fit_calibration(
    population: Population, blend: HeldOutBlend, coefficients: Tensor, budget: int
) -> Steps[tuple[Tensor, Tensor]]:
    """Return s and b for a blend, from about `budget` rows."""
    counts = population.counts
    directions = _intercept_directions(population)
    sample, offsets = population.sample(budget), class_offsets(population)
    weights = (counts > 1) / population.rates(budget)
    change = torch.zeros(1 + directions.shape[1], dtype=torch.float64)
    for _ in range(NEWTON_STEPS):
        scale, intercepts = 1 + change[:1], directions @ change[1:] + counts.log()
        totals = yield from ask(
            RiskSums(sample, weights, blend, coefficients, offsets, directions, scale, intercepts)
        )
        change = newton_step(change, totals["risk_sums"])
    return 1 + change[0], directions @ change[1:]


def newton_step(change: Tensor, sums: Tensor) -> Tensor:
    """Return the next change in a scale and its intercepts, along the last dimension.

    `sums` has the log loss's gradient at the present change, and under it the Hessian.
    """
    pull = torch.full((change.shape[-1],), _INTERCEPT_DEVIATION**-2, dtype=torch.float64)
    pull[0] = _SCALE_DEVIATION**-2
    gradient = sums[..., 0, :] + pull * change
    # Where the model is sure, the loss is nearly straight, and a plain step would go far too far.
    # Adding each intercept's slope to its curvature keeps its step to about 1 at most.
    damping = gradient.abs() * (torch.arange(len(pull)) > 0)
    step = torch.linalg.solve(sums[..., 1:, :] + torch.diag_embed(pull + damping), gradient)
    room = (1 + change[..., :1] - _LEAST_SCALE).clamp(1e-9, _LONGEST_STEP)
    allowed = torch.where(step[..., :1] > 0, room, _LONGEST_STEP)
    moved: Tensor = change - step / (step[..., :1].abs() / allowed).clamp_min(1)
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
    """The log loss's gradient in the scale and the intercepts, and under it the Hessian."""

    name = "risks"
    items = (items.RISK_SUMS,)

    sample: Sample
    #: The weight of a row of each class.
    weights: Tensor
    blend: HeldOutBlend
    #: Those of the heads, and then that of the classes' `offsets`.
    coefficients: Tensor
    offsets: Tensor
    #: The ways in which the intercepts may move, as (class, direction).
    directions: Tensor
    scale: Tensor
    intercepts: Tensor

    def layout(self) -> Layout:
        size = 1 + self.directions.shape[1]
        return {"risk_sums": Entry((1 + size, size))}

    def compute(self, site: Site) -> Tensors:
        directions = self.directions.double()
        size = 1 + directions.shape[1]
        sums = directions.new_zeros(1 + size, size)
        for rows, by_head, by_forest in self.blend.terms(site, self.sample):
            terms = torch.stack([*by_head, *by_forest, self.offsets.expand_as(by_head[0])]).double()
            logits = torch.tensordot(self.coefficients.double(), terms, dims=1)
            logits = (logits - logits.amax(dim=1, keepdim=True)).clamp_min(_LOWEST_LOGIT)
            is_label = F.one_hot(rows.labels, logits.shape[1]).double()
            # A row whose whole class was held out with it says nothing about the scale.
            is_possible = (logits * is_label).sum(dim=1) > _LOWEST_LOGIT
            weights = (self.weights[rows.labels] * is_possible).double()
            risks = (self.scale * logits + self.intercepts).softmax(dim=1)
            sums += _derivatives(logits, risks, is_label, weights, directions)
        return {"risk_sums": sums}


def _derivatives(
    logits: Tensor, risks: Tensor, is_label: Tensor, weights: Tensor, directions: Tensor
) -> Tensor:
    """Return the gradient and the Hessian of some rows' weighted log loss, one under the other."""
    centred = logits - (risks * logits).sum(dim=1, keepdim=True)
    by_scale = -weights @ (centred * is_label).sum(dim=1)
    by_intercepts = weights @ (risks - is_label) @ directions
    gradient = torch.cat([by_scale[None], by_intercepts])

    moved = risks @ directions
    hessian = gradient.new_empty(len(gradient), len(gradient))
    hessian[0, 0] = weights @ (risks * centred.square()).sum(dim=1)
    hessian[0, 1:] = hessian[1:, 0] = weights @ (risks * centred) @ directions
    hessian[1:, 1:] = directions.T * (weights @ risks) @ directions - moved.T * weights @ moved
    return torch.cat([gradient[None], hessian])
