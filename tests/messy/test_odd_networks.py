"""Networks and backbones that do not end, copy or scale in the usual way."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import run, weights
from torch import nn

import fedtail
from fedtail import FedtailError
from fedtail.config.schema import Model
from fedtail.models.pretrained import build_encoder, find_pretrained

RNG = np.random.default_rng(0)
LABELS = np.arange(60) % 2
ROWS = RNG.normal(size=(60, 4)) + 3 * LABELS[:, None]


class Ending(nn.Module):
    def __init__(self, outputs, ending):
        super().__init__()
        self.body, self.side, self.last = nn.Linear(4, 8), nn.Linear(8, 2), nn.Linear(8, outputs)
        self.ending = ending

    def forward(self, inputs):
        hidden = self.body(inputs).relu()
        logits = self.last(hidden)
        if self.ending == "auxiliary":
            return (logits, self.side(hidden)) if self.training else logits
        if self.ending == "dict":
            return {"logits": logits}
        return logits.log_softmax(1) if self.ending == "logs" else logits.sigmoid().squeeze(1)


class Versioned(nn.Linear):
    """A layer with state that is no tensor. It can count its steps of training there."""

    def __init__(self, counts=False):
        super().__init__(4, 8)
        self.counts, self.state = counts, {"version": 2, "steps": 0}

    def forward(self, inputs):
        self.state["steps"] += self.counts and self.training
        return super().forward(inputs)

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def normed():
    with warnings.catch_warnings(action="ignore"):
        return nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 8)), nn.ReLU(), nn.Linear(8, 2))


NETWORKS = {
    "auxiliary": lambda: Ending(2, "auxiliary"),
    "dict": lambda: Ending(2, "dict"),
    "ten logs": lambda: Ending(10, "logs"),
    "two logs": lambda: Ending(2, "logs"),
    "flat sigmoid": lambda: Ending(1, "sigmoid"),
    "sigmoid": lambda: nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1), nn.Sigmoid()),
    "weight norm": normed,
    "extra state": lambda: nn.Sequential(Versioned(), nn.ReLU(), nn.Linear(8, 2)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_last_linear_layer_is_replaced_and_the_network_learns(name):
    network = NETWORKS[name]()
    result = run(data=(ROWS, LABELS), model=network, clients=2, alpha="iid", rounds=20)
    assert weights(result.path)["head.weight"].shape == (2, 8)
    predicted = fedtail.load(result, network=network).predict(ROWS)
    assert (predicted.astype(int) == LABELS).mean() > 0.9


def test_extra_state_that_changes_in_training_is_refused():
    network = nn.Sequential(Versioned(counts=True), nn.ReLU(), nn.Linear(8, 2))
    with pytest.raises(FedtailError, match=r"get_extra_state returns changes.*register_buffer"):
        run(data=(ROWS, LABELS), model=network, clients=2)


@pytest.mark.slow
def test_adaptive_max_pooling_and_a_final_sigmoid_export():
    onnxruntime = pytest.importorskip("onnxruntime")
    signals = RNG.normal(size=(60, 2, 12)).astype(np.float32)
    layers = nn.Conv1d(2, 4, 3), nn.AdaptiveMaxPool1d(3), nn.Flatten(), nn.Linear(12, 1)
    network = nn.Sequential(*layers, nn.Sigmoid())
    model = fedtail.load(run(data=(signals, LABELS), model=network, clients=2), network=network)
    model.export("model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    (found,) = session.run(["probabilities"], {"signals": signals})
    np.testing.assert_allclose(found, model.predict_proba(signals), atol=1e-5)


SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 16, "image_size": 16, "patch_size": 8, "initializer_range": 0.2}
PLAIN = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
BGR = {"image_processor_type": "MobileViTImageProcessor", "size": 16, "crop_size": 16}


@pytest.mark.parametrize(
    ("family", "processor", "side", "keywords"),
    [
        ("ViT", PLAIN | {"do_normalize": False}, 16, {}),
        (
            "ViT",
            PLAIN | {"do_rescale": False, "image_mean": [120] * 3, "image_std": [50] * 3},
            16,
            {},
        ),
        ("ViT", BGR, 16, {}),
        ("ViT", PLAIN, 24, {"interpolate_pos_encoding": True}),
        ("ViTMAE", PLAIN, 16, {}),
        ("IJepa", PLAIN, 16, {}),
    ],
)
def test_features_equal_those_of_the_backbone_s_own_pipeline(family, processor, side, keywords):
    transformers = pytest.importorskip("transformers")
    transformers.AutoModel.from_config(
        getattr(transformers, f"{family}Config")(**SMALL)
    ).save_pretrained("b")
    Path("b/preprocessor_config.json").write_text(json.dumps(processor))
    image = RNG.integers(0, 256, (side, side, 3), dtype=np.uint8)

    prepare = transformers.AutoImageProcessor.from_pretrained("b")
    pixels = prepare(Image.fromarray(image), do_resize=False, return_tensors="pt")
    unmasked = {"mask_ratio": 0.0} if family == "ViTMAE" else {}
    tokens = transformers.AutoModel.from_pretrained("b", **unmasked)(**pixels, **keywords)[0]
    expected = tokens.mean(dim=1) if family == "IJepa" else tokens[:, 0]

    described = find_pretrained(str(Path("b").resolve()), Model(name="b", resolution=side))
    encoder, _ = build_encoder(described)
    found = encoder(torch.from_numpy(image).permute(2, 0, 1)[None] / 255)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_a_model_from_timm_says_what_it_needs(monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(transformers.utils, "is_timm_available", lambda: False)
    Path("b").mkdir()
    Path("b/model.safetensors").touch()
    said = {"input_size": [3, 160, 160], "mean": [0.1, 0.2, 0.3], "std": [0.5] * 3}
    Path("b/config.json").write_text(json.dumps({"architecture": "x", "pretrained_cfg": said}))
    described = find_pretrained(str(Path("b").resolve()), Model(name="b"))
    assert (described.resolution, described.mean) == (160, (0.1, 0.2, 0.3))
    with pytest.raises(FedtailError, match="pip install timm"):
        build_encoder(described)
