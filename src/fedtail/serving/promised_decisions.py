"""From `sensitivity` and `coverage` to a decision rule, and to words that say what it promises."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fedtail.data import names
from fedtail.data.targets import Target
from fedtail.errors import FedtailError, listing, unknown
from fedtail.scoring.class_mix import named_values
from fedtail.scoring.decisions import Decision, usual_decision
from fedtail.scoring.promises import HeldOutScores, assumptions

#: A class and a share: a mapping with one entry, or text such as `ill=0.9`.
Sensitivity = str | Mapping[Any, float]


def promised_decision(
    held_out: HeldOutScores,
    target: Target,
    sensitivity: Sensitivity | None,
    coverage: float | str | None,
) -> tuple[Decision, list[str]]:
    """Return the rule that keeps these promises, and sentences that state them."""
    decision, classes = usual_decision(target), target.classes
    statements = []
    promised: list[int] = []
    if sensitivity is not None:
        for label, share in _sought(sensitivity, target).items():
            threshold, statement = _for_sensitivity(held_out, classes[label], label, share)
            decision = decision.seeking(label, threshold)
            statements.append(statement)
            promised.append(label)
    if coverage is not None:
        if target.multi_label:
            raise FedtailError(
                "--coverage needs one class a sample. With several labels, give each its own "
                f"promise, such as --sensitivity {classes[0]}=0.9,{classes[-1]}=0.9."
            )
        floors, sentences = _for_coverage(held_out, classes, _share(coverage, "--coverage"))
        decision = replace(decision, floors=floors)
        statements += sentences
        promised = list(range(len(classes)))
    return decision, [*statements, assumptions(held_out, promised)]


def _sought(sensitivity: Sensitivity, target: Target) -> dict[int, float]:
    """Return the label of each class to find, with the share of its cases."""
    classes = target.classes
    pairs = named_values(sensitivity) if isinstance(sensitivity, str | Mapping) else None
    if not pairs:
        raise FedtailError(
            f"--sensitivity takes a class and a share, such as {classes[-1]}=0.9, and got "
            f"{sensitivity!r}."
        )
    if len(pairs) > 1 and not target.multi_label:
        raise FedtailError(
            "--sensitivity takes one class, since a sample gets one prediction. For a promise to "
            "every class, use --coverage."
        )
    shares = {}
    for name, share in pairs:
        (label,) = names.positions([name], classes)
        if label < 0:
            raise unknown("class", name, classes)
        if label in shares:
            raise FedtailError(f"--sensitivity names {name} twice.")
        shares[label] = _share(share, "--sensitivity")
    return shares


def _share(given: Any, flag: str) -> float:
    try:
        share = float(given)
    except (TypeError, ValueError):
        share = math.nan
    if not 0 < share < 1:
        raise FedtailError(f"{flag} takes a share above 0 and below 1, such as 0.9, not {given!r}.")
    return share


def _for_sensitivity(
    held_out: HeldOutScores, name: str, label: int, share: float
) -> tuple[float, str]:
    """Return a class's threshold, and what it finds and costs."""
    point = held_out.operating_point(label, share)
    if not point.is_possible:
        raise FedtailError(
            f"A sensitivity of {_percent(share)} needs {point.needed:,} held-out cases of {name}, "
            f"and the model has {point.cases:,}. {_remedy(held_out)}"
        )
    low, high = point.likely_range()
    text = (
        f"Sensitivity {_percent(share)} for {name}: it is predicted when its probability, at the "
        f"model's own class mix, is {point.threshold:.3g} or more. On the held-out samples that "
        f"chose this threshold, it finds {point.found:,} of {point.cases:,} cases"
    )
    if point.others:
        fewest, most = point.false_alarm_range()
        text += (
            f" and raises {point.false_alarms:,} false alarms in {point.others:,} other samples "
            f"({point.false_alarms / point.others:.1%}, 95% interval {fewest:.1%} to {most:.1%})"
        )
    text += f". With so many cases, its true sensitivity is likely from {low:.0%} to {high:.0%}."
    return point.threshold, text


def _for_coverage(
    held_out: HeldOutScores, classes: Sequence[str], share: float
) -> tuple[tuple[float, ...], list[str]]:
    """Return each class's threshold, and sentences on the sets that they make."""
    points = [held_out.operating_point(label, share) for label in range(len(classes))]
    samples = points[0].cases + points[0].others
    size = sum(point.found + point.false_alarms for point in points) / samples
    sentences = [
        f"Coverage {_percent(share)}: a case of any class has that class among its candidates at "
        "least so often. Several candidates mean: refer. On the held-out samples that chose the "
        f"thresholds, a sample reaches those of {size:.2f} classes on average."
    ]
    lacking = [
        f"{name} has {point.cases:,} of {point.needed:,}"
        for name, point in zip(classes, points, strict=True)
        if not point.is_possible
    ]
    if lacking:
        sentences.append(
            "A class with fewer held-out cases than the promise needs is always a candidate: "
            f"{listing(lacking)}. {_remedy(held_out)}"
        )
    return tuple(point.threshold for point in points), sentences


def _remedy(held_out: HeldOutScores) -> str:
    if held_out.scored_by == "folds":
        return "Ask for less, or collect more cases."
    return "Ask for less, or train with --folds 5, which scores every case."


def _percent(share: float) -> str:
    return f"{100 * share:g}%"
