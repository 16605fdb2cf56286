"""A class's calibration as a summary holds it: O/E, the slope and the intercept, with intervals."""

from fedtail.scoring.calibration.line import intercept_and_slope, observed_over_expected
from fedtail.scoring.class_risks import ClassRisks
from fedtail.scoring.intervals import Measurement
from fedtail.scoring.scores import RiskScores


def add_calibration(scores: RiskScores, risks: ClassRisks, widening: float = 1.0) -> None:
    """Add the figures that these risks allow. The slope's variance is multiplied by `widening`."""
    scores["expected"] = scores["observed_over_expected"] = None
    scores["slope"] = scores["intercept"] = None
    if not risks.sizes.any():
        return
    ratio = observed_over_expected(risks.histogram, risks.bundled)
    scores["expected"], scores["observed_over_expected"] = ratio.expected, ratio.value
    intervals = {"observed_over_expected": list(ratio.interval)}
    if risks.has_enough:
        for name, (value, error) in intercept_and_slope(risks.histogram, risks.bundled).items():
            widened = error * widening**0.5 if name == "slope" else error
            scores[name], intervals[name] = value, list(Measurement(value, widened).interval)
    scores["intervals"] = scores.get("intervals", {}) | intervals
