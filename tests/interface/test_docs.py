"""The docs' examples, run as written."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from support import TESTS, assert_same_run, blocks, rows, run, start, weights

DOCS = TESTS.parent / "docs"


@pytest.fixture
def jitter():
    source = blocks(DOCS / "extending.md", "python")[0]
    assert len(source.splitlines()) < 60
    Path("jitter.py").write_text(source)


def test_the_how_to_runs_from_the_command_line(jitter):
    process = start(*shlex.split(blocks(DOCS / "extending.md", "sh")[0])[1:])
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
