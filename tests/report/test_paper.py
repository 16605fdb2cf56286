"""The draft of the methods, the checklist, and the authors' own words."""

import re
import shutil
from html import unescape
from pathlib import Path

import pytest
from sites import DirectLink, consortium, serve
from support import PATIENTS, TESTS, command, patients, run, summary

import fedtail
from fedtail.report.formats.latex import latex
from fedtail.report.paper.checklist import checklist_items
from fedtail.report.paper.methods_draft import SECTIONS
from fedtail.report.tables.table import Table

QUICK = {"method": "logistic", "rounds": None, **PATIENTS}


def reported(folder):
    """Return the draft, and the checklist's places and gaps by item. They must all exist."""
    code, _, errors = command("report", folder)
    assert code == 0, errors
    draft, listed, page = (
        Path(folder, name).read_text("utf-8")
        for name in ("methods.md", "checklist.md", "report.html")
    )
    rows = [line[2:-2].split(" | ") for line in listed.splitlines() if line.startswith("| ")]
    by_title = dict(re.findall(r"<h2>(.*?)</h2>(.*?)(?=<h2>|\Z)", unescape(page), re.DOTALL))
    for _, _, where, _ in rows:
        for section, names in re.findall(r"Report, (.*?): (.*?)\.(?= Report|$)", where):
            for title in re.findall(r"table “(.*?)”", names):
                assert f"<h3>{title.replace(chr(92), '')}</h3>" in by_title[section]
            for name in re.findall(r"figure (\S+\.pdf)", names):
                assert Path(folder, "figures", name).is_file()
    return draft.replace("\\", ""), {number: (where, add) for number, _, where, add in rows}


def test_the_checklist_has_every_item_and_points_only_to_the_draft_s_sections():
    letters = {3: "abc", 5: "ab", 6: "abc", 8: "abc", 9: "abc", 12: "abcdefg", 18: "abcdef"}
    letters |= {20: "abc", 23: "ab", 27: "abc"}
    numbers = [f"{item}{sub}" for item in range(1, 28) for sub in letters.get(item, [""])]
    tripod, cluster = checklist_items().values()
    assert [item.number for item in tripod] == numbers
    assert {title for item in (*tripod, *cluster) for title in item.draft} <= SECTIONS.keys()


def test_the_draft_tells_what_the_run_did():
    table = patients(240)
    table.loc[:5, "diagnosis"] = None
    corrected = {"data.rescale": "lung volume=1000"}
    folder = run(data=table, **QUICK, folds=2, subgroup="town", set=corrected).path
    draft, items = reported(folder)
    for sentence in (
        "simulated on one computer that held the rows of 3 sites (north, south, zürich)",
        "Of 240 rows that were read, we left out 6 with no outcome. That left 234",
        "lung volume=1000",
        "This concerned: marker.",
        "The model was a logistic regression",
        "The model card gives the regression's full equation",
        "2-fold cross-validation",
        "Rows with the same “patient_id” were never in both",
        "in subgroups, by town",
        "The intended use is missing",
        f"The run ended on {summary(folder)['ended']}",
    ):
        assert sentence in draft
    assert "Characteristics by site" in items["20b"][0]
    assert "--folds sites" in items["23b"][1]
    assert "--subgroup" not in items["14"][1]

    (folder / "methods.md").write_text("Our own words.", encoding="utf-8")
    assert "Left methods.md alone" in command("report", folder)[2]
    assert (folder / "methods.md").read_text("utf-8") == "Our own words."


def test_the_authors_words_can_come_after_training_and_stay_text(reports):
    options = {"data": patients(), **QUICK, "out": "r"}
    card = run(**options).path / "model_card.md"
    assert "The intended use is missing" in card.read_text("utf-8")
    assert "The outcome's definition is missing" in card.read_text("utf-8")
    model = Path("r/model.safetensors").stat().st_mtime_ns

    text = Path("r/config.toml").read_text("utf-8")
    Path("r/config.toml").write_text(text + '[study]\noutcome = "<b>Ill</b>\\n# [x](y)"\n', "utf-8")
    run(**options, set={"study.intended_use": "For triage."})
    assert Path("r/model.safetensors").stat().st_mtime_ns == model
    assert "For triage." in card.read_text("utf-8")
    _, items = reported("r")
    for file in (card, Path("r/methods.md")):
        assert r"\<b\>Ill\</b\> \# \[x\](y)" in file.read_text("utf-8")
    assert "missing" not in items["3b"][1] + items["8a"][1]

    Path("r/config.toml").write_text(text + '[study]\noutcom = "Ill"\n', "utf-8")
    code, _, errors = command("report", "r")
    assert (code, "Did you mean 'outcome'" in " ".join(errors.split())) == (2, True)


@pytest.mark.slow
def test_the_authors_words_rename_no_run_of_a_comparison():
    options = {"data": patients(), **PATIENTS, "method": "logistic", "seeds": 1, "workers": 1}
    (first,) = fedtail.compare(**options, out="c").runs
    (again,) = fedtail.compare(**options, out="c", set={"study.outcome": "Ill."}).runs
    assert again.path == first.path


def test_a_table_too_wide_for_any_page_is_set_in_parts():
    sites = [f"site{number:02}" for number in range(16)]
    table = Table("wide", "By site", ["Input", *sites], [["age", *["1,234 (56.7%)"] * 16]])
    source = latex(table, "wide")
    assert source.count("Input & ") == source.count("age & ") == 4
    assert re.findall(r"site\d+", source) == sites


@pytest.mark.slow
@pytest.mark.parametrize("forest", [True, False])
def test_the_draft_names_only_the_heads_that_direct_fitted(forest):
    method = f"direct(features=8, forest={forest})"
    draft, _ = reported(run(data=patients(), **PATIENTS, method=method, test_client="south").path)
    assert ("gradient-boosted trees" in draft) == forest
    assert "recalibrated to the observed prevalence" in draft
    assert "of sites that took no part in training: south" in draft


@pytest.mark.slow
def test_a_private_run_claims_no_table_of_patients():
    draft, items = reported(run(data=patients(), **PATIENTS, method="direct", epsilon=1).path)
    assert "all with noise" in draft
    assert "ε = 1" in draft
    assert "tables of patients" not in draft
    assert items["20a"][0] == "–"


@pytest.mark.slow
@pytest.mark.usefixtures("patient_clock")
def test_a_masked_deployment_in_rounds():
    serve(DirectLink(consortium("fedtail", "--secure", "--rounds", "2")))
    draft, items = reported("out")
    assert "each site's rows stayed at that site" in draft
    assert "for 2 rounds" in draft
    assert "“logit-adjust” (tau = 1.15" in draft
    assert "a shrinkage factor of" in draft
    assert "by site" not in items["20b"][0]
    assert "own report" in items["Case mix"][1]


@pytest.mark.slow
def test_an_earlier_release_s_run_says_what_it_did_not_record():
    draft, items = reported(shutil.copytree(TESTS / "release/format-1-runs/frozen", "old"))
    assert "The input was one image." in draft
    assert "no record of the rows that were left out" in draft
    assert "Give the date of the analysis" in draft
    assert "A table of the patients" in items["20b"][1]
