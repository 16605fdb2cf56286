"""Pooling over sites, against PyMARE, and how often a prediction interval holds a new site."""

import numpy as np
import pymare
import pytest
from scipy.special import expit
from scipy.stats import norm
from scipy.stats import t as student

from fedtail.scoring.across_sites import pooled_scores
from fedtail.scoring.calibration.line import ObservedOverExpected
from fedtail.scoring.intervals import Measurement
from fedtail.scoring.meta_analysis import pooled, pooled_log_ratio


def measured_sites(rng, sites, tau):
    errors = 0.2 * np.exp(rng.normal(0, 0.4, sites))
    return list(map(Measurement, rng.normal(1, np.hypot(tau, errors)), errors))


def by_pymare(values, variances, correction="knapp-hartung"):
    """Return the mean, the ends of its interval, its standard error, and τ²."""
    estimator = pymare.estimators.VarianceBasedLikelihoodEstimator(
        "REML", small_sample_correction=correction
    )
    fit = estimator.fit_dataset(pymare.Dataset(values, variances)).summary()
    figures = fit.get_fe_stats()
    return [figures[key].item() for key in ("est", "ci_l", "ci_u", "se")] + [fit.tau2.item()]


@pytest.mark.parametrize("sites", [2, 3, 6, 20])
@pytest.mark.parametrize("tau", [0.0, 0.2, 1.0])
def test_pooling_agrees_with_pymare(sites, tau):
    measured = measured_sites(np.random.default_rng(sites), sites, tau)
    values, errors = np.array(measured).T
    mean, low, high, error, tau_squared = by_pymare(values, errors**2)
    _, normal_low, normal_high, *_ = by_pymare(values, errors**2, "wald")
    found = pooled(measured)
    assert (found.mean, found.tau_squared) == pytest.approx((mean, tau_squared), abs=1e-5)
    assert found.interval == pytest.approx((min(low, normal_low), max(high, normal_high)), abs=1e-4)
    if sites == 2:
        assert found.prediction is None
        return
    usual_margin = student.ppf(0.975, sites - 2) * np.sqrt(tau_squared + error**2)
    assert np.ptp(found.prediction) >= 2 * usual_margin - 1e-3
    if tau == 1 and sites > 3:
        assert found.prediction == pytest.approx((mean - usual_margin, mean + usual_margin), 0.02)


@pytest.mark.parametrize(("sites", "tau"), [(5, 0.6), (16, 0.1), (16, 0.6)])
def test_a_prediction_interval_holds_a_new_site(sites, tau):
    rng = np.random.default_rng(0)
    intervals = [pooled(measured_sites(rng, sites, tau)).prediction for _ in range(150)]
    assert 0.925 < np.diff(norm.cdf(intervals, 1, tau)).mean() < 0.99


def test_the_figures_are_pooled_as_logit_auroc_and_ln_ratio():
    areas, cases, expected = np.array([[1.0, 1.5, 2.1], [30, 12, 80], [20, 19, 75]])
    sites = [
        {"cases": o, "expected": e, "dispersion": 0.9, "to_pool": {"auroc": [area, 0.2]}}
        for area, o, e in zip(areas, cases, expected, strict=True)
    ]
    found = pooled_scores(sites)
    log_ratio, *_, tau_squared = by_pymare(np.log(cases / expected), 0.9 / cases)
    assert found.keys() == {"auroc", "observed_over_expected"}
    assert found["auroc"]["estimate"] == pytest.approx(expit(areas.mean()))
    assert found["observed_over_expected"]["estimate"] == pytest.approx(np.exp(log_ratio), 1e-4)
    assert found["observed_over_expected"]["tau_squared"] == pytest.approx(tau_squared, abs=1e-5)


def test_sites_with_no_cases_stay_in_the_pooled_ratio():
    counts = [(0, 0.5), (1, 0.6), (0, 0.8), (2, 1.5), (1, 1.6)]
    found = pooled_log_ratio([ObservedOverExpected(*site, dispersion=1.0) for site in counts])
    # Sites that differ by chance alone give the Poisson estimate, which is all cases over all risk.
    assert (np.exp(found.mean), found.tau_squared, found.sites) == pytest.approx((4 / 5, 0, 5))
