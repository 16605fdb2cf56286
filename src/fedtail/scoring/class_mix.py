"""The class mix that a model's probabilities assume, and moving them to another one."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedtail.data.dataset import Array
from fedtail.data.targets import Target
from fedtail.errors import FedtailError, listing, unknown

CLIENT = "client:"


def odds_ratio(target: Target, assumed: Array, wanted: Array) -> Array:
    """Return what Bayes' rule multiplies by when only the classes' frequencies change."""
    ratio: Array = target.odds(wanted) / target.odds(assumed)
    return ratio


def log_shift(target: Target, assumed: Array, wanted: Array) -> Array:
    """Return what the same change adds to the logits."""
    with np.errstate(divide="ignore"):
        shift: Array = np.log(target.odds(wanted)) - np.log(target.odds(assumed))
    return shift


def given_mix(mix: str | Mapping[str, float], target: Target) -> Array:
    """Return shares from a mapping, or from text such as `healthy=0.98,ill=0.02`.

    With one class a sample, counts work too.
    """
    classes = target.classes
    pairs = named_values(mix)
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


def named_values(given: str | Mapping[Any, Any]) -> list[tuple[str, Any]] | None:
    """Return the name and the value of each `name=value`, or None for text of another form.

    A class's name may hold a comma.
    """
    if not isinstance(given, str):
        return [(str(name), value) for name, value in given.items()]
    pairs = []
    unfinished = []
    for piece in given.split(","):
        unfinished.append(piece)
        if "=" in piece:
            name, _, value = ",".join(unfinished).rpartition("=")
            pairs.append((name.strip(), value))
            unfinished.clear()
    return None if unfinished else pairs
