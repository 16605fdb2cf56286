"""Blending the heads' scores for each of several labels.

Each label has a logistic regression on its held-out scores, in which cases and non-cases have equal
total weight. A few Newton steps fit it from sums. The fit starts from the solution for normally
distributed scores, with the head weights that suit all labels together, and a prior keeps a rare
label near that start. Each label's log-odds are then calibrated on the plain log loss, at that
label's own prevalence.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fedtail.direct.feature_moments import MapSpec
from fedtail.direct.held_out_risks import Fitted, LabelRisks
from fedtail.direct.labels.held_out_labels import (
    LabelDerivatives,
    LabelScoring,
    ScoreProducts,
    scoring_of,
)
from fedtail.direct.labels.label_head import LabelHead
from fedtail.direct.labels.score_moments import ScoreMoments
from fedtail.direct.risk_calibration import NEWTON_STEPS, newton_step
from fedtail.direct.row_samples import Population
from fedtail.direct.trees.generation import Trees
from fedtail.direct.trees.gradient_sums import MODELS
from fedtail.sums.steps import Steps, ask

#: A label's gap is pulled toward the labels' median, as if by this many cases.
_PRIOR_CASES = 3
_LEAST_GAP, _MOST_GAP = 0.05, 6.0
#: The prior's deviations: of the log-odds for each deviation of a score, and of the intercept.
_SLOPE_DEVIATION, _INTERCEPT_DEVIATION = 0.2, 1.0
_NEWTON_STEPS = 3
#: No coefficient moves further in one step.
_LONGEST_STEP = 1.0
#: The logit of a label that has no case, or no other row.
_ONE_SIDED = 20.0


def blend_labels(
    population: Population,
    described_map: MapSpec,
    width: int,
    heads: list[LabelHead],
    versions: Sequence[Trees],
    calibration_rows: int,
) -> Steps[Fitted]:
    """Return the fitted buffers of a head over `width` features, with the trees if there are any.

    About `calibration_rows` rows then calibrate its logits. With none, they stay as blended.
    """
    trees = versions[0] if versions else None
    scoring = scoring_of(population, described_map, [head.held_out for head in heads], trees)
    totals = yield from ask(ScoreProducts(scoring))
    moments = ScoreMoments.of(totals["score_moments"])
    fitted = yield from _fit_logistic(moments, scoring)
    if calibration_rows:
        row_counts = 1 / population.rates(calibration_rows)
        scoring = replace(
            scoring, sample=population.sample(calibration_rows), row_counts=row_counts
        )
        fitted = yield from _calibrated(fitted, moments, scoring)
    has_others, has_cases = moments.counts > 0
    coefficients = fitted[:, 1:] * moments.units * (has_cases & has_others)[:, None]
    bias = fitted[:, 0] - (coefficients * moments.means[0]).sum(dim=1)
    bias[~has_others] = _ONE_SIDED
    bias[~has_cases] = -_ONE_SIDED
    risks = None
    if calibration_rows:
        others, cases = moments.counts.clamp_min(1)
        risks = LabelRisks(scoring, coefficients, bias + (cases / others).log())

    weight = torch.zeros(len(bias), width, dtype=torch.float64)
    for coefficient, head in zip(coefficients.T, heads, strict=False):
        weight[:, head.columns] += coefficient[:, None] * head.weight
        bias += coefficient * head.bias
    buffers = {"weight": weight, "bias": bias}
    if trees is None:
        return buffers, risks
    return buffers | vars(trees) | {"steps": trees.steps * coefficients[:, -1] / MODELS}, risks


def _fit_logistic(moments: ScoreMoments, scoring: LabelScoring) -> Steps[Tensor]:
    """Return each label's intercept and slopes, for scores in deviations from the others' mean."""
    start = fitted = _normal_blend(moments)
    deviations = torch.tensor([_INTERCEPT_DEVIATION, *[_SLOPE_DEVIATION] * (start.shape[1] - 1)])
    pull = deviations.double() ** -2
    side_weights = moments.worths / (2 * moments.counts.clamp_min(1))
    for _ in range(_NEWTON_STEPS):
        totals = yield from ask(LabelDerivatives(scoring, moments.means[0], moments.units, fitted))
        sums = (side_weights[..., None, None] * totals["score_moments"]).sum(dim=0)
        gradient, hessian = sums[:, 0] + pull * (fitted - start), sums[:, 1:] + pull.diag()
        step = torch.linalg.solve(hessian, gradient)
        fitted = fitted - step / (step.abs().amax(dim=1, keepdim=True) / _LONGEST_STEP).clamp_min(1)
    return fitted


def _calibrated(fitted: Tensor, moments: ScoreMoments, scoring: LabelScoring) -> Steps[Tensor]:
    """Return the coefficients after a scale and an intercept for each label's risks."""
    intercept = torch.zeros_like(fitted)
    intercept[:, 0] = 1
    # How each label's coefficients move with its scale and its intercept, as (label, term, 2).
    directions = torch.stack([fitted, intercept], dim=-1) * moments.is_judged[:, None, None]
    others, cases = moments.counts.clamp_min(1)
    prevalence = intercept * (cases / others).log()[:, None]
    change = fitted.new_zeros(len(fitted), 2)
    calibrated = fitted
    for _ in range(NEWTON_STEPS):
        totals = yield from ask(
            LabelDerivatives(scoring, moments.means[0], moments.units, calibrated + prevalence)
        )
        sums = totals["score_moments"].sum(dim=0) @ directions
        change = newton_step(change, torch.cat([sums[:, :1], directions.mT @ sums[:, 1:]], dim=1))
        calibrated = fitted + (directions @ change[..., None])[..., 0]
    return calibrated


def _normal_blend(moments: ScoreMoments) -> Tensor:
    """Return the coefficients that two normal sides would have, in the form of `_fit_logistic`."""
    shares = _shared_shares(moments)
    (gaps,), (deviations,) = moments.gaps((shares * moments.units)[None])
    usual_gap = gaps[moments.is_judged].median() if moments.is_judged.any() else gaps.new_ones(())
    cases = moments.is_judged * moments.counts[1]
    gaps = (cases * gaps + _PRIOR_CASES * usual_gap) / (cases + _PRIOR_CASES)
    gaps = gaps.clamp(_LEAST_GAP, _MOST_GAP)[:, None]
    return torch.cat(
        [-gaps.square() / 2, gaps * shares / deviations.clamp_min(0.01)[:, None]], dim=1
    )


def _shared_shares(moments: ScoreMoments) -> Tensor:
    """Return the heads' shares in one discriminant of all the labels' scores.

    Its coefficients w give the gaps Δ = Σw between the sides, which n = worth/4 rows measure. With
    a prior of deviation τ about equal shares w₀, they solve (nΣ + I/τ²)·w = nΔ + w₀/τ², where nΣ
    and nΔ are summed over the labels.
    """
    units, rows = moments.units, moments.worths / 4
    precision = torch.tensordot(
        rows, units[:, :, None] * moments.pooled * units[:, None, :], dims=1
    )
    evidence = rows @ (units * (moments.means[1] - moments.means[0]))
    equal = (evidence.sum() / precision.sum().clamp_min(1e-12)).clamp_min(_LEAST_GAP)
    pull = torch.eye(len(evidence), dtype=torch.float64) / _SLOPE_DEVIATION**2
    solved = torch.linalg.solve(precision + pull, evidence + equal * pull.diagonal()).clamp_min(
        1e-6
    )
    shares: Tensor = solved / solved.sum()
    return shares
