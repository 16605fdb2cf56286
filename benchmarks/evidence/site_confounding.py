"""How often a run warns that its score comes from telling sites apart, and what real tables say."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
from quiet_runs import trained
from scipy.special import expit, logit, ndtri

from fedtail.data.targets import Target
from fedtail.scoring.histograms import ScoreHistograms, score_bins
from fedtail.scoring.ranking import auroc, with_bounds
from fedtail.scoring.within_sites import SitePairs, WithinSites, within_sites
from fedtail.store.summary import read_summary

TARGET = Target(["ill", "well"])
PREVALENCES = np.array([0.5, 0.05, 0.05])
SEEDS = 400
#: Whether the model can tell the sites apart, and its true AUROC within them.
MODELS = [(True, 0.5), (True, 0.65), (True, 0.75), (True, 0.85), (False, 0.65), (False, 0.85)]
#: Each table's file, and its options besides the column of sites.
TABLES = {
    "heart-disease.csv": {"label": "severity"},
    "covertype.csv": {"label": "cover_type"},
    "stroke.csv.gz": {"label": "label", "ignore": "hospital"},
    "gusto.csv.gz": {"label": "label"},
    "thyroid0387.csv": {"label": "label"},
    "eicu-demo-discharge.csv": {"label": "label"},
    "wine-quality.csv": {"label": "label"},
}


def _judged(seed: int, rows: int, knows_site: bool, area: float) -> tuple[float, WithinSites]:
    """Return the overall AUROC of one simulated test set, and what is said of it within sites."""
    rng = np.random.default_rng(seed)
    sites = rng.integers(0, len(PREVALENCES), rows)
    is_ill = rng.random(rows) < PREVALENCES[sites]
    shift = np.sqrt(2) * ndtri(area)
    prior = logit(PREVALENCES[sites] if knows_site else PREVALENCES.mean())
    # With no skill, a model still follows its inputs' noise a little.
    risk = expit(prior + max(shift, 0.05) * rng.normal(shift * (is_ill - 0.5)))
    labels, risks = 1 - is_ill, np.stack([risk, 1 - risk], axis=1)
    histogram = ScoreHistograms.of(TARGET, labels, risks, score_bins(2)).of_class(0)
    overall, interval = with_bounds(auroc, histogram, None)
    scores = {"ill": {"auroc": overall, "intervals": {"auroc": interval}}, "well": {}}
    by_site = (sites == site for site in range(len(PREVALENCES)))
    sums = sum(SitePairs().sums(TARGET, labels[own], risks[own], None) for own in by_site)
    return overall, within_sites(sums, scores, False, False)["ill"]


def confounding() -> list[dict[str, Any]]:
    """Return how often each kind of model gets the headline's sentence, and the warning."""
    rows = []
    for (knows_site, area), size in itertools.product(MODELS, (200, 600, 3000)):
        judged = [_judged(seed, size, knows_site, area) for seed in range(SEEDS)]
        verdicts = np.array([within["explained_by_sites"] for _, within in judged])
        low, high = np.array([within["interval"] for _, within in judged]).T
        rows.append(
            {
                "knows_site": knows_site,
                "true": area,
                "rows": size,
                "overall": np.mean([overall for overall, _ in judged]),
                "headline": np.mean(verdicts != "none"),
                "warned": np.mean(verdicts == "most"),
                "covered": np.mean((low < area) & (area < high)),
            }
        )
    return rows


def within(tables: Path) -> list[dict[str, Any]]:
    """Return each class's two AUROCs in a default run on each table that has real sites."""
    rows = []
    for file, options in TABLES.items():
        with trained(data=str(tables / file), client_column="site", **options) as folder:
            summary = read_summary(folder)
        for name, found in summary["within_sites"].items():
            scores = summary["final"]["per_class"][name]
            rows.append(
                {
                    "table": file.partition(".")[0],
                    "class": name,
                    "cases": scores["support"],
                    "overall": scores["auroc"],
                    "within": found["auroc"],
                    "explained": found["explained_by_sites"],
                }
            )
    return rows
