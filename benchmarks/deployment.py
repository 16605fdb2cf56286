"""What a deployment costs in time and traffic, and whether it answers as a plain simulation does.

python benchmarks/deployment.py TABLES_FOLDER
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import psutil

import fedtail
from fedtail.deployment.hosting.environment import HOST, free_port

FEDTAIL = [sys.executable, "-m", "fedtail"]
#: Each table's file and label.
TABLES = {
    "Heart Disease": ("heart-disease.csv", "severity"),
    "Covertype": ("covertype.csv", "cover_type"),
    "gusto": ("gusto.csv.gz", "label"),
    "stroke": ("stroke.csv.gz", "label"),
}
#: The table, the method, its rounds, and whether there are masks.
CASES = [
    *((table, "direct", None, True) for table in TABLES),
    ("Covertype", "direct", None, False),
    ("Covertype", "fedtail", 100, True),
]
SETTLING_SECONDS, IDLE_SECONDS = 10, 60


def rehearsal(tables: Path, table: str, method: str, rounds: int | None, masks: bool) -> dict:
    """Return the cost of `deploy local`, and the share of rows that it answers as `run` does."""
    file, label = TABLES[table]
    path = (tables / file).resolve()
    flags = ["--data", str(path), "--label", label, "--client-column", "site", "--method", method]
    if rounds is not None:
        flags += ["--rounds", str(rounds), "--runtime", "general"]
    if table == "stroke":
        flags += ["--ignore", "hospital"]
    with tempfile.TemporaryDirectory() as work:
        deployed, simulated = Path(work, "deployed"), Path(work, "simulated")
        local = ["deploy", "local", "--secure" if masks else "--no-secure", "--out", deployed]
        began = time.perf_counter()
        subprocess.run([*FEDTAIL, *local, *flags], capture_output=True, check=True)
        seconds = time.perf_counter() - began
        run = ["run", "--out", simulated]
        subprocess.run([*FEDTAIL, *run, *flags], capture_output=True, check=True)
        ours, theirs = (fedtail.load(folder).predict(path) for folder in (deployed, simulated))
        exchanges = pd.read_csv(deployed / "exchanges.csv")
    return {
        "table": table,
        "sites": int(exchanges["asked"].max()),
        "method": method,
        "rounds": rounds,
        "masks": masks,
        "seconds": round(seconds, 1),
        "exchanges": len(exchanges),
        "bytes_down": int(exchanges["bytes_down"].sum()),
        "bytes_up": int(exchanges["bytes_up"].sum()),
        "same_answers": round(float((ours == theirs).mean()), 5),
    }


def idle_share() -> float:
    """Return the share of a core that a connected site uses while the server waits for another."""
    with tempfile.TemporaryDirectory() as work, ExitStack() as programs:
        site, address = "deployment/sites/here", f"{HOST}:{free_port()}"
        for step in (
            ["init", "--site", "here", "--site", "away", "--no-secure", "--address", address],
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
    parser.add_argument("tables", type=Path, help="the pooling study's tables")
    tables = parser.parse_args().tables
    runs = []
    for case in CASES:
        runs.append(rehearsal(tables, *case))
        print(runs[-1], flush=True)
    found = {"runs": runs, "idle_share": round(idle_share(), 4)}
    (Path(__file__).parent / "results/deployment.json").write_text(
        json.dumps(found, indent=1) + "\n"
    )


if __name__ == "__main__":
    main()
