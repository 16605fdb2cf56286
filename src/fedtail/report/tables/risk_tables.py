"""The tables by which clinicians judge risks: their spread, calibration and net benefit."""

import math
from typing import Literal

import numpy as np

from fedtail.data.dataset import Array
from fedtail.report.tables.confusion_tables import Confusions
from fedtail.report.tables.table import (
    NOTHING,
    NumberCell,
    Rounded,
    Table,
    amount,
    bracketed,
    bracketed_if_known,
    number,
)
from fedtail.scoring.class_risks import CASES, OTHERS, ClassRisks
from fedtail.scoring.evidence import MeasureName, ScoreEvidence
from fedtail.scoring.net_benefit import net_benefit_at, net_benefit_of_treating_all
from fedtail.scoring.scores import RiskScores

CalibrationMeasure = Literal["observed_over_expected", "slope", "intercept"]
CALIBRATION_TITLES: dict[CalibrationMeasure, str] = {
    "observed_over_expected": "O/E",
    "slope": "Slope",
    "intercept": "Intercept",
}
_CALIBRATION = (
    "Expected is the sum of the predicted risks. Where observed over expected cases (O/E) is above "
    "1, or the intercept above 0, the risks are too low overall. A slope under 1 means that they "
    "are too extreme. The intercept is fitted with the slope held at 1, and both need five cases."
)
_NET_BENEFIT = (
    "Net benefit is the true positives, less the false positives times the odds of the threshold. "
    "Treat all is that of treating everyone, and treating none gives 0. The thresholds are round "
    "numbers near the prevalence. Choose your own by the treatment's harms and benefits."
)
#: In percent.
_ROUND_THRESHOLDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 30, 50, 70, 90)
#: How many thresholds a table has: for the rarer of two classes, and for each of more.
_FOR_TWO_CLASSES, _FOR_EACH_CLASS = 5, 3
#: The shares of samples that reach the median, the lower quartile and the upper one.
_QUARTILES = (0.5, 0.75, 0.25)


def calibration_table(confusions: Confusions) -> Table:
    """Return each class's observed and expected cases, O/E, calibration slope and intercept."""
    rows = []
    for label in confusions.shown_labels:
        name = confusions.classes[label]
        scores = confusions.per_class[name]
        expected = scores.get("expected")
        if expected is not None:
            cells = [score_cell(scores, measure) for measure in CALIBRATION_TITLES]
            total = Rounded(expected, 1, grouped=True)
            rows.append([name, amount(scores["support"]), NumberCell(str(total), total), *cells])
    header = [confusions.name_title, "Observed", "Expected", *CALIBRATION_TITLES.values()]
    return Table("calibration", confusions.titled("Calibration"), header, rows, [_CALIBRATION])


def subgroup_risk_tables(confusions: Confusions) -> list[Table]:
    """Return the AUROC and calibration by subgroup, with a table for each column."""
    header = ["AUROC", *CALIBRATION_TITLES.values()]
    note = "A subgroup needs five cases and five non-cases."
    tables = []
    for position, (column, scored) in enumerate(confusions.subgroup_scores.items(), start=1):
        by_title = {title: scored.get(title, {}) for title in confusions.subgroups[column]}
        rows = []
        for name in (confusions.classes[label] for label in confusions.shown_labels):
            rows.append([name, "All", *_subgroup_cells(confusions.per_class[name])])
            for title, by_class in by_title.items():
                rows.append([name, title, *_subgroup_cells(by_class.get(name, {}))])
        key, title = f"subgroup-risks-{position}-{column}", f"AUROC and calibration, by {column}"
        tables.append(Table(key, title, [confusions.name_title, column, *header], rows, [note], 2))
    return tables


def _subgroup_cells(scores: RiskScores) -> list[str]:
    calibration = [score_cell(scores, measure) for measure in CALIBRATION_TITLES]
    return [score_cell(scores, "auroc", 3), *calibration]


