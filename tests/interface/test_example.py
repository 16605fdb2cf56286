"""`fedtail example`, and its invented patients."""

import shlex
from pathlib import Path

import pandas as pd
import pytest
from scipy.stats import chi2_contingency
from support import command, rows, summary

from fedtail.data.example import invented_patients, write_example


def test_the_patients_have_a_rare_outcome_gaps_and_unlike_hospitals():
    table = invented_patients(6000)
    assert table.equals(invented_patients(6000))
    assert not table.equals(invented_patients(6000, seed=1))
    assert table["patient_id"].is_unique
    assert (table["outcome"] == "died").mean() == pytest.approx(0.03, abs=0.01)
    assert list(table.columns[table.isna().any()]) == ["creatinine_mg_dl", "lactate_mmol_l"]
    for column in ("admission", "outcome"):
        assert chi2_contingency(pd.crosstab(table["hospital"], table[column])).pvalue < 0.001


def test_the_new_patients_are_other_people_and_a_missing_file_is_written_again():
    write_example(Path("here"))
    new = rows("here/new_patients.csv")
    trained_on = {row["patient_id"] for row in rows("here/patients.csv")}
    assert (len(trained_on), len(new)) == (6000, 1000)
    assert trained_on.isdisjoint(row["patient_id"] for row in new)
    Path("here/new_patients.csv").unlink()
    write_example(Path("here"))
    assert rows("here/new_patients.csv") == new


@pytest.mark.parametrize("name", ["patients.csv", "new_patients.csv"])
def test_a_user_s_file_is_never_replaced(name):
    Path(name).write_text("mine")
    code, _, errors = command("example", "--out", ".")
    assert (code, f"{name} exists" in errors, "--out" in errors) == (2, True, True)
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [(name, "mine")]
    code, _, errors = command("example", "--out", name)
    assert (code, "is a file" in errors) == (2, True)


@pytest.mark.slow
def test_the_example_is_the_run_that_it_prints_and_a_second_call_fits_nothing(reports):
    code, out, errors = command("example", "--out", "my example")
    assert code == 0, errors
    assert "invented" in out
    assert Path("my example/run/report.html").stat().st_size > 0
    assert summary("my example/run")["method"] == "direct"
    printed = [shlex.split(line)[1:] for line in out.splitlines() if line.startswith("  fedtail ")]
    training, predicting, _ = printed
    for arguments in (training, ["example", "--out", "my example"]):
        code, _, errors = command(*arguments)
        assert (code, "had already finished" in errors) == (0, True)
    assert command(*predicting)[0] == 0
    assert len(rows("my example/risks.csv")) == 1000
