"""The migration on plain records, and the facts that it gives stored models."""

import json
import shutil
from pathlib import Path

import made_up
import numpy as np
import pandas as pd
import pytest
import torch
from messy_tables import ROLES, clinics
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import prepared, run, summary
from torch import nn

import fedtail
from fedtail import migrate
from fedtail.data.dataset import TRAIN
from fedtail.methods.method import compose
from fedtail.models.architecture import Architecture
from fedtail.models.classifier import Classifier
from fedtail.models.fixed.blended_head import BlendedHead, MultiLabelHead
from fedtail.models.fixed.joined_map import JoinedMap
from fedtail.models.fixed.table_map import TableMap
from fedtail.models.fixed.unfitted import unfitted_modules
from fedtail.models.input_form import InputForm
from fedtail.runs.resuming import scaling_as_begun
from fedtail.scoring.histograms import ScoreHistograms
from fedtail.scoring.threshold_curves import ThresholdCurve
from fedtail.store import model_file

HERE = Path(__file__).parent
PERSONAL = HERE / "format-1-runs/personal/model.safetensors"


def metadata_of(path):
    with safe_open(path, "pt") as stored:
        return json.loads(stored.metadata()["fedtail"])


def edited(path, tensors=None, **changes):
    """A copy of a stored model with other metadata."""
    text = json.dumps(metadata_of(path) | changes)
    save_file(tensors or load_file(path), "edited.safetensors", {"fedtail": text})
    return "edited.safetensors"


@pytest.mark.parametrize(
    ("stored", "options"),
    [
        ({"format": 1, "seed": 1}, {"seed": 1}),
        ({"format": 2, "data": {"rules": 2, "label": "y"}}, {"data": {"label": "y"}}),
        ({"set": {"model.rules": 1}}, {"set": {}}),
        ({"methods": [{"calibrate": {"correction": False}}]}, {"methods": [{"calibrate": {}}]}),
        ({"method": ["calibrate(correction=false, blend=1)"]}, {"method": ["calibrate(blend=1)"]}),
    ],
)
def test_an_old_config_loses_its_retired_options_and_gets_a_notice(stored, options):
    migrated, notice = migrate.config(stored, "c.toml")
    assert migrated == options
    assert "today's rules" in notice
    assert migrate.config(options, "c.toml") == (options, None)


def test_a_users_own_part_keeps_options_of_the_same_names():
    tree = {"mine:metadata": {"rules": 3}, "method": "mine:recalibrate(correction=2)"}
    assert migrate.config(tree, "c.toml") == (tree, None)


@pytest.mark.parametrize("name", ["data.rules", "data.marks_are_literal"])
def test_neither_a_retired_option_nor_a_model_s_fact_can_be_set(name):
    with pytest.raises(fedtail.FedtailError, match="Unknown"):
        run(set={name: 1})


def test_stored_histograms_become_the_curves_that_they_gave():
    path = HERE / "release-2-runs/forest/model.safetensors"
    stored = metadata_of(path)["held_out"]
    histograms = ScoreHistograms(
        3, stored["bins"], *map(np.array, (stored["cells"], stored["counts"]))
    )
    expected = tuple(ThresholdCurve.of(histograms.of_class(label)) for label in range(3))
    assert model_file.load(path)[0].held_out.curves == expected


@pytest.mark.parametrize("part", ["gcl", "ldam", "fedetf"])
def test_a_stored_head_is_described_as_its_part_builds_it(part):
    method = compose(f"{part}(scale=4)")
    stored = metadata_of(PERSONAL) | {"head_from": part, "parts": method.options}
    migrated = migrate.model_metadata(stored, {"head.weight": (3, 7)})
    built = Classifier(nn.Sequential(), method.parts[part].head(7, 3), 7)
    assert Architecture(**migrated["architecture"]) == Architecture.of(built)
    assert migrated["head_from"] is None