def score_cell(
    scores: RiskScores, name: MeasureName | CalibrationMeasure, decimals: int = 2
) -> NumberCell:
    """Return one of a class's scores with its interval, if it could be measured."""
    if name not in scores:
        return NOTHING
    return bracketed_if_known(scores[name], scores.get("intervals", {}).get(name), decimals)


def distribution_table(evidence: ScoreEvidence, confusions: Confusions) -> Table:
    """Return the median risk and its quartiles, among each class's cases and its non-cases."""
    rows = [
        [name, _quartiles(risks, CASES), _quartiles(risks, OTHERS)]
        for name, risks in _shown_risks(evidence, confusions).items()
    ]
    header = [confusions.name_title, "Cases", "Non-cases"]
    title = confusions.titled("Predicted risk (%), as median [quartiles]")
    notes = ["Quartiles need 20 patients."] if any(NOTHING in row for row in rows) else []
    return Table("risk-distribution", title, header, rows, notes)


def net_benefit_table(evidence: ScoreEvidence, confusions: Confusions) -> Table:
    """Return what treating from some round thresholds on would achieve."""
    most = _FOR_EACH_CLASS if confusions.positive is None else _FOR_TWO_CLASSES
    rows = [
        [name, *_at_threshold(risks, threshold)]
        for name, risks in _shown_risks(evidence, confusions).items()
        for threshold in risks.safe_thresholds(_thresholds_near(risks.prevalence, most)).tolist()
    ]
    header = [confusions.name_title, "Threshold %", "True positives", "False positives"]
    header += ["Net benefit", "Treat all"]
    title = confusions.titled("Treating at a risk threshold, per 100 patients")
    return Table("net-benefit", title, header, rows, [_NET_BENEFIT])


def _shown_risks(evidence: ScoreEvidence, confusions: Confusions) -> dict[str, ClassRisks]:
    """Return the risks of the classes that tables list, where they have enough cases."""
    labels = confusions.shown_labels
    by_name = {confusions.classes[label]: evidence.class_risks(label) for label in labels}
    return {name: risks for name, risks in by_name.items() if risks.has_enough}


def _quartiles(risks: ClassRisks, outcome: int) -> NumberCell:
    if risks.sizes[outcome] < 4 * risks.fewest:
        return NOTHING
    median, lower, upper = (100 * risks.reached_by(share, outcome) for share in _QUARTILES)
    return bracketed(median, lower, upper, _decimals(risks))


def _thresholds_near(prevalence: float, most: int) -> Array:
    """Return the round thresholds whose odds are nearest to the prevalence's, in rising order."""
    from scipy.special import logit

    thresholds = np.array(_ROUND_THRESHOLDS) / 100
    nearest_first = np.argsort(np.abs(logit(thresholds) - logit(prevalence)))
    nearest: Array = thresholds[np.sort(nearest_first[:most])]
    return nearest


def _at_threshold(risks: ClassRisks, threshold: float) -> list[str]:
    """Return a threshold, and per 100 patients its true and false positives and net benefits."""
    thresholds, decimals = np.array([threshold]), _decimals(risks)
    false_positives, true_positives = 100 * risks.reaching(thresholds)[:, 0] / risks.sizes.sum()
    benefit = net_benefit_at(risks, threshold)
    low, high = benefit.interval
    return [
        number(100 * threshold, max(0, -math.floor(math.log10(100 * threshold)))),
        number(true_positives, decimals),
        number(false_positives, decimals),
        bracketed(100 * benefit.value, 100 * low, 100 * high, decimals),
        number(100 * net_benefit_of_treating_all(risks, thresholds)[0], decimals),
    ]


def _decimals(risks: ClassRisks) -> int:
    """Return the decimals that give a class's prevalence in percent two digits, or at least one."""
    return max(1, 1 - math.floor(math.log10(100 * risks.prevalence)))
