"""The class mix that a model's probabilities assume, and moving them to another one."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedtail.data.dataset import Array
from fedtail.errors import FedtailError, listing, unknown

CLIENT = "client:"


def shares_of(counts: Any) -> Array:
    """Counts as shares. A class that was never seen counts as half a sample, not as impossible."""
    floored = np.maximum(np.asarray(counts, np.float64), 0.5)
    shares: Array = floored / floored.sum(axis=-1, keepdims=True)
    return shares


def log_shift(assumed: Array, wanted: Array) -> Array:
    """What to add to the logits, by Bayes' rule, when only the classes' frequencies change."""
    with np.errstate(divide="ignore"):
        shift: Array = np.log(wanted) - np.log(assumed)
    return shift


def given_mix(mix: str | Mapping[str, float], classes: Sequence[str]) -> Array:
    """Shares from a mapping or from text such as `healthy=0.98,ill=0.02`. Counts work too."""
    pairs: list[tuple[str, Any]]
    if isinstance(mix, str):
        pairs, name = [], ""
        for piece in mix.split(","):  # A class's name may hold a comma.
            name, equals, value = (name + piece).rpartition("=")
            pairs += [(name.strip(), value)] if equals else []
            name = "" if equals else f"{value},"
        if name:
            raise unknown(
                "class mix", mix, ["balanced", "training", f"{CLIENT}NAME", "A=0.9,B=0.1"]
            )
    else:
        pairs = [(str(name), value) for name, value in mix.items()]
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
    if missing := [name for name in classes if name not in shares]:
        raise FedtailError(
            f"The class mix needs a share for every class. It lacks {listing(missing)}."
        )
    if not (total := sum(shares.values())):
        raise FedtailError("The class mix gives every class a share of 0.")
    return np.array([shares[name] / total for name in classes])
