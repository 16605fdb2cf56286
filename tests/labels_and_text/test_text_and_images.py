"""Free text, and texts or images joined with a table's columns."""

import contextlib
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import pytest
import torch
from findings import crossed, with_pictures, write_encoder
from messy_tables import read
from PIL import Image
from safetensors.torch import load_file, save_file
from sites import DirectLink, consortium, edit, logged, serve
from support import prepared, weights

import fedtail
from fedtail import FedtailError
from fedtail.api import joining, rehearsal
from fedtail.config.layers import read_options
from fedtail.events import silent, texts
from fedtail.models import frozen
from fedtail.serving.unusual_rows import row_warnings

pytestmark = pytest.mark.usefixtures("patient_clock")

ROLES = {"label": "diagnosis", "client_column": "site"}
SMALL = {"direct.features": 64}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def text(encoder):
    return {"text": "note", "text_model": encoder, "data.word_buckets": 32}


def balanced(result):
    return result.summary["final"]["balanced"]


def test_a_class_that_needs_a_number_and_a_text(text):
    table = crossed()
    joined = fedtail.run(data=table, out="both", set=SMALL, **ROLES, **text)
    assert balanced(joined) > 0.9
    with mock.patch.object(frozen, "embedded", None):  # The cache must serve.
        alone = fedtail.run(data=table, ignore="marker", out="text", **ROLES, **text)
    assert balanced(alone) < 0.65
    numbers = fedtail.run(data=table, out="number", set=SMALL, **ROLES)
    assert balanced(numbers) < 0.65
    assert "If 'note' is free text, add --text note" in " ".join(numbers.summary["data"]["notices"])

    stored = b"".join(path.read_bytes() for path in joined.path.iterdir() if path.is_file())
    assert b"zanzibar" not in stored
    model = fedtail.load(joined)
    assert model.evaluate(crossed(100, seed=1))["balanced"] > 0.9
    assert model.predict({"marker": 4.0, "note": "fever today with a"}).tolist() == ["ill"]
    assert fedtail.load(alone).predict_proba(["calm", "fever"]).shape == (2, 2)
    with pytest.raises(FedtailError, match="ONNX has no standard tokenizer"):
        model.export(joined.path / "m.onnx")


@pytest.mark.slow
def test_a_class_that_needs_a_number_and_an_image():
    table = with_pictures(crossed(200))
    joined = fedtail.run(data=table, out="both", set=SMALL, **ROLES)
    assert balanced(joined) > 0.9
    alone = fedtail.run(data=table, ignore="marker", out="image", set=SMALL, **ROLES)
    assert alone.summary["data"]["description"][0] == "Read 200 grey images of 12×12."
    assert balanced(alone) < 0.7

    model = fedtail.load(joined)
    with pytest.warns(UserWarning, match="count as empty for bare images|mostly empty"):
        assert len(model.predict(table["scan"][:3].tolist())) == 3
    model.export("m.onnx")
    images = np.stack([np.asarray(Image.open(path))[..., None] for path in table["scan"]])
    feeds = {"images": images, "numbers": table[["marker"]].to_numpy()}
    (chances,) = onnxruntime.InferenceSession("m.onnx").run(["probabilities"], feeds)
    assert chances == pytest.approx(model.predict_proba(table), abs=1e-3)


def test_a_network_for_images_still_takes_them_alone():
    ready = prepared(data=with_pictures(crossed(40)), model="cnn", **ROLES)
    assert ready.setup.learner.job.task.form.kind == "image"
    assert "and not from 'marker'. To learn" in texts(ready.split.dataset.notices)[0]


def test_each_block_has_the_same_variance_however_wide(text):
    ready = prepared(data=crossed(), **ROLES, **text | {"data.word_buckets": 500})
    inputs = ready.simulator.holdings.samples.inputs[ready.split.sides == 0]
    assert ready.setup.learner.job.task.form.blocks == ((1, 17), (17, 517))
    variances = [part.var(axis=0).sum() for part in np.split(inputs, [1, 17], axis=1)]
    assert variances == pytest.approx([1, 8, 8], rel=1e-3)


def test_a_moved_encoder_is_found_by_its_weights(text, encoder):
    shutil.copytree(encoder, "first")
    options = text | {"text_model": "first"}
    result = fedtail.run(data=crossed(60), method="fedavg", rounds=1, out="r", **ROLES, **options)
    before = fedtail.load(result).predict_proba(crossed(5))
    Path("first").rename("second")
    assert (fedtail.load(result, network="second").predict_proba(crossed(5)) == before).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": "notes"}, "Unknown text column 'notes'. Did you mean 'note'"),
        ({"text": "diagnosis"}, "cannot be free text and a label"),
        ({"subgroup": "note"}, "cannot be free text and a label, client, group or subgroup"),
        ({"text": ["note", "NOTE"]}, "names the column 'note' twice"),
        ({"text": None}, "need --text"),
        ({"epsilon": 1, "method": "direct"}, "--epsilon cannot go with --text"),
        ({"data": crossed(9).assign(note="a" * 100_001)}, "takes at most 100,000"),
    ],
)
def test_bad_uses_of_text(text, options, message):
    with pytest.raises(FedtailError, match=message):
        prepared(**{"data": crossed(30), **ROLES, **text, **options})


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--secure"]])
def test_no_text_leaves_a_site(text, encoder, flags):
    table = crossed(120)
    flags = [*flags, "--text", "note", "--text-model", encoder, "--set", "data.word_buckets=32"]
    files = consortium("fedtail", *flags, table=table)
    link = DirectLink(files)
    serve(link)
    assert not any(b"zanzibar" in response for _, _, response in link.recorded)
    simulated = fedtail.run(data=table, method="fedtail", rounds=4, out="s", **ROLES, **text)
    for name, tensor in weights(simulated).items():
        assert torch.allclose(tensor, weights("out")[name], atol=1e-3), name
    assert "none of that text" in " ".join(joining.preview(files[0], None))
    edit(files[0], columns=["marker"])
    with pytest.raises(FedtailError, match="`columns` list does not have note"):
        serve(DirectLink(files), out="again")


