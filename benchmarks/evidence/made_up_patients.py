"""Studies on simulated patients, for whom the truth is known."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pandas as pd
from quiet_runs import trained
from scipy.special import expit, logit, ndtri
from sklearn.metrics import average_precision_score, roc_auc_score

import fedtail
from fedtail.data.targets import Target
from fedtail.scoring.evidence import MEASURES, ScoreEvidence, ranking_scores
from fedtail.scoring.intervals import wilson
from fedtail.scoring.ranking import auprc, auroc

#: Patients, the class's share, its distance from the rest in deviations, and visits a patient.
INTERVAL_SETTINGS = [
    (500, 0.02, 1.2, 1),
    (1000, 0.02, 2.3, 1),
    (2500, 0.02, 1.2, 1),
    (400, 0.3, 1.5, 1),
    (1000, 0.02, 1.5, 5),
    (300, 0.15, 1.5, 5),
    (300, 0.15, 2.8, 5),
]
INTERVAL_REPEATS = 1000
#: Patients, the class's share, its true AUROC, and the factor by which log-odds are too large.
AREA_SETTINGS = [
    (10_000, 0.4, 0.8, 1),
    (10_000, 0.4, 0.99, 8),
    (200, 0.3, 0.8, 1),
    (20_000, 0.005, 0.8, 1),
    (20_000, 0.005, 0.999, 1),
    (20_000, 0.005, 0.99, 8),
    (2000, 0.01, 0.8, 1),
    (2000, 0.01, 0.6, 1),
]
AREA_REPEATS = 100
#: Patients, visits a patient, and the options that differ.
PROMISE_SETTINGS = {
    "test set": (5000, 1, {}),
    "folds": (1000, 1, {"folds": 5}),
    "repeated patients": (10_000, 3, {"group_column": "patient"}),
}
PROMISE_REPEATS = 200
SHARES = {"common": 0.8, "middle": 0.18, "rare": 0.02}
LEVEL = 0.9


def areas() -> Iterator[dict[str, object]]:
    """Yield how far the histograms' areas are from scikit-learn's, on average and at most."""
    rng = np.random.default_rng(1)
    for setting in AREA_SETTINGS:
        errors = pd.DataFrame(_area_errors(rng, *setting) for _ in range(AREA_REPEATS))
        row = dict(zip(("patients", "share", "true", "overconfidence"), setting, strict=True))
        yield row | dict(errors.mean().add_suffix("_mean")) | dict(errors.max().add_suffix("_most"))


def _area_errors(
    rng: np.random.Generator, patients: int, share: float, true_auroc: float, overconfidence: float
) -> dict[str, float]:
    labels = (np.arange(patients) < share * patients).astype(int)
    gap = 2**0.5 * ndtri(true_auroc)
    log_odds = gap * (gap * labels + rng.normal(size=patients)) - gap**2 / 2 + logit(share)
    risk = expit(overconfidence * log_odds).astype(np.float32)
    stated = np.stack([1 - risk, risk], axis=1)
    evidence = ScoreEvidence.of(Target("ab"), labels, labels, stated, np.ones(2))
    histogram = evidence.scores.of_class(1)
    return {
        "auroc": abs(auroc(histogram).value - roc_auc_score(labels, risk)),
        "auprc": abs(auprc(histogram).value - average_precision_score(labels, risk)),
    }


def intervals() -> Iterator[dict[str, object]]:
    """Yield how often each interval holds the value of a million patients."""
    rng = np.random.default_rng(1)
    for patients, share, gap, visits in INTERVAL_SETTINGS:
        truth = _measured(rng, 1_000_000, share, gap, 1)
        covered: Counter[str] = Counter()
        for _ in range(INTERVAL_REPEATS):
            for name, (_, low, high) in _measured(rng, patients, share, gap, visits).items():
                covered[name] += low <= truth[name][0] <= high
        setting = {
            "patients": patients,
            "share": share,
            "visits": visits,
            "true": truth["auroc"][0],
        }
        yield setting | {name: count / INTERVAL_REPEATS for name, count in covered.items()}


def _measured(
    rng: np.random.Generator, patients: int, share: float, gap: float, visits: int
) -> dict[str, tuple[float, float, float]]:
    """Return each figure with its interval. Visits share their label and 64% of their noise."""
    patient = np.repeat(np.arange(patients), rng.geometric(1 / visits, patients))
    is_ill = rng.random(patients) < share
    is_ill[0] |= not is_ill.any()
    labels = is_ill[patient].astype(int)
    noise = 0.8 * rng.normal(size=patients)[patient] + 0.6 * rng.normal(size=len(patient))
    log_ratio = gap * (gap * labels + noise) - gap**2 / 2
    risk = expit(log_ratio + logit(share))
    answers = (log_ratio > 0).astype(int)
    groups = patient if visits > 1 else None
    stated = np.stack([1 - risk, risk], axis=1)
    evidence = ScoreEvidence.of(Target("ab"), labels, answers, stated, np.ones(2), groups)
    by_group = {"many": [0], "medium": [], "few": [1]}
    scores = ranking_scores(evidence, {"a": {}, "b": {}}, by_group)["per_class"]["b"]
    found = {name: (scores[name], *scores["intervals"][name]) for name in MEASURES}
    hits, cases = answers @ labels, labels.sum()
    effect = scores.get("design_effects", {}).get("recall", 1)
    found["recall"] = (hits / cases, *wilson(hits / effect, cases / effect))
    found["recall if independent"] = (hits / cases, *wilson(hits, cases))
    return found


def promises() -> Iterator[dict[str, object]]:
    """Yield what each of many fitted models achieves on 2,000 new patients of every class."""
    method = "direct(features=32, forest=false)"
    roles = {"label": "diagnosis", "client_column": "site"}
    for setting, (patients, visits, options) in PROMISE_SETTINGS.items():
        for seed in range(PROMISE_REPEATS):
            rng = np.random.default_rng(seed)
            labels = rng.choice(len(SHARES), patients, p=list(SHARES.values()))
            table = _table(rng, labels, visits)
            new = _table(rng, np.repeat(np.arange(len(SHARES)), 2000), 1)
            row: dict[str, object] = {"setting": setting, "seed": seed}
            with trained(data=table, method=method, seed=seed, **roles, **options) as folder:
                sets = fedtail.load(folder, coverage=LEVEL).evaluate(new)["candidates"]
                try:
                    model = fedtail.load(folder, sensitivity={"rare": LEVEL})
                    row["sensitivity"] = model.evaluate(new)["per_class"]["rare"]["recall"]
                except fedtail.FedtailError:  # Too few held-out cases: no promise is made.
                    row["sensitivity"] = None
            yield row | sets["coverage"]


def _table(rng: np.random.Generator, labels: np.ndarray, visits: int) -> pd.DataFrame:
    patient = np.repeat(np.arange(len(labels)), rng.geometric(1 / visits, len(labels)))
    own = 1.5 * np.eye(6)[labels] + 0.8 * rng.normal(size=(len(labels), 6))
    values = own[patient] + 0.6 * rng.normal(size=(len(patient), 6))
    table = pd.DataFrame(values.round(3)).add_prefix("x")
    sites = rng.choice(["north", "south", "east"], len(patient))
    return table.assign(
        diagnosis=np.array(list(SHARES))[labels[patient]], site=sites, patient=patient
    )
