"""Reading `threshold`, `sensitivity` and `specificity`, which each set an operating point."""

import math
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedtail.data import names
from fedtail.data.targets import Target
from fedtail.errors import FedtailError, unknown
from fedtail.scoring.class_mix import named_values
from fedtail.scoring.promises import Rate

#: A number for one class, or for some of several labels: a mapping, or text such as `ill=0.9`.
ByClass = str | Mapping[Any, float]

#: What each flag takes, with a usual value.
_TAKES = {
    "--threshold": ("a risk", 0.05),
    "--sensitivity": ("a share", 0.9),
    "--specificity": ("a share", 0.95),
    "--coverage": ("a share", 0.9),
}


@dataclass(frozen=True)
class Aim:
    """What the user asks of one class's threshold."""

    label: int
    #: The rate that should reach `value`. None if `value` is the threshold itself.
    rate: Rate | None
    value: float

    @property
    def flag(self) -> str:
        return f"--{self.rate or 'threshold'}"


def aims_of(
    target: Target,
    threshold: ByClass | None,
    sensitivity: ByClass | None,
    specificity: ByClass | None,
) -> list[Aim]:
    """Return the operating points that are asked for, or refuse those that conflict."""
    aims = [
        *_aims_for(target, None, threshold),
        *_aims_for(target, "sensitivity", sensitivity),
        *_aims_for(target, "specificity", specificity),
    ]
    earlier: dict[int, Aim] = {}
    for aim in aims:
        first, name = earlier.setdefault(aim.label, aim), target.classes[aim.label]
        if first is not aim and first.flag == aim.flag:
            raise FedtailError(f"{aim.flag} names {name} twice.")
        if first is not aim:
            raise FedtailError(
                f"{first.flag} and {aim.flag} both set the threshold of {name}, which has only "
                "one. Keep one of them: the other's figure follows from it, and is stated."
            )
    if len(aims) > 1 and not target.multi_label:
        first_name, second_name = (target.classes[aim.label] for aim in aims[:2])
        raise FedtailError(
            "An operating point takes one class, since a sample gets one prediction, and got "
            f"{first_name} and {second_name}. For a promise to every class, use --coverage."
        )
    return aims


def share_of(given: Any, flag: str) -> float:
    """Return a flag's number, which must lie between 0 and 1."""
    share = _number(given)
    if 0 < share < 1:
        return share
    what, usual = _TAKES[flag]
    text = f"{flag} takes {what} above 0 and below 1, such as {usual}, not {given!r}."
    percent = _number(str(given).strip().removesuffix("%"))
    if 0 < percent < 100 and share != 1:
        text += f" For {percent:g}%, write {percent / 100:g}."
    raise FedtailError(text)


def _aims_for(target: Target, rate: Rate | None, given: ByClass | None) -> list[Aim]:
    """Return what one of the three keywords asks for."""
    if given is None:
        return []
    flag, classes = f"--{rate or 'threshold'}", target.classes
    pairs = named_values(given, classes) if isinstance(given, str | Mapping) else None
    if not pairs:
        what, usual = _TAKES[flag]
        example = shlex.quote(f"{given if str(given) in classes else classes[-1]}={usual}")
        raise FedtailError(
            f"{flag} takes a class and {what}, such as {example}, and got {given!r}."
        )
    aims = []
    for name, value in pairs:
        (label,) = names.positions([name], classes)
        if label < 0:
            raise unknown("class", name, classes)
        aims.append(Aim(label, rate, share_of(value, flag)))
    return aims


def _number(given: Any) -> float:
    try:
        return float(given)
    except (TypeError, ValueError):
        return math.nan
