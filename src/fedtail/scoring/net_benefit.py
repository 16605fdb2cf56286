"""Net benefit, which the decision curve shows.

Treating from a risk of t on implies that a false positive is t/(1 − t) times as bad as a missed
case. Among n samples, the net benefit is therefore TP/n − (FP/n)·t/(1 − t) (Vickers and Elkin,
2006). The table `net-benefit` gives it with intervals, at round thresholds near the prevalence.
"""

import math

import numpy as np

from fedtail.data.dataset import Array
from fedtail.scoring.bundles import design_effect, over_all_bundles
from fedtail.scoring.class_risks import CASES, ClassRisks
from fedtail.scoring.intervals import Measurement


def net_benefit(risks: ClassRisks, thresholds: Array) -> Array:
    """Return the net benefit of treating those whose risk reaches each threshold."""
    false_positives, true_positives = risks.reaching(thresholds)
    benefit: Array = (true_positives - false_positives * _odds(thresholds)) / risks.sizes.sum()
    return benefit


def net_benefit_of_treating_all(risks: ClassRisks, thresholds: Array) -> Array:
    """Return the net benefit at each threshold of treating everyone, whatever their risk."""
    return risks.prevalence - (1 - risks.prevalence) * _odds(thresholds)


def net_benefit_at(risks: ClassRisks, threshold: float) -> Measurement:
    """Return the net benefit at one threshold, with an error that allows for repeated patients."""
    thresholds, samples = np.array([threshold]), risks.sizes.sum()
    value = float(net_benefit(risks, thresholds)[0])
    # Net benefit is the mean over samples of these, for a treated non-case and a treated case.
    gains = np.append(-_odds(thresholds), 1.0)
    variance = float(risks.reaching(thresholds)[:, 0] @ gains**2 / samples - value**2) / samples
    if risks.bundled is not None:
        coarse, by_bundle = over_all_bundles(risks.bundled)
        by_bin = np.outer(gains, coarse.middles >= threshold)
        influence = by_bin - np.average(by_bin, weights=coarse.counts)
        variance *= design_effect(by_bundle, influence, by_bundle[:, CASES].sum(axis=1))
    return Measurement(value, math.sqrt(max(variance, 0.0)))


def _odds(thresholds: Array) -> Array:
    odds: Array = thresholds / (1 - thresholds)
    return odds
