"""How a run tells whoever is watching what it is doing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Notice:
    """Something the user should know."""

    text: str
    #: Whether it only says what is going on, and calls for no second look.
    routine: bool = False


@dataclass(frozen=True)
class Working:
    """Long work before training has got this far."""

    title: str
    done: int
    total: int


@dataclass(frozen=True)
class Planned:
    """Training is about to start."""

    runs: int
    rounds: int


@dataclass(frozen=True)
class Reached:
    """A run has finished this round, or has resumed from it."""

    run: str
    round: int
    resumed: bool = False


@dataclass(frozen=True)
class Scored:
    """A run has scored a round on one split. `row` is that of `metrics.csv`."""

    run: str
    row: dict[str, Any]


Event = Notice | Working | Planned | Reached | Scored
Monitor = Callable[[Event], None]


def silent(_: Event) -> None:
    """The monitor that shows nothing."""
