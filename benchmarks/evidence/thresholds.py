"""How often the intervals of an operating point hold the truth, on simulated patients."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import expit, logit, ndtr, ndtri

from fedtail.data.targets import Target
from fedtail.scoring.evidence import ScoreEvidence
from fedtail.scoring.expected_rates import ExpectedRates, at_promise, at_threshold
from fedtail.scoring.promises import HeldOutScores

#: Patients who are cases, other patients, and visits a patient.
SETTINGS = [(25, 600, 1), (30, 600, 1), (120, 1500, 1), (40, 400, 5)]
REPEATS = 1000
#: Cases' scores lie this many deviations above the others', which gives an AUROC of 0.80.
GAP = 1.2
SHARE = 0.9
#: The thresholds on the score that truly have that share, and one that the user gives.
EXACT = {"sensitivity": GAP + ndtri(1 - SHARE), "specificity": ndtri(SHARE)}
GIVEN = GAP / 2


def thresholds() -> Iterator[dict[str, object]]:
    """Yield the coverage of each kind of operating point, from a model file's curves."""
    rng = np.random.default_rng(1)
    for cases, others, visits in SETTINGS:
        prevalence = cases / (cases + others)
        held = [
            row
            for _ in range(REPEATS)
            for row in _held(_held_out(rng, cases, others, visits), prevalence)
        ]
        for aim, own in pd.DataFrame(held).groupby("aim", sort=False):
            setting = {"cases": cases, "others": others, "visits": visits, "aim": aim}
            yield setting | dict(own.drop(columns="aim").astype(float).mean())


def _held_out(rng: np.random.Generator, cases: int, others: int, visits: int) -> HeldOutScores:
    """Return a test set's curves. A patient's visits share their label and 64% of their noise."""
    patient = np.repeat(np.arange(cases + others), rng.geometric(1 / visits, cases + others))
    labels = (patient < cases).astype(int)
    noise = 0.8 * rng.normal(size=cases + others)[patient] + 0.6 * rng.normal(size=len(patient))
    risks = expit(GAP * labels + noise)
    groups = rng.integers(1 << 62, size=cases + others)[patient] if visits > 1 else None
    stated = np.stack([1 - risks, risks], axis=1)
    evidence = ScoreEvidence.of(Target("ab"), labels, labels, stated, np.ones(2), groups)
    return HeldOutScores.of(evidence, "saved model", to_share=True)


def _held(held_out: HeldOutScores, prevalence: float) -> Iterator[dict[str, object]]:
    """Yield whether each interval holds the stated threshold's rate, and the exact threshold's."""
    given = at_threshold(held_out, 1, expit(GIVEN))
    yield {"aim": "threshold"} | _holds(given, GIVEN, prevalence)
    for rate, exact in EXACT.items():
        if not held_out.operating_point(1, SHARE, rate).is_possible:
            continue
        threshold, rates = at_promise(held_out, 1, SHARE, rate)
        at_exact = _holds(rates, exact, prevalence)
        other_rate = "specificity" if rate == "sensitivity" else "sensitivity"
        yield {
            "aim": rate,
            **_holds(rates, logit(threshold.value), prevalence),
            "exact threshold": threshold.low <= expit(exact) <= threshold.high,
            "exact other rate": at_exact[other_rate],
            "exact ppv": at_exact["ppv"],
        }


def _holds(rates: ExpectedRates, score: float, prevalence: float) -> dict[str, bool]:
    """Return whether each interval holds the true rate of a threshold at this score."""
    sensitivity, specificity = ndtr(GAP - score), ndtr(score)
    flagged_cases = prevalence * sensitivity
    ppv = flagged_cases / (flagged_cases + (1 - prevalence) * (1 - specificity))
    stated = {
        "sensitivity": (sensitivity, rates.sensitivity),
        "specificity": (specificity, rates.specificity),
        "ppv": (ppv, rates.ppv(prevalence)),
    }
    return {name: low <= truth <= high for name, (truth, (_, low, high)) in stated.items()}
