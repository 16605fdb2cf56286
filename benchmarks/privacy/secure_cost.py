"""Covertype's four real sites on this machine, with secure sums and without."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from safetensors.torch import load_file

import fedtail

CASES = [("direct", None), ("fedtail", 3), ("crepa+ci", 3), ("fedtail", 30)]


def secure_cost(tables: Path, _: str | None) -> Iterator[dict[str, Any]]:
    """Yield each method's time and traffic both ways, and how far the two models differ."""
    table = (tables / "covertype.csv").resolve()
    for method, rounds in CASES:
        flags = ["--data", str(table), "--label", "cover_type", "--client-column", "site"]
        flags += ["--method", method, *(["--rounds", str(rounds)] if rounds else [])]
        row = {"method": method, "rounds": rounds}
        with tempfile.TemporaryDirectory() as work:
            folders = [Path(work, "plain"), Path(work, "secure")]
            for folder, extra in zip(folders, ([], ["--secure"]), strict=True):
                command = [sys.executable, "-m", "fedtail", "deploy", "local", *flags, *extra]
                began = time.perf_counter()
                subprocess.run([*command, "--out", folder], capture_output=True, check=True)
                row[f"{folder.name}_seconds"] = time.perf_counter() - began
                row[f"{folder.name}_bytes_up"] = pd.read_csv(
                    folder / "exchanges.csv"
                ).bytes_up.sum()
            plain, secure = (fedtail.load(folder).predict(table) for folder in folders)
            row["same_predictions"] = (plain == secure).mean()
            if rounds:
                plain, secure = (load_file(folder / "model.safetensors") for folder in folders)
                gaps = [float((plain[name] - secure[name]).abs().max()) for name in plain]
                row["largest_gap"] = f"{max(gaps):.1g}"
        yield row
