"""Fitting one regression: its terms, its coefficients, and their standard errors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress
from statistics import NormalDist

import torch
from torch import Tensor

from fedtail.errors import FedtailError, listing
from fedtail.logistic.derivatives import FOLD_DERIVATIVES, Derivatives, Design
from fedtail.logistic.newton import (
    NoMaximumError,
    Point,
    choose_ridge,
    evaluate,
    maximise,
    maximise_firth,
)
from fedtail.logistic.sandwich import GradientVariance, gradient_variance
from fedtail.logistic.terms import Term, in_own_units, ridge_matrix
from fedtail.scoring.coefficients import INTERCEPT, Coefficient, Penalty
from fedtail.scoring.intervals import margin_of
from fedtail.sums.federation import Federation
from fedtail.sums.statistic import Item
from fedtail.sums.steps import Steps

#: A term is aliased if the terms before it leave less than this share of its sum of squares.
_ALIASED = 1e-7
#: The ridge where none can be chosen. It is about a prior deviation of 0.25 for each slope.
_USUAL_RIDGE = 16.0
#: When a separated fit ends, the coefficients that grow without end have a variance above this.
_UNBOUNDED_VARIANCE = 1e3
_PENALTY_HELPS = "The default of --method logistic has a penalty, which keeps estimates finite."


class NotFittedError(FedtailError):
    """The regression has no estimates on these rows."""


@dataclass(frozen=True)
class Equation:
    """A fitted regression."""

    #: The classes that have coefficients, which are all outcomes but the reference.
    classes: list[str]
    #: The number of rows with each outcome.
    counts: Tensor
    terms: list[Term]
    point: Point
    #: The weight of `ridge_matrix`.
    ridge: float = 0.0
    #: With repeated patients, once `with_patients` has measured it.
    variance: GradientVariance | None = None

    @property
    def design(self) -> Design:
        return self.point.asked.design

    @property
    def by_class(self) -> Tensor:
        """The coefficients as (class, 1 + term)."""
        return (self.point.coefficients + self.point.last_step).view(len(self.classes), -1)

    @property
    def inputs(self) -> list[str]:
        """The names of each class's coefficients."""
        return [INTERCEPT, *(term.name for term in self.terms)]

    @property
    def is_unbounded(self) -> Tensor:
        """Which coefficients have no finite estimate in the table's own units, as `by_class`."""
        variances: Tensor = torch.linalg.inv(self.point.information + self.ridge_term).diagonal()
        grows = (variances > _UNBOUNDED_VARIANCE) & self.point.is_separated
        to_own_units = in_own_units(self.terms, self.design.scales)
        return grows.view_as(self.by_class).double() @ to_own_units.abs().T > 0

    @property
    def ridge_term(self) -> Tensor:
        """The ridge's part of the Hessian."""
        return self.ridge * ridge_matrix(self.terms, len(self.counts))


def begin(classes: list[str], counts: Tensor, terms: list[Term], design: Design) -> Steps[Equation]:
    """Return the equation that has only intercepts yet, without the terms that are aliased."""
    start = torch.zeros(len(classes), 1 + len(terms), dtype=torch.float64)
    start[:, 0] = ((counts[1:] + 0.5) / (counts[0] + 0.5)).log()
    point = yield from evaluate(Derivatives(design, start.flatten()))

    # With equal risks in all rows, each block of the information is a multiple of Σ xxᵀ.
    is_kept = _independent(point.information[: 1 + len(terms), : 1 + len(terms)])
    is_kept[0] = True
    terms = [term for term, kept in zip(terms, is_kept[1:], strict=True) if kept]
    positions, scales = design.positions[is_kept[1:]], design.scales[is_kept[1:]]
    used = is_kept.repeat(len(classes))
    asked = Derivatives(replace(design, positions=positions, scales=scales), start.flatten()[used])
    gradient, information = point.gradient[used], point.information[used][:, used]
    point = replace(point, asked=asked, gradient=gradient, information=information)
    return Equation(classes, counts, terms, point)


def _independent(products: Tensor) -> Tensor:
    """Return which terms are no linear combination of earlier ones, given their summed products."""
    left = products.clone()
    is_independent = torch.zeros(len(products), dtype=torch.bool)
    for index in range(len(products)):
        if left[index, index] > _ALIASED * products[index, index]:
            is_independent[index] = True
            left -= left[index].outer(left[index]) / left[index, index]
    return is_independent


