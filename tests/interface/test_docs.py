"""The docs' examples, run as written."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from findings import findings
from sklearn.datasets import load_digits
from sklearn.neighbors import NearestCentroid
from support import (
    TESTS,
    assert_same_run,
    blocks,
    command,
    patients,
    rows,
    run,
    start,
    summary,
    weights,
)

import fedtail
from fedtail.config.layers import read_options
from fedtail.config.schema import SECTIONS, options_of
from fedtail.methods.registry import RECIPES

DOCS = TESTS.parent / "docs"


@pytest.fixture
def jitter():
    source = blocks(DOCS / "extending.md", "python")[0]
    assert len(source.splitlines()) < 60
    Path("jitter.py").write_text(source)


@pytest.mark.slow
def test_the_how_to_runs_from_the_command_line(jitter):
    process = start(*shlex.split(blocks(DOCS / "extending.md", "sh")[0])[1:], "--workers", "1")
    out, errors = process.communicate()
    assert process.returncode == 0, errors
    assert "jitter:Jitter(strength=0.5)+crepa" in out
    logged = rows(next(Path("runs").glob("*/runs/jitter*/seed-0/clients.csv")))
    assert all(float(row["jitter_loss"]) > 0 for row in logged)


def test_the_how_to_part_changes_training_stacks_and_resumes(jitter):
    options = {
        "method": "jitter:Jitter(strength=2)+odd_parts:Stop",
        "set": {"training.precision": "float64"},
    }
    batched, general = run(**options), run(**options, runtime="general")
    assert batched.summary["runtime"] == "batched"
    torch.testing.assert_close(weights(batched.path), weights(general.path), rtol=0, atol=1e-9)
    plain = run(**options | {"method": "fedavg"})
    assert not torch.allclose(
        weights(plain.path)["head.weight"], weights(batched.path)["head.weight"]
    )
    Path("stop").write_text("3 interrupt")
    with pytest.raises(KeyboardInterrupt):
        run(**options, out="broken")
    assert_same_run(batched.path, run(**options, out="broken").path)


@pytest.mark.parametrize(
    "page", [TESTS.parent / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.slow
def test_the_data_page_s_examples(capsys):
    table = patients().rename(columns={"site": "hospital"})
    table.to_excel("patients.xlsx", index=False)
    table.drop(columns="diagnosis")[:5].to_csv("new_patients.csv", index=False)
    for line in blocks(DOCS / "data.md", "sh")[0].splitlines():
        code, _, errors = command(*shlex.split(line)[1:])
        assert code == 0, errors
    assert [row["patient_id"] for row in rows("predictions.csv")] == table["patient_id"][
        :5
    ].tolist()
    exec(blocks(DOCS / "data.md", "python")[0], {})
    assert float(capsys.readouterr().out.split()[-1]) > 0.9


def test_the_architecture_page_s_learner_is_nearest_centroid_and_opens_without_its_code():
    Path("nearest.py").write_text(blocks(DOCS / "architecture.md", "python")[0])
    assert command(*shlex.split(blocks(DOCS / "architecture.md", "sh")[0])[1:])[0] == 0
    Path("nearest.py").unlink()
    sys.modules.pop("nearest", None)
    images, labels = load_digits(return_X_y=True)
    trained = pd.read_csv("nearest/split.csv").query("side == 'train'")["sample"]
    expected = NearestCentroid().fit(images[trained], labels[trained])
    tested = pd.read_csv("nearest/predictions.csv")
    assert tested["prediction"].tolist() == expected.predict(images[tested["sample"]]).tolist()
    assert len(fedtail.load("nearest").classes) == 10


def test_the_labels_page_s_example():
    findings().to_csv("findings.csv", index=False)
    training, predicting = (
        shlex.split(s)[1:] for s in blocks(DOCS / "labels.md", "sh")[0].splitlines()
    )
    assert command(*training, "--set", "direct.features=16")[0] == command(*predicting)[0] == 0
    assert "dx_common|dx_medium" in {row["prediction"] for row in rows("predictions.csv")}


def test_the_experiments_page_s_examples():
    code, out, _ = command(
        *shlex.split(blocks(DOCS / "experiments.md", "sh")[0])[1:], "--workers", "1"
    )
    assert (code, out.count("chosen")) == (0, 2)
    Path("c.toml").write_text(blocks(DOCS / "experiments.md", "toml")[0])
    assert [entry.label for entry in read_options("c.toml", {}).methods] == ["fedavg", "slow drops"]


def test_the_reference_has_every_option_and_the_methods_page_the_recipe():
    text = (DOCS / "reference.md").read_text(encoding="utf-8")
    options = {f"{section}.{name}" for section, own in SECTIONS.items() for name in options_of(own)}
    assert {option for option in options if f"`{option}`" not in text} == set()
    assert RECIPES["fedtail"] in (DOCS / "methods.md").read_text(encoding="utf-8")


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
def test_the_tutorial():
    page = DOCS / "tutorial.md"
    exec(blocks(page, "python")[0], {})
    Path("study.toml").write_text(blocks(page, "toml")[0] + "workers = 1\ndirect.features = 64\n")
    printed = {}
    for line in "".join(blocks(page, "sh")).splitlines():
        code, printed[line.split()[1]], errors = command(*shlex.split(line)[1:])
        assert code == 0, errors
    assert "With the same class correction" in printed["compare"]
    assert all(name in printed["explain"] for name in ("north", "south", "east", "marker_2"))
    flagged, risks = pd.read_csv("flagged.csv"), pd.read_csv("candidates.csv")
    is_case = pd.read_csv("new_patients.csv")["diagnosis"] == "sarcoidosis"
    assert (flagged["prediction"][is_case] == "sarcoidosis").mean() > 0.7
    assert risks["p_sarcoidosis"].mean() == pytest.approx(0.03, abs=0.015)
    assert 0 < risks["candidates"].str.contains("|", regex=False).mean() < 0.5
    assert Path("final/tables/operating-points.tex").exists()


def test_the_evidence_page_s_example(capsys):
    exec(blocks(DOCS / "evidence.md", "python")[0], {})
    assert float(capsys.readouterr().out) > 0.9


@pytest.mark.slow
def test_the_direct_page_s_example():
    patients().rename(columns={"site": "hospital"}).to_csv("patients.csv", index=False)
    for line in blocks(DOCS / "direct.md", "sh")[0].splitlines():
        smaller = ["--set", "direct.features=64"] if line.startswith("fedtail run") else []
        code, out, errors = command(*shlex.split(line)[1:], *smaller)
        assert code == 0, errors
    assert summary("fitted")["method"] == "direct"
    assert "Change in recall without each site" in out


def test_the_protection_page_s_example_and_schema():
    patients().assign(age=50).to_csv("patients.csv", index=False)
    for line in blocks(DOCS / "protection.md", "sh")[0].splitlines():
        code, _, errors = command(*shlex.split(line)[1:], "--workers", "1")
        assert code == 0, errors
    Path("shown.toml").write_text(blocks(DOCS / "protection.md", "toml")[0], encoding="utf-8")
    result = run(
        data="patients.csv", label="diagnosis", method="direct", epsilon=1, schema="shown.toml"
    )
    assert result.summary["classes"] == ["healthy", "asthma", "rare"]


def test_the_reports_page_s_example(capsys):
    exec(blocks(DOCS / "reports.md", "python")[0], {})
    assert "fedavg   few" in capsys.readouterr().out


@pytest.mark.slow
def test_the_choosing_page_s_example():
    code, out, _ = command(
        *shlex.split(blocks(DOCS / "choosing.md", "sh")[0])[1:], "--workers", "1"
    )
    assert (code, out.count("chosen")) == (0, 3)


def test_the_readme_s_own_data_example():
    table = patients().rename(columns={"site": "hospital"})
    table.to_excel("patients.xlsx", index=False)
    table[:3].to_csv("new_patients.csv", index=False)
    for line in blocks(TESTS.parent / "README.md", "sh")[2].splitlines():
        code, _, errors = command(*shlex.split(line)[1:])
        assert code == 0, errors
    assert len(rows("predictions.csv")) == 3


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
