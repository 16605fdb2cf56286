"""The head that is made from the classes' names, and the file that describes the classes."""

from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from findings import WORDS, write_encoder
from image_text_model import clip_logits, pictures_of, write_clip
from PIL import Image
from sites import NAMES, DirectLink, consortium, edit, serve

import fedtail
from fedtail import FedtailError
from fedtail.config.schema import Model
from fedtail.data.read.class_names import read_descriptions
from fedtail.direct.feature_moments import Moments
from fedtail.direct.names_head import standardised_scores
from fedtail.models.fixed.described_head import DescribedHead
from fedtail.models.image_text import name_vectors
from fedtail.models.pretrained import build_encoder, find_pretrained
from fedtail.serving.predictor import predict_file

ANIMALS = ["cat", "dog", "fox", "owl"]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture(scope="module")
def pictures(clip):
    return pictures_of(clip, ANIMALS, 60)


def samples(pictures, counts, names=ANIMALS, start=0):
    images = [
        pictures[animal][start : start + n] for animal, n in zip(ANIMALS, counts, strict=True)
    ]
    return np.concatenate(images), np.repeat(names, counts)


def fitted(clip, pictures, counts, out, names=ANIMALS, tested=(25, 25, 25, 25), **options):
    data, test = samples(pictures, counts, names), samples(pictures, tested, names, start=35)
    return fedtail.run(data=data, test_data=test, model=clip, clients=3, out=out, **options)


def save_pictures(images, folder):
    Path(folder).mkdir(parents=True)
    for at, image in enumerate(images):
        Image.fromarray(image).save(f"{folder}/{at}.png")


def balanced(result):
    return result.summary["final"]["balanced"]


def test_zero_shot_logits_are_those_of_transformers(clip, pictures):
    captions = ["a photo of a cat.", "a photo of a red barn owl."]
    pretrained = find_pretrained(clip, Model(name=clip))
    images = pictures["fox"][:5]
    with torch.no_grad():
        features = build_encoder(pretrained)[0](torch.tensor(images).permute(0, 3, 1, 2) / 255)
    found = name_vectors(pretrained, captions).logits(features)
    assert torch.allclose(found, clip_logits(clip, images, captions), atol=1e-3)


def test_scores_are_centred_on_the_class_means_and_have_unit_deviation():
    # Class 0 has the rows (0, 0) twice, class 1 has (4, 2), and class 2 has none.
    weights, counts = torch.tensor([0.25, 0.5]), torch.tensor([2.0, 1.0])
    sums, products = torch.tensor([[0.0, 0], [4, 2]]), torch.tensor([[8.0, 4], [4, 2]])
    directions = torch.tensor([[0.0, 1], [2, 1], [1, 4]])
    present = torch.tensor([True, True, False])
    weight, bias = standardised_scores(
        directions, present, Moments(weights, counts, sums, products)
    )
    # The mean direction is (1, 1), the centre is (2, 1), and the scores ±2 have a deviation of 2.
    assert weight.tolist() == [[-0.5, 0], [0.5, 0], [0, 1.5]]
    assert bias.tolist() == [1, -1, -1.5]


def test_a_class_without_samples_takes_its_share_from_the_names_alone():
    head = DescribedHead(3)
    head.weight, head.bias = torch.zeros(3, 1), torch.tensor([3.0, 0, 1]).log()
    head.name_weight, head.name_bias = torch.zeros(3, 1), torch.tensor([0.1, 0.2, 0.7]).log()
    head.by_name_alone = torch.tensor([0.0, 1, 0])
    assert head(torch.zeros(1, 1)).exp()[0].tolist() == pytest.approx([0.6, 0.2, 0.2])


def test_names_lift_rare_classes_and_codes_cost_little(clip, pictures):
    counts, codes = (30, 12, 1, 1), ["k1", "k2", "k3", "k4"]
    alone = balanced(fitted(clip, pictures, counts, "a", method="direct(only=samples)"))
    assert balanced(fitted(clip, pictures, counts, "b")) > alone + 0.05
    assert balanced(fitted(clip, pictures, counts, "c", codes)) > alone - 0.03


def test_descriptions_stand_for_codes_under_masks_too(clip, pictures):
    counts, codes = (30, 12, 2, 2), ["k1", "k2", "k3", "k4"]
    Path("names.csv").write_text("class,description\nK4,a owl\nk1,a cat\nk2,a dog\nk3,a fox.\n")
    named = fitted(clip, pictures, counts, "a")
    coded = fitted(clip, pictures, counts, "b", codes, class_names="names.csv", secure=True)
    expected = fedtail.load(named).predict_proba(pictures["owl"])
    assert fedtail.load(coded).predict_proba(pictures["owl"]) == pytest.approx(expected, abs=1e-3)
    assert "a owl" in (coded.path / "config.toml").read_text()


