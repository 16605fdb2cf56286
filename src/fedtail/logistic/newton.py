"""Newton's method for a logistic regression: plain, with a ridge, or with Firth's penalty.

Each step takes one exchange. Its length is measured as √(stepᵀ · Hessian · step), so no coefficient
moves by more than that many of its standard errors.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from fedtail.logistic.derivatives import (
    FOLDS,
    LEVERAGE_SUMS,
    Derivatives,
    FoldDerivatives,
    LeverageSums,
    to_triangle,
)
from fedtail.sums.statistic import under
from fedtail.sums.steps import Steps, ask, together

_MOST_STEPS = 200
#: A step is taken if it lowers the objective by less than this, which rounding can explain.
_ROUNDING = 1e-5
#: This is added to the Hessian's diagonal. It outweighs the rounding of masked sums.
_JITTER = 1e-7
#: Near a finite maximum each step is far shorter than the last. Where rows are separated, a step
#: keeps 1/√e of the last one's length. So it is slow progress to keep more than this share.
_SLOW_PROGRESS = 0.4
#: Slow progress suggests separation below the first length of step, and shows it below the next.
_SUSPECT_STEP, _SEPARATED_STEP = 0.3, 1e-3
#: The ridges that are tried, until the summed held-out loss falls by less than the second number.
_RIDGES, _LEAST_GAIN = [4.0**power for power in range(3, -4, -1)], 0.5
#: An inner fold's fit ends before a step of this length, which would gain 2 in log-likelihood.
_FOLD_TOLERANCE = 2.0
#: The curvature of Firth's penalty is learned from at most so many steps, of at most this length.
_REMEMBERED_STEPS, _LONGEST_REMEMBERED = 8, 2.0


class NoMaximumError(Exception):
    """Newton's method did not converge."""


@dataclass(frozen=True)
class Point:
    """Some coefficients, with the log-likelihood and its derivatives there."""

    asked: Derivatives
    log_likelihood: float
    held_out_loss: float
    gradient: Tensor
    information: Tensor
    #: Where a fit has ended: the step that was too short to be worth an exchange.
    last_step: Tensor | float = 0.0
    #: Whether the fit ended here because some coefficients would grow without end.
    is_separated: bool = False

    @property
    def coefficients(self) -> Tensor:
        return self.asked.coefficients

    def moved(self, step: Tensor) -> Steps["Point"]:
        """Return the point that is a step away."""
        return evaluate(replace(self.asked, coefficients=self.coefficients + step))


def evaluate(asked: Derivatives) -> Steps[Point]:
    """Return the point for a request."""
    sums = under(asked.items[0], (yield from ask(asked)))
    loss, held_out_loss = sums["losses"].tolist()
    information = asked.information(sums["information"])
    return Point(asked, -loss, held_out_loss, sums["gradient"], information)


def maximise(point: Point, ridge: Tensor, tolerance: float) -> Steps[Point]:
    """Return the maximum of the log-likelihood less ½ βᵀ · ridge · β, by one step or more."""

    def objective(at: Point) -> float:
        return at.log_likelihood - float(at.coefficients @ ridge @ at.coefficients) / 2

    jitter = _JITTER * torch.eye(len(ridge), dtype=ridge.dtype)
    last_length = math.inf
    for _ in range(_MOST_STEPS):
        factor, is_singular = torch.linalg.cholesky_ex(point.information + ridge + jitter)
        if is_singular:
            break
        gradient = point.gradient - ridge @ point.coefficients
        step = torch.cholesky_solve(gradient[:, None], factor)[:, 0]
        length = float((factor.T @ step).norm())
        if length < tolerance and last_length < math.inf:
            return replace(point, last_step=step)
        is_slow = not ridge.any() and length > _SLOW_PROGRESS * last_length
        if is_slow and length < _SEPARATED_STEP:
            information = point.information + jitter
            return replace(point, information=information, last_step=step, is_separated=True)

        share = 1.0
        if is_slow and length < _SUSPECT_STEP:
            # If the rows are separated, this makes all the steps that would be needed to show it.
            share = 2 * math.log(length / _SEPARATED_STEP) + 1
        trial = yield from point.moved(share * step)
        while (gain := objective(trial) - objective(point)) < -_ROUNDING and share > 1e-6:
            share *= _shortening(share * length**2, gain)
            trial = yield from point.moved(share * step)
        point, last_length = trial, length
    raise NoMaximumError