@pytest.mark.parametrize("flags", [[], ["--ignore", "note", "--subgroup", "NOTE"]])
def test_a_sites_text_cannot_leave_as_categories_or_subgroups(flags):
    files = consortium("fedavg", *flags, table=crossed(60))
    for file in files:
        edit(file, text=["note"])
    link = DirectLink(files)
    with pytest.raises(FedtailError, match="note only as --text"):
        serve(link)
    assert not any(b"zanzibar" in response for _, _, response in link.recorded)


def test_a_site_encodes_with_all_its_threads(encoder, monkeypatch):
    used, embedded = set(), frozen.embedded

    def counting_threads(*arguments):
        used.add(torch.get_num_threads())
        return embedded(*arguments)

    monkeypatch.setenv("FEDTAIL_CACHE", "cache")
    monkeypatch.setattr(frozen, "embedded", counting_threads)
    monkeypatch.setattr("fedtail.deployment.at_site.site_data.USUAL_THREADS", 2)
    flags = ["--rounds", "1", "--text", "note", "--text-model", encoder]
    serve(DirectLink(consortium("fedavg", *flags, table=crossed(60))))
    assert used == {2}


def test_a_site_whose_encoder_has_other_weights_refuses(encoder):
    for folder in ("lab/encoder", "elsewhere/lab/encoder"):
        shutil.copytree(encoder, folder)
    other = load_file("lab/encoder/model.safetensors")
    save_file({name: -w for name, w in other.items()}, "elsewhere/lab/encoder/model.safetensors")
    flags = ["--rounds", "1", "--text", "note", "--text-model", "lab/encoder"]
    link = DirectLink([file.resolve() for file in consortium("fedavg", *flags, table=crossed(60))])

    def in_another_folder(_, work):
        with contextlib.chdir("elsewhere"):
            return work()

    link.faults["south"] = in_another_folder
    with contextlib.suppress(FedtailError):
        serve(link)
    assert "its text encoder has the name of the server's, but other files" in logged()


def test_a_site_with_only_text_can_be_checked_without_an_encoder(encoder, monkeypatch):
    table = crossed(60).drop(columns="marker")
    files = consortium("fedavg", "--text", "note", "--text-model", encoder, table=table)
    monkeypatch.setattr(frozen, "embedded", None)
    (names,) = (
        line for line in joining.preview(files[0], None) if line.startswith("- class names")
    )
    assert names.endswith("\n    ill, well")


def test_a_model_of_one_text_takes_lists_of_texts(text):
    table = crossed(60).drop(columns="marker")
    fedtail.run(data=table, method="fedavg", rounds=1, out="a", **ROLES, **text)
    model = fedtail.load("a")
    listed = model.evaluate((list(table["note"]), table["diagnosis"]))
    assert listed["balanced"] == model.evaluate(table)["balanced"]


@pytest.mark.slow
def test_a_rehearsal_of_columns_text_and_images(text):
    table = crossed(60)
    table["scan"] = with_pictures(table)["scan"]
    options = {"data": table, "method": "fedavg", "rounds": 1, "secure": True, **ROLES, **text}
    rehearsal.stage(read_options(None, {**options, "out": "staged"}), {}, silent)
    link = DirectLink(sorted(Path("staged/rehearsal/sites").glob("*.toml")))
    shutil.copytree("staged/rehearsal/app", "d/app")
    serve(link)
    for name, tensor in weights(fedtail.run(**options, out="s")).items():
        assert torch.allclose(tensor, weights("out")[name], atol=1e-4), name


def test_notes_that_are_empty_are_told_of_in_training_and_prediction(text):
    table = crossed(90)
    table.loc[table["site"] == "south", "note"] = " "
    result = fedtail.run(data=table, method="fedavg", rounds=1, out="a", **ROLES, **text)
    empty = (table["site"] == "south").sum()
    warning = f"Warning: 'note' has no text in {empty} of 90 rows, and none at all at south."
    assert warning in result.summary["data"]["notices"]
    with pytest.warns(UserWarning, match="3 of the 3 rows are without text in 'note'"):
        fedtail.load(result).predict(crossed(3).assign(note=""))

    table.loc[10:, "note"] = ""
    ready = prepared(data=table, **ROLES, **text)
    assert not any(
        row_warnings(ready.setup.schema.preprocessing, read(table, **ROLES, text="note"))[0]
    )
    with pytest.raises(FedtailError, match="Every cell of 'note' is empty"):
        prepared(data=table.drop(columns="marker").assign(note=""), **ROLES, **text)
