import errno
import json
import os
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from support import (
    QUICK,
    assert_same_run,
    blobs,
    flags,
    rows,
    run,
    snapshot,
    start,
    summary,
    wait_for,
)

import fedtail
from fedtail import FedtailError, checkpoint
from fedtail.runs import rounds

METHOD = "fedgrab+crepa+ci(steps=1)"
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals and limits")


def logged_rounds(folder):
    path = Path(folder, "clients.csv")
    started = Path(folder, "summary.json").exists()
    return path.read_bytes().count(b"\n") // 5 if path.exists() else started - 1


@posix_only
@pytest.mark.slow
def test_sigkill_and_ctrl_c_at_any_moment_lose_nothing():
    options = QUICK | {"method": METHOD, "rounds": 100, "workers": 1}
    stops = [(signal.SIGKILL, 0), (signal.SIGKILL, 15), (signal.SIGINT, 30), (signal.SIGKILL, 50)]
    for stop, after in stops:
        # A shell that runs the tests in the background has turned Ctrl-C off.
        heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        process = start("run", *flags(**options, out="broken"), preexec_fn=heed_ctrl_c)
        try:
            wait_for(lambda after=after: logged_rounds("broken") >= after)
        finally:
            process.send_signal(stop)
            _, errors = process.communicate()
        if stop == signal.SIGINT:
            assert (process.returncode, summary("broken")["status"]) == (130, "interrupted")
            assert "same command resumes" in errors
            assert "Traceback" not in errors
    assert run(**options, out="broken").summary["resumed_from"] > 0
    assert_same_run(run(**options).path, "broken")


@pytest.mark.slow
def test_a_crash_at_every_write_resumes(monkeypatch):
    """Stop just before each sync in turn, as a full disk would, and then run again."""
    monkeypatch.setattr(rounds, "_CHECKPOINT_SHARE", 1.0)
    options = {"method": "fedgrab+crepa+ccvr(epochs=1)", "rounds": 2}
    syncs, sync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: syncs.append(sync(descriptor)))
    run(**options)  # This fills the data cache, which syncs too.
    syncs.clear()
    whole, total = run(**options), len(syncs)
    assert total >= 12
    for allowed in range(total):
        budget = iter(range(allowed))

        def full_disk(descriptor, budget=budget):
            if next(budget, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", full_disk)
            with pytest.raises(FedtailError, match=r"No space left on device.*resumes"):
                run(**options, out=f"full-{allowed}")
        assert_same_run(whole.path, run(**options, out=f"full-{allowed}").path)


@posix_only
@pytest.mark.slow
def test_a_real_write_failure_in_the_middle_of_a_row_resumes():
    import resource

    options = QUICK | {"model": "linear", "clients": 40, "rounds": 150, "workers": 1}
    whole = run(**options)

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    process = start("run", *flags(**options, out="limited"), preexec_fn=limit)
    _, errors = process.communicate()
    assert process.returncode == 1
    assert "Could not write to limited: File too large" in errors
    assert "Traceback" not in errors
    assert run(**options, out="limited").summary["resumed_from"] > 0
    assert_same_run(whole.path, "limited")


def test_a_finished_run_is_left_as_it_is_even_with_other_workers():
    first = run(out="done")
    before = snapshot("done")
    assert run(out="done", workers=2).summary == first.summary
    assert snapshot("done") == before


def test_its_config_file_repeats_a_run_from_anywhere(monkeypatch):
    first = run(
        **blobs({"n": {"a": 30, "b": 9}, "s": {"a": 9}}),
        method="crepa(beta=0.4)+ci",
        validation=0.2,
    )
    folder = first.path.resolve()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert_same_run(folder, fedtail.run(folder / "config.toml", out="again").path)
    changed = fedtail.run(folder / "config.toml", out="changed", method="fedavg")
    assert changed.summary["parts"] == ["fedavg"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.01}, "lr is 0.3 there and 0.01 here"),
        ({"method": "crepa(beta=0.5)"}, "crepa.beta is 0.7 there and 0.5 here"),
        ({"method": "uniform"}, "method is 'crepa' there and 'uniform' here"),
        ({"seed": 1}, "seed is 0 there and 1 here"),
    ],
)
def test_another_configuration_is_refused_and_the_folder_untouched(change, message):
    run(method="crepa", rounds=1, out="taken")
    before = snapshot("taken")
    with pytest.raises(FedtailError, match=message):
        run(**{"method": "crepa", "rounds": 1, "out": "taken"} | change)
    assert snapshot("taken") == before


def test_data_may_move_but_not_change():
    sites = {"n": {"a": 30, "b": 9}}
    first = run(**blobs(sites), out="r")
    assert run(**blobs(sites, "moved.csv"), out="r").summary == first.summary
    with pytest.raises(FedtailError, match="the data is not the same"):
        run(**blobs(sites, spread=2), out="r")


def test_a_folder_in_use_is_refused_and_untouched():
    Path("stop").write_text("3 interrupt")
    with pytest.raises(KeyboardInterrupt):
        run(method="odd_parts:Stop", out="busy")
    before = snapshot("busy")
    with FileLock("busy/.lock"), pytest.raises(FedtailError, match="Another process is using busy"):
        run(method="odd_parts:Stop", out="busy")
    assert snapshot("busy") == before
    assert len(rows(run(method="odd_parts:Stop", out="busy").path / "clients.csv")) == 4 * 5


def test_a_users_own_files_are_never_overwritten():
    Path("mine").mkdir()
    Path("mine/config.toml").write_text("precious")
    with pytest.raises(FedtailError, match=r"config\.toml would be overwritten"):
        run(out="mine")
    with pytest.raises(FedtailError, match="is a file"):
        run(out="mine/config.toml")
    assert [path.read_text() for path in Path("mine").iterdir()] == ["precious"]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("checkpoint/state.safetensors", "junk", "checkpoint .* is damaged"),
        ("clients.csv", "", "missing rows"),
        ("summary.json", "{", "summary.json is damaged"),
        ("summary.json", json.dumps({"format": 99}), "format 99.*Upgrade fedtail"),
    ],
)
def test_a_damaged_folder_is_named(file, content, message):
    Path("stop").write_text("3 interrupt")
    with pytest.raises(KeyboardInterrupt):
        run(method="odd_parts:Stop", out="r")
    Path("r", file).write_text(content)
    with pytest.raises(FedtailError, match=message):
        run(method="odd_parts:Stop", out="r")


def test_state_survives_a_checkpoint_with_its_types():
    state = {"$tensor": {1: (2.5, None)}, "x": [torch.tensor(3), float("inf"), True], "": {}}
    checkpoint.save(Path("c/state"), state)
    assert repr(checkpoint.load(Path("c/state"))) == repr(state)
    with pytest.raises(FedtailError, match="holds a set"):
        checkpoint.save(Path("c/state"), {"x": {1}})
