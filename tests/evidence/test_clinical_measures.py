"""Calibration curves, net benefit and the spread of risks, against the same from the rows."""

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit

from fedtail.data.targets import Target
from fedtail.scoring.calibration.class_scores import add_calibration
from fedtail.scoring.calibration.curve import calibration_curve
from fedtail.scoring.class_risks import CASES, OTHERS
from fedtail.scoring.evidence import ScoreEvidence
from fedtail.scoring.net_benefit import net_benefit, net_benefit_at, net_benefit_of_treating_all


def counted(is_case, risks, groups=None):
    labels = np.asarray(is_case, np.int64)
    both = np.column_stack([1 - np.asarray(risks), risks])
    evidence = ScoreEvidence.of(Target(["no", "yes"]), labels, labels, both, np.ones(2), groups)
    return evidence.class_risks(1)


def drawn(patients, seed=0, centre=-2.5, truth=lambda log_odds: 0.7 * log_odds - 0.3):
    """Outcomes, and risks that are off in the way that `truth` says."""
    rng = np.random.default_rng(seed)
    log_odds = rng.normal(centre, 1.5, patients)
    return rng.random(patients) < expit(truth(log_odds)), expit(log_odds)


@pytest.mark.parametrize(("patients", "centre"), [(200, -1), (3000, -2.5), (20_000, -7)])
def test_slope_intercept_and_net_benefit_are_those_of_the_rows(patients, centre):
    is_case, risks = drawn(patients, centre=centre)
    found, scores = counted(is_case, risks), {}
    add_calibration(scores, found)
    binomial = sm.families.Binomial()
    line = sm.GLM(is_case, sm.add_constant(logit(risks)), binomial).fit()
    level = sm.GLM(is_case, np.ones(patients), binomial, offset=logit(risks)).fit()
    assert scores["slope"] == pytest.approx(line.params[1], abs=0.002)
    assert scores["intervals"]["slope"] == pytest.approx(line.conf_int()[1], abs=0.002)
    assert scores["intercept"] == pytest.approx(level.params[0], abs=0.002)
    assert scores["observed_over_expected"] == pytest.approx(is_case.sum() / risks.sum(), rel=0.002)

    thresholds = np.array([0.002, 0.01, 0.05, 0.1, 0.2, 0.5])
    gains = np.where(is_case[:, None], 1, -thresholds / (1 - thresholds))
    of_rows = (gains * (risks[:, None] >= thresholds)).mean(axis=0)
    assert net_benefit(found, thresholds) == pytest.approx(of_rows, abs=1 / patients + 1e-4)
    assert net_benefit_of_treating_all(found, thresholds) == pytest.approx(gains.mean(axis=0))


def test_net_benefit_and_its_error_by_hand():
    found = counted([1, 1, 1, 0, 0, 0, 0, 0, 0, 0], [0.9, 0.5, 0.1, 0.6, 0.3, *[0.05] * 5])
    benefit = net_benefit_at(found, 0.2)
    assert benefit.value == pytest.approx((2 - 2 / 4) / 10)
    assert benefit.error == pytest.approx(np.std([1, 1, -0.25, -0.25, *[0] * 6]) / 10**0.5)


def test_copies_of_each_patient_make_no_interval_narrower():
    is_case, risks = drawn(1500)
    once = counted(is_case, risks)
    patients = np.repeat(np.arange(1500, dtype=np.uint64), 4)
    copied = counted(np.repeat(is_case, 4), np.repeat(risks, 4), patients)
    assert net_benefit_at(copied, 0.1).error == pytest.approx(net_benefit_at(once, 0.1).error, 0.25)
    at = np.array([0.1])
    bands = [calibration_curve(found, at) for found in (once, copied)]
    assert bands[1].high - bands[1].low == pytest.approx(bands[0].high - bands[0].low, 0.3)
    assert copied.fewest >= 15


def test_with_few_cases_the_curve_is_the_calibration_line_in_its_band():
    is_case, risks = drawn(300)
    at = np.array([0.02, 0.1, 0.4])
    line = sm.GLM(is_case, sm.add_constant(logit(risks)), sm.families.Binomial()).fit()
    predicted = line.get_prediction(sm.add_constant(logit(at)))
    curve = calibration_curve(counted(is_case, risks), at)
    assert curve.observed == pytest.approx(predicted.predicted_mean, abs=0.005)
    assert np.c_[curve.low, curve.high] == pytest.approx(predicted.conf_int(), abs=0.006)


def test_the_curve_follows_a_bend_and_its_band_holds_the_truth():
    def bent(log_odds):
        return log_odds - 0.12 * (log_odds + 2.5) ** 2

    at = np.array([0.02, 0.05, 0.15, 0.3, 0.5])
    truth = expit(bent(logit(at)))
    curves = [calibration_curve(counted(*drawn(5000, seed, truth=bent)), at) for seed in range(30)]
    assert np.mean([curve.observed for curve in curves], axis=0) == pytest.approx(truth, rel=0.1)
    assert np.mean([(c.low <= truth) & (truth <= c.high) for c in curves]) > 0.88


def test_the_curve_is_finite_where_the_risks_separate_cases_from_others():
    risks = np.linspace(0.01, 0.99, 200)
    curve = calibration_curve(counted(risks > 0.6, risks), np.array([0.1, 0.9]))
    assert curve.observed == pytest.approx([0, 1], abs=0.03)
    assert ((curve.low < curve.observed) & (curve.observed < curve.high)).all()


RISKS = st.lists(st.floats(0, 1), min_size=5, max_size=60)


@given(RISKS, RISKS, st.sampled_from([0.1, 0.5, 1.0]))
def test_no_range_of_risk_that_is_shown_has_under_five_patients(of_others, of_cases, limit):
    found = counted([0] * len(of_others) + [1] * len(of_cases), [*of_others, *of_cases])
    edges = np.linspace(0, limit, 21)
    for outcome, risks in ((OTHERS, of_others), (CASES, of_cases)):
        kept, samples = found.distribution(edges, outcome)
        assert (kept[0], kept[-1], samples.sum()) == (0, limit, len(risks))
        assert samples.min() >= 5
    reached = found.reaching(found.safe_thresholds(edges)).sum(axis=0)
    assert (-np.diff([found.sizes.sum(), *reached, 0]) >= 5).all()
    assert found.reaching(np.array([found.shown_range()[1]])).sum() >= 5


def test_the_distribution_and_quartiles_are_those_of_the_rows():
    is_case, risks = drawn(4000)
    found = counted(is_case, risks)
    edges, cases = found.distribution(np.linspace(0, 0.5, 11), CASES)
    assert cases == pytest.approx(np.histogram(risks[is_case], [*edges[:-1], 1])[0], abs=3)
    quartiles = [found.reached_by(share, OTHERS) for share in (0.75, 0.5, 0.25)]
    assert quartiles == pytest.approx(np.quantile(risks[~is_case], [0.25, 0.5, 0.75]), rel=0.01)
