"""Fine-tuning a pretrained backbone through low-rank adapters."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from findings import write_backbone
from sites import NAMES, DirectLink, approve, deploy, edit, logged, serve
from support import assert_same_run, at_stored_mix, run, weights

import fedtail
from fedtail import FedtailError
from fedtail.config.schema import Model
from fedtail.models.network import find_network

LABELS = np.arange(60) % 2
IMAGES = np.random.default_rng(0).integers(0, 200, (60, 16, 16, 3), dtype=np.uint8)
IMAGES[LABELS == 1, :2] += 50
OPTIONS = {"data": (IMAGES, LABELS), "model": "lab/tiny", "adapters": True, "clients": 3}
OPTIONS |= {"rounds": 2, "lr": 0.01, "workers": 1}
#: Six layers of 16 by 16 at rank 2, the features' means and variances, and the head.
FLOATS = 6 * 2 * (16 + 16) + 2 * 16 + 2 * (16 + 1)
#: BatchNorm also counts its batches, in an integer of eight bytes.
VALUES, BYTES = FLOATS + 1, 4 * FLOATS + 8


@pytest.fixture
def tiny():
    return write_backbone("lab/tiny")


@pytest.mark.usefixtures("uncorrected")
def test_the_model_is_the_backbone_with_low_rank_changes_and_holds_only_those(tiny):
    result = run(**OPTIONS)
    saved = weights(result.path)
    assert sum(tensor.numel() for tensor in saved.values()) == VALUES
    rounds, clients = OPTIONS["rounds"], OPTIONS["clients"]
    assert result.summary["bytes"]["up"] == rounds * clients * BYTES

    for name, layer in tiny.named_modules():
        if isinstance(layer, torch.nn.Linear):
            start = f"backbone.encoder.network.{name}"
            down, up = (saved[f"{start}.lora_{side}.default.weight"] for side in "AB")
            assert up.any()
            layer.weight.data += 8 / 2**0.5 * up @ down
    scaled = (IMAGES / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    with torch.no_grad():
        features = tiny(torch.tensor(scaled).float().permute(0, 3, 1, 2)).last_hidden_state[:, 0]
    mean, variance = (saved[f"backbone.scaling.running_{name}"] for name in ("mean", "var"))
    features = (features - mean) / (variance + 1e-3).sqrt()
    expected = (features @ saved["head.weight"].T + saved["head.bias"]).softmax(1)
    np.testing.assert_allclose(
        at_stored_mix(result.path).predict_proba(IMAGES), expected, atol=1e-4
    )

    Path("lab/tiny").rename("moved")
    moved = at_stored_mix(result.path, network="moved")
    np.testing.assert_allclose(moved.predict_proba(IMAGES), expected, atol=1e-4)
    write_backbone("lab/tiny", seed=1)
    with pytest.raises(FedtailError, match="not those it was trained with"):
        fedtail.load(result)


def test_a_backbones_batch_norm_stays_as_it_came():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    transformers.ResNetModel(config).save_pretrained("residual")
    processor = {"image_processor_type": "ViTImageProcessor", "size": 16}
    Path("residual/preprocessor_config.json").write_text(json.dumps(processor))
    network = find_network(Model(name="residual", adapters=True, adapter_rank=1), {})
    backbone, images = network.backbone((3, 16, 16), 2)[0], torch.rand(4, 3, 16, 16)
    before = backbone.eval().encoder(images)
    torch.testing.assert_close(backbone.train().encoder(images), before)
    assert torch.equal(backbone.eval().encoder(images), before)
    assert all(".lora_" in name for name in backbone.encoder.state_dict())


@pytest.mark.usefixtures("tiny")
def test_masks_and_an_interruption_change_nothing():
    def interrupt(row):
        raise KeyboardInterrupt

    whole = run(**OPTIONS)
    with pytest.raises(KeyboardInterrupt):
        run(**OPTIONS, out="stopped", callback=interrupt)
    assert_same_run(run(**OPTIONS, out="stopped").path, whole.path)
    torch.testing.assert_close(weights(run(**OPTIONS, secure=True).path), weights(whole.path))


@pytest.mark.slow
@pytest.mark.usefixtures("tiny")
def test_the_onnx_file_holds_the_backbone_too():
    model = fedtail.load(run(**OPTIONS))
    model.export("m.onnx")
    (risks,) = onnxruntime.InferenceSession("m.onnx").run(["probabilities"], {"images": IMAGES})
    assert risks == pytest.approx(model.predict_proba(IMAGES), abs=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("tiny", "patient_clock")
def test_real_sites_load_the_backbone_themselves_and_check_it():
    sites = [word for name in NAMES for word in ("--site", name)]
    flags = ["--model", "lab/tiny", "--adapters", "--rounds", "1", "--address", "localhost:1"]
    deploy("init", *sites, *flags, "--out", "d")
    files = [file.resolve() for file in approve()]
    for file, rows in zip(files, np.split(np.arange(60), 3), strict=True):
        np.savez(file.with_suffix(".npz"), x=IMAGES[rows], y=LABELS[rows])
        edit(file, data=str(file.with_suffix(".npz")))
    serve(DirectLink(files))
    assert sum(tensor.numel() for tensor in weights("out").values()) == VALUES
    assert fedtail.load("out").predict_proba(IMAGES).shape == (60, 2)

    def with_other_weights(_, work):
        write_backbone("lab/tiny", seed=1)
        response = work()
        write_backbone("lab/tiny")
        return response

    shutil.rmtree("out")
    link = DirectLink(files)
    link.faults["south"] = with_other_weights
    with contextlib.suppress(FedtailError):
        serve(link)
    assert "its backbone has the name of the server's, but other files" in logged()


@pytest.mark.slow
@pytest.mark.usefixtures("tiny")
@pytest.mark.parametrize("method", ["fedtail", "fedprox", "moon"])
def test_other_methods_train_adapters(method):
    model = fedtail.load(run(**OPTIONS, method=method))
    assert np.isfinite(model.predict_proba(IMAGES)).all()


@pytest.mark.usefixtures("tiny")
def test_a_method_without_rounds_takes_the_frozen_backbone():
    options = {key: OPTIONS[key] for key in ("data", "model", "adapters", "clients")}
    with pytest.warns(fedtail.FedtailWarning, match="no rounds of training, so it ignores"):
        result = fedtail.run(**options, method="direct", out="r")
    assert result.summary["config"]["model.frozen"] is True


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "cnn"}, "adapters does not apply to the model cnn"),
        ({"model.frozen": True}, "fine-tunes the backbone, so leave out frozen=true"),
        ({"adapters": None, "model.adapter_rank": 4}, "adapter_rank needs"),
    ],
)
def test_options_that_cannot_go_together_are_refused(options, message):
    with pytest.raises(FedtailError, match=message):
        run(**OPTIONS | options)
