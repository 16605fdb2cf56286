import os
import pickle
import subprocess
import sys
from pathlib import Path

import odd_parts
import psutil
import pytest
import torch
from support import (
    QUICK,
    assert_same_run,
    environment,
    federation,
    flags,
    run,
    start,
    wait_for,
    warned,
    weights,
)

import fedtail
from fedtail import FedtailError
from fedtail.simulation import parking, trial
from fedtail.simulation.pool import transport

GPUS = [
    pytest.param(name, marks=pytest.mark.skipif(not present, reason=f"no {name} device"))
    for name, present in (
        ("cuda", torch.cuda.is_available()),
        ("mps", torch.backends.mps.is_available()),
    )
]
FLOAT64 = {"training.precision": "float64"}


def trainers():
    return {int(path.name[4:]) for path in Path().glob("pid-*")}


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {
            "workers": 2,
            "model": "cnn",
            "lr": 0.02,
            "method": "fedgrab+crepa+ci(steps=2)+ccvr",
            "set": {"training.augment": "crop-flip"},
        },
        {
            "workers": 3,
            "clients": 120,
            "method": "gcl+fedper",
            "runtime": "batched",
            "participation": 0.8,
        },
    ],
    ids=["general", "batched"],
)
def test_results_are_identical_for_any_number_of_workers(options):
    options = options | {"method": odd_parts.Trace() + options["method"]}
    alone = run(**options | {"workers": 1})
    assert trainers() == {os.getpid()}
    assert_same_run(alone.path, run(**options).path)
    assert len(trainers()) > 1
    assert not any(map(alive, trainers() - {os.getpid()}))


@pytest.mark.slow
def test_a_killed_worker_is_replaced_and_its_work_redone(recwarn):
    options = {"method": odd_parts.Trace(), "runtime": "general", "clients": 12, "rounds": 8}
    whole = run(**options, workers=1)
    Path("kill-a-worker").write_text(str(os.getpid()))
    assert_same_run(whole.path, run(**options, workers=2).path)
    assert "died. Its work is done again" in warned(recwarn)


@pytest.mark.slow
def test_no_worker_outlives_a_killed_parent():
    options = QUICK | {"method": "odd_parts:Trace", "runtime": "general", "rounds": 100_000}
    parent = start("run", *flags(**options, workers=2, out="long"))
    try:
        workers = wait_for(lambda: trainers() - {parent.pid})
    finally:
        parent.kill()
        parent.communicate()
    assert wait_for(lambda: not any(map(alive, workers)))


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.bfloat16, torch.bool])
@pytest.mark.parametrize("layout", [torch.Tensor.clone, torch.Tensor.t, torch.Tensor.to_sparse])
def test_every_kind_of_tensor_reaches_a_worker_whole(dtype, layout):
    tensor = layout(torch.tensor([[0, 1, 0], [2, 0, 0]]).to(dtype))
    torch.testing.assert_close(pickle.loads(transport.dumps(tensor)), tensor)


@pytest.mark.slow
def test_workers_need_no_main_guard_and_take_a_part_from_the_script():
    Path("script.py").write_text(
        "import os, pathlib, fedtail\n"
        "print('top')\n"
        "class Mine(fedtail.Part):\n"
        "    slot = 'penalty'\n"
        "    strength: float = 1.0\n"
        "    def resample(self, client, order):\n"
        "        pathlib.Path(f'pid-{os.getpid()}').touch()\n"
        "        return order\n"
        "options = dict(rounds=8, workers=2, runtime='general', device='cpu')\n"
        "fedtail.run(method=Mine(strength=2), **options)\n"
    )
    done = subprocess.run(
        [sys.executable, "script.py"], env=environment(), capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "top\n"), done.stderr
    assert len(trainers()) == 2


@pytest.mark.parametrize("runtime", ["general", "batched"])
def test_parked_models_spill_to_disk_with_the_same_result(runtime, monkeypatch):
    options = {"method": "crepa+ci(steps=1)", "runtime": runtime}
    in_memory = run(**options)
    monkeypatch.setattr(parking, "MEMORY_BUDGET", 1000)
    spilled = run(**options)
    assert_same_run(in_memory.path, spilled.path)
    assert not (spilled.path / ".scratch").exists()
    with federation(**options) as running:
        running.run_round()
        assert all(
            parked.file.exists() for parked, _ in running.federation.transport._parked.values()
        )


@pytest.mark.parametrize(
    "method", [odd_parts.Centres() + "fedprox", odd_parts.Twice() + "fedgrab+crepa"]
)
def test_the_rarer_hooks_stack(method):
    options = {
        "method": method,
        "clients": 9,
        "set": FLOAT64 | {"training.augment": "crop", "model.widths": [9, 7]},
    }
    general, batched = (
        weights(run(**options, runtime=name).path) for name in ("general", "batched")
    )
    torch.testing.assert_close(batched, general, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"model": "cnn"}, "BatchNorm"), ({"method": odd_parts.Branching}, "torch.vmap")],
)
def test_what_cannot_be_stacked_falls_back_or_is_refused(options, reason):
    assert run(**options, rounds=1).summary["runtime"] == "general"
    with pytest.raises(FedtailError, match=f"cannot be stacked: .*{reason}"):
        run(**options, runtime="batched")


def test_reports_that_would_not_fit_are_refused(monkeypatch):
    monkeypatch.setattr(trial, "free_memory", lambda: 50_000)
    assert run(rounds=1).summary["status"] == "finished"
    with pytest.raises(FedtailError, match="reports and state under crepa need about"):
        run(method="crepa", out="large")
    assert not Path("large").exists()


@pytest.mark.parametrize("device", ["cpu", *GPUS])
@pytest.mark.parametrize("runtime", ["general", "batched"])
def test_mixed_precision_learns_about_as_well(runtime, device):
    options = {"runtime": runtime, "rounds": 12, "method": "crepa+ci(steps=1)", "device": device}
    full, mixed = run(**options), run(**options, set={"training.precision": "mixed"})
    assert mixed.summary["final"]["balanced"] == pytest.approx(
        full.summary["final"]["balanced"], abs=0.05
    )
    assert weights(mixed.path)["head.weight"].dtype == torch.float32
    assert not weights(mixed.path)["head.weight"].equal(weights(full.path)["head.weight"])


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("model", ["mlp", "cnn"])
@pytest.mark.parametrize("method", ["fedgrab+crepa+ci+creff", "gcl+disa+fedprox+fedper", "ccvr"])
def test_a_gpu_agrees_with_the_cpu(method, model, device):
    options = {
        "method": method,
        "model": model,
        "rounds": 2,
        "lr": 0.01,
        "set": {"training.augment": "crop-flip"},
    }
    there, here = run(**options, device=device), run(**options)
    assert there.summary["device"] == device
    torch.testing.assert_close(weights(there.path), weights(here.path), rtol=0, atol=0.05)


def test_a_missing_device_is_named():
    with pytest.raises(fedtail.FedtailError, match="no device cuda:99"):
        run(device="cuda:99")
