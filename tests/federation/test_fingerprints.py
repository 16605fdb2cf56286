"""An edit to anything that a user's model reads gives a new run, and never the old result."""

import copy
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from support import blobs, environment, weights
from torch import nn

import fedtail
from fedtail.user_code.fingerprints import fingerprint

CFG = {"width": 4, "more": [{"deep": 1}], "array": np.zeros(2000), "tensor": torch.zeros(3)}


def factory(shape):
    return nn.Sequential(nn.Linear(shape[0], CFG["width"]), nn.ReLU())


def test_an_edited_setting_gives_a_new_model(monkeypatch):
    options = {**blobs({"n": {"a": 9, "b": 9}}), "model": factory, "rounds": 1, "device": "cpu"}
    first = fedtail.run(**options)
    assert fedtail.run(**options).path == first.path
    monkeypatch.setitem(CFG, "width", 7)
    assert weights(fedtail.run(**options).path)["head.weight"].shape == (2, 7)
    with pytest.raises(fedtail.FedtailError, match="has changed"):
        fedtail.run(**options, out=first.path)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("more", [{"deep": 2}]),
        ("array", np.eye(1, 2000, 1000)[0]),
        ("tensor", torch.tensor([0.0, 1.0, 0.0])),
    ],
)
def test_nested_values_and_the_middle_of_an_array_count(monkeypatch, key, value):
    before = fingerprint(factory)
    monkeypatch.setitem(CFG, key, value)
    assert fingerprint(factory) != before


@pytest.mark.slow
def test_it_is_the_same_in_every_process():
    Path("mine.py").write_text(
        "NAMES = {'a', 'b', 'c', 'd'}\nTHING = [object()]\n\ndef make():\n    return NAMES, THING\n"
    )
    code = "import mine, fedtail.user_code.fingerprints as f; print(f.fingerprint(mine.make))"
    found = {
        subprocess.check_output(
            [sys.executable, "-c", code], env=environment() | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(found) == 1


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("WIDTH = 4", "WIDTH = 5"),
        ("WIDTH = '0x10'", "WIDTH = '0x20'"),
        ("WIDTH = (4, {'a'})", "WIDTH = (4, {'b'})"),
        ("def WIDTH(): return 4", "def WIDTH(): return 5"),
        ("class WIDTH:\n  def of(self): return 4", "class WIDTH:\n  def of(self): return -4"),
    ],
)
@pytest.mark.parametrize("use", ["from helpers import WIDTH", "import helpers"])
def test_an_edit_in_another_of_the_user_s_modules_counts(monkeypatch, use, before, after):
    def found(source):
        helpers = ModuleType("helpers")
        exec(source, vars(helpers))
        monkeypatch.setitem(sys.modules, "helpers", helpers)
        notebook = {"__name__": "__main__"}
        name = "WIDTH" if use.startswith("from") else "helpers.WIDTH"
        exec(f"{use}\ndef make(): return {name}", notebook)
        return fingerprint(notebook["make"])

    assert found(before) == found(before) != found(after)


def test_a_ready_network_counts_by_each_weight_and_not_by_their_sum():
    network = nn.Linear(2, 2)
    before = fingerprint(network)
    assert fingerprint(copy.deepcopy(network)) == before
    network.weight.data = network.weight.data.flip(0)
    assert fingerprint(network) != before
