"""fedtail replaces and deletes only what it wrote, and tidies up after itself."""

import errno
import os
from pathlib import Path

import pytest
from formats import write_images
from hypothesis import given, settings
from hypothesis import strategies as st
from messy_tables import ROLES, clinics, labels, read
from sites import DirectLink, consortium, serve
from support import assert_same_run, command, run, weights

import fedtail
from fedtail import FedtailError
from fedtail.data import cache

pytestmark = pytest.mark.usefixtures("patient_clock")

FLAGS = ["--data", "t.csv", "--label", "y", "--client-column", "site", "--method", "fedavg"]
THEIRS = [
    *("figures/confusion.png", "figures/notes.txt", "tables/scores.csv", "tables/classes.tex"),
    *("model.onnx", "out.csv", "split.csv", "report.html", "summary.json", "checkpoint/mine"),
    *(".draft.partial", ".model.safetensors.old.partial", ".scratch/mine", "model_card.md"),
]


@pytest.fixture
def table():
    clinics(90).to_csv("t.csv", index=False)


@settings(max_examples=3)
@given(st.sets(st.sampled_from(THEIRS), min_size=1, max_size=3), st.uuids())
def check_commands_leave_alone(names, folder):
    folder = Path(str(folder))
    # A run starts beside these, so each example gets as far as the later commands.
    always = {"figures/confusion.png", "tables/scores.csv", "model.onnx", ".draft.partial"}
    for name in names | always:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    for arguments in (
        ["run", *FLAGS, "--rounds", 1, "--out", folder],
        ["partition", *FLAGS[:6], "--out", folder],
        ["report", folder],
        ["export", folder],
        ["predict", folder, "t.csv", "--out", folder / "out.csv"],
    ):
        assert command(*arguments)[0] in (0, 2)
    assert {(folder / name).read_text() for name in names | always} == {"mine"}


def test_no_command_changes_a_file_that_fedtail_did_not_write(table):
    check_commands_leave_alone()


@pytest.mark.slow
def test_report_replaces_its_own_files_and_names_one_that_was_edited(table):
    run(data="t.csv", **ROLES, out="r")
    assert "Left" not in command("report", "r")[2]
    Path("r/tables/scores.csv").write_text("edited")
    assert "Left tables/scores.csv alone" in command("report", "r")[2]
    assert Path("r/tables/scores.csv").read_text() == "edited"


@pytest.mark.slow
def test_python_refuses_the_exports_that_the_command_refuses(table):
    model = fedtail.load(run(data="t.csv", **ROLES, out="r"))
    with pytest.raises(FedtailError, match=r"ends in \.onnx"):
        model.export("r/model.safetensors")
    assert weights("r")
    pytest.importorskip("onnxscript")
    model.export("r/model.onnx")
    assert command("export", "r")[0] == 0


@pytest.mark.parametrize("out", ["set", "set/results"])
def test_a_run_is_not_written_into_its_data(out):
    with pytest.raises(FedtailError, match="lies in the data's folder"):
        run(data=write_images("set", {"a": 5, "b": 5}), out=out)


def test_a_deleted_model_is_made_again(table):
    options = {"data": "t.csv", **ROLES, "method": "fedtail"}
    (run(**options, out="r").path / "model.safetensors").unlink()
    assert_same_run(run(**options, out="r").path, run(**options).path)


def test_more_rounds_extend_a_run_unless_its_rate_depends_on_them(table):
    options = {"data": "t.csv", **ROLES, "method": "fedtail", "eval_every": 1}
    run(**options, rounds=3, out="r")
    longer, whole = run(**options, rounds=12, out="r"), run(**options, rounds=12)
    assert longer.summary["resumed_from"] == 3
    assert (longer.path / "model.safetensors").read_bytes() == (
        whole.path / "model.safetensors"
    ).read_bytes()
    assert longer.summary["settled"] == whole.summary["settled"]
    options["set"] = {"training.lr_schedule": "cosine"}
    run(**options, rounds=3, out="c")
    with pytest.raises(FedtailError, match="rounds is 3 there and 12 here"):
        run(**options, rounds=12, out="c")


def test_the_next_command_tidies_up_after_a_kill(table, reports):
    run(data="t.csv", **ROLES, rounds=1, out="r")
    left = Path("r/.report.html.999999999.partial")
    left.write_text("half")
    Path("r/model_card.md").unlink()
    run(data="t.csv", **ROLES, rounds=1, out="r")
    assert (left.exists(), Path("r/model_card.md").exists()) == (False, True)


def test_a_finished_deployment_leaves_no_copy_of_its_own_in_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FEDTAIL_CACHE", str(tmp_path / "cache"))
    link = DirectLink(consortium("fedavg", "--rounds", "1"))
    serve(link)
    after_one = set(Path("cache").rglob("*.npz"))
    serve(link, "again")
    assert set(Path("cache").rglob("*.npz")) == after_one


@pytest.mark.parametrize(
    "arguments",
    [
        ["predict", "r", "t.csv", "--out", "p.csv"],
        ["export", "r"],
        ["partition", *FLAGS[:6], "--out", "s.csv"],
        ["deploy", "init", "--site", "a", "--site", "b", "--no-secure", "--out", "d"],
    ],
)
def test_a_full_disk_gives_one_message(table, arguments, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run(data="t.csv", **ROLES, out="r")
    monkeypatch.setattr("fedtail.serving.predictor.to_onnx", lambda *_: b"graph")
    monkeypatch.setattr(os, "fsync", full)
    code, _, errors = command(*arguments)
    assert (code, "No space left on device" in " ".join(errors.split())) == (2, True)
    assert not list(Path().rglob("*.partial"))


@pytest.mark.parametrize(
    "damage", [lambda raw: raw[:99], lambda raw: raw.replace(b"kind", b"kine")]
)
def test_a_damaged_cache_entry_is_read_again(table, damage, monkeypatch, tmp_path):
    monkeypatch.setenv("FEDTAIL_CACHE", str(tmp_path / "cache"))
    expected = labels(read("t.csv"))
    (entry,) = cache.entry("", ".npz").parent.glob("*.npz")
    entry.write_bytes(damage(entry.read_bytes()))
    assert labels(read("t.csv")) == expected
