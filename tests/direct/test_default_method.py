"""Which method a command that names none gets, and which options its run records."""

import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from support import blobs, command, rows, weights

import fedtail
from fedtail.api import planning, rehearsal
from fedtail.config.layers import read_options
from fedtail.events import silent
from fedtail.methods.registry import DEFAULT_COMPARISON
from fedtail.runs.used_options import used_options

SITES = {"north": {"a": 30, "b": 12}, "south": {"a": 20, "b": 9}}


def chosen(file=None, **options):
    """The default method and its notices. The data does not exist, so none can be read."""
    notices = []
    given = read_options(file, {"data": "nowhere.csv", **options})
    return planning.one_method(given, "run", notices.append).label, [n.text for n in notices]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"seed": 3, "validation": 0.2, "workers": 1, "device": "cpu"},
        {"set": {"direct.forest": False}},
        {"model": "facebook/dinov2-small", "set": {"model.resolution": 98}},
        {"epsilon": 1, "preset": "digits"},
    ],
)
def test_direct_is_the_default(options):
    assert chosen(**options) == ("direct", [])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"preset": "digits"}, "--preset"),
        ({"model": "mlp"}, "--model"),
        ({"model": torch.nn.Linear(2, 2)}, "--model"),
        ({"model": "a/b", "set": {"model.frozen": "false"}}, "--model, --set model.frozen"),
        ({"set": {"model.widths": [8]}}, "--set model.widths"),
        ({"rounds": 100, "seed": 2}, "--rounds"),
        ({"lr": 0.1}, "--lr"),
        ({"eval_every": 2}, "--eval-every"),
        ({"audit_every": 2}, "--audit-every"),
        ({"runtime": "general"}, "--runtime"),
        ({"set": {"training.precision": "float64"}}, "--set training.precision"),
        ({"set": {"calibrate.shrinkage": 0.5}}, "--set calibrate.shrinkage"),
    ],
)
def test_asking_for_training_selects_fedtail_and_one_notice_says_why(options, cause):
    method, (notice,) = chosen(**options)
    assert method == "fedtail"
    assert f"because of {cause}. " in notice


def test_a_config_file_counts_as_flags_do():
    Path("a.toml").write_text("seed = 1")
    Path("b.toml").write_text("[training]\nrounds = 3")
    assert [chosen(f"{name}.toml")[0] for name in "ab"] == ["direct", "fedtail"]


def test_the_bare_comparison_has_it_but_not_as_its_baseline():
    assert "direct" in DEFAULT_COMPARISON[1:]


@pytest.mark.parametrize(("flags", "method"), [([], "direct"), (["--lr", "0.2"], "fedtail")])
def test_a_deployment_has_the_same_default_and_its_config_names_it(flags, method):
    code, _, errors = command("deploy", "init", "--site", "a", "--site", "b", "--no-secure", *flags)
    assert (code, "because of --lr" in errors) == (0, bool(flags))
    assert f'method = "{method}"' in Path("deployment/app/fedtail_app/config.toml").read_text()


def test_a_rehearsal_has_the_same_default():
    pytest.importorskip("flwr")
    staged = rehearsal.stage(read_options(None, {**blobs(SITES), "secure": False}), {}, silent)
    assert tomllib.loads(staged.app.config)["method"] == "direct"
    assert "rounds" not in staged.app.config


def test_a_callback_changes_nothing_and_a_run_records_only_what_it_used(reports):
    scored = []
    options = {**blobs(SITES), "validation": 0.2, "set": {"direct.features": 8}}
    result = fedtail.run(**options, callback=scored.append, out="r")
    assert [(row["method"], row["split"], row["rounds"]) for row in scored] == [
        ("direct", "validation", 1),
        ("direct", "test", 1),
    ]
    recorded = [key for key in result.summary["config"] if key.startswith(("model", "training"))]
    assert recorded == ["training.augment", "training.precision"]
    assert not re.search("model|lr|rounds|eval_every|runtime", Path("r/config.toml").read_text())

    assert fedtail.run("r/config.toml", out="r").summary == result.summary
    again = fedtail.run("r/config.toml", out="again")
    assert again.summary["config"] == result.summary["config"]
    torch.testing.assert_close(weights("again"), weights("r"), rtol=0, atol=0)


def test_images_record_no_network_and_ignored_options_are_named_and_left_out():
    images = np.random.default_rng(0).integers(0, 256, (40, 8, 8), dtype=np.uint8)
    options = {"data": (images, np.arange(40) % 2), "method": "direct", "clients": 2}
    notices = []
    plain, folder = planning.one_run(read_options(None, options), "run", silent)
    given = read_options(None, options | {"model": "resnet8", "lr": 0.5})
    assert planning.one_run(given, "run", notices.append)[1] == folder
    assert "ignores --lr, --model." in notices[-1].text
    assert "model.name" not in used_options(plain.config, plain.method)


def test_a_comparison_of_direct_alone_grows_by_a_method_with_rounds(reports):
    options = {**blobs(SITES), "seeds": 1, "workers": 1, "out": "c"}
    fedtail.compare(**options, method="direct(features=8, forest=false)")
    grown = fedtail.compare(**options, method="fedavg", rounds=2)
    assert [run.summary["method"][:6] for run in grown.runs] == ["fedavg", "direct"]
    assert [(row["model"], row["rounds"]) for row in rows("c/results.csv")] == [
        ("mlp", "2"),
        ("", ""),
    ]
    with pytest.raises(fedtail.FedtailError, match="rounds is 2 there and 3 here"):
        fedtail.compare(**options, method=["direct(features=8, forest=false)", "fedavg"], rounds=3)
