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

CASES = {
    "100,000 rows, 100 clients": (100_000, "--clients 100"),
    "1,000,000 rows, 100 clients": (1_000_000, "--clients 100"),
    "20,000 rows, 1,000 clients": (20_000, "--clients 1000"),
    "200,000 rows, 10,000 clients": (200_000, "--clients 10000"),
    "20,000 rows, 1,000 clients, crepa+ci": (20_000, "--clients 1000 --method crepa+ci"),
    "200,000 rows, 10,000 clients, crepa+ci": (200_000, "--clients 10000 --method crepa+ci"),
    "11M parameters, 20 clients, crepa+ci": (500, f"--clients 20 --method crepa+ci {LARGE}"),
    "11M parameters, 200 clients, crepa+ci": (500, f"--clients 200 --method crepa+ci {LARGE}"),
}


def table(path: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    labels = rng.choice(5, rows, p=[0.6, 0.2, 0.1, 0.07, 0.03])
    values = rng.normal(size=(rows, 20)) + np.eye(5, 20)[labels]
    pd.DataFrame(values.round(3)).assign(y=labels).to_csv(path, index=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path, help="write the figures to this JSON file")
    parser.add_argument("--only", default="", help="the cases whose names hold this text")
    given = parser.parse_args()
    results = json.loads(given.save.read_text()) if given.save and given.save.exists() else {}
    print(machine())
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        for index, (name, (rows, flags)) in enumerate(CASES.items()):
            if given.only not in name:
                continue
            data, out = Path(scratch, f"{rows}.csv"), Path(scratch, str(index))
            if not data.exists():
                table(data, rows)
            usual = {"--rounds": "4", "--method": "fedavg", "--alpha": "iid", "--workers": "1"}
            words = flags.split()
            chosen = usual | dict(zip(words[::2], words[1::2], strict=True))
            command = [sys.executable, "-m", "fedtail", "run", "--data", str(data), "--label", "y"]
            command += ["--out", str(out), *(word for pair in chosen.items() for word in pair)]
            found = watch(command, None, Path(scratch, "log.txt"))
            found["train"] = json.loads((out / "summary.json").read_text())["seconds"]["train"]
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
