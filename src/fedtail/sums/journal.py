"""The journal of a run's exchanges: their traffic, what they disclosed, and sums to resume from."""

import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from typing_extensions import TypedDict

from fedtail import checkpoint, files
from fedtail.sums.arguments import DIGEST_BYTES, LARGE_BYTES, digest_of
from fedtail.sums.statistic import Statistic, Tensors, size
from fedtail.sums.total import Total

#: Sums are stored only if asking for them took longer than this, plus the time that writing them
#: takes at the second rate. Others are simply asked for again.
_LEAST_SECONDS, _BYTES_A_SECOND = 0.05, 20e6


@dataclass
class Exchange:
    """One trip to the sites and back."""

    #: The payloads' bytes, over all sites.
    bytes_down: int = 0
    bytes_up: int = 0
    #: The names of the items that the sites sent.
    items: set[str] = field(default_factory=set)


class PartialTotal(TypedDict):
    """A query or a scoring that went ahead without some of the sites."""

    round: int
    request: str
    contributors: list[str]
    missing: list[str]


class SentArguments(TypedDict):
    """The digests of the large arguments that were sent, and the sites that they went to."""

    digests: list[str]
    sites: list[str]


def _ignore(_: int) -> None:
    """Show no progress."""


class Journal:
    """Counts what has passed. With a `folder`, it also stores sums, so that a fit can resume."""

    def __init__(self) -> None:
        self.exchanges = 0
        self.bytes_down = 0
        self.bytes_up = 0
        #: The names of the items that sites have sent.
        self.items: set[str] = set()
        #: The totals that lacked a site, until whoever records them takes them.
        self.partial_totals: list[PartialTotal] = []
        self.folder: Path | None = None
        #: Is told the number of exchanges after each one.
        self.on_exchange: Callable[[int], None] = _ignore
        #: For each large argument by its digest, the sites that have it.
        self._holders: dict[str, set[str]] = {}
        self._last = Exchange()

    def record(self, exchange: Exchange) -> None:
        """Count an exchange."""
        self._last = exchange
        self.exchanges += 1
        self.bytes_down += exchange.bytes_down
        self.bytes_up += exchange.bytes_up
        self.items |= exchange.items
        self.on_exchange(self.exchanges)

    def note_absences(self, number: int, statistic: Statistic, total: Total) -> None:
        """Note a total of this round as partial, if some site is missing from it."""
        if total.absent:
            self.partial_totals.append(
                {
                    "round": number,
                    "request": statistic.name,
                    "contributors": sorted(total.by_site),
                    "missing": sorted(total.absent),
                }
            )

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """Leave the block's traffic out, as that of exchanges which only inspect a model."""
        before = self.bytes_down, self.bytes_up
        yield
        self.bytes_down, self.bytes_up = before

    def bytes_to_send(self, statistics: Sequence[Statistic], sites: Collection[str]) -> int:
        """Return the bytes of these statistics' arguments that the sites do not have yet."""
        total = 0
        for statistic in statistics:
            for tensor in statistic.payload():
                if tensor.nbytes < LARGE_BYTES or not statistic.sends_once():
                    total += tensor.nbytes * len(sites)
                    continue
                holders = self._holders.setdefault(digest_of(tensor), set())
                lacking = len(set(sites) - holders)
                total += tensor.nbytes * lacking + DIGEST_BYTES * len(sites)
                holders.update(sites)
        return total

    def sent_arguments(self) -> SentArguments:
        """Return which large arguments have been sent, in the form that a checkpoint keeps."""
        sites = set().union(*self._holders.values())
        return {"digests": sorted(self._holders), "sites": sorted(sites)}

    def recall(self, sent: SentArguments) -> None:
        """Take it that the sites still have the large arguments of an earlier attempt."""
        self._holders = {digest: set(sent["sites"]) for digest in sent["digests"]}

    def keep(self, statistics: Sequence[Statistic], sums: list[Tensors], seconds: float) -> None:
        """Store the sums of the last exchange, which took so many seconds, if that pays."""
        length = sum(size(tensors.values()) for tensors in sums)
        if self.folder is None or seconds < _LEAST_SECONDS + length / _BYTES_A_SECOND:
            return
        files.make_folder(self.folder.parent)
        state = {
            "asked": digest_of(statistics),
            "sums": sums,
            "traffic": [self._last.bytes_down, self._last.bytes_up],
            "items": sorted(self._last.items),
            "sites": self.sent_arguments()["sites"],
        }
        checkpoint.save(self._path(self.exchanges), state)

    def replayed(self, statistics: Sequence[Statistic]) -> list[Tensors] | None:
        """Return the stored sums, if an earlier attempt's next exchange asked exactly this."""
        if self.folder is None or not self._path(self.exchanges + 1).exists():
            return None
        stored = checkpoint.load(self._path(self.exchanges + 1))
        if stored["asked"] != digest_of(statistics):
            return None
        self.bytes_to_send(statistics, stored["sites"])
        bytes_down, bytes_up = stored["traffic"]
        self.record(Exchange(bytes_down, bytes_up, set(stored["items"])))
        sums: list[Tensors] = stored["sums"]
        return sums

    def stored_exchanges(self) -> int:
        """Return how many exchanges' sums the folder has."""
        return 0 if self.folder is None else len(list(self.folder.glob("exchange-*")))

    def discard(self) -> None:
        """Delete the stored sums, once the model is safe."""
        if self.folder is not None:
            shutil.rmtree(self.folder, ignore_errors=True)
        self.folder = None

    def _path(self, number: int) -> Path:
        assert self.folder is not None
        return self.folder / f"exchange-{number}.safetensors"
