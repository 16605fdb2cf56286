"""The whole fit, for each kind of input."""

import numpy as np
import pytest
import torch
from fedtail.methods.direct import direct_fit
from fedtail.methods.direct.direct_part import Direct
from fedtail.methods.direct.features import random_units
from summed_clients import Federation, blobs, waves
from torch.nn import functional as F

KINDS = ["table", "image", "signal", "features"]
COUNTS = [90, 30, 10]


def samples(kind, counts, seed=0):
    if kind in ("table", "features"):
        return blobs(counts, apart=3.5, seed=seed)
    return waves(counts, (2, 12, 10) if kind == "image" else (2, 40), seed)


def accuracy(model, inputs, labels):
    return float(model(inputs).argmax(dim=1).eq(labels).float().mean())


@pytest.fixture(scope="module", params=KINDS)
def fitted(request):
    federation = Federation(*samples(request.param, COUNTS))
    return request.param, federation, federation.fit(request.param, mirrors=True)


def test_it_learns_in_few_queries_and_sends_only_what_it_declares(fitted):
    kind, federation, model = fitted
    assert accuracy(model, *samples(kind, [50, 50, 50], seed=1)) > 0.9
    assert len(federation.history) <= 24
    assert set().union(*federation.history) <= Direct().discloses().keys()


def test_the_spread_of_rows_over_clients_does_not_matter(fitted):
    kind, pooled, model = fitted
    order = torch.randperm(130, generator=torch.Generator().manual_seed(0))
    owners = pooled.labels[order].clone()
    owners[0] = 9
    spread = Federation(pooled.inputs[order], pooled.labels[order], owners).fit(kind, mirrors=True)
    inputs, _ = samples(kind, [50, 50, 50], seed=1)
    np.testing.assert_allclose(spread(inputs).softmax(1), model(inputs).softmax(1), atol=2e-3)


def test_onnx_gives_the_same_logits_for_any_batch(fitted):
    onnxruntime = pytest.importorskip("onnxruntime")
    kind, _, model = fitted
    inputs, _ = samples(kind, [5, 5, 5], seed=1)
    free = ({0: torch.export.Dim("batch")},)
    program = torch.onnx.export(
        model, (inputs[:2],), dynamo=True, dynamic_shapes=free, optimize=False, verbose=False
    )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for batch in (inputs, inputs[:1]):
        (found,) = session.run(None, {session.get_inputs()[0].name: batch.numpy()})
        np.testing.assert_allclose(found, model(batch), atol=5e-3, rtol=1e-3)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("kind", ["table", "features"])
def test_absent_and_lone_classes(kind, grouped):
    inputs, labels = blobs([40, 0, 20, 1], apart=4.0)
    groups = torch.arange(61) // 2 if grouped else None
    model = Federation(inputs, labels, groups=groups).fit(kind, classes=5)
    chances = model(inputs).softmax(dim=1)
    assert chances[:, [1, 4]].max() == 0
    assert chances[-1].argmax() == 3
    assert accuracy(model, inputs, labels) > 0.9


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("counts", [[1], [1, 1], [12]])
def test_degenerate_data_gives_finite_logits(kind, counts):
    inputs, labels = samples(kind, counts)
    model = Federation(inputs, labels).fit(kind, classes=2)
    assert model(samples(kind, [5, 5], seed=1)[0]).isfinite().all()


@pytest.mark.parametrize("kind", KINDS)
def test_constant_inputs_give_even_chances(kind):
    inputs, labels = samples(kind, [30, 30])
    model = Federation(torch.zeros_like(inputs), labels).fit(kind)
    np.testing.assert_allclose(model(torch.zeros_like(inputs)).softmax(dim=1), 0.5, atol=0.05)


def test_constant_columns_and_extreme_values_do_no_harm():
    inputs, labels = samples("table", COUNTS)
    model = Federation(F.pad(inputs, (0, 3)), labels).fit()
    inputs, labels = samples("table", [50, 50, 50], seed=1)
    inputs = F.pad(inputs, (0, 3))
    assert accuracy(model, inputs, labels) > 0.9
    assert model(inputs * 1e30).isfinite().all()


def test_probabilities_are_those_of_equally_common_classes():
    model = Federation(*blobs([900, 100], columns=2, apart=1.0)).fit()
    inputs, _ = blobs([300, 300], columns=2, apart=1.0, seed=1)
    exact = torch.sigmoid(inputs[:, 1] - inputs[:, 0])
    assert (model(inputs).softmax(dim=1)[:, 1] - exact).abs().mean() < 0.06


@pytest.mark.parametrize("name", sorted(Direct().optional_disclosures()))
def test_what_a_site_withholds_is_never_asked_for(name):
    groups = torch.arange(sum(COUNTS)) if name == "patient_counts" else None
    federation, notices = Federation(*samples("table", COUNTS), groups=groups), []
    model = federation.fit(withheld={name}, warn=notices.append)
    assert name not in set().union(*federation.history)
    assert len(notices) == 1 + (name == "patient_counts")
    assert accuracy(model, *samples("table", [50, 50, 50], seed=1)) > 0.9


def test_a_table_past_the_limits_gets_a_simpler_model_and_notices(monkeypatch):
    monkeypatch.setattr(direct_fit, "MOST_COLUMNS", 3)
    for module in (direct_fit, random_units):
        monkeypatch.setattr(module, "FULL_METRIC_COLUMNS", 3)
    notices = []
    model = Federation(*samples("table", COUNTS)).fit(warn=notices.append)
    assert len(notices) == 3
    assert len(model.head.child) == 0
    assert accuracy(model, *samples("table", [50, 50, 50], seed=1)) > 0.85


def test_the_learned_metric_finds_a_product_among_columns_of_noise():
    inputs, _ = blobs([1500], columns=12, apart=0.0)
    labels = (inputs[:, 0] * inputs[:, 1] > 0).long()
    federation = Federation(inputs[:1000], labels[:1000])
    model = federation.fit(features=128, withheld={"split_counts"}, warn=lambda text: None)
    lengths = model.backbone.directions.norm(dim=1)
    assert lengths[:2].min() > 2 * lengths[2:].max()
    assert accuracy(model, inputs[1000:], labels[1000:]) > 0.9


def test_zeros_after_the_forests_nodes_change_nothing():
    inputs, labels = samples("table", COUNTS)
    model = Federation(inputs, labels).fit()
    expected = model(inputs)
    for name in ("column", "cut", "child", "votes"):
        nodes = getattr(model.head, name)
        setattr(model.head, name, torch.cat([nodes, torch.zeros_like(nodes)]))
    assert torch.equal(model(inputs), expected)
