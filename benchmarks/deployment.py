"""What a deployment costs beside release 1's, and whether it ends as the simulator does.

python benchmarks/deployment.py covertype.csv --release-1 SOURCE_FOLDER
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import psutil
from safetensors.torch import load_file

from fedtail.deployment.hosting.environment import HOST, QUIET, free_port

FEDTAIL = [sys.executable, "-m", "fedtail"]
ROLES = ["--label", "cover_type", "--client-column", "site"]
#: Method and rounds. Release 1 gets as many as it needs for every kind of exchange.
CASES = [("fedtail", 100), ("crepa+ci", 100), ("direct", None)]
RELEASE_1_CASE = ("fedtail", 3)
SETTLING_SECONDS, IDLE_SECONDS = 40, 120


def rehearsal(table: Path, method: str, rounds: int | None, source: Path | None) -> dict:
    """Return the cost of `deploy local`, with the installed code or that in `source`."""
    environment = os.environ | QUIET
    if source is not None:
        environment["PYTHONPATH"] = str(source.resolve())
    flags = ["--data", str(table.resolve()), *ROLES, "--method", method]
    if rounds is not None:
        flags += ["--rounds", str(rounds)]
    with tempfile.TemporaryDirectory() as work:

        def fedtail(*arguments: str) -> None:
            command = [*FEDTAIL, *arguments, *flags]
            subprocess.run(command, cwd=work, env=environment, capture_output=True, check=True)

        began = time.perf_counter()
        fedtail("deploy", "local", "--out", "deployed")
        seconds = time.perf_counter() - began
        fedtail("run", "--runtime", "general", "--out", "simulated")
        exchanges = pd.read_csv(Path(work, "deployed/exchanges.csv"))
        ours, theirs = (
            load_file(Path(work, name, "model.safetensors")) for name in ("deployed", "simulated")
        )
    return {
        "release_1": source is not None,
        "method": method,
        "rounds": rounds,
        "seconds": round(seconds, 1),
        "exchanges": len(exchanges),
        "median": round(float(exchanges["seconds"].median()), 3),
        "bytes_down": int(exchanges["bytes_down"].sum()),
        "bytes_up": int(exchanges["bytes_up"].sum()),
        "same_weights": all(ours[name].equal(theirs[name]) for name in theirs),
    }


def idle_share() -> float:
    """Return the share of a core that a connected site uses while the server waits for another."""
    with tempfile.TemporaryDirectory() as work, ExitStack() as programs:
        site = "deployment/sites/here"
        for step in (
            ["init", "--site", "here", "--site", "away", "--address", f"{HOST}:{free_port()}"],
            ["key", f"{site}.toml"],
            ["admit", f"{site}.pub"],
        ):
            subprocess.run([*FEDTAIL, "deploy", *step], cwd=work, capture_output=True, check=True)
        for step in (["server"], ["site", f"{site}.toml"]):
            process = programs.enter_context(
                subprocess.Popen([*FEDTAIL, "deploy", *step], cwd=work, stderr=subprocess.DEVNULL)
            )
            programs.callback(process.terminate)
        node = psutil.Process(process.pid)
        log = Path(work, "deployment/run/deployment.log")
        while not (log.exists() and "Connected: here" in log.read_text()):
            time.sleep(1)
        time.sleep(SETTLING_SECONDS)
        return node.cpu_percent(IDLE_SECONDS) / 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("covertype", type=Path)
    parser.add_argument("--release-1", type=Path, required=True, help="release 1's src folder")
    given = parser.parse_args()
    runs = []
    for case, source in [*((case, None) for case in CASES), (RELEASE_1_CASE, given.release_1)]:
        runs.append(rehearsal(given.covertype, *case, source))
        print(runs[-1], flush=True)
    found = {"runs": runs, "idle_share": round(idle_share(), 4)}
    (Path(__file__).parent / "results/deployment.json").write_text(
        json.dumps(found, indent=1) + "\n"
    )


if __name__ == "__main__":
    main()