def _shortening(expected_gain: float, gain: float) -> float:
    """Return how much of a failed step to try next, given the gain that its slope promised."""
    top_of_parabola = expected_gain / (2 * (expected_gain - gain))
    return max(top_of_parabola, 0.2)


def choose_ridge(point: Point, matrix: Tensor, seed: int) -> Steps[tuple[float, Point]]:
    """Return the multiple of `matrix` with the least held-out loss, and a point near its fit.

    Each ridge is weaker than the last, and each fold's fit starts from that under the last.
    """
    design, start = point.asked.design, point.coefficients
    asked = [FoldDerivatives(design, start, fold, seed) for fold in range(FOLDS)]
    folds: list[Point] = yield from together(*map(evaluate, asked))
    best, least_loss = _RIDGES[0], math.inf
    for strength in _RIDGES:
        fits = (maximise(fold, strength * matrix, _FOLD_TOLERANCE) for fold in folds)
        folds = yield from together(*fits)
        loss = sum(fold.held_out_loss for fold in folds)
        if loss > least_loss - _LEAST_GAIN:
            break
        best, least_loss = strength, loss
        start = torch.stack([fold.coefficients for fold in folds]).mean(dim=0)
    return best, (yield from evaluate(Derivatives(design, start)))


def maximise_firth(point: Point, tolerance: float) -> Steps[Point]:
    """Return the maximum of the log-likelihood plus ½ ln det I, for two outcomes (Firth, 1993).

    The penalty's gradient at a point needs I⁻¹ there, so it arrives an exchange late. Until then it
    is extrapolated from its earlier values. The objective is always exact, and judges every step.
    """
    #: The points where the penalty's gradient is known, each as its coefficients and that gradient.
    known: list[tuple[Tensor, Tensor]] = []
    share, last_length = 1.0, math.inf
    for _ in range(_MOST_STEPS):
        is_exact = bool(known) and known[-1][0] is point.coefficients
        hessian, gradient = _firth_derivatives(point, known)
        step = torch.linalg.solve(hessian, gradient)
        length = math.sqrt(abs(step @ gradient))
        if length < tolerance and (is_exact or last_length < 100 * tolerance):
            return replace(point, last_step=step)

        trying = point.moved(share * step)
        if is_exact:
            trial = yield from trying
        else:
            inverse = to_triangle(torch.linalg.inv(point.information))
            leverages = ask(LeverageSums(point.asked.design, point.coefficients, inverse))
            trial, sums = yield from together(trying, leverages)
            known.append((point.coefficients, sums[LEVERAGE_SUMS.name]))
        gain = _penalised(trial) - _penalised(point)
        if gain > -_ROUNDING:
            point, share, last_length = trial, 1.0, length
        elif is_exact or length > _LONGEST_REMEMBERED:
            share *= _shortening(share * length**2, gain)
    raise NoMaximumError


def _penalised(point: Point) -> float:
    """Return the log-likelihood with Firth's penalty."""
    factor, is_singular = torch.linalg.cholesky_ex(point.information)
    return -math.inf if is_singular else point.log_likelihood + float(factor.diagonal().log().sum())


def _firth_derivatives(point: Point, known: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Return estimates of the negative Hessian and the gradient of `_penalised`.

    The Hessian starts as the information, and gets a BFGS update for each short step between the
    `known` points. A step along which the objective is not concave is passed over.
    """
    hessian = information = point.information
    if not known:
        return hessian, point.gradient
    for (start, at_start), (end, at_end) in pairwise(known[-_REMEMBERED_STEPS - 1 :]):
        step = end - start
        fall = information @ step - (at_end - at_start)
        expected = hessian @ step
        is_short = step @ information @ step < _LONGEST_REMEMBERED**2
        if is_short and step @ fall > 0.01 * (step @ expected):
            hessian = hessian + fall.outer(fall) / (step @ fall)
            hessian = hessian - expected.outer(expected) / (step @ expected)
    last, at_last = known[-1]
    of_penalty = at_last + (information - hessian) @ (point.coefficients - last)
    return hessian, point.gradient + of_penalty
