"""O/E, the slope and the intercept from histograms, against statsmodels on the rows."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit

from fedtail.data.targets import Target
from fedtail.scoring.calibration.line import (
    calibration_intercept,
    calibration_slope,
    observed_over_expected,
)
from fedtail.scoring.evidence import ScoreEvidence

TWO = Target(("well", "ill"))


def evidence_of(labels, risks, patients=None):
    stated = np.stack([1 - risks, risks], axis=1).astype(np.float32)
    labels = np.asarray(labels, np.int64)
    return ScoreEvidence.of(TWO, labels, stated.argmax(axis=1), stated, np.ones(2), patients)


def histogram_of(labels, risks):
    return evidence_of(labels, np.asarray(risks)).scores.of_class(1)


def regression(labels, terms, offset=None, **fitting):
    return sm.GLM(labels * 1.0, terms, sm.families.Binomial(), offset=offset).fit(**fitting)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("rows", "level", "spread", "stretch", "shift"),
    [
        pytest.param(2000, -1.0, 1.5, 1.0, 0.0, id="right"),
        pytest.param(80, 0.0, 1.0, 1.5, 0.5, id="few rows"),
        pytest.param(3000, -3.0, 1.0, 0.4, -2.5, id="timid"),
        pytest.param(20000, -8.5, 1.2, 1.0, -0.8, id="very rare"),
        pytest.param(4000, -4.0, 2.0, 3.0, 0.0, id="very confident"),
    ],
)
def test_the_figures_agree_with_the_rows(rows, level, spread, stretch, shift, seed):
    random = np.random.default_rng(seed)
    true = random.normal(level, spread, rows)
    labels = random.random(rows) < expit(true)
    stated = stretch * true + shift
    histogram = histogram_of(labels, expit(stated))

    line = regression(labels, sm.add_constant(stated))
    level_alone = regression(labels, np.ones(rows), stated, method="bfgs", gtol=1e-9)
    ratio = observed_over_expected(histogram)

    assert calibration_slope(histogram) == pytest.approx((line.params[1], line.bse[1]), abs=0.01)
    assert calibration_intercept(histogram) == pytest.approx(
        (level_alone.params[0], level_alone.bse[0]), abs=0.01
    )
    assert ratio.value == pytest.approx(labels.sum() / expit(stated).sum(), abs=0.01)
    assert ratio.log_error == pytest.approx(np.sqrt((1 - labels.mean()) / labels.sum()))


def test_without_cases_there_is_only_a_ratio_of_zero():
    histogram = histogram_of([0] * 20, [0.1] * 20)
    ratio = observed_over_expected(histogram)
    assert (ratio.value, ratio.log_error) == (0, None)
    assert ratio.interval == pytest.approx((0, -np.log(0.025) / 2), abs=0.01)
    assert calibration_slope(histogram) is None
    assert calibration_intercept(histogram) is None


@pytest.mark.parametrize("risks", [[0.1, 0.2, 0.6, 0.7], [0.7, 0.6, 0.2, 0.1], [0.3] * 4])
def test_risks_that_do_not_overlap_have_no_slope(risks):
    assert calibration_slope(histogram_of([0, 0, 1, 1], risks)) is None


def test_one_risk_for_all_has_the_intercept_that_moves_it_to_the_prevalence():
    intercept = calibration_intercept(histogram_of([0, 0, 0, 1], [0.5] * 4))
    assert intercept.value == pytest.approx(logit(0.25), abs=0.01)


def test_risks_that_round_to_0_and_1_give_finite_figures():
    histogram = histogram_of([0, 1, 0, 1, 0, 1], [0.0, 0.0, 0.4, 0.6, 1.0, 1.0])
    assert np.isfinite([calibration_slope(histogram), calibration_intercept(histogram)]).all()


def test_four_copies_of_each_patient_leave_the_errors_as_they_were():
    random = np.random.default_rng(0)
    risks = expit(random.normal(-1, 1.5, 1500))
    labels = random.random(1500) < risks
    once = histogram_of(labels, risks)
    repeated = evidence_of(labels.repeat(4), risks.repeat(4), np.arange(1500).repeat(4))
    copies = repeated.scores.of_class(1), repeated.bundled.scores[:, 1]

    for figure in (calibration_slope, calibration_intercept):
        assert figure(*copies).error == pytest.approx(figure(once).error, rel=0.25)
    assert observed_over_expected(*copies).log_error == pytest.approx(
        observed_over_expected(once).log_error, rel=0.25
    )
