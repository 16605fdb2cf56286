"""The AUROC within sites, and the warning that a score comes from telling sites apart."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from support import run

from fedtail.analysis.run_facts import FinishedRun
from fedtail.data.targets import UNKNOWN, target_of
from fedtail.report.model_card import model_card
from fedtail.scoring.histograms import ScoreHistograms
from fedtail.scoring.ranking import auroc, with_bounds
from fedtail.scoring.within_sites import SitePairs, warnings_of_sites, within_sites

TWO = target_of(["ill", "well"], False)
SMALL = "direct(features=16)"


def by_sklearn(is_case, risks, sites):
    """The mean of the sites' AUROCs, each weighted by its pairs."""
    rows = pd.DataFrame({"is_case": is_case, "risk": risks, "site": sites})
    parts = [part for _, part in rows.groupby("site") if part.is_case.nunique() == 2]
    pairs = [part.is_case.sum() * (~part.is_case).sum() for part in parts]
    return np.average([roc_auc_score(part.is_case, part.risk) for part in parts], weights=pairs)


def total(target, labels, risks, sites, groups=None, request=None):
    def of(rows):
        own_groups = None if groups is None else groups[rows]
        return (request or SitePairs()).sums(target, labels[rows], risks[rows], own_groups)

    return sum(of(sites == site) for site in np.unique(sites))


def judged(labels, risk, sites, groups=None):
    """The AUROC within sites of the class `ill`, and the warnings."""
    risks = np.stack([risk, 1 - risk], axis=1)
    area, interval = with_bounds(
        auroc, ScoreHistograms.of(TWO, labels, risks, 3500).of_class(0), None
    )
    scores = {"ill": {"auroc": area, "intervals": {"auroc": interval}, "support": 1}, "well": {}}
    found = within_sites(total(TWO, labels, risks, sites, groups), scores, False, False)
    return found["ill"], warnings_of_sites(found, scores, False)


def unlike_sites(seed, skill, sees_site, rows=600):
    """Labels, true risks and sites, where one site has ten times the others' prevalence."""
    rng = np.random.default_rng(seed)
    sites = rng.integers(0, 3, rows)
    prevalence = np.array([0.5, 0.05, 0.05])[sites]
    is_ill = rng.random(rows) < prevalence
    marker = rng.normal(skill * is_ill)
    prior = np.log(prevalence / (1 - prevalence)) if sees_site else -1.4
    log_odds = prior + max(skill, 0.05) * (marker - skill / 2)
    return 1 - is_ill, 1 / (1 + np.exp(-log_odds)), sites


@pytest.mark.parametrize("multi_label", [False, True])
def test_it_is_scikit_learns_by_site_with_ties_and_unknown_labels(multi_label):
    rng = np.random.default_rng(0)
    target, sites = target_of(list("abc"), multi_label), rng.integers(0, 4, 300)
    labels = rng.choice([1, 0, UNKNOWN], (300, 3)) if multi_label else rng.integers(0, 3, 300)
    labels[sites == 0] = 0
    risks = (rng.random((300, 3)) + 0.3 * target.membership(labels)).round(1)
    pairs, concordant, *_ = total(target, labels, risks, sites)
    for label in range(3):
        known = target.is_known(labels)[:, label]
        is_case = target.membership(labels)[known, label]
        expected = by_sklearn(is_case, risks[known, label], sites[known])
        assert concordant[label] / pairs[label] == pytest.approx(expected)


def test_only_a_score_that_comes_from_the_sites_draws_the_warning():
    def warned(skill, sees_site):
        return sum(bool(judged(*unlike_sites(seed, skill, sees_site))[1]) for seed in range(30))

    assert warned(skill=0, sees_site=True) == 30
    assert warned(skill=1.5, sees_site=True) == 0
    assert warned(skill=0.5, sees_site=False) == 0
    assert judged(*unlike_sites(0, 1.2, True, rows=6000))[0]["explained_by_sites"] == "some"


def test_the_interval_holds_the_truth_with_one_case_a_site_and_with_repeated_patients():
    held = np.zeros(2)
    for seed in range(100):
        risk, sites = np.random.default_rng(seed).random(200), np.arange(200) // 10
        labels = (np.arange(200) % 10 > 0) * 1
        for kind, rows in enumerate([np.arange(200), np.arange(200).repeat(4)]):
            low, high = judged(labels[rows], risk[rows], sites[rows], rows)[0]["interval"]
            held[kind] += low < 0.5 < high
    assert held[0] == held[1]
    assert 91 <= held[0] <= 99


def test_cases_and_non_cases_from_different_sites_cannot_be_judged():
    labels = np.arange(100) // 60
    found, (warning,) = judged(labels, np.linspace(0.9, 0.1, 100), sites=labels)
    assert found == {"auroc": None, "interval": None, "explained_by_sites": "unknown"}
    assert "No site has both cases and non-cases" in warning


@pytest.mark.parametrize("cases", [3, 40])
def test_a_masked_total_does_not_show_which_site_has_a_class(cases):
    sites, rng = np.repeat([0, 1, 2], [100, 150, 300]), np.random.default_rng(0)
    risks = rng.random((550, 2))
    stated_pairs = []
    for first in (0, 100, 250):
        labels = np.ones(550, int)
        labels[first : first + cases] = 0
        masked = SitePairs(tuple(TWO.tally(labels)), sites=3)
        pairs, concordant, *_ = total(TWO, labels, risks, sites, request=masked)
        expected = by_sklearn(labels == 0, risks[:, 0], sites)
        assert concordant[0] / pairs[0] == pytest.approx(expected, abs=0.005)
        stated_pairs.append(pairs.tolist())
    assert stated_pairs[0] == stated_pairs[1] == stated_pairs[2]


def confounded(rows=900):
    rng = np.random.default_rng(3)
    sites = rng.choice(list("ABC"), rows)
    is_ill = rng.random(rows) < np.where(sites == "A", 0.6, 0.06)
    table = pd.DataFrame({"site": sites, "noise": rng.normal(size=rows).round(3)})
    table = table.assign(y=np.where(is_ill, "ill", "ok"), scanner=np.where(sites == "A", "x", "z"))
    return {"data": table, "label": "y", "client_column": "site", "method": SMALL}


@pytest.mark.parametrize(
    "options", [{}, {"secure": True}, pytest.param({"folds": 2}, marks=pytest.mark.slow)], ids=str
)
def test_a_run_says_that_it_only_tells_sites_apart(options):
    result = run(**confounded(), **options)
    rows = pd.read_csv(result.path / "predictions.csv")
    sites = rows["client"] + rows["fold"].astype(str) if "fold" in rows else rows["client"]
    expected = by_sklearn(rows["label"] == "ill", rows["p_ill"], sites)
    assert result.summary["within_sites"]["ill"]["auroc"] == pytest.approx(expected, abs=1e-3)
    both = f"overall, but {expected:.2f} within sites"
    (warning,) = result.summary["warnings"]
    assert warning.startswith("The score comes mostly from telling sites apart")
    for text in (warning, repr(result), model_card(FinishedRun(result.path, result.summary))):
        assert both in " ".join(text.split())


@pytest.mark.parametrize("options", [{"client_column": None, "clients": 3}, {"epsilon": 1}])
def test_simulated_clients_and_private_runs_send_no_pairs(options):
    found = run(**confounded(200) | options).summary
    assert "within_sites" not in found
    assert "pairs within sites" not in found["sent"]