def fit(
    equation: Equation, penalty: Penalty, tolerance: float, federation: Federation
) -> Steps[Equation]:
    """Return the equation once no coefficient moves by `tolerance` of its standard error."""
    point = equation.point
    strength = _USUAL_RIDGE if penalty == "ridge" else 0.0
    matrix = ridge_matrix(equation.terms, len(equation.counts))
    try:
        if penalty == "ridge" and federation.allows(FOLD_DERIVATIVES):
            strength, point = yield from choose_ridge(point, matrix, federation.seed)
        if penalty == "firth":
            point = yield from maximise_firth(point, tolerance)
        else:
            point = yield from maximise(point, strength * matrix, tolerance)
    except NoMaximumError:
        raise _not_fitted(equation, penalty) from None
    equation = replace(equation, point=point, ridge=strength)
    if equation.is_unbounded.all():
        raise _not_fitted(equation, penalty)
    if equation.is_unbounded.any():
        federation.warn(_separation_warning(equation))
    return equation


def _not_fitted(equation: Equation, penalty: Penalty) -> NotFittedError:
    classes = listing(equation.classes, 5)
    if penalty == "none":
        return NotFittedError(
            f"The inputs separate the classes, so the plain regression for {classes} has no finite "
            f"estimates. {_PENALTY_HELPS}"
        )
    return NotFittedError(
        f"The regression for {classes} did not converge. Leave out some columns with --ignore."
    )


def _separation_warning(equation: Equation) -> str:
    is_unbounded = equation.is_unbounded
    classes = compress(equation.classes, is_unbounded.any(dim=1))
    inputs = compress(equation.inputs, is_unbounded.any(dim=0))
    return (
        f"Some rows are perfectly separated, so the plain regression for {listing(classes, 5)} has "
        f"no finite estimate for {listing(inputs, 5)}. Those odds ratios are left empty, and such "
        f"rows get risks near 0 or 1. {_PENALTY_HELPS}"
    )


def with_patients(equation: Equation, allows: Callable[[Item], bool]) -> Steps[Equation]:
    """Return the equation with what its standard errors need to allow for repeated patients."""
    coefficients, rows = equation.by_class.flatten(), int(equation.counts.sum())
    variance = yield from gradient_variance(equation.design, coefficients, rows, allows)
    return replace(equation, variance=variance)


def coefficients_of(equation: Equation) -> dict[str, list[Coefficient]]:
    """Return each class's coefficients in the table's own units."""
    to_own_units = in_own_units(equation.terms, equation.design.scales)
    matrix = torch.block_diag(*[to_own_units] * len(equation.classes))
    estimates = equation.by_class @ to_own_units.T
    errors = ((matrix @ _covariance(equation)) * matrix).sum(dim=1).sqrt().view_as(estimates)
    quantile = NormalDist().inv_cdf(0.975)
    if equation.variance is not None and equation.variance.independent == "bundles":
        quantile = margin_of(1.0, equation.variance.units)
    is_unbounded = equation.is_unbounded

    def coefficient(at: int, term: int, name: str) -> Coefficient:
        found = Coefficient(input=name, estimate=float(estimates[at, term]))
        if not is_unbounded[at, term]:
            found["standard_error"] = float(errors[at, term])
            found["margin"] = quantile * found["standard_error"]
        return found

    return {
        name: [coefficient(at, *term) for term in enumerate(equation.inputs)]
        for at, name in enumerate(equation.classes)
    }


def _covariance(equation: Equation) -> Tensor:
    """Return the inverse Hessian, or with repeated patients the sandwich estimate.

    A ridge counts as a normal prior. The sandwich has statsmodels' factor for small samples.
    """
    inverse: Tensor = torch.linalg.inv(equation.point.information + equation.ridge_term)
    if equation.variance is None:
        return inverse
    rows, units = int(equation.counts.sum()), equation.variance.units
    factor = units / (units - 1) * (rows - 1) / max(rows - equation.design.size, 1)
    return inverse @ (factor * equation.variance.matrix + equation.ridge_term) @ inverse
