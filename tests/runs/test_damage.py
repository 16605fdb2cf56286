"""A damaged or lost file is never used, and the same command makes it again."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support import blobs, run

import fedtail
from fedtail import checkpoint
from fedtail.store import model_file

SITES = {"n": {"a": 40, "b": 15}, "s": {"a": 30, "b": 15}}
DAMAGE = {
    "zeroed": lambda whole: whole[:-40] + bytes(40),
    "cut short": lambda whole: whole[: len(whole) // 2],
    "empty": lambda whole: b"",
    "class renamed": lambda whole: whole.replace(b'"a\\",', b'"c\\",', 1),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_model_is_refused_and_the_same_command_makes_it_again(damage):
    options = {**blobs(SITES), "out": "r"}
    path = run(**options).path / "model.safetensors"
    whole = path.read_bytes()
    path.write_bytes(DAMAGE[damage](whole))
    with pytest.raises(fedtail.FedtailError, match=r"is damaged.*repeat the command"):
        fedtail.load("r")
    run(**options)
    assert path.read_bytes() == whole


def test_any_flipped_bit_of_a_model_or_a_checkpoint_is_noticed():
    folder = run(**blobs(SITES)).path
    rng = np.random.default_rng(0)
    opened = {"model.safetensors": model_file.load, "checkpoint/state.safetensors": checkpoint.load}
    for name, load in opened.items():
        whole = (folder / name).read_bytes()
        around_checksum = whole.index(b"checksum") + np.arange(-2, 32)
        for place in (*around_checksum, *rng.integers(len(whole), size=150)):
            damaged = bytearray(whole)
            damaged[place] ^= 1 << rng.integers(8)
            Path("damaged").write_bytes(damaged)
            with pytest.raises(fedtail.FedtailError):
                load(Path("damaged"))


@pytest.fixture(scope="module")
def folded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("folded")
    options = {**blobs(SITES, folder / "t.csv"), "folds": 2}
    run(**options, out=folder / "r")
    return folder / "r", options


@pytest.mark.parametrize("name", ["predictions.csv", "score_histograms.npz", "model.safetensors"])
@pytest.mark.parametrize("is_cut", [False, True])
def test_a_fold_s_lost_file_is_made_again_with_the_model(folded, name, is_cut):
    folder, options = folded
    shutil.copytree(folder, "r")
    Path("r/model.safetensors").unlink()
    lost = Path("r/folds/fold-2", name)
    lost.write_bytes(lost.read_bytes()[:400])
    if not is_cut:
        lost.unlink()
    assert run(**options, out="r").summary["status"] == "finished"
    for made in ("model.safetensors", "predictions.csv"):
        assert Path("r", made).read_bytes() == (folder / made).read_bytes()
