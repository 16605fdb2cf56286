"""Each class's figures at each held-out site, and those figures pooled over the sites.

`summary["sites"][SITE][CLASS]` has `auroc`, `observed_over_expected`, `slope` and `intercept`. A
site with fewer than five rows gets no figures, and neither does a class that only the held-out site
has.

`summary["across_sites"][CLASS][MEASURE]` has the pooled `estimate`, its `interval` and
`tau_squared`, and with three or more sites a `prediction_interval` for a new site's true value.

The AUROC is pooled on the logit scale, and the slope on its own scale, both over the sites with at
least five cases. O/E is pooled on the log scale. If some site has fewer than ten cases, O/E is
pooled by a Poisson model instead, which also keeps the sites without cases.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np
from typing_extensions import TypedDict

from fedtail.data.dataset import Array
from fedtail.data.limits import FEWEST_PATIENTS
from fedtail.scoring.calibration.line import (
    ObservedOverExpected,
    intercept_and_slope,
    observed_over_expected,
)
from fedtail.scoring.evidence import ScoreEvidence
from fedtail.scoring.histograms import ClassHistogram
from fedtail.scoring.intervals import Measurement
from fedtail.scoring.meta_analysis import Pooled, pooled, pooled_log_ratio
from fedtail.scoring.ranking import auroc, with_bounds

SiteMeasure = Literal["auroc", "observed_over_expected", "slope"]
SITE_MEASURES: tuple[SiteMeasure, ...] = ("auroc", "observed_over_expected", "slope")
#: With fewer cases, or fewer other samples, a site's AUROC and slope are too skewed to be pooled.
FEWEST_TO_POOL = 5


class SiteScores(TypedDict):
    """One class at one site, scored by a model that was fitted without that site."""

    samples: int
    cases: int
    #: The sum of the risks. None, like all below, for a site of under five samples, and for a
    #: class that the model had no case of.
    expected: float | None
    auroc: float | None
    observed_over_expected: float | None
    slope: float | None
    intercept: float | None
    #: The 95% interval of each figure that is known.
    intervals: dict[str, list[float]]
    #: What is pooled of `auroc` and `slope`: logit AUROC and the slope, each with its error.
    to_pool: dict[str, list[float]]
    #: The variance of `cases`, as a multiple of a Poisson count's.
    dispersion: float | None


class PooledScores(TypedDict):
    """One figure of one class, over the sites that have it."""

    sites: int
    estimate: float
    interval: list[float]
    #: The variance between sites of logit AUROC, of ln O/E, or of the slope.
    tau_squared: float
    #: Where a new site's figure lies with 95% probability. None below three sites.
    prediction_interval: list[float] | None


def site_scores(evidence: ScoreEvidence, label: int, was_learned: bool) -> SiteScores:
    """Return one class's figures, given one site's evidence."""
    histogram = evidence.scores.of_class(label)
    bundled = None if evidence.bundled is None else evidence.bundled.scores[:, label]
    scores: SiteScores = {
        "samples": int(histogram.counts.sum()),
        "cases": int(histogram.cases.sum()),
        "expected": None,
        "auroc": None,
        "observed_over_expected": None,
        "slope": None,
        "intercept": None,
        "intervals": {},
        "to_pool": {},
        "dispersion": None,
    }
    if not was_learned or scores["samples"] < FEWEST_PATIENTS:
        return scores
    ratio = observed_over_expected(histogram, bundled)
    scores["expected"], scores["dispersion"] = ratio.expected, ratio.dispersion
    scores["observed_over_expected"] = ratio.value
    scores["intervals"]["observed_over_expected"] = list(ratio.interval)
    if histogram.has_both:
        _add_auroc_and_line(scores, histogram, bundled)
    return scores


def _add_auroc_and_line(
    scores: SiteScores, histogram: ClassHistogram, bundled: Array | None
) -> None:
    """Add the figures that need both cases and other samples."""
    area, interval = with_bounds(auroc, histogram, bundled)
    scores["auroc"], scores["intervals"]["auroc"] = area, interval
    line = intercept_and_slope(histogram, bundled)
    for name, measured in line.items():
        scores[name], scores["intervals"][name] = measured.value, list(measured.interval)
    rarer = int(histogram.counts.sum(axis=1).min())
    if rarer >= FEWEST_TO_POOL:
        scores["to_pool"]["auroc"] = list(_logit_auroc(area, interval, rarer))
        if "slope" in line:
            scores["to_pool"]["slope"] = list(line["slope"])


def _logit_auroc(area: float, interval: Sequence[float], cases: int) -> Measurement:
    """Return logit AUROC, with the standard error that its interval implies.

    Near 1 both grow without bound, and the best sites would get no weight. So an AUROC counts at
    most as that of perfect cases and half a case of any rank, whose error is about 1.
    """
    from scipy.special import logit

    highest = (cases + 0.25) / (cases + 0.5)
    if not 1 - highest < area < highest:
        return Measurement(math.copysign(logit(highest), area - 0.5), 1.0)
    low, high = logit(interval)
    return Measurement(float(logit(area)), float(high - low) / (2 * 1.96))


def pooled_scores(at_sites: Sequence[SiteScores]) -> dict[str, PooledScores]:
    """Return one class's pooled figures by measure. Each needs two sites that have it."""
    from scipy.special import expit

    found = {}
    to_pool = [site["to_pool"] for site in at_sites]
    areas = [Measurement(*figures["auroc"]) for figures in to_pool if "auroc" in figures]
    slopes = [Measurement(*figures["slope"]) for figures in to_pool if "slope" in figures]
    ratios = [
        ObservedOverExpected(site["cases"], site["expected"], site["dispersion"])
        for site in at_sites
        if site["expected"] and site["dispersion"]
    ]
    if len(areas) > 1:
        found["auroc"] = _in_own_units(pooled(areas), expit)
    if len(ratios) > 1 and any(ratio.observed for ratio in ratios):
        found["observed_over_expected"] = _in_own_units(pooled_log_ratio(ratios), _ratio_of)
    if len(slopes) > 1:
        found["slope"] = _in_own_units(pooled(slopes), np.array)
    return found


def across_sites(
    sites: Mapping[str, Mapping[str, SiteScores]], classes: Sequence[str]
) -> dict[str, dict[str, PooledScores]]:
    """Return the pooled figures by class and measure, given the figures by site and class."""
    return {name: pooled_scores([site[name] for site in sites.values()]) for name in classes}


def _ratio_of(logarithms: Sequence[float]) -> Array:
    """Return the ratios. With three sites and few cases, an interval's end would overflow."""
    ratios: Array = np.exp(np.minimum(logarithms, 100))
    return ratios


def _in_own_units(found: Pooled, unscaled: Callable[[Sequence[float]], Array]) -> PooledScores:
    prediction = None if found.prediction is None else unscaled(found.prediction).tolist()
    return {
        "sites": found.sites,
        "estimate": unscaled([found.mean]).item(),
        "interval": unscaled(found.interval).tolist(),
        "tau_squared": found.tau_squared,
        "prediction_interval": prediction,
    }
