"""CLIP2FL's two terms, and the way of its teacher's logits to each step."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from image_text_model import SIDE, clip_logits
from part_data import teacher
from sites import NAMES, DirectLink, approve, deploy, edit, serve
from support import blobs, prepared, run, server, step, tensor, weights

import fedtail
from fedtail import FedtailError
from fedtail.config.schema import Config
from fedtail.data.dataset import TRAIN
from fedtail.deployment.plan import Plan
from fedtail.deployment.terms import outside_code
from fedtail.methods.served_head.clip2fl import Clip2Fl, contrast, turned_into
from fedtail.methods.served_head.creff import class_gradients
from fedtail.models import frozen
from fedtail.models import teacher as teacher_module

CLASSES = ["cat", "dog", "fox"]
LIGHT = "features=4, match_steps=2, epochs=2"


def method(options=LIGHT, folder=None):
    return f"clip2fl(teacher='{folder or teacher()}', {options})"


def noise(count=48):
    images = np.random.default_rng(0).integers(0, 256, (count, SIDE, SIDE, 3), np.uint8)
    return images, np.resize(CLASSES, count)


def test_the_clients_term_by_hand():
    """At T = 2, the teacher gives (3/4, 1/4) and the student (1/2, 1/2). Padding is left out."""
    taught = tensor([[2 * math.log(3), 0], [9, 0]])
    batch = step([[1, 1], [0, 9]], [0, 0], teacher_logits=taught, mask=tensor([1, 0]))
    loss, _ = Clip2Fl(weight=0.5, temperature=2).loss(batch, {})
    assert loss.item() == pytest.approx(0.5 * 4 * (0.75 * math.log(1.5) + 0.25 * math.log(0.5)))


@pytest.mark.parametrize("per_class", [1, 4])
def test_the_server_s_term_equals_a_contrast_with_each_other_feature_s_class(per_class):
    synthetic, vectors = torch.randn(3, per_class, 5).double(), torch.randn(3, 5).double()
    features, labels = synthetic.flatten(0, 1), [c for c in range(3) for _ in range(per_class)]
    terms = []
    for at, feature in enumerate(features):
        likeness = [math.exp(feature @ vectors[label] / 0.5) for label in labels]
        terms.append(-math.log(likeness[at] / sum(likeness[:at] + likeness[at + 1 :])))
    assert contrast(synthetic, vectors, 0.5).item() == pytest.approx(np.mean(terms))


def test_the_server_moves_a_class_that_nobody_holds_by_the_contrast_alone():
    part = Clip2Fl(features=2, match_steps=1, match_lr=1, contrast_weight=3, contrast_temperature=1)
    head, start = torch.randn(2, 3).double(), tensor([[[1, 2], [2, 1]], [[0, 0], [0, 0]]])
    state = {"head": head, "features": start.clone(), "class vectors": torch.eye(2).double()}
    seen = server({"a": 1}, state=state)
    seen.totals = {"held": tensor([1, 0])}
    seen.totals["gradients"] = class_gradients(head, start, torch.arange(2))
    part.update(seen, {})
    # At s = 0 the denominator's shares are (2/3, 1/3), so the gradient is (2/3, −2/3) over 4.
    assert state["features"][1].flatten().tolist() == pytest.approx([-0.5, 0.5] * 2)


@pytest.mark.parametrize("width", [2, 4, 40])
def test_class_vectors_keep_their_angles_as_far_as_the_width_allows(width):
    vectors = torch.randn(4, 16).double()
    values, axes = np.linalg.eigh((vectors @ vectors.T).numpy())
    best = axes[:, -width:] * values[-width:] @ axes[:, -width:].T
    turned = turned_into(vectors, width)
    assert turned.shape == (4, width)
    np.testing.assert_allclose(turned @ turned.T, best, atol=1e-9)


def test_the_teacher_s_logits_are_the_model_s_own_and_are_computed_once(monkeypatch):
    images, labels = noise()
    options = {"data": (images, labels), "model": "linear", "method": method(), "clients": 2}
    options["class_names"] = '{"fox": "a red fox"}'
    first = prepared(**options)
    captions = ["a photo of a cat.", "a photo of a dog.", "a photo of a red fox."]
    expected, trained = clip_logits(teacher(), images, captions), first.split.sides == TRAIN
    logits = first.simulator.holdings.samples.teacher_logits
    np.testing.assert_allclose(logits[trained], expected[trained], atol=1e-4)
    assert "That is near chance" in first.findings[-1].text

    monkeypatch.delattr(frozen, "build_encoder")
    monkeypatch.delattr(teacher_module, "name_vectors")
    again = prepared(**options, seed=1).simulator.holdings.samples.teacher_logits
    assert (again == logits).all()


@pytest.mark.parametrize("runtime", ["general", "batched"])
def test_each_step_gets_the_logits_of_its_own_samples(runtime, monkeypatch):
    """This teacher gives each image's label, so in every step the two must agree."""
    images, labels = noise()
    images[:, 0, 0, 0] = np.arange(len(images)) % 3
    truth = np.eye(3, dtype=np.float32)
    monkeypatch.setattr(
        teacher_module.Teacher, "logits", lambda _, images, *__: truth[images[:, 0, 0, 0]]
    )

    def nan_unless_equal(self, step, state):
        differences = (step.teacher_logits.argmax(dim=1) != step.labels).sum()
        return step.logits.sum() * torch.where(differences == 0, 0.0, math.nan), state

    monkeypatch.setattr(Clip2Fl, "loss", nan_unless_equal)
    options = {"model": "linear", "clients": 2, "rounds": 1, "batch_size": 7, "runtime": runtime}
    result = run(data=(images, labels), method=method(), **options)
    assert (result.summary["status"], result.summary["runtime"]) == ("finished", runtime)
    assert "balanced accuracy of 100%" in result.summary["data"]["notices"][-1]


