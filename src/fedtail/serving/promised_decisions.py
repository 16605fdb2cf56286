"""How `--threshold`, `--sensitivity` and `--specificity` change the prediction.

The named class is predicted exactly when its risk reaches the threshold. Otherwise the most
probable other class is predicted. One class can have an operating point, or with several labels
each label can have one.

`--threshold` applies to the risk as the output states it, after any `--calibrated` or
`--class-mix`. It needs no test scores, so it also works for a model with differential privacy.

`--sensitivity` and `--specificity` flag the same patients under any `--calibrated` or
`--class-mix`. Their threshold is stated on the scale of the output. With three or more classes,
another class mix changes the order of the patients, so the threshold is then stated as a risk at
the training prevalence.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from fedtail.errors import FedtailError, listing
from fedtail.scoring.expected_rates import ExpectedRates, Interval, at_promise, at_threshold
from fedtail.scoring.promises import HeldOutScores, OperatingPoint, assumptions
from fedtail.serving.operating_aims import Aim, share_of
from fedtail.serving.output_rule import OutputRule

_ONLY_EVALUATE = "so only fedtail evaluate can give its sensitivity, specificity and PPV."


def with_promises(
    rule: OutputRule,
    held_out: HeldOutScores | None,
    aims: Sequence[Aim],
    coverage: float | str | None,
) -> tuple[OutputRule, list[str]]:
    """Return the rule with any thresholds, and sentences that state them.

    Only thresholds that the user gave can do without `held_out` scores.
    """
    target, classes = rule.target, rule.target.classes
    statements = []
    for aim in aims:
        if aim.rate is None:
            decision = rule.decision.seeking(aim.label, aim.value)
            given = rule.given_thresholds | {aim.label}
            rule = replace(rule, decision=decision, given_thresholds=given)
            statements.append(_threshold_statement(rule, held_out, aim))
        else:
            assert held_out is not None
            point = _possible_point(held_out, classes[aim.label], aim)
            rule = replace(rule, decision=rule.decision.seeking(aim.label, point.threshold))
            statements.append(_promise_statement(rule, held_out, aim, point))
    if held_out is None:
        return rule, statements
    promised = [aim.label for aim in aims]
    if coverage is not None:
        if target.multi_label:
            raise FedtailError(
                "--coverage needs one class a sample. With several labels, give each its own "
                f"promise, such as --sensitivity {classes[0]}=0.9,{classes[-1]}=0.9."
            )
        floors, sentences = _for_coverage(held_out, classes, share_of(coverage, "--coverage"))
        rule = replace(rule, decision=replace(rule.decision, floors=floors))
        statements += sentences
        promised = list(range(len(classes)))
    if promised:
        statements.append(assumptions(held_out, promised, rule.has_chosen_thresholds))
    return rule, statements


def _threshold_statement(rule: OutputRule, held_out: HeldOutScores | None, aim: Aim) -> str:
    """Return a threshold that the user gave in words, with its rates if they are known."""
    text = (
        f"Threshold {_percent(aim.value)} for {rule.target.classes[aim.label]}: it is predicted "
        f"when its {_output_noun(rule)} is {aim.value:g} or more."
    )
    if held_out is None:
        return f"{text} This model has no held-out scores, {_ONLY_EVALUATE}"
    scale = rule.stated_thresholds(aim.label, held_out.curves[aim.label].thresholds)
    if scale is None:
        return f"{text} The held-out scores are at another class mix, {_ONLY_EVALUATE}"
    if not held_out.curves[aim.label].thresholds:
        return f"{text} No held-out sample has this label recorded, {_ONLY_EVALUATE}"
    rates = at_threshold(held_out, aim.label, aim.value, scale)
    return f"{text} {_expectation(rule, held_out, aim.label, rates)}"


def _possible_point(held_out: HeldOutScores, name: str, aim: Aim) -> OperatingPoint:
    """Return a class's operating point, or refuse a promise that has too little to rest on."""
    assert aim.rate is not None
    point = held_out.operating_point(aim.label, aim.value, aim.rate)
    if point.is_possible:
        return point
    promise = f"A {aim.rate} of {_percent(aim.value)}"
    counted, samples = f"cases of {name}", point.cases
    if aim.rate == "specificity":
        counted, samples = f"samples that are not {name}", point.others
    if samples < point.needed:
        raise FedtailError(
            f"{promise} needs {point.needed:,} held-out {counted}, and the model has {samples:,}. "
            f"{_remedy(held_out)}"
        )
    raise FedtailError(
        f"{promise} cannot be promised, since the highest held-out risks of {name} include too "
        "many other samples. Ask for less, or choose a risk yourself with --threshold."
    )


