"""Recalibrating a model's risks on its held-out samples.

The correction is Platt's, class by class: the log-odds z become slope·z + intercept. A prior holds
it near no change, so that a few cases cannot move it far.

A class with fewer than five held-out cases gets no correction. Personalised models cannot be
corrected, because their held-out scores are pooled.
"""

from typing import Self

import numpy as np
from pydantic import BaseModel
from torch import Tensor

from fedtail.data.dataset import Array
from fedtail.data.targets import Target
from fedtail.scoring.histograms import ClassHistogram, ScoreHistograms

#: A class with fewer held-out cases is left as it is.
LEAST_CASES = 5
#: Log-odds are cut off here, where float32 still resolves them.
_LOWEST, _HIGHEST = -30.0, 12.0
#: The prior's deviations: of the slope, and of the change in log-odds at the class's own share.
_DEVIATIONS = np.array([0.5, 1.0])
_LEAST_SLOPE = 0.05


class Calibration(BaseModel, frozen=True):
    """A correction of probabilities that have been retargeted to `mix`."""

    #: The class mix at which the held-out samples were judged.
    mix: tuple[float, ...]
    slopes: tuple[float, ...]
    intercepts: tuple[float, ...]

    @classmethod
    def fit(cls, risks: ScoreHistograms, mix: Array) -> Self:
        """Return the correction that is most probable, given the histograms of risks at `mix`."""
        histograms = [risks.of_class(label) for label in range(risks.classes)]
        slopes, intercepts = zip(*map(fit_line, histograms), strict=True)
        return cls(mix=mix.tolist(), slopes=slopes, intercepts=intercepts)

    def corrected_logits(self, logits: Tensor, target: Target, sought: int | None = None) -> Tensor:
        """Return the logits of the corrected risks.

        With one class a sample, the classes' corrected risks are then scaled to add up to 1. A
        `sought` class is left out of that scaling, so that its threshold stays one value.
        """
        log_odds = logits
        if not target.multi_label:
            log_shares = logits.log_softmax(dim=-1)
            log_odds = log_shares - (1 - log_shares.exp()).clamp(min=1e-7).log()
        corrected = log_odds.clamp(_LOWEST, _HIGHEST) * logits.new_tensor(self.slopes)
        corrected = corrected + logits.new_tensor(self.intercepts)
        if target.multi_label:
            return corrected
        # This is ln sigmoid, in a form that keeps small risks in an ONNX runtime too.
        log_risks = corrected.clamp(max=0) - (1 + (-corrected.abs()).exp()).log()
        if sought is None:
            return log_risks
        is_sought = logits.new_tensor([label == sought for label in range(len(target))])
        others = (log_risks.exp() * (1 - is_sought)).sum(dim=-1, keepdim=True).log()
        return is_sought * (others + corrected) + (1 - is_sought) * log_risks


def fit_line(histogram: ClassHistogram) -> tuple[float, float]:
    """Return one class's slope and intercept."""
    from scipy.optimize import minimize
    from scipy.special import expit

    others, cases = histogram.counts
    if min(others.sum(), cases.sum()) < LEAST_CASES:
        return 1.0, 0.0
    stated = histogram.log_odds.clip(_LOWEST, _HIGHEST)
    centre = np.log(cases.sum() / others.sum())
    terms = np.stack([stated - centre, np.ones_like(stated)])

    def loss(change: Array) -> tuple[float, Array]:
        log_odds = stated + change @ terms
        misfit = cases @ np.logaddexp(0, -log_odds) + others @ np.logaddexp(0, log_odds)
        gradient = terms @ ((cases + others) * expit(log_odds) - cases)
        pull = change / _DEVIATIONS**2
        return (misfit + change @ pull / 2) / cases.sum(), (gradient + pull) / cases.sum()

    bounds = [(_LEAST_SLOPE - 1, None), (None, None)]
    tilt, shift = minimize(loss, np.zeros(2), jac=True, bounds=bounds, tol=1e-10).x
    return float(1 + tilt), float(shift - tilt * centre)


def reliability(histograms: list[ClassHistogram], edges: Array) -> Array:
    """Return three sums for each range of risk: of 1, of the stated risk, and of the cases."""
    sums = np.zeros((3, len(edges) + 1))
    for histogram in histograms:
        samples = histogram.others + histogram.cases
        ranges = np.searchsorted(edges, histogram.middles)
        for row, terms in enumerate((samples, samples * histogram.middles, histogram.cases)):
            sums[row] += np.bincount(ranges, terms, minlength=len(edges) + 1)
    return sums
