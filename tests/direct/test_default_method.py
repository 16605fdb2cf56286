"""Which method a command that names none gets, and what release 1's commands keep."""

from pathlib import Path

import pytest
import torch
from support import blobs, snapshot, summary, weights

import fedtail
from fedtail.api import planning
from fedtail.config.layers import read_options
from fedtail.events import silent
from fedtail.methods.registry import DEFAULT_COMPARISON

SITES = {"north": {"a": 30, "b": 12}, "south": {"a": 20, "b": 9}}


def chosen(file=None, wants_rounds=False, **options):
    given = read_options(file, options)
    return planning.one_run(given, "run", silent, wants_rounds)[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"seed": 3, "validation": 0.2, "workers": 1, "device": "cpu"},
        {"set": {"direct.forest": False}},
    ],
)
def test_direct_is_the_default(options):
    assert chosen(**blobs(SITES), **options).label == "direct"


@pytest.mark.parametrize(
    "options",
    [
        {"preset": "digits"},
        {"model": "mlp"},
        {"set": {"model.widths": [8]}},
        {"rounds": 100},
        {"lr": 0.1},
        {"eval_every": 2},
        {"audit_every": 2},
        {"runtime": "general"},
        {"set": {"training.precision": "float64"}},
        {"set": {"calibrate.shrinkage": 0.5}},
        {"wants_rounds": True},
    ],
)
def test_anything_about_training_keeps_fedtail(options):
    assert chosen(**blobs(SITES), **options).label == "fedtail"


def test_a_config_file_counts_as_flags_do():
    Path("a.toml").write_text("seed = 1")
    Path("b.toml").write_text("[training]\nrounds = 3")
    assert [chosen(f"{name}.toml", **blobs(SITES)).label for name in "ab"] == ["direct", "fedtail"]


def test_the_bare_comparison_has_it_but_not_as_its_baseline():
    assert "direct" in DEFAULT_COMPARISON[1:]


@pytest.fixture
def as_release_1():
    Path("old.toml").write_text("format = 1")
    return "old.toml"


@pytest.mark.parametrize("out", [None, "r"])
@pytest.mark.parametrize("method", [None, "fedtail"])
def test_a_command_accepts_the_run_that_it_made_in_release_1(as_release_1, method, out):
    options = {**blobs(SITES), "method": method, "out": out, "device": "cpu"}
    old = fedtail.run(as_release_1, **options)
    assert old.summary["config"]["calibrate.correction"] is False
    before = snapshot(old.path)
    assert fedtail.run(**options).path == old.path
    assert snapshot(old.path) == before


def test_a_comparison_grows_by_the_recipe_that_it_began_with(as_release_1):
    options = {**blobs(SITES), "method": "fedtail", "rounds": 2, "workers": 1, "out": "c"}
    fedtail.compare(as_release_1, seeds=1, **options)
    grown = fedtail.compare(seeds=2, **options)
    assert [run.summary["config"]["calibrate.correction"] for run in grown.runs] == [False] * 2


def test_each_config_file_repeats_its_own_run(as_release_1):
    options = {**blobs(SITES), "method": "calibrate", "rounds": 2, "device": "cpu"}
    fedtail.run(as_release_1, **options, out="old")
    fedtail.run(**options, out="new")
    assert not weights("old")["head.bias"].equal(weights("new")["head.bias"])
    for name in ("old", "new"):
        fedtail.run(f"{name}/config.toml", out=f"{name}-again")
        torch.testing.assert_close(weights(f"{name}-again"), weights(name), rtol=0, atol=0)
        assert summary(f"{name}-again")["config"] == summary(name)["config"]
