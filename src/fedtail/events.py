"""How a run tells whoever is watching what it is doing."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from fedtail.errors import without_folders


class NoticeKind(StrEnum):
    """What sort of thing a notice says. Code picks notices by this, and never by their words."""

    #: What is going on. It calls for no second look.
    ROUTINE = "routine"
    #: Something that was left out, changed or assumed, or that makes a result doubtful.
    CAUTION = "caution"
    #: Files were passed over, so there are fewer samples than the user may expect.
    SKIPPED_FILES = "skipped files"
    #: Some cells of new data may not mean to the model what they mean to the user.
    DOUBTFUL_CELLS = "doubtful cells"


@dataclass(frozen=True)
class Notice:
    """Something the user should know.

    `text` is stored in summaries, model cards and logs, which people share. So it gives only
    counts and the names of columns, classes and sites. A notice that is clearer with a cell's
    text, one person's value or an image's file name says it all again in `with_cells`, which only
    the terminal of whoever holds the data shows. The folders of any path in `text` go there too.
    """

    text: str
    kind: NoticeKind = NoticeKind.CAUTION
    with_cells: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        shareable = without_folders(self.text)
        if shareable != self.text:
            object.__setattr__(self, "with_cells", self.in_full)
            object.__setattr__(self, "text", shareable)

    @property
    def in_full(self) -> str:
        """The words for whoever holds the data. They must not be stored or sent."""
        return self.with_cells or self.text

    def prefixed(self, prefix: str) -> "Notice":
        """Return the notice with some words in front, such as its table's name."""
        with_cells = prefix + self.with_cells if self.with_cells else ""
        return replace(self, text=prefix + self.text, with_cells=with_cells)


@dataclass(frozen=True)
class Working:
    """Long work other than training has got this far."""

    title: str
    done: int
    total: int
    unit: str = "sample"


@dataclass(frozen=True)
class Connected:
    """A deployment's sites have come or gone."""

    here: list[str]
    away: list[str]
    #: The hash of the plan that each connected site has pinned. None if it has pinned none.
    plans: dict[str, str | None] = field(default_factory=dict)

    @property
    def text(self) -> str:
        here = f"Connected: {', '.join(self.here) or 'no site'}."
        return f"{here} Not connected: {', '.join(self.away)}." if self.away else here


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
class Exchanged:
    """A fit from sums has had this many exchanges with its sites."""

    run: str
    exchanges: int


@dataclass(frozen=True)
class Scored:
    """A run has scored a round on one split. `row` is that of `metrics.csv`."""

    run: str
    row: dict[str, Any]


@dataclass(frozen=True)
class Failed:
    """A run in another process has stopped for this reason."""

    reason: str


Event = Notice | Connected | Working | Planned | Reached | Exchanged | Scored | Failed
Monitor = Callable[[Event], None]


def silent(_: Event) -> None:
    """Show nothing: the monitor of work that nobody watches."""


def texts(notices: Iterable[Notice]) -> list[str]:
    """Return the notices' words, as a summary stores them."""
    return list(dict.fromkeys(notice.text for notice in notices))


def full_texts(notices: Iterable[Notice]) -> list[str]:
    """Return the notices' words with any cells, for the terminal of whoever holds the data."""
    return [notice.in_full for notice in notices]
