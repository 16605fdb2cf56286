"""Each class's recall on the test samples under a `--class-mix` or a threshold.

A command states these recalls, and warns if one would be under 10%. A simulated run's folder has
each test sample's risks, which give the recalls exactly. A model file alone has only a histogram
for each class, which gives a range.
"""

from pathlib import Path

import numpy as np
import torch

from fedtail.data.dataset import Array
from fedtail.errors import listing
from fedtail.scoring.class_mix import log_shift
from fedtail.scoring.decisions import usual_decision
from fedtail.scoring.promises import HeldOutScores
from fedtail.serving.output_rule import OutputRule
from fedtail.store.predictions import MOST_CLASSES, read_predictions
from fedtail.store.run_folder import PREDICTIONS, SUMMARY
from fedtail.store.summary import read_summary

#: The lowest and the highest that a class's recall can be, by its label.
Recalls = dict[int, tuple[float, float]]

#: Of more classes, only the rarest are judged.
_MOST_JUDGED = 50
#: A class with a lower recall is almost never predicted.
_HARDLY_EVER = 0.1


def recall_notices(rule: OutputRule, held_out: HeldOutScores | None, model: Path) -> list[str]:
    """Return each class's recall under any class mix, and a warning of classes that are lost."""
    if held_out is None:
        if rule.class_mix is None:
            return []
        return ["This model has no held-out scores, so only fedtail evaluate can give its recalls."]
    recalls = _own_recalls(rule, held_out) or _exact_recalls(rule, model)
    recalls = recalls or _recall_ranges(rule, held_out)
    classes = rule.target.classes
    rarest_first = sorted(recalls, key=lambda label: rule.prevalence[label])[:_MOST_JUDGED]
    stated = {label: f"{classes[label]} {_range(*recalls[label])}" for label in rarest_first}
    notices = []
    if rule.class_mix is not None:
        notices.append(f"Recall on the held-out samples is then: {listing(stated.values(), 20)}.")
    lost = [text for label, text in stated.items() if recalls[label][1] < _HARDLY_EVER]
    if lost:
        notices.append(
            "Warning: with these options, some classes are almost never predicted. Their recall on "
            f"the held-out samples is: {listing(lost)}."
        )
    return notices


def _range(low: float, high: float) -> str:
    ends = dict.fromkeys((f"{low:.0%}", f"{high:.0%}"))
    return " to ".join(ends)


def _own_recalls(rule: OutputRule, held_out: HeldOutScores) -> Recalls:
    """Return the recalls that the run measured, or none if the rule decides in another way."""
    is_at_own_mix = rule.class_mix is not None and np.allclose(rule.class_mix, rule.assumed)
    if not is_at_own_mix or rule.calibration or rule.decision != usual_decision(rule.target):
        return {}
    measured = enumerate(held_out.recalls)
    return {label: (recall, recall) for label, recall in measured if recall is not None}


def _exact_recalls(rule: OutputRule, model: Path) -> Recalls:
    """Return the recalls on the run's own test predictions, or none if they are not at hand."""
    target = rule.target
    has_files = (model / PREDICTIONS).is_file() and (model / SUMMARY).is_file()
    if not has_files or target.multi_label or len(target) > MOST_CLASSES:
        return {}
    stated_mix = read_summary(model)["class_mix"]
    if stated_mix is None:
        return {}
    labels, probabilities = read_predictions(model / PREDICTIONS, target.classes)
    shift = log_shift(target, np.array(list(stated_mix.values())), rule.assumed)
    logits = rule.trained_logits(torch.from_numpy(np.log(probabilities.clip(1e-300)) + shift))
    answers = rule(logits).answers.numpy()
    hits, cases = target.hits(labels, answers), target.counts(labels)
    return {int(label): (hits[label] / cases[label],) * 2 for label in np.flatnonzero(cases)}


def _recall_ranges(rule: OutputRule, held_out: HeldOutScores) -> Recalls:
    """Return the range of each class's recall that its threshold curve allows."""
    labels = np.argsort(rule.prevalence, kind="stable")[:_MOST_JUDGED].tolist()
    return {
        label: _recall_range(rule, held_out, label)
        for label in labels
        if held_out.curves[label].cases
    }


def _recall_range(rule: OutputRule, held_out: HeldOutScores, label: int) -> tuple[float, float]:
    """Return a class's recall if its cases' other risks are at their worst, and at their best."""
    curve, target = held_out.curves[label], rule.target
    decision_mix = rule.assumed if rule.class_mix is None else rule.class_mix
    tie = torch.from_numpy(np.log(rule.assumed / decision_mix.clip(1e-30)))
    favour = rule.assumed / rule.threshold_mix / rule.corrected(tie).exp().numpy()
    labels = np.arange(len(target))
    strongest_rival = np.where(labels == label, 0, favour).argmax()
    # A class wins most easily where the others tie, and least where one takes all the rest.
    rests = [1 / favour, labels == strongest_rival]
    if rule.decision.sought not in (None, label):
        is_sought = labels == rule.decision.sought
        rests += [is_sought, ~is_sought / favour]
    # The cases between two thresholds are given their class surely, or possibly.
    lower_ends = np.array(curve.thresholds) * (1 + 1e-6)
    upper_ends = np.array([1.0, *curve.thresholds[:-1]]) * (1 - 1e-6)

    def are_given(scores: Array, rest: Array) -> Array:
        answers = rule(rule.logits_with(label, scores, rest.astype(float))).answers.numpy()
        return target.membership(answers)[:, label]

    surely = np.all([are_given(lower_ends, rest) for rest in rests], axis=0)
    possibly = np.any([are_given(upper_ends, rest) for rest in rests], axis=0)
    shares = np.diff(curve.found, prepend=0) / curve.cases
    return float(shares @ surely), float(shares @ possibly)
