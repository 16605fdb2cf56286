"""How time and memory grow with the data, the clients and the model.

python benchmarks/speed/scaling.py
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from measure import machine, watch

#: A perceptron of 11.2 million parameters, with a head as wide as ResNet-18's.
LARGE = "--set model.widths=2048,4096,512,512 --lr 0.01 --rounds 3"

DIRECT = "--method direct --workers auto"

#: Each case's rows, its flags, and its columns and classes if they are not 20 and 5.
CASES = {
    "direct, 10,000 rows, 10 clients": (10_000, f"--clients 10 {DIRECT}"),
    "direct, 100,000 rows": (100_000, f"--clients 10 {DIRECT}"),
    "direct, 1,000,000 rows": (1_000_000, f"--clients 10 {DIRECT}"),
    "direct, 200 columns": (10_000, f"--clients 10 {DIRECT}", 200),
    "direct, 50 classes": (10_000, f"--clients 10 {DIRECT}", 20, 50),
    "direct, 100 clients": (10_000, f"--clients 100 {DIRECT}"),
    "100,000 rows, 100 clients": (100_000, "--clients 100"),
    "1,000,000 rows, 100 clients": (1_000_000, "--clients 100"),
    "20,000 rows, 1,000 clients": (20_000, "--clients 1000"),
    "200,000 rows, 10,000 clients": (200_000, "--clients 10000"),
    "20,000 rows, 1,000 clients, crepa+ci": (20_000, "--clients 1000 --method crepa+ci"),
    "200,000 rows, 10,000 clients, crepa+ci": (200_000, "--clients 10000 --method crepa+ci"),
    "11M parameters, 20 clients, crepa+ci": (500, f"--clients 20 --method crepa+ci {LARGE}"),
    "11M parameters, 200 clients, crepa+ci": (500, f"--clients 200 --method crepa+ci {LARGE}"),
}


def table(path: Path, rows: int, columns: int = 20, classes: int = 5) -> None:
    """Write overlapping Gaussian classes. Each of five class sizes is shared equally often."""
    rng = np.random.default_rng(0)
    shares = np.repeat([0.6, 0.2, 0.1, 0.07, 0.03], classes // 5) / (classes // 5)
    labels = rng.choice(classes, rows, p=shares)
    centres = (
        np.eye(columns)[np.arange(classes) % columns] * (1 + np.arange(classes) // columns)[:, None]
    )
    values = rng.normal(size=(rows, columns)) + centres[labels]
    pd.DataFrame(values.round(3)).assign(y=labels).to_csv(path, index=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path, help="write the figures to this JSON file")
    parser.add_argument("--only", default="", help="the cases whose names hold this text")
    given = parser.parse_args()
    results = json.loads(given.save.read_text()) if given.save and given.save.exists() else {}
    print(machine())
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        for index, (name, (rows, flags, *shape)) in enumerate(CASES.items()):
            if given.only not in name:
                continue
            data, out = (
                Path(scratch, "-".join(map(str, [rows, *shape])) + ".csv"),
                Path(scratch, str(index)),
            )
            if not data.exists():
                table(data, rows, *shape)
            usual = {"--rounds": "4", "--method": "fedavg", "--alpha": "iid", "--workers": "1"}
            words = flags.split()
            chosen = usual | dict(zip(words[::2], words[1::2], strict=True))
            command = [sys.executable, "-m", "fedtail", "run", "--data", str(data), "--label", "y"]
            command += ["--out", str(out), *(word for pair in chosen.items() for word in pair)]
            found = watch(command, None, Path(scratch, "log.txt"))
            summary = json.loads((out / "summary.json").read_text())
            found["train"] = summary["seconds"]["train"]
            found |= {f"{way}_mb": size / 1e6 for way, size in summary["bytes"].items()}
            results[name] = {key: round(value, 2) for key, value in found.items()}
            print(
                f"{name:42}{found['train']:7.2f} s training{found['seconds']:7.1f} s in all"
                f"{found['peak_mb']:7,.0f} MB",
                flush=True,
            )
    if given.save:
        given.save.write_text(json.dumps(results | {"machine": machine()}, indent=2) + "\n")


if __name__ == "__main__":
    main()
