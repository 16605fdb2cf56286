import importlib
import sys
from pathlib import Path

import numpy as np
import own_models
import pytest
import torch
from findings import write_backbone
from formats import write_images
from support import PATIENTS, assert_same_run, patients, run, weights
from torch import nn

import fedtail
from fedtail import FedtailError
from fedtail.config.schema import Model
from fedtail.hardware import threads
from fedtail.models.network import find_network
from fedtail.models.pretrained import Encoder
from fedtail.models.user_network import user_backbone


@pytest.mark.parametrize(
    ("factory", "shape", "head", "features"),
    [
        (own_models.Net, (3, 8, 8), None, 16),
        (own_models.Net(), (3, 8, 8), "out", 16),
        (own_models.perceptron, (7,), None, 5),
        (lambda classes: nn.Linear(7, classes), (7,), None, 7),
        (lambda: nn.Sequential(nn.Linear(7, 9), nn.ReLU(inplace=True)), (7,), None, 9),
    ],
)
def test_the_head_is_found_and_taken_off(factory, shape, head, features):
    backbone, size = user_backbone(factory, Model(name="net", head=head), shape, 3)
    assert (size, backbone(torch.zeros(2, *shape)).shape) == (features, (2, features))


@pytest.mark.parametrize(
    ("factory", "head", "message"),
    [
        (own_models.Net, "hidden", "'hidden' is not the last step|failed on samples"),
        (own_models.Net, "outt", "Did you mean 'out'"),
        (lambda: nn.Linear(5, 3), None, r"failed on samples of shape \(3, 8, 8\)"),
        (lambda: "net", None, "returned a str"),
        (
            lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 3), nn.Tanh()),
            None,
            "Cannot find the head",
        ),
    ],
)
def test_networks_that_cannot_work_are_refused(factory, head, message):
    with pytest.raises(FedtailError, match=message):
        user_backbone(factory, Model(name="net", head=head), (3, 8, 8), 3)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_network_can_view_its_feature_maps_as_rows(channels):
    class Viewing(nn.Conv2d):
        def forward(self, images):
            return super().forward(images).view(len(images), -1)

    backbone, _ = user_backbone(Viewing(channels, 4, 3), Model(name="net"), (channels, 8, 8), 3)
    images = torch.randn(2, 8, 8, channels).permute(0, 3, 1, 2)
    expected = nn.Conv2d.forward(backbone.network, images).flatten(1)
    torch.testing.assert_close(backbone(images), expected)


@pytest.mark.slow
def test_a_factory_trains_in_workers_and_loads_only_where_it_is_trusted(monkeypatch, tmp_path):
    folder = write_images("set", {"a": 40, "b": 20})
    options = {
        "data": folder,
        "model": "own_models:Net",
        "method": "fedtail",
        "clients": 2,
        "rounds": 6,
    }
    result = run(**options, workers=1)
    assert result.summary["final"]["balanced"] > 0.9
    assert_same_run(result.path, run(**options, workers=2).path)
    assert fedtail.load(result.path).predict(["set/b/0.png"]).tolist() == ["b"]
    monkeypatch.setenv("FEDTAIL_CACHE", str(tmp_path / "another user"))
    with pytest.raises(FedtailError, match=r"defined by own_models:Net.*--trust-code"):
        fedtail.load(result.path)
    assert fedtail.load(result.path, trust_code=True).classes == ["a", "b"]


def test_a_network_from_python_is_given_again_to_load():
    table = patients()
    result = run(data=table, model=own_models.perceptron, **PATIENTS)
    with pytest.raises(FedtailError, match="network="):
        fedtail.load(result.path)
    assert len(fedtail.load(result.path, network=own_models.perceptron).predict(table)) == 120


def test_an_edited_factory_does_not_reuse_results():
    options = {"data": patients(), "model": "edited_net:make", "out": "r", **PATIENTS}
    source = (
        "from torch.nn import *\ndef make(shape, n): return Sequential({}(), Linear(*shape, n))"
    )
    Path("edited_net.py").write_text(source.format("ReLU"))
    run(**options)
    Path("edited_net.py").write_text(source.format("Sigmoid"))
    importlib.reload(sys.modules["edited_net"])
    with pytest.raises(FedtailError, match="code of edited_net:make has changed"):
        run(**options)


