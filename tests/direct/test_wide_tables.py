"""Tables with more columns than rows: screening, and the centroid head."""

import numpy as np
import pytest
import torch
from array_sites import ArraySites
from invented_samples import blobs
from sklearn.feature_selection import f_classif
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from fedtail.direct import table_fit
from fedtail.direct.features.screening import Centroids, ColumnSums, posterior_means
from fedtail.sums.steps import ask


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(table_fit, "_MOST_BINNED", 16)
    monkeypatch.setattr(table_fit, "_MOST_CORRELATED", 64)


def wide(counts, shifted, shift, seed=0):
    """Give 1,000 columns, of which the last few are shifted in the second class."""
    inputs, labels = blobs(counts, columns=1000, apart=0.0, seed=seed)
    inputs[:, -shifted:] += shift * labels[:, None]
    return inputs, labels


def centroids_of(inputs, labels):
    sites = ArraySites(inputs, labels, torch.arange(len(labels)) % 2)
    asked = ColumnSums(sites.population().sample(), torch.arange(inputs.shape[1]), by_fold=True)
    return Centroids.of(sites.run(ask(asked)))


def test_columns_that_differ_beyond_chance_come_first_and_constant_ones_last():
    inputs, labels = wide([60, 40], shifted=5, shift=1.5)
    inputs[:, 0] = 0
    ranking = centroids_of(inputs, labels).ranking(torch.Generator().manual_seed(0))
    assert set(ranking[:5].tolist()) == set(range(995, 1000))
    assert ranking[-1] == 0
    # The next places do not go to the columns that happen to look best.
    f_values, _ = f_classif(inputs[:, ranking[10:200]], labels)
    assert f_values.mean() == pytest.approx(1, abs=0.3)


def test_posterior_means_are_those_of_the_prior_that_made_the_data():
    rng = np.random.default_rng(0)
    noise = rng.normal(size=20_000)
    dense, sparse = rng.normal(size=20_000) * 2**0.5, 8.0 * (np.arange(20_000) < 100)
    measured = torch.from_numpy(np.stack([dense, sparse]) + noise)
    found = posterior_means(measured)
    # Under a normal prior of variance 2, the posterior mean is two thirds of the measurement.
    assert (found[0] - measured[0] * 2 / 3).abs().mean() < 0.08
    assert found[1, :100].mean() == pytest.approx(8, abs=0.4)
    assert found[1, 100:].abs().mean() < 0.02


@pytest.mark.parametrize(("shifted", "shift"), [(5, 1.2), (1000, 0.15)])
def test_past_the_limits_it_keeps_up_with_logistic_regression(low_limits, shifted, shift):
    inputs, labels = wide([140, 60], shifted, shift)
    new_inputs, new_labels = wide([300, 300], shifted, shift, seed=1)
    logits = ArraySites(inputs, labels).fit()(new_inputs)
    rival = LogisticRegression().fit(inputs, labels).decision_function(new_inputs)
    found = roc_auc_score(new_labels, logits[:, 1] - logits[:, 0])
    assert found > roc_auc_score(new_labels, rival) - 0.02


def test_screening_noise_does_not_make_the_model_sure(low_limits):
    model = ArraySites(*wide([50, 50], 1, 0.0)).fit()
    chances = model(wide([100, 100], 1, 0.0, seed=1)[0]).softmax(dim=1)
    assert chances.amax(dim=1).mean() < 0.62


def test_several_labels_are_screened_too(low_limits):
    inputs, labels = wide([140, 60], shifted=5, shift=1.2)
    marks = torch.stack([labels, inputs[:, 500] > 1], dim=1).char()
    new_inputs, new_labels = wide([300, 300], shifted=5, shift=1.2, seed=1)
    logits = ArraySites(inputs, marks).fit()(new_inputs)
    assert roc_auc_score(new_labels, logits[:, 0]) > 0.9
    assert roc_auc_score(new_inputs[:, 500] > 1, logits[:, 1]) > 0.95


def test_without_sums_by_fold_the_columns_are_still_screened(low_limits):
    sites, notices = ArraySites(*wide([140, 60], shifted=5, shift=1.2)), []
    model = sites.fit(withheld={"fold_sums"}, warn=notices.append)
    assert len(notices) == 1
    assert "direct: fold_sums" not in sites.journal.items
    assert set(range(995, 1000)) < set(model.backbone.kept.tolist())