def test_a_described_class_with_no_sample_is_predicted_and_marked(clip, pictures):
    options = {"tested": (25, 25, 25, 0), "class_names": {"owl": "a owl", "cat": "a cat"}}
    result = fitted(clip, pictures, (30, 20, 10, 0), "a", **options)
    model = fedtail.load(result)
    assert (model.classes, model.described_only) == (ANIMALS, ["owl"])
    assert any("descriptions alone" in text for text in result.summary["warnings"])
    assert (model.predict(pictures["owl"]) == "owl").mean() > 0.5
    assert balanced(result) > 0.8

    save_pictures([*pictures["owl"][:5], *pictures["cat"][:5]], "new")
    found = predict_file(model, "new", (), {})
    assert ["description alone" in text for text in found.warnings] == list(found.answers == 3)


@pytest.mark.slow
def test_real_sites_and_onnx_predict_a_class_that_no_site_has(clip, pictures, reports):
    Path("names.csv").write_text("class,description\nowl,a owl\ncat,a cat\n")
    flags = ["--secure", "--model", clip, "--class-names", "names.csv"]
    files = consortium("direct", *flags, label=None)
    Path("names.csv").rename("moved.csv")
    for at, (file, site) in enumerate(zip(files, NAMES, strict=True)):
        for animal in ANIMALS[:3]:
            save_pictures(pictures[animal][12 * at : 12 * at + 12], f"all/{site}/{animal}")
        edit(file, data=str(Path("all", site).resolve()))
    serve(DirectLink(files), timeout=60)
    deployed = fedtail.load("out")
    risks = deployed.predict_proba(pictures["owl"])
    assert deployed.described_only == ["owl"]

    simulated = fedtail.run(data="all", model=clip, class_names="moved.csv", out="simulated")
    assert fedtail.load(simulated).predict_proba(pictures["owl"]) == pytest.approx(risks, abs=0.02)
    assert "descriptions alone" in (simulated.path / "model_card.md").read_text()
    deployed.export("m.onnx")
    session = onnxruntime.InferenceSession("m.onnx")
    (given,) = session.get_inputs()
    (exported,) = session.run(["probabilities"], {given.name: pictures["owl"]})
    assert exported == pytest.approx(risks, abs=1e-4)


@pytest.mark.parametrize("options", [{"folds": 2}, {"imbalance": 4}])
def test_a_class_with_no_sample_in_folds_and_long_tails(clip, pictures, options):
    data, described = samples(pictures, (30, 20, 10, 0)), {"owl": "a owl", "cat": "a cat"}
    result = fedtail.run(data=data, model=clip, clients=2, class_names=described, **options)
    assert fedtail.load(result).described_only == ["owl"]


def test_a_text_encoder_reads_the_names_too():
    notes = [f"{word} {filler}" for word in ("fever", "calm") for filler in WORDS[3:]]
    table = pd.DataFrame({"note": notes, "y": [note.split()[0] for note in notes]})
    options = {"label": "y", "text": "note", "text_model": write_encoder(Path("encoder"))}
    options |= {"set": {"data.word_buckets": 8}, "clients": 2, "method": "direct(only=names)"}
    model = fedtail.load(fedtail.run(data=table, **options))
    assert model.predict(["fever", "calm"]).tolist() == ["fever", "calm"]


def test_a_class_that_only_the_test_set_names_is_never_predicted(clip, pictures):
    model = fedtail.load(fitted(clip, pictures, (30, 20, 10, 0), "a"))
    assert "owl" not in model.predict(pictures["owl"])


def test_descriptions_that_nothing_reads_or_that_match_no_class(pictures):
    data = samples(pictures, (12, 12, 12, 12))
    options = {"data": data, "method": "fedavg", "model": "linear", "rounds": 1, "clients": 2}
    result = fedtail.run(**options, class_names={"cat": "a cat"}, out="a")
    assert any("does not read the descriptions" in text for text in result.summary["warnings"])
    with pytest.raises(FedtailError, match=r"describes 0, 1, and the data has none.*cat, dog"):
        fedtail.run(**options, class_names={0: "a cat", 1: "a dog"}, out="b")
    with pytest.raises(FedtailError, match="no model that reads the names"):
        fedtail.run(data=data, method="direct(only=names)", out="c")


def test_the_file_as_spreadsheets_save_it():
    expected = {"1": "a cyst, benign", "2": "a café au lait spot"}
    text = "Class;Description ;x\r\n1;a cyst, benign;\r\n2;a café  au lait spot;x\r\n3;;\r\n;;\r\n"
    for encoding in ("utf-8-sig", "utf-16"):
        Path("names.csv").write_bytes(text.encode(encoding))
        assert read_descriptions("names.csv") == expected
    table = pd.DataFrame({"class": [1.0, 2.0], "description": list(expected.values())})
    table.to_excel("names.xlsx", index=False)
    assert read_descriptions("names.xlsx") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("label,description\n1,a cat\n", "Unknown column 'class'"),
        ("class,description\nCat,a cat\ncat,a dog\n", "two descriptions of the class 'Cat'"),
        ("class,description\n,a cat\n1,a dog\n", "'a cat' without a class"),
        ("class,description\n1,\n", "describes no class"),
        (f"class,description\n1,{'a' * 301}\n", "301 characters"),
        (None, "There is no file names.csv"),
    ],
)
def test_bad_files(text, message):
    if text is not None:
        Path("names.csv").write_text(text)
    with pytest.raises(FedtailError, match=message):
        read_descriptions("names.csv")
