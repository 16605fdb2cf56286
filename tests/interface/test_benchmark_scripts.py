"""The scripts under benchmarks/, and the tables that they write into the docs."""

import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from support import TESTS, rows, summary


def test_the_docs_tables_are_those_of_the_committed_results():
    check = [sys.executable, TESTS.parent / "benchmarks/tables.py", "--check"]
    done = subprocess.run(check, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_the_speed_benchmark_writes_out_its_job(monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parent / "benchmarks/speed")
    from export import export

    # A multiply and an add for each weight, forward and again for the weight's gradient.
    assert export({"model": "linear", "device": "cpu"}, Path()) == 4 * 64 * 10
    assert Path("data.npz").exists()


def test_a_grid_s_interval_is_over_the_seeds_that_have_every_setting(monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parent / "benchmarks")
    from pages.reading import interval

    gains = {(0, 0): 0, (1, 0): 2, (0, 1): 1, (1, 1): 3, (0, 2): 2, (1, 2): 4, (0, 3): 90}
    found = interval(pd.Series(gains).rename_axis(["setting", "seed"]))
    # The seeds' means are 1, 2 and 3, and Student's t at two degrees of freedom is 4.303.
    assert (found.mean, found.margin) == pytest.approx((2, 4.303 / 3**0.5), abs=1e-3)


@pytest.mark.slow
def test_a_study_records_its_runs_and_then_skips_them():
    study = [sys.executable, TESTS.parent / "benchmarks/accuracy", "digits", "--seed", "0"]
    header, *lines = (TESTS.parent / "benchmarks/results/digits.csv").read_text().splitlines()
    Path("digits.csv").write_text(
        "\n".join([header, *(x for x in lines if x[:10] != ",fedavg,0,")])
    )
    out = subprocess.check_output([*study, "--results", ".", "--workers", "1"], text=True)
    assert out.split() == ["digits", "fedavg", "0"]
    (row,) = (own for own in rows("digits.csv") if (own["method"], own["seed"]) == ("fedavg", "0"))
    (folder,) = Path("runs/studies/digits").iterdir()
    assert float(row["few"]) == round(summary(folder)["settled"]["few"], 4)
    assert len(rows("digits.csv")) == len(lines)
