"""Frozen encoders' features in bfloat16, on processors that differ, and after an interruption."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import transformers
from findings import crossed, write_backbone, write_encoder
from sites import DirectLink, consortium, serve
from support import command, weights

import fedtail
from fedtail.config.schema import Model
from fedtail.data.dataset import Dataset, Form
from fedtail.data.row_hashes import table_hashes
from fedtail.events import Notice, Working, silent
from fedtail.models import feature_cache, frozen
from fedtail.models.feature_precision import settled_precision, uses_bfloat16
from fedtail.models.network import find_network
from fedtail.models.pretrained import build_encoder
from fedtail.models.text_encoder import embedded, find_text_model
from fedtail.store import model_file

CPU = torch.device("cpu")
LABELS = np.arange(60) % 2
IMAGES = np.random.default_rng(0).integers(0, 200, (60, 16, 16, 3), dtype=np.uint8)
IMAGES[LABELS == 1, :2] += 50
FORM = Form("image", (16, 16, 3), pixels=True)


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backbone")
    write_backbone(folder)
    return find_network(Model(name=str(folder)), {}).pretrained


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return find_text_model(write_encoder(tmp_path_factory.mktemp("encoder")))


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FEDTAIL_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def processor(monkeypatch):
    """Gives a function that says whether the processor has bfloat16 from now on."""
    return lambda has: monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has)


@pytest.mark.parametrize(
    ("asked", "trained_with", "used_with", "is_used"),
    [
        (None, True, True, True),
        (None, True, False, False),
        (None, False, True, False),
        ("auto", False, True, False),
        ("float32", True, True, False),
        ("bfloat16", False, False, True),
    ],
)
def test_precision_follows_the_processors(processor, asked, trained_with, used_with, is_used):
    processor(trained_with)
    recorded = settled_precision(asked, CPU)
    processor(used_with)
    assert uses_bfloat16(recorded, CPU) == is_used


def test_bfloat16_features_are_close_float32_numbers(backbone, encoder):
    texts = ["fever today", "calm " * 30, ""]
    for features in (
        lambda precision: frozen.backbone_features(IMAGES, FORM, backbone, CPU, silent, precision),
        lambda precision: embedded(encoder, texts, CPU, precision),
    ):
        exact, rounded = features("float32"), features("bfloat16")
        assert rounded.dtype == np.float32
        assert 0 < np.abs(rounded - exact).max() < 0.1
        assert (features("float32") == exact).all(), "the cache keeps the two apart"


def test_weights_that_are_rounded_once_give_autocasts_features(backbone):
    """SigLIP pools its patches with attention, whose weights are in no linear layer."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.SiglipVisionConfig(
        image_size=16, patch_size=8, num_hidden_layers=1, **sizes
    )
    transformers.SiglipVisionModel(config).save_pretrained("siglip")
    shutil.copy(Path(backbone.name, "preprocessor_config.json"), "siglip")
    siglip = find_network(Model(name="siglip"), {}).pretrained

    rounded = frozen.frozen_encoder(siglip, CPU, "bfloat16")
    types = {name: weight.dtype for name, weight in rounded.named_parameters()}
    assert types["network.head.attention.in_proj_weight"] == torch.bfloat16
    assert types["network.head.layernorm.weight"] == torch.float32
    by_autocast = frozen.encoded(build_encoder(siglip)[0], IMAGES, FORM, "bfloat16")
    features = frozen.encoded(rounded, IMAGES, FORM, "bfloat16")
    assert features == pytest.approx(by_autocast, abs=0.02)


def test_what_identifies_samples_does_not_depend_on_the_precision(backbone):
    images = Dataset("image", IMAGES, LABELS, ["a", "b"])
    exact, rounded = (
        frozen.with_features(images, backbone, CPU, silent, precision)
        for precision in ("float32", "bfloat16")
    )
    assert exact.fingerprint == rounded.fingerprint
    assert (table_hashes(exact) == table_hashes(rounded)).all()
    assert len(set(table_hashes(exact))) == 60