def _promise_statement(
    rule: OutputRule, held_out: HeldOutScores, aim: Aim, point: OperatingPoint
) -> str:
    """Return a chosen threshold in words, with what it finds and costs."""
    assert aim.rate is not None
    threshold, rates = at_promise(held_out, aim.label, aim.value, aim.rate)
    return (
        f"{aim.rate.capitalize()} {_percent(aim.value)} for {rule.target.classes[aim.label]}: it "
        f"is predicted when {_condition(rule, held_out, aim.label, threshold)}. This threshold was "
        f"chosen on held-out samples, where it finds {point.found:,} of {point.cases:,} cases and "
        f"raises {point.false_alarms:,} false alarms in {point.others:,} other samples. "
        f"{_expectation(rule, held_out, aim.label, rates)} They include the uncertainty of the "
        "threshold."
    )


def _expectation(
    rule: OutputRule, held_out: HeldOutScores, label: int, rates: ExpectedRates
) -> str:
    """Return the rates to expect on new samples, as far as the held-out ones show them."""
    curve = held_out.curves[label]
    stated = []
    if curve.cases:
        stated.append(f"sensitivity {_with_interval(rates.sensitivity)}")
    if curve.others:
        stated.append(f"specificity {_with_interval(rates.specificity)}")
    if curve.cases and curve.others:
        prevalence = curve.cases / (curve.cases + curve.others)
        if rule.class_mix is not None:
            prevalence = float(rule.class_mix[label])
        ppv = _with_interval(rates.ppv(prevalence))
        stated.append(f"PPV {ppv} at a prevalence of {100 * prevalence:.3g}%")
    return f"On new samples, expect {', '.join(stated)}. Brackets give 95% intervals."


def _with_interval(share: Interval) -> str:
    return f"{share.value:.1%} ({100 * share.low:.1f} to {100 * share.high:.1f})"


def _condition(rule: OutputRule, held_out: HeldOutScores, label: int, threshold: Interval) -> str:
    """Return when a class is predicted, in terms of the output wherever that is possible."""
    stated = rule.stated_thresholds(label, threshold)
    if stated is not None:
        noun, threshold = _output_noun(rule), Interval(*stated)
    elif held_out.are_risks:
        noun = "risk without --class-mix, --calibrated and any site's offsets"
    else:
        noun = "probability at the class mix that the model was trained to"
    return (
        f"its {noun} is {_probability(threshold.value)} or more (95% interval "
        f"{_probability(threshold.low, 2)} to {_probability(threshold.high, 2)})"
    )


def _output_noun(rule: OutputRule) -> str:
    return "risk" if rule.class_mix is None else "probability"


def _probability(value: float, digits: int = 4) -> str:
    """Return a probability with some digits of its distance from 0 or 1, whichever is nearer."""
    distance = min(value, 1 - value)
    if distance < 1e-11:
        return f"{round(value, 20):.4g}"
    return f"{value:.{digits - 1 - math.floor(math.log10(distance))}f}"


def _for_coverage(
    held_out: HeldOutScores, classes: Sequence[str], share: float
) -> tuple[tuple[float, ...], list[str]]:
    """Return each class's threshold, and sentences on the sets that they make."""
    points = [held_out.operating_point(label, share) for label in range(len(classes))]
    samples = points[0].cases + points[0].others
    size = sum(point.found + point.false_alarms for point in points) / samples
    sentences = [
        f"Coverage {_percent(share)}: for every class, at least this share of its cases have "
        "their true class among their candidates. Refer a sample with several candidates for "
        f"review. A held-out sample reaches the thresholds of {size:.2f} classes on average."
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
    if held_out.scored_by == "folds" or held_out.are_local:
        return "Ask for less, or collect more cases."
    return "Ask for less, or train with --folds 5, which scores every case."


def _percent(share: float) -> str:
    return f"{100 * share:g}%"
