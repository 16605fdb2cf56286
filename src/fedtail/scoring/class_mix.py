"""The class mix that a model's probabilities assume, and moving them to another one."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedtail.data.dataset import Array
from fedtail.errors import FedtailError, listing, unknown

CLIENT = "client:"


def shares_of(counts: Any) -> Array:
    """Return counts as shares. A class never seen counts as half a sample, not as impossible."""
    floored = np.maximum(np.asarray(counts, np.float64), 0.5)
    shares: Array = floored / floored.sum(axis=-1, keepdims=True)
    return shares


def log_shift(assumed: Array, wanted: Array) -> Array:
    """Return what Bayes' rule adds to the logits when only the classes' frequencies change."""
    with np.errstate(divide="ignore"):
        shift: Array = np.log(wanted) - np.log(assumed)
    return shift


def given_mix(mix: str | Mapping[str, float], classes: Sequence[str]) -> Array:
    """Return shares from a mapping, or from text such as `healthy=0.98,ill=0.02`. Counts work."""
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
    missing = [name for name in classes if name not in shares]
    if missing:
        raise FedtailError(
            f"The class mix needs a share for every class. It lacks {listing(missing)}."
        )
    total = sum(shares.values())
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
