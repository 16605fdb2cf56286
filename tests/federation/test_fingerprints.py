"""An edit to anything that a user's model reads gives a new run, and never the old result."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import blobs, environment, weights
from torch import nn

import fedtail
from fedtail.user_code.fingerprints import fingerprint, same_code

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


def test_release_1_s_hash_of_the_code_alone_still_matches():
    assert same_code({"m": "abc"}, {"m": "abc-123"})
    assert not same_code({"m": "abc-456"}, {"m": "abc-123"})
    assert not same_code({"m": "abd"}, {"m": "abc-123"})
