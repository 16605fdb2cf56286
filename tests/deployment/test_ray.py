"""Comparisons on Ray: a private cluster, and two nodes in network namespaces with no way out."""

import os
import secrets
import shutil
import subprocess
from pathlib import Path

import pytest
from programs import Programs
from support import COMMAND, assert_same_run, blobs, compare, flags, rows, start, wait_for

import fedtail
from fedtail.api.previews import partition

pytest.importorskip("ray")

OWN_PART = """
import fedtail

class Flat(fedtail.Part):
    slot = "weights"

    def weigh(self, server):
        return dict.fromkeys(server.weights, 1.0)
"""


def same_comparison(one, other):
    table = rows(Path(one, "results.csv"))
    assert {row["status"] for row in table} == {"finished"}
    assert table == rows(Path(other, "results.csv"))
    for row in table:
        assert_same_run(Path(one, row["path"]), Path(other, row["path"]))


@pytest.mark.slow
def test_a_local_cluster_gives_the_local_results_and_keeps_finished_runs(reports):
    Path("flat.py").write_text(OWN_PART)
    partition(None, {"clients": 3, "out": "split.csv"})
    options = {"method": "flat:Flat", "rounds": 2, "epochs": 1, "split_file": "split.csv"}
    compare(**options, clients=None, seeds=1, out="ray")
    (first,) = Path("ray").glob("runs/*/seed-0/model.safetensors")
    written = first.stat().st_mtime_ns
    process = start("compare", *flags(**options, seeds=2, ray="local", device="cpu", out="ray"))
    _, errors = process.communicate()
    assert process.returncode == 0, errors
    assert first.stat().st_mtime_ns == written
    same_comparison("ray", compare(**options, clients=None, seeds=2).path)


@pytest.mark.slow
def test_direct_gives_the_same_model_on_ray(reports):
    options = {**blobs({"n": {"a": 40, "b": 9}, "s": {"a": 30, "b": 12}}), "seeds": 1}
    options |= {"method": "direct(features=32)", "device": "cpu"}
    process = start("compare", *flags(**options, ray="local", out="ray"))
    _, errors = process.communicate()
    assert process.returncode == 0, errors
    same_comparison("ray", fedtail.compare(**options, out="here").path)


@pytest.fixture
def two_hosts():
    """Each host's command prefix. They see each other, and nothing else."""
    if not (shutil.which("ip") and hasattr(os, "geteuid") and os.geteuid() == 0):
        pytest.skip("network namespaces need root and iproute2")
    names = [f"fedtail-{os.getpid()}-{index}" for index in (1, 2)]
    steps = [f"netns add {name}" for name in names]
    steps.append(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
    for index, name in enumerate(names, start=1):
        steps += [f"-n {name} address add 10.77.0.{index}/24 dev wire"]
        steps += [f"-n {name} link set {device} up" for device in ("lo", "wire")]
    try:
        for step in steps:
            subprocess.run(["ip", *step.split()], check=True)
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


@pytest.mark.slow
def test_two_nodes_give_the_local_scores_although_one_is_killed(two_hosts, reports, monkeypatch):
    Path("home").mkdir()
    Path("home/ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_REPORT_URL", "http://127.0.0.1:9/")
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", raising=False)
    # Each run notes which host it is on, and one on the second host waits there to be killed.
    Path("work").mkdir()
    Path("work/seen.py").write_text(
        OWN_PART.replace(
            "        return dict",
            f"""        import os, pathlib, time
        pathlib.Path({str(Path.cwd())!r}, "on-" + os.environ.get("WHICH", "none")).touch()
        time.sleep(600 * (os.environ.get("WHICH") == "2"))
        return dict""",
        )
    )
    options = flags(method="seen:Flat", rounds=3, clients=3, seeds=4, device="cpu")
    address = "10.77.0.1:6399"
    with Programs() as programs:
        for index, host in enumerate(two_hosts, start=1):
            role = ["--head", "--port=6399", "--include-dashboard=false", "--disable-usage-stats"]
            ports = [
                f"--min-worker-port={10000 + 1000 * index}",
                f"--max-worker-port={10999 + 1000 * index}",
            ]
            own = [f"--node-ip-address=10.77.0.{index}", "--num-cpus=1", *ports]
            ray = ["env", f"WHICH={index}", "ray", "start", "--block", *own]
            programs.start(
                f"node-{index}", *host, *ray, *(role if index == 1 else [f"--address={address}"])
            )
            wait_for(lambda i=index: "Ray runtime started" in programs.log(f"node-{i}").read_text())
        # Only the driver's working folder has the part's module.
        command = [*COMMAND, "compare", *options, "--ray", address, "--out", "../ray"]
        driver = programs.start("driver", *two_hosts[0], "env", "-C", "work", *command)
        wait_for(lambda: Path("on-2").exists() or driver.poll() is not None, 300)
        programs.kill("node-2")
        assert driver.wait(600) == 0, programs.log("driver").read_text()
    assert Path("on-1").exists()
    assert Path("on-2").exists()
    subprocess.run([*COMMAND, "compare", *options, "--out", "../here"], cwd="work", check=True)
    same_comparison("ray", "here")
