"""A report's sentences say no more, and no less, than its tables."""

from pathlib import Path

import pytest
from support import blobs, compare, run

from fedtail.analysis.standings import standings
from fedtail.analysis.stored_runs import read_comparison
from fedtail.report.tables.other_measures import detail_tables
from fedtail.report.tables.refit_tables import refit_account
from fedtail.report.verdict import comparison_finding
from fedtail.store.refit_file import Change, ClassChanges, Refits

SITES = {"n": {"a": 60, "b": 20}, "s": {"a": 40, "b": 15}}


def test_one_method_leads_nobody_and_two_classes_get_the_rarer_one_s_auprc():
    data = {**blobs(SITES, spread=3), "client_column": None, "ignore": "site", "clients": 2}
    result = compare(**data, method="fedavg", alpha=[0.5, 5], seeds=1)
    blocks = standings(read_comparison(result.path))
    finding = comparison_finding(blocks)
    assert finding.startswith("fedavg has a recall of the rare classes of ")
    assert finding.endswith("over 2 settings.")
    areas = next(table for table in detail_tables(blocks[0]) if table.key == "auc")
    rarer = blocks[0].rows[0].finished[0].final["per_class"]["b"]
    assert areas.rows == [["fedavg", *(f"{100 * rarer[key]:.1f}" for key in ("auroc", "auprc"))]]


@pytest.mark.parametrize(
    ("mean", "error", "sentence"),
    [
        (-0.3, 0.05, "b depends on n: without it, its recall goes from 100.0% to 70.0%."),
        (-0.3, 0.2, "b loses most without n: its recall goes from 100.0% to 70.0%. With so few"),
        (-0.05, 0.01, "No class loses 10 points of recall without any one site."),
    ],
)
def test_the_sentence_on_refits_agrees_with_the_table(mean, error, sentence):
    summary = run(**blobs(SITES)).summary
    summary["final"]["per_class"]["b"]["recall"] = 1.0
    none, loss = Change(mean=0, error=0.1, units=50), Change(mean=mean, error=error, units=50)
    unchanged = ClassChanges(recall=none, log_likelihood=none)
    by_class = {"a": unchanged, "b": ClassChanges(recall=loss, log_likelihood=none)}
    refits = Refits.model_construct(without={"n": by_class})
    assert refit_account(refits, summary)[0].startswith(sentence)


def test_the_card_says_what_the_model_holds_and_no_name_acts_on_a_terminal(reports):
    sites = {site: {"a": 30, "b\x1b[31m": 15} for site in "ns"}
    folder = run(**blobs(sites)).path
    card, page = (Path(folder, n).read_text("utf-8") for n in ("model_card.md", "report.html"))
    assert "It holds no row and no id." in card
    assert "\x1b" not in card + page
