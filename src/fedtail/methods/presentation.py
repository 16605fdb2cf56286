"""What a report must know of the built-in parts, so that no other package has to name one."""

from collections.abc import Iterable
from dataclasses import dataclass

from fedtail.methods.registry import BUILT_IN, DEFAULT_WEIGHTS

RECOMMENDED = "fedtail"
#: These methods take the first colours in every report, so that figures from several go together.
FIXED_LOOKS = ("fedavg", RECOMMENDED, "crepa", "crepa+ci", "uniform", "direct", "fedgrab", "creff")

#: What to add to a method for client effects, and for effects without dropping anyone.
ADD_FOR_EFFECTS = "+influence or +ci"
ADD_FOR_EFFECTS_ONLY = "+influence(drop=0)"

#: Their effects are changes in log-likelihood. Other parts' effects have scales of their own.
_EFFECTS_IN_NATS = frozenset({"influence"})


@dataclass(frozen=True)
class WeightGaussians:
    """The columns of `clients.csv` in which a part logs a Gaussian over each client's weight."""

    part: str
    #: The part's name in a sentence.
    title: str
    mean_column: str
    deviation_column: str


_WEIGHT_GAUSSIANS = {"crepa": WeightGaussians("crepa", "CRePA", "crepa_mean", "crepa_deviation")}


def effects_in_nats(parts: Iterable[str]) -> bool:
    """Return whether these parts' estimated effects are in nats, as the audit's are."""
    return not _EFFECTS_IN_NATS.isdisjoint(parts)


def weight_gaussians(parts: Iterable[str]) -> WeightGaussians | None:
    """Return where one of these parts logs its Gaussians, or None if none of them learns any."""
    for part in parts:
        if part in _WEIGHT_GAUSSIANS:
            return _WEIGHT_GAUSSIANS[part]
    return None


def working_parts(parts: Iterable[str], has_rounds: bool) -> list[str]:
    """Return a method's parts, less the default weights where nothing is averaged."""
    return [part for part in parts if has_rounds or part != DEFAULT_WEIGHTS]


def multi_label_parts() -> list[str]:
    """Return the built-in parts that take several labels, at their default options."""
    return [name for name, part in BUILT_IN.items() if part().supports_multi_label()]
