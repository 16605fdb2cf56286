"""The mathematics of several labels, against refits and other libraries."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from array_sites import ArraySites
from findings import ROLES, findings
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from support import prepared, run, step, weights
from torch.nn import functional as F

import fedtail
from fedtail import FedtailError
from fedtail.direct.feature_moments import describe_map
from fedtail.direct.labels.label_head import fit_label_head
from fedtail.direct.learner import Direct
from fedtail.methods.losses import cross_entropy
from fedtail.methods.served_head.label_discriminant import label_discriminant, label_sums
from fedtail.models.fixed.feature_map import FeatureMap


def marked(rows, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(rows, 4, generator=generator, dtype=torch.float64)
    noise = torch.randn(rows, 3, generator=generator)
    marks = (inputs[:, :3] + noise / 2 > torch.tensor([0.0, 0.5, 0.8])).to(torch.int8)
    marks[::4, 2] = -1
    return inputs, marks


def test_the_loss_sums_binary_cross_entropy_over_the_known_labels():
    batch = step([[2.0, -1.0, 50.0], [0.0, 300.0, -3.0]], [[1, 0, -1], [0, 0, 1]])
    known = batch.labels >= 0
    expected = F.binary_cross_entropy_with_logits(
        batch.logits[known], batch.labels[known].double(), reduction="sum"
    )
    loss = cross_entropy(batch, batch.logits)
    assert loss.item() == pytest.approx(expected.item() / 2)
    assert torch.autograd.grad(loss, batch.logits)[0][0, 2] == 0


def test_leaving_a_row_out_equals_a_refit_without_it():
    inputs, marks = marked(40)
    sites = ArraySites(inputs, marks, owners=torch.arange(40) % 3)
    population = sites.population()
    described, no_groups = describe_map(FeatureMap()), torch.zeros(0, 3, dtype=torch.bool)
    head = sites.run(fit_label_head(population, described, torch.arange(4), False, no_groups))
    rows = sites.rows(population.sample())
    (part,) = head.held_out
    scores = replace(part, mixture=None).scores(rows, rows.inputs)[..., 6]
    shares = population.counts[rows.labels] ** -0.5
    shares /= shares.sum()
    for row in (0, 1, 7):
        kept = torch.arange(40) != row
        centre = shares[kept] @ inputs[kept] / shares[kept].sum()
        centred = inputs[kept] - centre
        ridge = centred.T @ (shares[kept, None] * centred) + part.penalties[6] * torch.eye(4)
        for label in range(3):
            cases, others = (inputs[kept & (marks[:, label] == mark)] for mark in (1, 0))
            direction = torch.linalg.solve(ridge, cases.mean(dim=0) - others.mean(dim=0))
            assert torch.isclose(scores[row, label], direction @ (inputs[row] - centre), atol=1e-6)


@pytest.mark.parametrize("grouped", [False, True])
def test_the_fit_is_the_same_however_the_rows_are_spread(grouped):
    inputs, marks = marked(150)
    marks = F.pad(marks, (0, 2))
    marks[5, 3] = 1
    groups = torch.arange(150) // 2 if grouped else None
    new, _ = marked(20, seed=1)
    pooled = ArraySites(inputs, marks, groups=groups).fit(Direct(features=16))(new)
    spread = ArraySites(inputs, marks, marks[:, 0] + 2 * (marks[:, 2] < 0), groups).fit(
        Direct(features=16)
    )
    assert torch.allclose(pooled, spread(new), atol=1e-5)
    assert np.corrcoef(pooled[:, 0], new[:, 0])[0, 1] > 0.9
    assert pooled[:, 3].isfinite().all()
    assert pooled[:, 4].tolist() == [-20] * 20


def test_calibrate_gives_each_label_its_linear_discriminant():
    inputs, marks = marked(400)
    sums = label_sums(inputs, marks)
    weight, bias = label_discriminant(sums["sums"], sums["moments"], 1e-9)
    reference = LinearDiscriminantAnalysis("lsqr").fit(inputs, marks[:, 1])
    assert weight[1].numpy() == pytest.approx(reference.coef_[0], rel=1e-3)
    prior = np.log(reference.priors_[1] / reference.priors_[0])
    # The means of few cases are too long, in the metric of the covariance of all rows.
    spread, within = np.cov(inputs.T, bias=True), reference.covariance_
    others, cases = reference.priors_ * len(inputs)
    noise = inputs.shape[1] * (1 / cases - 1 / others) / 2
    noise *= np.linalg.det(spread) / np.linalg.det(within)
    assert bias[1].item() == pytest.approx(reference.intercept_[0] - prior + noise, rel=1e-3)


@pytest.mark.parametrize("method", ["fedavg", "fedtail", "crepa+ci(drop=1, period=2)"])
def test_methods_with_rounds_learn_alike_on_both_runtimes(method):
    options = {"data": findings(), "method": method, "lr": 0.3, **ROLES}
    exact = {"training.precision": "float64"}
    general, batched = (run(**options, runtime=name, set=exact) for name in ("general", "batched"))
    assert general.summary["final"]["auroc"] > 0.9
    for name, tensor in weights(general).items():
        assert torch.allclose(tensor, weights(batched)[name], atol=1e-9)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"method": "ldam"}, "ldam needs one class a sample.*take several: .*crepa"),
        ({"method": "crepa(reference=tail)"}, "crepa needs one class"),
        ({"method": "tau-norm"}, "tau-norm needs one class"),
        ({"audit_every": 1}, "The audit needs one class"),
        ({"method": "direct", "epsilon": 1}, "--epsilon and its schema need one class"),
    ],
)
def test_what_needs_one_class_is_refused(options, named):
    with pytest.raises(FedtailError, match=named):
        prepared(data=findings(), **ROLES, **options)


@pytest.mark.parametrize("method", ["direct", "fedtail"])
def test_a_site_that_never_records_a_label_does_not_lower_its_recall(method):
    table, new = findings(500), findings(3000, seed=1).query("site != 'south'")
    table.loc[table["site"] == "south", "x3"] += 4
    new = new.assign(x3=new["x3"] + 4 * (new.index % 2))
    rounds = {"rounds": 8} if method == "fedtail" else {"set": {"direct.features": 32}}

    def rare(data, out):
        result = fedtail.run(data=data, method=method, out=out, **ROLES, **rounds)
        return fedtail.load(result).evaluate(new)["per_class"]["dx_rare"]

    with_site, without = rare(table, "a"), rare(table.query("site != 'south'"), "b")
    assert with_site["recall"] > without["recall"] - 0.02
    assert with_site["auroc"] > without["auroc"] - 0.01
    assert min(with_site["recall"], with_site["specificity"]) > 0.8
