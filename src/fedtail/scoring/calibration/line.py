"""How one class's risks compare with what happened: O/E, and the calibration slope and intercept.

With z the log-odds of a stated risk, the slope is b in logit P(case) = a + b·z, and the intercept
is a with b held at 1. Both are plain maximum-likelihood fits to the bins of a histogram. Right
risks have an O/E of 1, a slope of 1 and an intercept of 0.

The risks are judged as the model gives them, so O/E shows any difference between the test and the
training prevalence. In `summary.json`, each class under `final.per_class` has `expected`,
`observed_over_expected`, `slope`, `intercept` and their `intervals`.
"""

import math
from typing import Literal, NamedTuple

import numpy as np

from fedtail.data.dataset import Array
from fedtail.scoring.bundles import design_effect, over_all_bundles
from fedtail.scoring.histograms import ClassHistogram
from fedtail.scoring.intervals import Measurement, poisson_interval

#: Above these log-odds float32 rounds a risk to 1, which a histogram lists at its far end.
_HIGHEST_LOG_ODDS = 25 * math.log(2)
_MOST_STEPS, _LONGEST_STEP, _TOLERANCE = 200, 5.0, 1e-7


class ObservedOverExpected(NamedTuple):
    """The cases that there were, against the sum of the stated risks."""

    observed: float
    expected: float
    #: The variance of the number of cases, as a multiple of a Poisson count's.
    dispersion: float

    @property
    def value(self) -> float:
        """Return the ratio, which is above 1 where the risks are too low."""
        return self.observed / self.expected

    @property
    def log_error(self) -> float | None:
        """Return the standard error of the ratio's logarithm, which needs a case."""
        return math.sqrt(self.dispersion / self.observed) if self.observed else None

    @property
    def interval(self) -> tuple[float, float]:
        """Return the ratio's 95% interval, which is exact for rare cases, and also for none."""
        low, high = poisson_interval(self.observed / self.dispersion)
        return low * self.dispersion / self.expected, high * self.dispersion / self.expected


def observed_over_expected(
    histogram: ClassHistogram, bundled: Array | None = None
) -> ObservedOverExpected:
    """Return O/E of a histogram that holds samples.

    Here and below, `histogram` is of `ScoreEvidence.scores`. Where patients repeat, `bundled` is
    the class's `BundledCounts.scores[:, label]`, which widens the standard error.
    """
    samples = histogram.others + histogram.cases
    observed = float(histogram.cases.sum())
    share_of_others = max(histogram.others.sum(), 0.5) / samples.sum()
    dispersion = share_of_others * line_design_effect(bundled, intercept=0.0, slope=1.0)
    return ObservedOverExpected(observed, float(samples @ histogram.middles), float(dispersion))


def calibration_intercept(
    histogram: ClassHistogram, bundled: Array | None = None
) -> Measurement | None:
    """Return the intercept with the slope held at 1, which needs cases and other samples."""
    if not histogram.has_both:
        return None
    log_odds = capped_log_odds(histogram)
    (intercept,), covariance = logistic_fit(histogram, np.ones((len(log_odds), 1)), log_odds)
    effect = line_design_effect(bundled, intercept, slope=1.0)
    return Measurement(float(intercept), math.sqrt(covariance[0, 0] * effect))


def calibration_slope(
    histogram: ClassHistogram, bundled: Array | None = None
) -> Measurement | None:
    """Return the slope, which is finite only if the risks of cases and of others overlap."""
    if not histogram.has_both:
        return None
    log_odds = capped_log_odds(histogram)
    of_cases, of_others = log_odds[histogram.cases > 0], log_odds[histogram.others > 0]
    if of_cases.min() >= of_others.max() or of_others.min() >= of_cases.max():
        return None
    terms = np.stack([np.ones_like(log_odds), log_odds], axis=1)
    (intercept, slope), covariance = logistic_fit(histogram, terms, np.zeros_like(log_odds))
    effect = line_design_effect(bundled, intercept, slope, of_slope=True)
    return Measurement(float(slope), math.sqrt(covariance[1, 1] * effect))


def intercept_and_slope(
    histogram: ClassHistogram, bundled: Array | None = None
) -> dict[Literal["intercept", "slope"], Measurement]:
    """Return those of the calibration intercept and slope that can be measured."""
    found: dict[Literal["intercept", "slope"], Measurement | None] = {
        "intercept": calibration_intercept(histogram, bundled),
        "slope": calibration_slope(histogram, bundled),
    }
    return {name: measured for name, measured in found.items() if measured is not None}


def capped_log_odds(histogram: ClassHistogram) -> Array:
    """Return each bin's log-odds, with a risk that was rounded to 1 counted as just under 1."""
    capped: Array = np.minimum(histogram.log_odds, _HIGHEST_LOG_ODDS)
    return capped


def logistic_fit(histogram: ClassHistogram, terms: Array, offset: Array) -> tuple[Array, Array]:
    """Return the coefficients of these terms, which are (bin, term), and their covariance."""
    from scipy.special import expit

    others, cases = histogram.counts

    def loss(coefficients: Array) -> float:
        log_odds = offset + terms @ coefficients
        return float(cases @ np.logaddexp(0, -log_odds) + others @ np.logaddexp(0, log_odds))

    coefficients = np.zeros(terms.shape[1])
    for _ in range(_MOST_STEPS):
        log_odds = offset + terms @ coefficients
        risks, complements = expit(log_odds), expit(-log_odds)
        covariance = np.linalg.pinv(terms.T * ((cases + others) * risks * complements) @ terms)
        step = covariance @ terms.T @ (cases * complements - others * risks)
        # Where a model is very sure the loss is nearly straight, and Newton's step goes too far.
        step /= max(np.abs(step).max() / _LONGEST_STEP, 1.0)
        present_loss = loss(coefficients)
        while loss(coefficients + step) > present_loss:
            step /= 2
        coefficients = coefficients + step
        if np.abs(step).max() < _TOLERANCE:
            break
    return coefficients, covariance


def line_design_effect(
    bundled: Array | None, intercept: float, slope: float, of_slope: bool = False
) -> float:
    """Return the factor by which repeated patients raise the variance of the level or slope."""
    from scipy.special import expit

    if bundled is None:
        return 1.0
    coarse, by_bundle = over_all_bundles(bundled)
    log_odds = capped_log_odds(coarse)
    risks = expit(intercept + slope * log_odds)
    influence = np.stack([-risks, 1 - risks])
    if of_slope:
        weights = coarse.counts.sum(axis=0) * risks * (1 - risks)
        influence = influence * (log_odds - weights @ log_odds / max(weights.sum(), 1e-300))
    rarer = int(coarse.counts.sum(axis=1).argmin())
    return design_effect(by_bundle, influence, by_bundle[:, rarer].sum(axis=1))