@pytest.mark.parametrize("is_killed", [False, True])
def test_interrupted_features_go_on_where_they_stopped(backbone, monkeypatch, is_killed):
    """A killed process writes nothing as it ends, so it has only what it had saved by then."""
    numbers = np.arange(1200.0)[:, None]
    cache, as_killed = Path("cache"), Path("as killed")
    monkeypatch.setattr(feature_cache, "_SAVING_SECONDS", 0 if is_killed else 1000)

    def interrupted(span):
        if span.start >= 700:
            shutil.copytree(cache, as_killed)
            raise KeyboardInterrupt
        return numbers[span]

    with pytest.raises(KeyboardInterrupt):
        frozen.in_entries(backbone, 1200, str, interrupted, silent, step=100)
    if is_killed:
        monkeypatch.setenv("FEDTAIL_CACHE", str(as_killed))
    events = []
    found = frozen.in_entries(backbone, 1200, str, numbers.__getitem__, events.append, step=100)
    assert (found == numbers).all()
    progress = [(event.done, event.total) for event in events if isinstance(event, Working)]
    assert progress == [(done, 488) for done in (0, 100, 200, 300, 312, 412, 488)]
    (notice,) = (event for event in events if isinstance(event, Notice))
    assert notice.text.endswith("computed 488, reused 712.")


def test_a_model_predicts_in_the_precision_that_it_was_fitted_in(backbone, processor):
    def fitted(out):
        options = {"model": backbone.name, "clients": 2, "method": "fedavg", "rounds": 2}
        fedtail.run(data=(IMAGES, LABELS), out=out, **options)
        tested = pd.read_csv(Path(out, "predictions.csv"))
        risks = tested[["p_0", "p_1"]].to_numpy()
        return lambda: np.abs(
            fedtail.load(out).predict_proba(IMAGES[tested["sample"]]) - risks
        ).max()

    gap_of_exact = fitted("exact")
    processor(True)
    gap_of_rounded = fitted("rounded")
    assert model_file.load("rounded")[0].feature_precision == "auto"
    assert gap_of_exact() < 1e-5
    on_the_same_processor = gap_of_rounded()
    processor(False)
    assert 2 * on_the_same_processor < gap_of_rounded() < 0.1


@pytest.mark.slow
def test_a_model_of_bfloat16_features_is_exported_in_float32(backbone, processor):
    processor(True)
    fedtail.run(data=(IMAGES, LABELS), model=backbone.name, clients=2, out="r")
    fedtail.load("r").export("r.onnx")
    (risks,) = onnxruntime.InferenceSession("r.onnx").run(["probabilities"], {"images": IMAGES})
    processor(False)
    assert risks == pytest.approx(fedtail.load("r").predict_proba(IMAGES), abs=1e-4)


@pytest.mark.usefixtures("patient_clock")
def test_sites_with_different_processors_train_one_model(encoder, processor, capsys):
    """One site also loses its cache between messages, as if it had moved to another machine."""
    flags = ["--rounds", "2", "--text", "note", "--text-model", encoder.name]
    files = consortium("fedavg", *flags, "--set", "data.word_buckets=0", table=crossed(90))
    serve(DirectLink(files), out="exact")

    def moving(request, work):
        if request["round"] == 2:
            shutil.rmtree("cache")
        processor(request["round"] == 2)
        response = work()
        processor(False)
        return response

    link = DirectLink(files, warm=False)
    link.faults["south"] = moving
    capsys.readouterr()
    serve(link, out="mixed", min_sites=3)
    assert "in bfloat16: computed" in capsys.readouterr().err
    gap = (weights("exact")["head.weight"] - weights("mixed")["head.weight"]).abs().max()
    assert 0 < gap < 0.01
    assert model_file.load("mixed")[0].feature_precision == "float32"


def test_real_sites_cannot_be_made_to_emulate_bfloat16():
    setting = "running.feature_precision=bfloat16"
    code, _, errors = command("deploy", "init", "--site", "a", "--out", "d", "--set", setting)
    assert code == 2
    assert "uses bfloat16 if its processor has it" in " ".join(errors.split())
