"""A smooth calibration curve: the observed share of cases as a function of the predicted risk.

It is a logistic regression of the outcome on a restricted cubic spline of the predicted log-odds,
fitted to the bins of a histogram.

The spline has 3, 4 or 5 knots from 50, 200 or 1,000 cases on. With fewer cases, the curve is the
calibration line. The band around the curve is its 95% interval.
"""

from bisect import bisect
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedtail.data.dataset import Array
from fedtail.scoring.calibration.line import capped_log_odds, line_design_effect, logistic_fit
from fedtail.scoring.class_risks import ClassRisks
from fedtail.scoring.histograms import ClassHistogram
from fedtail.scoring.intervals import margin_of

#: The quantiles at which a spline has its knots (Harrell's), from a straight line to five knots.
_KNOTS = ((), (0.1, 0.5, 0.9), (0.05, 0.35, 0.65, 0.95), (0.05, 0.275, 0.5, 0.725, 0.95))
#: The cases, or the other samples if they are fewer, that three, four and five knots need.
_CASES_FOR_KNOTS = (50, 200, 1000)


class CalibrationCurve(NamedTuple):
    """The observed share of cases at some predicted risks, with its pointwise 95% band."""

    observed: Array
    low: Array
    high: Array


def calibration_curve(risks: ClassRisks, predicted: Array) -> CalibrationCurve:
    """Return the curve at these predicted risks, for a class that has cases and other samples."""
    from scipy.special import expit, logit

    histogram, knots = _with_one_more_sample(risks.histogram), _knots(risks)
    log_odds = capped_log_odds(histogram)
    terms = _spline_terms(log_odds, knots)
    coefficients, covariance = logistic_fit(histogram, terms, np.zeros_like(log_odds))

    terms = _spline_terms(logit(predicted), knots)
    fitted = terms @ coefficients
    variance = ((terms @ covariance) * terms).sum(axis=1).clip(0)
    variance *= line_design_effect(risks.bundled, intercept=0.0, slope=1.0)
    margin = margin_of(1.0, int(risks.sizes.sum())) * np.sqrt(variance)
    return CalibrationCurve(expit(fitted), expit(fitted - margin), expit(fitted + margin))


def _with_one_more_sample(histogram: ClassHistogram) -> ClassHistogram:
    """Return the histogram with half a case and half another sample spread over all its samples.

    The fit then stays finite where a range of risk has only cases, or none.
    """
    samples = histogram.others + histogram.cases
    added = 0.5 * samples / samples.sum()
    return replace(histogram, others=histogram.others + added, cases=histogram.cases + added)


def _knots(risks: ClassRisks) -> Array:
    """Return the knots, as quantiles of the log-odds in which cases weigh as much as the others.

    Plain quantiles would put all of a rare class's knots below its cases.
    """
    quantiles = _KNOTS[bisect(_CASES_FOR_KNOTS, risks.sizes.min())]
    weights = (risks.histogram.counts / risks.sizes[:, None]).mean(axis=0)
    bins = np.searchsorted(weights.cumsum(), quantiles)
    knots: Array = np.unique(capped_log_odds(risks.histogram)[bins])
    return knots


def _spline_terms(log_odds: Array, knots: Array) -> Array:
    """Return the terms of a cubic spline that is straight beyond its outer knots."""
    terms = [np.ones_like(log_odds), log_odds]
    if len(knots) > 2:
        cubes = np.maximum(log_odds[:, None] - knots, 0) ** 3
        slopes = (cubes[:, :-1] - cubes[:, -1:]) / (knots[-1] - knots[:-1])
        terms += list((slopes[:, :-1] - slopes[:, -1:]).T / (knots[-1] - knots[0]))
    return np.stack(terms, axis=1)
