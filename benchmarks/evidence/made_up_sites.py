"""How often the prediction intervals of `--folds sites` hold the figures of a new site."""

from collections.abc import Iterator
from itertools import product

import numpy as np
from scipy.special import expit, logit
from scipy.stats import norm
from scipy.stats import t as student

from fedtail.data.targets import Target
from fedtail.scoring.across_sites import SITE_MEASURES, pooled_scores, site_scores
from fedtail.scoring.evidence import ScoreEvidence

STUDIES = 200
NEW_SITES = 2000
TWO = Target(["well", "ill"])
#: The model's log-odds are normal, at a prevalence of 10%, with an AUROC of 0.80.
PREVALENCE, SEPARATION = 0.1, 1.2
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(40)


def _sites(rng: np.random.Generator, count: int, tau: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each site's prevalence and its distance between the markers of cases and of others."""
    prevalences = expit(logit(PREVALENCE) + rng.normal(0, tau, count))
    areas = expit(logit(norm.cdf(SEPARATION / 2**0.5)) + rng.normal(0, tau, count))
    return prevalences, 2**0.5 * norm.ppf(areas)


def _risks(markers: np.ndarray) -> np.ndarray:
    return expit(logit(PREVALENCE) + SEPARATION * (markers - SEPARATION / 2))


def _true_figures(prevalences: np.ndarray, distances: np.ndarray) -> dict[str, np.ndarray]:
    of_cases = _risks(NODES + distances[:, None]) @ WEIGHTS / WEIGHTS.sum()
    of_others = _risks(NODES) @ WEIGHTS / WEIGHTS.sum()
    expected = prevalences * of_cases + (1 - prevalences) * of_others
    return {
        "auroc": norm.cdf(distances / 2**0.5),
        "observed_over_expected": prevalences / expected,
        "slope": distances / SEPARATION,
    }


def _scored(rng: np.random.Generator, patients: int, prevalence: float, distance: float) -> dict:
    labels = (rng.random(patients) < prevalence).astype(np.int64)
    risks = _risks(rng.normal(size=patients) + distance * labels)
    stated = np.stack([1 - risks, risks], axis=1)
    evidence = ScoreEvidence.of(TWO, labels, stated.argmax(axis=1), stated, np.ones(2))
    return site_scores(evidence, 1, was_learned=True)


def _usual_interval(pooled: dict, measure: str) -> np.ndarray:
    """Return the interval from Student's t alone, with the error that the mean's interval has."""
    scale, unscale = {"auroc": (logit, expit), "slope": (np.array, np.array)}.get(
        measure, (np.log, np.exp)
    )
    error = np.ptp(scale(pooled["interval"])) / 2 / student.ppf(0.975, pooled["sites"] - 1)
    margin = student.ppf(0.975, pooled["sites"] - 2) * np.sqrt(pooled["tau_squared"] + error**2)
    return unscale(scale(pooled["estimate"]) + np.array([-margin, margin]))


def new_sites() -> Iterator[dict]:
    """Yield the share of new sites within the intervals, for each design and measure."""
    for (sites, cases), tau in product([(4, 30), (16, 30), (16, 5)], [0.1, 0.4]):
        rng = np.random.default_rng(0)
        truth = _true_figures(*_sites(rng, NEW_SITES, tau))
        held = {(measure, kind): [] for measure in SITE_MEASURES for kind in ("given", "usual")}
        for _ in range(STUDIES):
            sizes = (cases / PREVALENCE * np.exp(rng.normal(0, 0.5, sites))).astype(int)
            study = zip(sizes, *_sites(rng, sites, tau), strict=True)
            for measure, pooled in pooled_scores([_scored(rng, *site) for site in study]).items():
                if pooled["prediction_interval"] is None:
                    continue
                usual = _usual_interval(pooled, measure)
                for kind, (low, high) in (
                    ("given", pooled["prediction_interval"]),
                    ("usual", usual),
                ):
                    is_held = (low <= truth[measure]) & (truth[measure] <= high)
                    held[measure, kind].append(is_held.mean())
        shares = {f"{measure} {kind}": np.mean(found) for (measure, kind), found in held.items()}
        yield {"sites": sites, "cases": cases, "tau": tau, **shares}