@pytest.fixture
def tiny():
    """A small vision transformer in the Hugging Face layout."""
    return write_backbone("tiny")


@pytest.mark.slow
def test_frozen_features_are_computed_once_and_match_the_backbone(
    tiny, capsys, monkeypatch, tmp_path
):
    monkeypatch.setenv("FEDTAIL_CACHE", str(tmp_path / "cache"))
    options = {
        "data": write_images("set", {"a": 40, "b": 20}, side=16),
        "model": "tiny",
        "clients": 2,
    }
    result = run(**options, method="fedtail")
    assert "computed 60, reused 0" in capsys.readouterr().err
    run(**options, seed=1)
    assert "computed 0, reused 60" in capsys.readouterr().err
    assert set(weights(result.path)) == {"head.weight", "head.bias"}

    pixels = np.random.default_rng(0).integers(0, 256, (4, 16, 16, 3), dtype=np.uint8)
    scaled = torch.tensor((pixels / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).float()
    model = fedtail.load(result.path)
    fitted, head = model._metadata.preprocessing, weights(result.path)
    with torch.no_grad():
        features = tiny(scaled.permute(0, 3, 1, 2)).last_hidden_state[:, 0]
    standard = (features - torch.tensor(fitted.mean)) / torch.tensor(fitted.scale)
    expected = (standard @ head["head.weight"].T + head["head.bias"]).softmax(1)
    np.testing.assert_allclose(model.predict_proba(pixels), expected, atol=1e-4)
    model.export("frozen.onnx")
    assert Path("frozen.onnx").stat().st_size > 4 * sum(p.numel() for p in tiny.parameters()) / 2

    Path("tiny").rename("moved")
    assert fedtail.load(result.path, network="moved").predict(["set/b/0.png"]).tolist() == ["b"]


def test_features_take_no_more_threads_than_there_are_workers(tiny, monkeypatch, tmp_path):
    monkeypatch.setenv("FEDTAIL_CACHE", str(tmp_path / "cache"))
    seen, forward = set(), Encoder.forward
    monkeypatch.setattr(
        Encoder, "forward", lambda *a: seen.add(torch.get_num_threads()) or forward(*a)
    )
    with threads(3):
        run(data=write_images("set", {"a": 10, "b": 10}), model="tiny", clients=2, workers=1)
    assert seen == {1}


def test_a_fine_tuned_backbone_changes_and_ships_inside_the_model(tiny):
    data = write_images("set", {"a": 20, "b": 10})
    result = run(data=data, model="tiny", clients=2, rounds=2, lr=0.1, set={"model.frozen": False})
    trained = weights(result.path)["backbone.network.embeddings.cls_token"]
    assert 0 < (trained - tiny.embeddings.cls_token).abs().max() < 0.2
    Path("tiny").rename("gone")
    assert fedtail.load(result.path).evaluate(data)["per_class"]["b"]["support"] == 10


def test_a_pretrained_backbone_sees_a_grey_image_as_three_equal_channels(tiny):
    encoder = find_network(Model(name="tiny", frozen=False), {}).backbone((1, 16, 16), 2)[0].eval()
    grey = torch.rand(2, 16, 16, 1)
    scaled = (grey - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    expected = tiny(scaled.permute(0, 3, 1, 2)).last_hidden_state[:, 0]
    torch.testing.assert_close(encoder(grey.permute(0, 3, 1, 2)), expected)


def test_the_backbone_s_gradient_is_scaled_and_its_features_are_not(tiny):
    images, found = torch.rand(2, 3, 16, 16), []
    for share in (1.0, None):
        network = find_network(Model(name="tiny", frozen=False, backbone_rate=share), {})
        encoder = network.backbone((3, 16, 16), 2)[0].train()
        features = encoder(images)
        (gradient,) = torch.autograd.grad(
            features[:, 0].sum(), encoder.network.embeddings.cls_token
        )
        found.append((features, gradient))
    torch.testing.assert_close(found[1], (found[0][0], found[0][1] / 100))
