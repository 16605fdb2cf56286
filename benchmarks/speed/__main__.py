"""The same FedAvg job in fedtail, a plain PyTorch loop, pfl and Flower.

python benchmarks/speed --cifar10 FOLDER --covertype FILE.csv
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import venv
from pathlib import Path

import torch
from export import export
from measure import machine, matrix_rate, watch
from platformdirs import user_cache_path

from fedtail.deployment.hosting import environment as flower_environment
from fedtail.hardware import cores

HERE = Path(__file__).resolve().parent
PEERS = {"pfl": "pfl[pytorch]==0.6.0", "flower": "flwr[simulation]==1.42.0"}

#: Flower and Ray report usage and probe cloud addresses unless they are told not to.
QUIET = flower_environment.QUIET | {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
}


def peer_python(work: Path, peer: str) -> str:
    """A peer's own environment, with the same torch as this one."""
    python, ready = work / peer / "bin/python", work / peer / "ready"
    if not ready.exists():
        venv.create(work / peer, with_pip=True)
        pin = f"torch=={torch.__version__.partition('+')[0]}"
        for wanted in ([pin], [pin, PEERS[peer]]):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True)
        ready.touch()
    return str(python)


def contenders(work: Path, images: bool) -> dict[str, list[str]]:
    pfl, ours = peer_python(work, "pfl"), [sys.executable, str(HERE / "with_fedtail.py")]
    address = ["--master-addr=127.0.0.1", f"--master-port={flower_environment.free_port()}"]
    torchrun = [pfl, "-m", "torch.distributed.run", f"--nproc-per-node={cores()}", *address]
    return {
        "fedtail": [*ours, "fedavg"],
        **({"fedtail, crepa+ci": [*ours, "crepa+ci"]} if images else {}),
        "plain loop": [sys.executable, str(HERE / "plain_loop.py")],
        "pfl, one process": [pfl, str(HERE / "with_pfl.py")],
        "pfl, a process a core": [*torchrun, str(HERE / "with_pfl.py")],
        "Flower": [peer_python(work, "flower"), str(HERE / "with_flower.py")],
    }


def race(work: Path, name: str, options: dict[str, object], repeats: int) -> dict[str, object]:
    """Run the contenders in turn, `repeats` times over, and keep each one's medians."""
    folder, home = work / name, work / "home"
    for path in (folder, home):
        path.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    operations = export(options, folder)
    runs: dict[str, list[dict[str, float]]] = {}
    for _ in range(repeats):
        for label, command in contenders(work, name == "images").items():
            environment = os.environ | QUIET | {"SPEED_JOB": str(folder), "PYTHONPATH": str(HERE)}
            environment |= {"HOME": str(home)} if label == "Flower" else {}
            (folder / "result.json").unlink(missing_ok=True)
            found = watch(command, environment, folder / "log.txt")
            found |= json.loads((folder / "result.json").read_text())
            print(f"{name}, {label}: {found['rate']:,.0f} samples/s", file=sys.stderr, flush=True)
            runs.setdefault(label, []).append(found)
    medians = {
        label: {key: round(statistics.median(run[key] for run in own), 4) for key in own[0]}
        for label, own in runs.items()
    }
    return {"rounds": options["rounds"], "operations": operations, "contenders": medians}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", default="cifar10", help="a local copy, in place of a download")
    parser.add_argument("--covertype", help="the CSV; without it, only images run")
    parser.add_argument("--only", choices=["images", "small-clients"])
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--work", type=Path, default=user_cache_path("fedtail-speed"))
    parser.add_argument("--save", type=Path, help="write the figures to this JSON file")
    given = parser.parse_args()
    work = given.work.resolve()
    work.mkdir(parents=True, exist_ok=True)

    common = {"rounds": given.rounds, "workers": cores(), "device": "cpu"}
    common |= {"eval_every": given.rounds, "set": {"scoring.window": 1}}
    workloads = {"images": {"preset": "cifar10-cpu", "data": given.cifar10}}
    if given.covertype:
        table = {"data": given.covertype, "label": "cover_type", "model": "mlp"}
        workloads["small-clients"] = table | {"clients": 200, "alpha": 0.5, "batch_size": 32}
    results = {
        name: race(work, name, options | common, given.repeats)
        for name, options in workloads.items()
        if given.only in (None, name)
    }
    peak = matrix_rate()
    print(f"{machine()}; matrix products reach {peak / 1e9:.0f} GFLOP/s")
    for name, result in results.items():
        ours = result["contenders"]["fedtail"]["rate"]
        print(f"\n{name}: fedtail uses {ours * result['operations'] / peak:.0%} of that rate")
        print(f"{'':24} samples/s  fedtail ×  peak MB  accuracy  whole, s")
        for label, own in result["contenders"].items():
            print(
                f"{label:24}{own['rate']:>10,.0f}{ours / own['rate']:>11.2f}{own['peak_mb']:>9,.0f}"
                f"{own['accuracy']:>10.1%}{own['seconds']:>10.1f}"
            )
    if given.save:
        record = {"machine": machine(), "matrix_rate": round(peak), "repeats": given.repeats}
        given.save.write_text(json.dumps(record | results, indent=2) + "\n")


if __name__ == "__main__":
    main()
