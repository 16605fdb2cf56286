import json
import subprocess
import sys

import pytest
from support import blobs, command, flags, rows, summary

from fedtail.methods.registry import BUILT_IN


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fedtail", "compare", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "pandas", "matplotlib", "pydantic"}


def test_run_prints_scores_and_writes_the_whole_folder(reports, rendering, tmp_path):
    code, out, _ = command("run", "--rounds", "2", "--out", "r")
    assert code == 0
    assert f"{100 * summary('r')['final']['few']:.1f}" in out.splitlines()[3]
    assert {path.name for path in (tmp_path / "r").iterdir()} - {".lock"} == {
        "checkpoint", "clients.csv", "config.toml", "metrics.csv", "model.safetensors",
        "model_card.md", "predictions.csv", "report.html", "split.csv", "summary.json",
        "score_histograms.npz", "training_hashes.npy", "test_hashes.npy", "site_offsets.json",
    }  # fmt: skip


@pytest.mark.slow
def test_a_repeated_flag_is_a_grid(reports):
    arguments = "compare --method fedavg --method uniform --rounds 1 --seeds 1 --workers 1 --out c"
    code, out, _ = command(
        *arguments.split(), "--set", "model.widths=4", "--set", "model.widths=8,8"
    )
    assert code == 0
    assert [row["model.widths"] for row in rows("c/results.csv")] == ["4", "8,8"] * 2
    assert "Points above fedavg at the same settings" in out
    exported = "Figures (PDF, PNG): c/figures\nTables (Markdown, LaTeX, CSV): c/tables\n"
    assert command("report", "c")[1] == out + exported


def test_partition_json():
    code, out, _ = command(
        "partition", "--json", "--clients", "3", "--alpha", "iid", "--imbalance", "10"
    )
    described = json.loads(out)
    assert (code, described["type"], described["global_imbalance"]) == (0, 1, 10)
    assert described["counts"]["c0"][0] == 40


def test_names_are_printed_as_they_are():
    options = blobs({"[red]n[/x]": {":smile:": 9, "\x1b[2Jb": 3}})
    _, out, _ = command("partition", *flags(**options))
    assert "[red]n[/x]" in out
    assert ":smile:" in out
    assert "\x1b" not in out


def test_methods_lists_every_part_with_options_and_disclosures():
    _, out, _ = command("methods")
    assert set(BUILT_IN) <= set(out.splitlines())
    assert "beta=0.7" in out
    assert out.count("Discloses") == len(BUILT_IN)
    assert "Departures" in command("methods", "ci")[1]


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ("run --method crepe", "Did you mean 'crepa'"),
        ("run --rounds many", "valid integer"),
        ("run --roundz 3", "--rounds"),
        ("run --set lr", "section.option=value"),
        ("run missing.toml", "no config file"),
        ("compare type-3", "Did you mean 'type3'"),
        ("compare --seeds 0", "seeds"),
        ("report .", "not a run folder"),
        ("methods fedproxx", "Did you mean 'fedprox'"),
    ],
)
def test_a_mistake_exits_with_2_and_one_message(arguments, hint):
    code, out, errors = command(*arguments.split())
    assert (code, out) == (2, "")
    assert hint in errors


def test_a_diverged_run_exits_with_1():
    code, _, errors = command("run", "--lr", "1e20", "--rounds", "3")
    assert code == 1
    assert "lower --lr" in errors
