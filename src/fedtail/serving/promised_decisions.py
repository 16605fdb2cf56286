"""From `sensitivity` and `coverage` to a decision rule, and to words that say what it promises."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fedtail.data import names
from fedtail.data.targets import Target
from fedtail.errors import FedtailError, listing, unknown
from fedtail.scoring.class_mix import named_values
from fedtail.scoring.promises import HeldOutScores, OperatingPoint, assumptions
from fedtail.serving.output_rule import OutputRule

#: A class and a share: a mapping with one entry, or text such as `ill=0.9`.
Sensitivity = str | Mapping[Any, float]


def with_promises(
    rule: OutputRule,
    held_out: HeldOutScores,
    sensitivity: Sensitivity | None,
    coverage: float | str | None,
) -> tuple[OutputRule, list[str]]:
    """Return the rule that keeps any promises, and sentences that state them."""
    target, classes = rule.target, rule.target.classes
    statements = []
    promised: list[int] = []
    if sensitivity is not None:
        for label, share in _sought(sensitivity, target).items():
            point = _possible_point(held_out, classes[label], label, share)
            rule = replace(rule, decision=rule.decision.seeking(label, point.threshold))
            statements.append(_sensitivity_statement(rule, held_out, label, share))
            promised.append(label)
    if coverage is not None:
        if target.multi_label:
            raise FedtailError(
                "--coverage needs one class a sample. With several labels, give each its own "
                f"promise, such as --sensitivity {classes[0]}=0.9,{classes[-1]}=0.9."
            )
        floors, sentences = _for_coverage(held_out, classes, _share(coverage, "--coverage"))
        rule = replace(rule, decision=replace(rule.decision, floors=floors))
        statements += sentences
        promised = list(range(len(classes)))
    if promised:
        statements.append(assumptions(held_out, promised))
    return rule, statements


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


def _possible_point(held_out: HeldOutScores, name: str, label: int, share: float) -> OperatingPoint:
    """Return a class's operating point, or refuse a promise that has too few cases to rest on."""
    point = held_out.operating_point(label, share)
    if not point.is_possible:
        raise FedtailError(
            f"A sensitivity of {_percent(share)} needs {point.needed:,} held-out cases of {name}, "
            f"and the model has {point.cases:,}. {_remedy(held_out)}"
        )
    return point


def _sensitivity_statement(
    rule: OutputRule, held_out: HeldOutScores, label: int, share: float
) -> str:
    """Return a class's threshold in words, with what it finds and costs."""
    point = held_out.operating_point(label, share)
    text = (
        f"Sensitivity {_percent(share)} for {rule.target.classes[label]}: it is predicted when "
        f"{_condition(rule, held_out, label, point.threshold)}. On the held-out samples that chose "
        f"this threshold, it finds {point.found:,} of {point.cases:,} cases"
    )
    if point.others:
        fewest, most = held_out.false_alarm_range(label, share)
        text += (
            f" and raises {point.false_alarms:,} false alarms in {point.others:,} other samples "
            f"({point.false_alarms / point.others:.1%}, 95% interval {fewest:.1%} to {most:.1%} "
            "for that sensitivity)"
        )
    low, high = point.likely_range()
    return (
        f"{text}. With so many cases, its true sensitivity is likely from {low:.0%} to {high:.0%}."
    )


def _condition(rule: OutputRule, held_out: HeldOutScores, label: int, threshold: float) -> str:
    """Return when a class is predicted, in terms of the output wherever that is possible."""
    stated = rule.stated_threshold(label, threshold)
    if stated is not None:
        return f"its probability is {_probability(stated)} or more"
    scale = "without --class-mix and --calibrated"
    if not held_out.are_risks:
        scale = "at the class mix that the model was trained to"
    return f"its probability {scale} is {_probability(threshold)} or more"


def _probability(value: float) -> str:
    """Return a probability with four digits of its distance from 0 or 1, whichever is nearer."""
    distance = min(value, 1 - value)
    if distance < 1e-12:
        return f"{value:.4g}"
    return f"{value:.{3 - math.floor(math.log10(distance))}f}"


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
        f"{name} needs {point.needed:,} and has {point.cases:,}"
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