@pytest.mark.parametrize(
    "form",
    [
        InputForm("image", (1, 8, 8), mirrors=True),
        InputForm("image", (1, 8, 8), declared=True),
        InputForm("features", (8,)),
    ],
)
def test_a_stored_direct_model_is_described_as_direct_built_it(form):
    stored = metadata_of(HERE / "release-2-runs/forest/model.safetensors")
    migrated = migrate.model_metadata(stored | {"input_form": vars(form)}, {})
    built = Classifier(*unfitted_modules(form, 3), 0)
    assert Architecture(**migrated["architecture"]) == Architecture.of(built)


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("blocks", [(), ((2, 15),)])
def test_a_checkpoint_s_table_model_gives_the_logits_that_its_file_does(blocks, multi_label):
    path = HERE / "release-2-runs/forest/model.safetensors"
    tensors, generator = load_file(path), torch.Generator().manual_seed(0)
    columns = width = len(tensors["backbone.levels"])
    if blocks:
        width = 15
        tensors["backbone.kept"], tensors["backbone.wide"] = torch.arange(2), torch.arange(2, 15)
        tensors["backbone.projection"] = torch.randn(13, columns - 2, generator=generator)
        tensors["backbone.shift"] = torch.zeros(columns - 2)
        features = tensors["head.weight"].shape[1] + width
        tensors["head.weight"] = torch.randn(3, features, generator=generator)
    if multi_label:
        tensors["head.forest_weight"] = torch.tensor([1.0, 2.0, 3.0])
    inputs = torch.randn(50, width, generator=generator)

    def logits(backbone, head, state):
        model = Classifier(backbone, head, 0)
        model.resize_buffers(state)
        model.load_state_dict(state)
        return model(inputs)[1]

    head = (MultiLabelHead if multi_label else BlendedHead)(3, columns)
    expected = logits(JoinedMap() if blocks else TableMap(), head, tensors)
    migrated = migrate.checkpoint({"parts": {"direct": tensors}})["parts"]["direct"]
    found = logits(*unfitted_modules(InputForm("table", (width,)), 3), migrated)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_stored_forest_read_the_narrowed_columns():
    form = InputForm("table", (40,), blocks=((2, 8), (8, 40)), multi_label=True)
    stored = metadata_of(HERE / "release-2-runs/forest/model.safetensors")
    migrated = migrate.model_metadata(stored | {"input_form": vars(form)}, {})
    built = Classifier(JoinedMap(), MultiLabelHead(3, columns=2 + 6 + 12), 0)
    assert Architecture(**migrated["architecture"]) == Architecture.of(built)


@pytest.mark.parametrize(("rules", "is_a_gap"), [({}, False), ({"rules": 2}, True)])
def test_a_mark_for_a_gap_matches_as_it_did_in_training(rules, is_a_gap):
    path = edited(PERSONAL, reading={"missing": ["80"], **rules})
    Path("new.csv").write_text("x,gappy,kind\n2.5,80.0,r\n2.5,80,r\n")
    by_value, by_text = fedtail.load(path, client="south").predict_proba("new.csv")
    assert np.array_equal(by_value, by_text) == is_a_gap


def test_a_model_of_release_1_takes_a_duration_in_the_ticks_that_it_was_trained_on():
    model = fedtail.load(PERSONAL, client="south")
    ticks = made_up.table()[:3].assign(x=[1, 2, 3])
    durations = ticks.assign(x=pd.to_timedelta(ticks["x"], "ns"))
    np.testing.assert_array_equal(model.predict_proba(durations), model.predict_proba(ticks))


def test_a_network_of_release_1_keeps_the_layer_in_front_of_its_sigmoid():
    network = nn.Sequential(nn.Linear(6, 1), nn.Sigmoid())
    tensors = {f"backbone.network.{name}": value for name, value in network.state_dict().items()}
    tensors |= {
        "head.weight": torch.tensor([[0.0], [9], [9]]),
        "head.bias": torch.tensor([99.0, 0, 0]),
    }
    path = edited(PERSONAL, tensors, model={"name": "<Sequential>"}, head_from=None)
    assert set(fedtail.load(path, network=network).predict(made_up.table())) == {"a"}


def test_a_run_of_release_1_goes_on_with_the_plain_scaling_that_it_began_with():
    table = clinics()
    table.loc[:9, "a"] = 9999
    ready = prepared(data=table, **ROLES)
    fitted, split = ready.setup.schema.preprocessing, ready.split
    assert fitted.stand_ins
    for name in ("format-1-runs/deployed-interrupted", "release-2-runs/interrupted"):
        shutil.copytree(HERE / name, name)
    assert scaling_as_begun(fitted, split, Path("release-2-runs/interrupted")) == fitted

    plain = scaling_as_begun(fitted, split, Path("format-1-runs/deployed-interrupted"))
    trained = table["a"][split.sides == TRAIN]
    assert (plain.mean[0], plain.scale[0]) == pytest.approx((trained.mean(), trained.std(ddof=0)))
    assert (plain.stand_ins, plain.columns) == ((), fitted.columns)


def test_today_s_records_pass_unchanged():
    folder = run().path
    assert migrate.summary(summary(folder)) == summary(folder)
    metadata = metadata_of(folder / "model.safetensors")
    assert migrate.model_metadata(metadata, {}) == metadata
