"""The fit of offsets and a slope, against independent fits."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, softmax
from sklearn.linear_model import LogisticRegression

from fedtail.data.targets import MultiTarget, Target
from fedtail.scoring.calibration.recalibration import LabelledRisks, Recalibration, recalibrate


def drawn(classes, offsets, rows=400, slope=1.0, seed=0):
    """Return a model's logits, and labels that follow them only after this change."""
    rng = np.random.default_rng(seed)
    logits = 1.5 * rng.normal(size=(rows, classes))
    noisy = slope * logits + offsets + rng.gumbel(size=logits.shape)
    return logits, noisy.argmax(axis=1)


def risks_of(logits, labels, **more):
    kind = MultiTarget if labels.ndim == 2 else Target
    target = kind([str(label) for label in range(logits.shape[1])])
    more = {name: torch.tensor(values) for name, values in more.items()}
    return LabelledRisks.of(target, torch.tensor(logits), torch.tensor(labels), **more)


def test_the_offsets_and_slope_of_several_classes_are_those_that_scipy_finds():
    logits, labels = drawn(4, [0, 1, -1, 0.5], slope=0.6)
    centre, variances = np.log([0.4, 0.3, 0.2, 0.1]), np.array([0.3, 0.01, 4, 1])

    def loss(found):
        offsets, slope = found[:-1], found[-1]
        stated = log_softmax(slope * (logits - centre) + centre + offsets, axis=1)
        prior = offsets @ (offsets / variances) + (slope - 1) ** 2 / 0.25
        return prior / 2 - stated[np.arange(len(labels)), labels].sum()

    expected = minimize(loss, [0, 0, 0, 0, 1.0], tol=1e-9).x
    change = recalibrate(
        risks_of(logits, labels), torch.tensor(variances), 0.25, torch.tensor(centre)
    )
    np.testing.assert_allclose([*change.offsets, change.slope], expected, atol=1e-4)


def test_two_classes_have_one_offset_with_the_whole_variance():
    logits, labels = drawn(2, [0, 1.1], rows=60)
    low, high = recalibrate(risks_of(logits, labels), 0.2).offsets
    # At the optimum, the cases beyond those expected equal the prior's pull.
    beyond_expected = (labels - expit(logits[:, 1] - logits[:, 0] + high - low)).sum()
    assert high - low > 0.1
    assert beyond_expected == pytest.approx((high - low) / 0.2, abs=1e-6)


def test_without_a_prior_it_is_logistic_regression_on_the_log_odds():
    logits, labels = drawn(2, [0, -1.0], slope=0.5)
    plain = LogisticRegression(C=1e12, tol=1e-10).fit(np.diff(logits), labels)
    change = recalibrate(risks_of(logits, labels), 1e6, 1e6)
    assert change.slope == pytest.approx(plain.coef_.item(), abs=1e-4)
    assert np.diff(change.offsets) == pytest.approx(plain.intercept_, abs=1e-4)


def test_each_of_several_labels_is_fitted_on_the_rows_where_it_is_known():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(300, 3))
    marks = (rng.random((300, 3)) < expit(0.7 * logits + [1, -1, 0])).astype(np.int8)
    marks[:100, 1] = marks[:, 2] = -1

    def loss(found):
        stated = found[-1] * logits + found[:-1]
        misfit = (np.logaddexp(0, stated) - marks * stated)[marks >= 0].sum()
        return misfit + (found[:-1] @ found[:-1] / 0.5 + (found[-1] - 1) ** 2 / 0.25) / 2

    change = recalibrate(risks_of(logits, marks), 0.5, 0.25)
    expected = minimize(loss, [0, 0, 0, 1.0], tol=1e-9).x
    np.testing.assert_allclose([*change.offsets, change.slope], expected, atol=1e-4)
    assert change.offsets[2] == 0


def test_copies_of_a_patients_row_add_no_evidence():
    logits, labels = drawn(2, [0, 0.8], rows=200)
    once = recalibrate(risks_of(logits, labels), 0.02)
    copies = logits.repeat(10, axis=0), labels.repeat(10)
    by_patient = recalibrate(risks_of(*copies, patients=np.arange(200).repeat(10)), 0.02)
    by_row = recalibrate(risks_of(*copies), 0.02)
    assert by_patient.offsets[1] == pytest.approx(once.offsets[1], rel=0.15)
    assert by_row.offsets[1] > 2 * once.offsets[1]


def test_the_excess_of_cases_and_its_variance_by_hand():
    logits, labels = np.log([[0.8, 0.2], [0.5, 0.5], [0.9, 0.1]]), np.array([1, 1, 0])
    by_row = [sums[1].item() for sums in risks_of(logits, labels).excess()]
    assert by_row == pytest.approx([0.8 + 0.5 - 0.1, 0.5, 0.16 + 0.25 + 0.09])
    *_, by_patient = risks_of(logits, labels, patients=[7, 7, 3]).excess()
    assert by_patient[1].item() == pytest.approx(1.3**2 + 0.1**2)


def test_a_model_that_ranks_the_rows_backwards_is_flattened_and_not_turned_round():
    logits, labels = drawn(2, [0, -1.0], slope=-1)
    rows = risks_of(logits, labels)
    change = recalibrate(rows, 1.0, 0.25)
    assert change.slope == 0.1
    assert rows.recalibrated(change).risks()[:, 1].mean() == pytest.approx(labels.mean(), abs=0.01)


def test_two_changes_in_a_row_equal_their_composition():
    logits, labels = drawn(3, [0, 0, 0], rows=5)
    centre = torch.tensor([0.7, 0.2, 0.1]).double().log()
    first = Recalibration(offsets=(0.1, -0.4, 0.9), slope=0.5)
    second = Recalibration(offsets=(1.0, 0.2, 0.0), slope=1.4)
    rows = risks_of(logits, labels)
    in_turn = rows.recalibrated(first, centre).recalibrated(second, centre)
    at_once = rows.recalibrated(first.then(second), centre)
    np.testing.assert_allclose(at_once.risks(), softmax(in_turn.logits, axis=1))


def test_rows_that_were_learned_by_heart_show_little_excess_after_a_shared_slope():
    # One site has 10% cases and the other 50%. The model knows each label, but is unsure of it.
    labels = np.concatenate([np.arange(1000) < 100, np.arange(1000) < 500]).astype(np.int64)
    rows = risks_of(1.5 * np.eye(2)[labels], labels)
    first_site = torch.arange(1000)
    excess, _, _ = rows.only(first_site).excess()
    assert excess[1] < -100
    after_shared_fit = rows.recalibrated(recalibrate(rows, 1.0, 0.25))
    excess, _, _ = after_shared_fit.only(first_site).excess()
    assert abs(excess[1]) < 3