def test_without_its_two_terms_it_trains_creff_s_backbone_and_the_model_needs_no_teacher():
    options = {"data": noise(), "model": "mlp", "clients": 2, "rounds": 2}
    folder = shutil.copytree(teacher(), Path("teacher").resolve())
    plain = run(**options, method=method(f"{LIGHT}, weight=0, contrast_weight=0", folder))
    creff = run(**options, method=f"creff({LIGHT})")
    assert weights(plain.path)["backbone.1.weight"].equal(weights(creff.path)["backbone.1.weight"])
    shutil.rmtree(folder)
    assert len(fedtail.load(plain.path).predict(noise(3)[0])) == 3


def test_what_cannot_work_is_refused():
    with pytest.raises(FedtailError, match=r"clip2fl needs the pixels of images, .* sees tables"):
        run(**blobs({"n": {"a": 9, "b": 9}}), method=method())
    with pytest.raises(FedtailError, match="sees a frozen backbone's features"):
        run(data=noise(), model=teacher(), method=method())
    with pytest.raises(FedtailError, match=r"There is no folder \./gone for the option teacher"):
        run(data=noise(), method=method(folder="./gone"))
    config = Path(shutil.copytree(teacher(), "vision"), "config.json")
    config.write_text(config.read_text().replace('"clip"', '"clip_vision_model"'))
    with pytest.raises(FedtailError, match="cannot read the classes' names"):
        run(data=noise(), method=method(folder="vision"))


def test_a_site_must_list_the_teacher_wherever_the_server_names_it():
    def needed(method, **parts):
        usual = {"data": {"source": ""}, "model": {"name": "cnn"}}
        training = {"rounds": 1, "lr": 1}
        return outside_code(Config(method=method, parts=parts, training=training, **usual))

    assert needed("clip2fl") == ["google/siglip-base-patch16-224"]
    assert needed("clip2fl", clip2fl={"teacher": "a/b"}) == ["a/b"]
    assert needed("clip2fl(teacher=c/d)", clip2fl={"teacher": "a/b"}) == ["c/d"]


@pytest.mark.slow
@pytest.mark.usefixtures("patient_clock")
def test_real_sites_under_masks_give_the_simulator_s_weights():
    images, labels = noise(90)
    owners = np.repeat(NAMES, 30)
    sites = [word for name in NAMES for word in ("--site", name)]
    options = ["--method", method(), "--model", "linear", "--rounds", "2"]
    deploy("init", *sites, *options, "--address", "localhost:1", "--out", "d")
    assert "teacher" in Plan.read(Path("d/roster.json")).pretrained
    files = approve()
    for name, file in zip(NAMES, files, strict=True):
        np.savez(f"{name}.npz", x=images[owners == name], y=labels[owners == name])
        edit(file, data=str(Path(f"{name}.npz").resolve()))
    serve(DirectLink(files))
    options = {"model": "linear", "rounds": 2, "secure": True, "runtime": "general"}
    simulated = run(data=(images, labels, owners), method=method(), **options)
    torch.testing.assert_close(weights("out"), weights(simulated.path))
