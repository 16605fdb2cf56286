"""How well each class is ranked, and what it costs to find most of its cases."""

import shlex
from collections.abc import Mapping
from typing import Any

from fedtail.analysis.run_facts import FinishedRun
from fedtail.report.tables.confusion_tables import Confusions
from fedtail.report.tables.risk_tables import score_cell
from fedtail.report.tables.table import (
    NOTHING,
    NumberCell,
    Rounded,
    Table,
    amount,
    number,
    with_interval,
)
from fedtail.scoring.expected_rates import ExpectedRates, Interval, at_promise, at_threshold
from fedtail.scoring.intervals import wilson
from fedtail.scoring.promises import HeldOutScores, Rate, assumptions

_USUAL_SENSITIVITY = 0.9
_TWO_CLASS_SENSITIVITIES = (0.8, 0.9, 0.95)
_TWO_CLASS_SPECIFICITIES = (0.9, 0.95)
_TWO_CLASS_RISKS = (0.05, 0.1, 0.2)


def ranking_table(confusions: Confusions) -> Table:
    """Return each class's AUROC, AUPRC and Brier score, beside what knowing nothing gives."""
    rows = []
    for label in confusions.shown_labels:
        name = confusions.classes[label]
        scores = confusions.per_class[name]
        if scores.get("auroc") is None:
            continue
        share = confusions.overall.support[label] / confusions.overall.known[label]
        areas = [score_cell(scores, "auroc", 3), score_cell(scores, "auprc", 3), number(share, 3)]
        rows.append([name, *areas, score_cell(scores, "brier", 4), number(share * (1 - share), 4)])
    header = [confusions.name_title, "AUROC", "AUPRC", "Prevalence", "Brier", "Null Brier"]
    note = (
        "Guessing gives an AUROC (c-statistic) of 0.5, and an AUPRC equal to the prevalence. A "
        "lower Brier score is better. Null Brier is the score of predicting the prevalence for "
        "everyone. If the test data's prevalence differs from that in training, the risks are "
        "adjusted to it before the Brier score is computed."
    )
    if confusions.positive is None:
        note = f"Each class is compared with all the others together. {note}"
    title = confusions.titled("Discrimination and overall accuracy")
    return Table("ranking", title, header, rows, [note])


def operating_table(run: FinishedRun, confusions: Confusions, brief: bool = False) -> Table:
    """Return the rates of some thresholds. A `brief` one has fewer, and no assumptions."""
    rates = ["Sensitivity", "Specificity", "PPV"]
    header = [confusions.name_title, "Aim", "Threshold", *rates]
    title = confusions.titled("Operating points on the held-out data")
    held_out = run.held_out
    if held_out is None:
        return Table("operating-points", title, header, [])
    labels = confusions.shown_labels
    shares = (_USUAL_SENSITIVITY,) if confusions.positive is None else _TWO_CLASS_SENSITIVITIES
    rows = []
    for label in labels:
        of_class = [_promise_row(held_out, label, share, "sensitivity") for share in shares]
        if confusions.positive is not None and not brief:
            for share in _TWO_CLASS_SPECIFICITIES:
                of_class.append(_promise_row(held_out, label, share, "specificity"))
            if held_out.are_risks and held_out.curves[label].thresholds:
                of_class += [_risk_row(held_out, label, risk) for risk in _TWO_CLASS_RISKS]
        rows += [[confusions.classes[label], *cells] for cells in of_class]
    example = f"{confusions.classes[labels[-1]]}={_USUAL_SENSITIVITY}"
    scale = (
        "risk" if held_out.are_risks else "probability, at the class mix that the model assumes,"
    )
    notes = [
        f"All figures are in percent. A class is predicted when its {scale} reaches the threshold. "
        "Where a threshold was estimated from this data, the 95% intervals include its "
        "uncertainty. The positive predictive value (PPV) holds at this data's prevalence. To use "
        f"an operating point, give fedtail predict --sensitivity {shlex.quote(example)}, or "
        "likewise --specificity or --threshold."
    ]
    if not brief:
        notes.append(assumptions(held_out, labels))
    return Table("operating-points", title, header, rows, notes, names=2)


def candidates_table(found: Mapping[str, Any], confusions: Confusions) -> Table:
    """Return how often each class's cases had it among their candidates."""
    rows = []
    for label in confusions.ranked():
        name, cases = confusions.classes[label], confusions.overall.support[label]
        share = found["coverage"][name]
        if share is not None:
            rows.append([name, amount(cases), with_interval(share, *wilson(share * cases, cases))])
    note = (
        f"A sample has {found['mean_size']:.2f} candidates on average. {found['referred']:.1%} "
        "have several, and would be referred."
    )
    return Table("candidates", "Candidates (%)", ["Class", "Samples", "Coverage"], rows, [note])


def _promise_row(held_out: HeldOutScores, label: int, share: float, rate: Rate) -> list[str]:
    """Return a promised sensitivity or specificity, its threshold, and its rates."""
    aim = f"{rate.capitalize()} {100 * share:g}"
    point = held_out.operating_point(label, share, rate)
    if point.is_possible:
        threshold, rates = at_promise(held_out, label, share, rate)
        return [aim, _threshold(threshold), *_rate_cells(held_out, label, rates)]
    if rate == "sensitivity":
        lack = NumberCell(f"needs {point.needed} cases, has {point.cases}")
        return [aim, NOTHING, lack, NOTHING, NOTHING]
    return [aim, NOTHING, NOTHING, NumberCell("too few non-cases"), NOTHING]


def _risk_row(held_out: HeldOutScores, label: int, risk: float) -> list[str]:
    """Return a risk that is taken as the threshold, and its rates."""
    rates = at_threshold(held_out, label, risk)
    return [f"Risk {100 * risk:g}", number(100 * risk), *_rate_cells(held_out, label, rates)]


def _threshold(threshold: Interval) -> NumberCell:
    value, low, high = (Rounded(100 * risk, 6) for risk in threshold)
    text = f"{value.value:.3g} [{low.value:.3g}–{high.value:.3g}]"
    return NumberCell(text, value, low=low, high=high)


def _rate_cells(held_out: HeldOutScores, label: int, rates: ExpectedRates) -> list[str]:
    """Return the sensitivity, the specificity and the PPV, as far as there are samples for them."""
    cases, others = held_out.curves[label].cases, held_out.curves[label].others
    return [
        with_interval(*rates.sensitivity) if cases else NOTHING,
        with_interval(*rates.specificity) if others else NOTHING,
        with_interval(*rates.ppv(cases / (cases + others))) if cases and others else NOTHING,
    ]
