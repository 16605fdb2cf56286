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
    DERIVATIVES,
    FOLD_GRADIENTS,
    FOLDS,
    LEVERAGE_SUMS,
    Derivatives,
    Design,
    FoldGradients,
    LeverageSums,
    from_triangle,
    to_triangle,
)
from fedtail.sums.statistic import under
from fedtail.sums.steps import Steps, ask, together

_MOST_STEPS = 200
#: A step is taken if it lowers the objective by less than this, which rounding can explain.
_ROUNDING = 1e-7
#: Near a finite maximum each step is far shorter than the last. Without one, a step keeps about
#: 0.6 of the last one's length. So a step below the first length that keeps more than the second
#: share shows that the classes are separated.
_SHORT_STEP, _SLOW_PROGRESS = 1e-3, 0.4
#: The ridges that are tried, until the summed held-out loss falls by less than the second number.
_RIDGES, _LEAST_GAIN = [4.0**power for power in range(4, -4, -1)], 0.25
#: The curvature of Firth's penalty is learned from at most so many steps, of at most this length.
_REMEMBERED_STEPS, _LONGEST_REMEMBERED = 8, 2.0


class NoMaximumError(Exception):
    """Newton's method did not converge."""


@dataclass(frozen=True)
class Point:
    """Some coefficients, with the log-likelihood and its derivatives there."""

    coefficients: Tensor
    log_likelihood: float
    gradient: Tensor
    information: Tensor
    #: Whether the fit ended here because some coefficients would grow without end.
    is_separated: bool = False


def evaluate(design: Design, coefficients: Tensor) -> Steps[Point]:
    """Return the point at these coefficients."""
    sums = under(DERIVATIVES, (yield from ask(Derivatives(design, coefficients))))
    information = from_triangle(sums["information"], design.size)
    return Point(coefficients, float(sums["log-likelihood"]), sums["gradient"], information)


def maximise(design: Design, point: Point, ridge: Tensor, tolerance: float) -> Steps[Point]:
    """Return the maximum of the log-likelihood less ½ βᵀ · ridge · β, starting from a point."""

    def objective(at: Point) -> float:
        return at.log_likelihood - float(at.coefficients @ ridge @ at.coefficients) / 2

    share, last_length = 1.0, math.inf
    for _ in range(_MOST_STEPS):
        factor, is_singular = torch.linalg.cholesky_ex(point.information + ridge)
        if is_singular:
            break
        gradient = point.gradient - ridge @ point.coefficients
        step = torch.cholesky_solve(gradient[:, None], factor)[:, 0]
        length = float((factor.T @ step).norm())
        is_separated = not ridge.any() and _SLOW_PROGRESS * last_length < length < _SHORT_STEP
        if is_separated or length < tolerance:
            return replace(point, coefficients=point.coefficients + step, is_separated=is_separated)
        trial = yield from evaluate(design, point.coefficients + share * step)
        gain = objective(trial) - objective(point)
        if gain > -_ROUNDING:
            point, share, last_length = trial, 1.0, length
        else:
            share *= _shortening(share * length**2, gain)
    raise NoMaximumError


def _shortening(expected_gain: float, gain: float) -> float:
    """Return how much of a failed step to try next, given the gain that its slope promised."""
    top_of_parabola = expected_gain / (2 * (expected_gain - gain))
    return max(top_of_parabola, 0.2)


def choose_ridge(
    design: Design, point: Point, matrix: Tensor, seed: int
) -> Steps[tuple[float, Point]]:
    """Return the multiple of `matrix` with the least held-out loss, and a point near its fit.

    The ridge weakens with each exchange, and each fold's fit follows it by one step. A fold has a
    gradient of its own, and shares the Hessian of all rows, which is far larger to send.
    """
    point = yield from maximise(design, point, _RIDGES[0] * matrix, tolerance=2.0)
    by_fold = point.coefficients.repeat(FOLDS, 1)
    point, sums = yield from _with_folds(design, point.coefficients, by_fold, seed)
    best, least_loss = (_RIDGES[0], point), math.inf
    for strength in _RIDGES:
        ridge = strength * matrix
        gradient = point.gradient - ridge @ point.coefficients
        coefficients = point.coefficients + torch.linalg.solve(point.information + ridge, gradient)
        hessian = point.information * (1 - 1 / FOLDS) + ridge
        by_fold = by_fold + torch.linalg.solve(hessian, (sums["gradients"] - by_fold @ ridge).T).T
        point, sums = yield from _with_folds(design, coefficients, by_fold, seed)
        if not sums["loss"] < least_loss - _LEAST_GAIN:
            break
        best, least_loss = (strength, point), float(sums["loss"])
    return best


def _with_folds(
    design: Design, coefficients: Tensor, by_fold: Tensor, seed: int
) -> Steps[tuple[Point, dict[str, Tensor]]]:
    """Return the point of all rows and the folds' sums, from one exchange."""
    of_folds = ask(FoldGradients(design, by_fold, seed))
    point, sums = yield from together(evaluate(design, coefficients), of_folds)
    return point, under(FOLD_GRADIENTS, sums)


def maximise_firth(design: Design, point: Point, tolerance: float) -> Steps[Point]:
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
            return replace(point, coefficients=point.coefficients + step)

        trying = evaluate(design, point.coefficients + share * step)
        if is_exact:
            trial = yield from trying
        else:
            inverse = to_triangle(torch.linalg.inv(point.information))
            leverages = ask(LeverageSums(design, point.coefficients, inverse))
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
