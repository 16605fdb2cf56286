"""The whole fit, for each kind of input."""

import numpy as np
import pytest
import torch
from array_sites import ArraySites, ThroughTypes
from invented_samples import blobs, waves
from torch.nn import functional as F

from fedtail.direct.learner import Direct, UncalibratedDirect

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
    sites = ArraySites(*samples(request.param, COUNTS), kind=request.param, mirrors=True)
    return request.param, sites, sites.fit(transport=ThroughTypes)


def test_it_learns_in_few_exchanges(fitted):
    kind, sites, model = fitted
    assert accuracy(model, *samples(kind, [50, 50, 50], seed=1)) > 0.9
    assert sites.journal.exchanges <= (36 if kind == "table" else 12)


@pytest.mark.parametrize(
    ("columns", "options", "learner"),
    [
        (4, {}, Direct(features=8)),
        (4, {"groups": torch.arange(60) // 2}, Direct(features=8)),
        (4, {"groups": torch.arange(60)}, UncalibratedDirect(features=8, forest=False)),
        (70, {}, UncalibratedDirect(features=8)),
        (20, {"blocks": ((3, 20),)}, Direct(features=8)),
        (20, {"kind": "features"}, Direct()),
    ],
)
@pytest.mark.parametrize("several_labels", [False, True])
def test_it_asks_for_exactly_what_it_declares(columns, options, learner, several_labels):
    inputs, labels = blobs([40, 20], columns)
    sites = ArraySites(
        inputs, (inputs[:, :3] > 0.5).char() if several_labels else labels, **options
    )
    asked = set()

    class Recording(ThroughTypes):
        def exchange(self, requests, names, everyone):
            asked.update(map(type, requests))
            return super().exchange(requests, names, everyone)

    sites.fit(learner, transport=Recording)
    assert asked == set(learner.statistics(sites.schema))
    assert sites.journal.items == {i.name for i in learner.items(sites.schema, "direct").values()}


def test_the_spread_of_rows_over_clients_does_not_matter(fitted):
    kind, pooled, model = fitted
    order = torch.randperm(130, generator=torch.Generator().manual_seed(0))
    owners = pooled.labels[order].clone()
    owners[0] = 9
    spread = ArraySites(
        pooled.inputs[order], pooled.labels[order], owners, kind=kind, mirrors=True
    ).fit()
    inputs, _ = samples(kind, [50, 50, 50], seed=1)
    np.testing.assert_allclose(spread(inputs).softmax(1), model(inputs).softmax(1), atol=2e-3)


@pytest.mark.slow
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
    model = ArraySites(inputs, labels, groups=groups, kind=kind, classes=5).fit()
    chances = model(inputs).softmax(dim=1)
    assert chances[:, [1, 4]].max() == 0
    assert chances[-1].argmax() == 3
    assert accuracy(model, inputs, labels) > 0.9


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("counts", [[1], [1, 1], [12]])
def test_degenerate_data_gives_finite_logits(kind, counts):
    inputs, labels = samples(kind, counts)
    model = ArraySites(inputs, labels, kind=kind, classes=2).fit()
    assert model(samples(kind, [5, 5], seed=1)[0]).isfinite().all()


@pytest.mark.parametrize("kind", KINDS)
def test_constant_inputs_give_even_chances(kind):
    inputs, labels = samples(kind, [30, 30])
    model = ArraySites(torch.zeros_like(inputs), labels, kind=kind).fit()
    np.testing.assert_allclose(model(torch.zeros_like(inputs)).softmax(dim=1), 0.5, atol=0.05)


def test_constant_columns_and_extreme_values_do_no_harm():
    inputs, labels = samples("table", COUNTS)
    model = ArraySites(F.pad(inputs, (0, 3)), labels).fit()
    inputs, labels = samples("table", [50, 50, 50], seed=1)
    inputs = F.pad(inputs, (0, 3))
    assert accuracy(model, inputs, labels) > 0.9
    assert model(inputs * 1e30).isfinite().all()


def test_probabilities_are_those_of_equally_common_classes():
    model = ArraySites(*blobs([900, 100], columns=2, apart=1.0)).fit()
    inputs, _ = blobs([300, 300], columns=2, apart=1.0, seed=1)
    exact = torch.sigmoid(inputs[:, 1] - inputs[:, 0])
    assert (model(inputs).softmax(dim=1)[:, 1] - exact).abs().mean() < 0.06


@pytest.mark.parametrize(
    "name", ["histograms", "split_counts", "gradient_sums", "patient_counts", "risk_sums"]
)
def test_what_a_site_withholds_is_never_asked_for(name):
    groups = torch.arange(sum(COUNTS)) if name == "patient_counts" else None
    sites, notices = ArraySites(*samples("table", COUNTS), groups=groups), []
    model = sites.fit(withheld={name}, warn=notices.append)
    assert f"direct: {name}" not in sites.journal.items
    assert len(notices) == 1 + (name == "patient_counts")
    assert accuracy(model, *samples("table", [50, 50, 50], seed=1)) > 0.9


def test_classes_of_one_to_five_rows_are_found_if_they_lie_far_apart():
    model = ArraySites(*blobs([400, 100, 5, 4, 3, 2, 1], columns=8, apart=8.0)).fit(Direct())
    assert accuracy(model, *blobs([100] * 7, columns=8, apart=8.0, seed=1)) > 0.98


def test_the_learned_metric_finds_a_product_among_columns_of_noise():
    inputs, _ = blobs([1500], columns=12, apart=0.0)
    labels = (inputs[:, 0] * inputs[:, 1] > 0).long()
    sites = ArraySites(inputs[:1000], labels[:1000])
    model = sites.fit(Direct(features=128, forest=False))
    lengths = model.backbone.directions.norm(dim=1)
    assert lengths[:2].min() > 2 * lengths[2:].max()
    assert accuracy(model, inputs[1000:], labels[1000:]) > 0.9


@pytest.mark.parametrize("forest", [False, True])
def test_padding_to_the_size_of_a_larger_model_changes_nothing(forest):
    """Sites' own models are stored in one stack, in which the smaller ones end in zeros."""
    inputs, labels = samples("table", COUNTS)
    model = ArraySites(inputs, labels).fit(Direct(features=8, forest=forest))
    larger = ArraySites(*blobs([300, 200, 100])).fit(Direct(features=16))
    expected = model(inputs)
    for name, buffer in list(model.named_buffers()):
        padded = buffer.new_zeros(np.maximum(buffer.shape, larger.get_buffer(name).shape).tolist())
        padded[tuple(map(slice, buffer.shape))] = buffer
        module, attribute = name.split(".")
        setattr(model.get_submodule(module), attribute, padded)
    torch.testing.assert_close(model(inputs), expected)
