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
    out_of,
    percent,
    with_interval,
)
from fedtail.scoring.intervals import wilson
from fedtail.scoring.promises import HeldOutScores, assumptions

_USUAL_SENSITIVITY = 0.9
_TWO_CLASS_SENSITIVITIES = (0.8, 0.9, 0.95)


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
    """Return what `--sensitivity` would do for each class. A `brief` one has no assumptions."""
    header = [confusions.noun.capitalize(), "Promise", "Threshold", "Found", "False alarms", "PPV"]
    title = _titled("Operating points, on the samples that chose them", confusions)
    held_out = run.held_out
    if held_out is None:
        return Table("operating-points", title, header, [])
    shares = (_USUAL_SENSITIVITY,) if confusions.positive is None else _TWO_CLASS_SENSITIVITIES
    labels = _shown_labels(confusions)
    rows = [
        [confusions.classes[label], percent(share), *_cells(held_out, label, share)]
        for label in labels
        for share in shares
    ]
    example = f"{confusions.classes[labels[-1]]}={_USUAL_SENSITIVITY}"
    scale = "risks" if held_out.are_risks else "at the class mix that the model was trained to"
    notes = [
        f"In percent. Thresholds are {scale}, and the interval of the false alarms allows for the "
        f"threshold's own error. To use one, add --sensitivity {shlex.quote(example)} to predict."
    ]
    if not brief:
        notes.append(assumptions(held_out, labels))
    return Table("operating-points", title, header, rows, notes)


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


def _cells(held_out: HeldOutScores, label: int, share: float) -> list[str]:
    """Return an operating point's threshold, cases found, false alarms and precision."""
    point = held_out.operating_point(label, share)
    if not point.is_possible:
        return [
            NOTHING,
            NumberCell(f"needs {point.needed} cases, has {point.cases}"),
            NOTHING,
            NOTHING,
        ]
    false_alarms = NOTHING
    if point.others:
        false_alarms = with_interval(
            point.false_alarms / point.others, *held_out.false_alarm_range(label, share)
        )
    threshold = NumberCell(f"{100 * point.threshold:.3g}", Rounded(100 * point.threshold, 6))
    precision = percent(point.found / (point.found + point.false_alarms))
    return [threshold, out_of(point.found, point.cases), false_alarms, precision]
