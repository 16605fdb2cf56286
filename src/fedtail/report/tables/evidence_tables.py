"""How well each class is ranked, and what it costs to find most of its cases."""

import shlex
from collections.abc import Mapping
from typing import Any

from fedtail.analysis.run_facts import FinishedRun
from fedtail.report.tables.confusion_tables import Confusions
from fedtail.report.tables.table import (
    MANY_CLASSES,
    NOTHING,
    NumberCell,
    Rounded,
    Table,
    amount,
    number,
    percent,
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
    for label in _shown_labels(confusions):
        name = confusions.classes[label]
        scores = confusions.per_class[name]
        if "intervals" not in scores:
            continue
        intervals = scores["intervals"]
        share = confusions.overall.support[label] / confusions.overall.known[label]
        rows.append(
            [
                name,
                with_interval(scores["auroc"] or 0.0, *intervals["auroc"]),
                with_interval(scores["auprc"] or 0.0, *intervals["auprc"]),
                percent(share),
                _brier(scores["brier"] or 0.0, *intervals["brier"]),
                number(share * (1 - share), 4),
            ]
        )
    header = [confusions.noun.capitalize(), "AUROC %", "AUPRC %", "Share %", "Brier", "Constant"]
    note = (
        "Each class against the rest. Guessing gives an AUROC of 50, and an AUPRC of the class's "
        "share. A lower Brier score is better, and Constant is that of always stating the share. "
        "Where the shares are unlike those of training, the risks are first moved to them."
    )
    return Table("ranking", _titled("Ranking and risks", confusions), header, rows, [note])


def operating_table(run: FinishedRun, confusions: Confusions, brief: bool = False) -> Table:
    """Return the rates of some thresholds. A `brief` one has fewer, and no assumptions."""
    rates = ["Sensitivity", "Specificity", "PPV"]
    header = [confusions.noun.capitalize(), "Aim", "Threshold", *rates]
    title = _titled("Operating points, on the held-out samples", confusions)
    held_out = run.held_out
    if held_out is None:
        return Table("operating-points", title, header, [])
    labels = _shown_labels(confusions)
    shares = (_USUAL_SENSITIVITY,) if confusions.positive is None else _TWO_CLASS_SENSITIVITIES
    rows = []
    for label in labels:
        own = [_promise_row(held_out, label, share, "sensitivity") for share in shares]
        if confusions.positive is not None and not brief:
            for share in _TWO_CLASS_SPECIFICITIES:
                own.append(_promise_row(held_out, label, share, "specificity"))
            if held_out.are_risks and held_out.curves[label].thresholds:
                own += [_risk_row(held_out, label, risk) for risk in _TWO_CLASS_RISKS]
        rows += [[confusions.classes[label], *cells] for cells in own]
    example = f"{confusions.classes[labels[-1]]}={_USUAL_SENSITIVITY}"
    scale = "risks" if held_out.are_risks else "at the class mix that the model was trained to"
    notes = [
        f"In percent, with 95% intervals. Thresholds are {scale}. Where these samples chose the "
        "threshold, the intervals allow for its error too. The PPV is at these samples' "
        f"prevalence. To use one, add --sensitivity {shlex.quote(example)} to predict. "
        "--specificity and --threshold work in the same way."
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


def _shown_labels(confusions: Confusions) -> list[int]:
    """Return the rarer of two classes, or else the classes from the commonest on that fit."""
    if confusions.positive is not None:
        return [confusions.positive]
    return confusions.ranked()[-MANY_CLASSES:]


def _titled(title: str, confusions: Confusions) -> str:
    if len(confusions.classes) > MANY_CLASSES:
        return f"{title}: the rarest {MANY_CLASSES} classes"
    return title


def _brier(score: float, low: float, high: float) -> NumberCell:
    middle, start, end = (Rounded(value, 4) for value in (score, low, high))
    return NumberCell(f"{middle} [{start}–{end}]", middle, low=start, high=end)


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
    return [aim, NOTHING, NOTHING, NumberCell("too few samples"), NOTHING]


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
