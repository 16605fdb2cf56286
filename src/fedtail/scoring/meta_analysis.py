"""Pooling a figure over sites by random effects.

Site i has a true value θ_i ~ N(μ, τ²), and measures it with a known standard error. τ² is found by
restricted maximum likelihood (REML), and μ is the mean weighted by 1 / (error² + τ²).

The interval of μ is Hartung and Knapp's, but never narrower than the normal interval. The usual
prediction interval for K sites, from Student's t with K − 2 degrees of freedom, is too narrow when
τ² is underestimated. It is therefore widened to include the interval that averages over all values
of τ by their likelihood.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedtail.data.dataset import Array
from fedtail.scoring.calibration.line import ObservedOverExpected
from fedtail.scoring.intervals import Measurement, margin_of

#: A prediction interval has K − 2 degrees of freedom.
FEWEST_TO_PREDICT = 3
#: The values of τ that are tried, as multiples of the spread of the sites' figures.
_TAU_GRID = np.geomspace(1e-4, 1e3, 500)
#: With fewer cases at some site, ln O/E is too far from normal, and the counts are modelled.
_CASES_FOR_A_LOGARITHM = 10
_MOST_STEPS, _TOLERANCE = 50, 1e-5


class Pooled(NamedTuple):
    """A figure's mean over sites, on the scale on which it was pooled."""

    mean: float
    #: The 95% interval of that mean.
    interval: tuple[float, float]
    #: The variance of the sites' true values.
    tau_squared: float
    #: Where a new site's true value lies with 95% probability. None below three sites.
    prediction: tuple[float, float] | None
    sites: int


def pooled(measured: Sequence[Measurement]) -> Pooled:
    """Return the pooled figure of two sites or more.

    The mean's interval is Hartung and Knapp's, unless sites that happen to agree closely would make
    it narrower than the normal one.
    """
    values, errors = np.array(measured).T
    variances, sites = errors**2, len(values)
    tau_squared = _reml(values, variances)
    weights = 1 / (variances + tau_squared)
    mean = float(weights @ values / weights.sum())
    variance = float(weights @ (values - mean) ** 2 / (sites - 1) / weights.sum())
    margin = margin_of(variance**0.5, sites)
    low, high = Measurement(mean, float(weights.sum() ** -0.5)).interval
    interval = min(low, mean - margin), max(high, mean + margin)
    if sites < FEWEST_TO_PREDICT:
        return Pooled(mean, interval, tau_squared, None, sites)

    # The usual interval takes τ² as known, and is far too narrow whenever that is estimated as 0.
    usual_margin = margin_of((tau_squared + variance) ** 0.5, sites - 1)
    low, high = _prediction_over_all_tau(values, variances)
    prediction = min(low, mean - usual_margin), max(high, mean + usual_margin)
    return Pooled(mean, interval, tau_squared, prediction, sites)


def pooled_log_ratio(ratios: Sequence[ObservedOverExpected]) -> Pooled:
    """Return the pooled ln O/E of two sites or more, of which one must have a case.

    Where some site has few cases or none, this fits a Poisson model with a random effect, by
    penalised quasi-likelihood: each count is linearised at its site's shrunken estimate, in turn.
    """
    observed, expected, dispersion = np.array(ratios).T
    if observed.min() >= _CASES_FOR_A_LOGARITHM:
        errors = [ratio.log_error for ratio in ratios if ratio.log_error is not None]
        return pooled(list(map(Measurement, np.log(observed / expected), errors)))
    shrunken = np.log((observed + 0.5) / (expected + 0.5 * expected.sum() / observed.sum()))
    for _ in range(_MOST_STEPS):
        fitted = expected * np.exp(shrunken)
        values, variances = shrunken + observed / fitted - 1, dispersion / fitted
        tau_squared = _reml(values, variances)
        mean = np.average(values, weights=1 / (variances + tau_squared))
        step = mean + tau_squared / (variances + tau_squared) * (values - mean) - shrunken
        shrunken += step.clip(-1, 1)
        if np.abs(step).max() < _TOLERANCE:
            break
    return pooled(list(map(Measurement, values, variances**0.5)))


class _Fits(NamedTuple):
    """For each of some values of τ: the mean, its variance, and the restricted log-likelihood."""

    means: Array
    variances: Array
    log_likelihoods: Array


def _fits(values: Array, variances: Array, taus: Array) -> _Fits:
    weights = 1 / (variances + taus[:, None] ** 2)
    precisions = weights.sum(axis=1)
    means = weights @ values / precisions
    misfits = (weights * (values - means[:, None]) ** 2).sum(axis=1)
    log_likelihoods = (np.log(weights).sum(axis=1) - np.log(precisions) - misfits) / 2
    return _Fits(means, 1 / precisions, log_likelihoods)


def _possible_taus(values: Array, variances: Array) -> Array:
    spread = np.sqrt(np.average((values - np.median(values)) ** 2, weights=variances**-0.5))
    taus: Array = _TAU_GRID * (spread + variances.min() ** 0.5)
    return taus


def _reml(values: Array, variances: Array) -> float:
    """Return the τ² of highest restricted likelihood. That can have two peaks, so grids find it."""
    taus = np.append(0.0, _possible_taus(values, variances))
    for _ in range(4):
        best = int(_fits(values, variances, taus).log_likelihoods.argmax())
        tau = float(taus[best])
        if not tau:
            break
        taus = np.linspace(taus[best - 1 if best else 0], taus[min(best + 1, len(taus) - 1)], 101)
    return tau**2


def _prediction_over_all_tau(values: Array, variances: Array) -> tuple[float, float]:
    """Return the central 95% of a new site's value, averaged over τ by its likelihood.

    The prior of τ is 1 / √(τ² + v), with v a typical site's variance. That is flat where τ is too
    small to be measured, and gives Student's exact interval where the sites' errors are negligible.
    """
    from scipy.optimize import brentq
    from scipy.special import ndtr, softmax

    taus = _possible_taus(values, variances)
    fits = _fits(values, variances, taus)
    typical = 1 / np.mean(1 / variances)
    # The grid is even in ln τ, so each of its points stands for a stretch in proportion to τ.
    shares = softmax(fits.log_likelihoods + np.log(taus / np.sqrt(taus**2 + typical)))
    deviations = np.sqrt(taus**2 + fits.variances)
    bracket = values.min() - 3 * deviations.max(), values.max() + 3 * deviations.max()

    def quantile(level: float) -> float:
        def excess(value: float) -> float:
            return float(shares @ ndtr((value - fits.means) / deviations) - level)

        return float(brentq(excess, *bracket))

    return quantile(0.025), quantile(0.975)
