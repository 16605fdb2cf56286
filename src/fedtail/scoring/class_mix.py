"""The class mix that a model's probabilities assume, and moving them to another one."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedtail.data.dataset import Array
from fedtail.data.targets import Target, shares_of
from fedtail.errors import FedtailError, listing, unknown

CLIENT = "client:"
#: Follows `meaning_of_outputs` for a network whose risks are corrected.
BEFORE_CORRECTION = (
    "The stated risks are corrected for overfitting, and the prediction goes by the risks before "
    "that correction."
)
_CHANCE_DEVIATIONS = 3


def odds_ratio(target: Target, assumed: Array, wanted: Array) -> Array:
    """Return what Bayes' rule multiplies by when only the classes' frequencies change."""
    ratio: Array = target.odds(wanted) / target.odds(assumed)
    return ratio


def log_shift(target: Target, assumed: Array, wanted: Array) -> Array:
    """Return what the same change adds to the logits."""
    with np.errstate(divide="ignore"):
        shift: Array = np.log(target.odds(wanted)) - np.log(target.odds(assumed))
    return shift


def scored_mix(prevalence: Array, cases: Array, others: Array, multi_label: bool) -> Array:
    """Return the class mix at which risks are judged on samples with these counts by class.

    That is the training prevalence, unless the counts are further from it than chance allows, as
    those of a benchmark's balanced test set are. It is then the samples' own mix.
    """
    expected = prevalence * (cases + others)
    by_chance = _CHANCE_DEVIATIONS * np.sqrt(expected * (1 - prevalence)) + 1
    if (np.abs(cases - expected) <= by_chance).all():
        return prevalence
    return mix_of(cases, others, multi_label)


def mix_of(cases: Array, others: Array, multi_label: bool) -> Array:
    """Return the class mix of samples with these counts by class."""
    if multi_label:
        return shares_of(np.stack([cases, others], axis=1))[:, 0]
    return shares_of(cases)


def meaning_of_outputs(
    target: Target,
    prevalence: Array,
    assumed: Array,
    class_mix: Array | None = None,
    whose: str = "the training",
) -> str:
    """Return what a model's probabilities and predictions mean, under any given `class_mix`."""
    if class_mix is not None:
        return mix_in_force(target, class_mix)
    risks = f"The probabilities are risks at {whose} prevalence: {_shares(target, prevalence)}."
    is_balanced = np.allclose(assumed, target.balanced_mix)
    if target.multi_label and is_balanced:
        return f"{risks} A label is predicted where its risk is above its prevalence."
    if is_balanced:
        return (
            f"{risks} The prediction treats all classes as equally important: it is the class with "
            "the highest ratio of risk to prevalence, which need not be the likeliest class."
        )
    if np.allclose(assumed, prevalence):
        rule = (
            "each label with a risk of 50% or more" if target.multi_label else "the likeliest class"
        )
        return f"{risks} The prediction is {rule}."
    return f"{risks} The prediction is the likeliest answer at {_shares(target, assumed)}."


def mix_in_force(target: Target, mix: Array) -> str:
    """Return the sentence for probabilities and predictions that both assume this class mix."""
    if np.allclose(mix, target.balanced_mix):
        assumed = "equally common classes"
        if target.multi_label:
            assumed = "that half of all samples have each label"
        return (
            f"Class mix in force: balanced. The probabilities and predictions assume {assumed}, so "
            "the probabilities are not real-world risks."
        )
    return (
        f"Class mix in force: {_shares(target, mix)}. The probabilities are risks at those shares, "
        "and the prediction is the likeliest answer there."
    )


def _shares(target: Target, mix: Array) -> str:
    commonest_first = np.argsort(-mix, kind="stable")
    return listing(f"{target.classes[label]} {100 * mix[label]:.3g}%" for label in commonest_first)


def given_mix(mix: str | Mapping[str, float], target: Target) -> Array:
    """Return shares from a mapping, or from text such as `healthy=0.98,ill=0.02`.

    With one class a sample, counts work too.
    """
    classes = target.classes
    pairs = named_values(mix, classes)
    if pairs is None:
        raise unknown(
            "class mix", str(mix), ["balanced", "training", f"{CLIENT}NAME", "A=0.9,B=0.1"]
        )
    shares = {}
    for name, value in pairs:
        if name not in classes:
            raise unknown("class", name, classes)
        try:
            shares[name] = float(value)
        except (TypeError, ValueError):
            shares[name] = math.nan
        if not 0 <= shares[name] < math.inf:
            raise FedtailError(f"The share of {name} must be a number of 0 or more, not {value!r}.")
        if target.multi_label and not 0 < shares[name] < 1:
            raise FedtailError(f"The share of {name} must be above 0 and below 1, not {value!r}.")
    missing = [name for name in classes if name not in shares]
    if missing:
        raise FedtailError(
            f"The class mix needs a share for every class. It lacks {listing(missing)}."
        )
    total = 1.0 if target.multi_label else sum(shares.values())
    if total == 0:
        raise FedtailError("The class mix gives every class a share of 0.")
    return np.array([shares[name] / total for name in classes])


def named_values(
    given: str | Mapping[Any, Any], classes: Sequence[str]
) -> list[tuple[str, Any]] | None:
    """Return the name and the value of each `name=value`, or None for text of another form.

    A class's name may hold commas and equals signs.
    """
    if not isinstance(given, str):
        return [(str(name), value) for name, value in given.items()]
    pairs = []
    unfinished = []
    for piece in given.split(","):
        unfinished.append(piece)
        text = ",".join(unfinished).strip()
        is_only_a_name = any(f"{name},".startswith(f"{text},") for name in classes)
        if "=" in piece and not is_only_a_name:
            name, _, value = text.rpartition("=")
            pairs.append((name.strip(), value))
            unfinished.clear()
    return None if unfinished else pairs
