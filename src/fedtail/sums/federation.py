"""`Federation`: the one way in which a server learns anything from its sites."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from fedtail.errors import DivergedError, listing
from fedtail.sums.checks import check_layout
from fedtail.sums.journal import Exchange, Journal
from fedtail.sums.policy import Disclosure, UndeclaredError
from fedtail.sums.statistic import Item, RejectedError, Reply, Statistic, Tensors, finite, size
from fedtail.sums.total import Total
from fedtail.sums.transport import Transport

if TYPE_CHECKING:
    from fedtail.sums.masks import Masks


def _ignore(_: str) -> None:
    """Show no warning."""


class Federation:
    """Sums statistics over the sites of a transport, under any masks, and keeps a journal."""

    def __init__(
        self,
        transport: Transport,
        disclosure: Disclosure,
        *,
        seed: int = 0,
        allowed: Collection[str] | None = None,
        masks: "Masks | None" = None,
        warn: Callable[[str], None] = _ignore,
    ) -> None:
        """`allowed` names the optional items that every site allows. By default that is all."""
        self.transport = transport
        self.disclosure = disclosure
        #: The run's seed, from which a learner takes all its randomness.
        self.seed = seed
        self.allowed = frozenset(disclosure.optional if allowed is None else allowed)
        self.masks = masks
        #: Tells the user something, now and in the run's report.
        self.warn = warn
        self.journal = Journal()

    @property
    def needs_layouts(self) -> bool:
        """Whether masks or the checks of real sites' replies will read a statistic's layout."""
        return self.masks is not None or self.transport.is_remote

    def allows(self, item: Item) -> bool:
        """Return whether this run declares an item, and every site allows it."""
        declared = self.disclosure.items.get(item.name)
        return declared is not None and (not declared.optional or declared.name in self.allowed)

    def sum(self, *statistics: Statistic) -> list[Tensors]:
        """Return each statistic's sums over all sites, in double precision, from one exchange.

        Every site must answer. After an interruption, sums that the journal has are not asked for
        again.
        """
        stored = self.journal.replayed(statistics)
        if stored is not None:
            return stored
        began = time.perf_counter()
        totals = self.totals(statistics, checks_layout=True)
        for statistic, total in zip(statistics, totals, strict=True):
            if total.invalid:
                raise DivergedError(
                    f"{listing(total.invalid, 5)} answered {statistic.name} with NaN or infinity."
                )
        sums = [total.sums for total in totals]
        self.journal.keep(statistics, sums, time.perf_counter() - began)
        return sums

    def total(
        self,
        statistic: Statistic,
        sites: Sequence[str] | None = None,
        *,
        weights: Mapping[str, float] | None = None,
        everyone: bool = True,
    ) -> Total:
        """Return one statistic's total. The arguments are those of `totals`."""
        return self.totals([statistic], sites, weights=weights, everyone=everyone)[0]

    def totals(
        self,
        statistics: Sequence[Statistic],
        sites: Sequence[str] | None = None,
        *,
        weights: Mapping[str, float] | None = None,
        everyone: bool = True,
        checks_layout: bool = False,
    ) -> list[Total]:
        """Return each statistic's total from one exchange, with what sites showed and who failed.

        `sites` says whom to ask, in the order of summing. Under masks all are asked anyway.
        `weights` multiply each site's sums. Real sites may be absent unless `everyone` is set.
        """
        for statistic in statistics:
            self.disclosure.check_listed(statistic)
        if sites is None:
            sites = self._concerned(statistics)
        totals = [Total() for _ in statistics]
        exchange = Exchange()
        asked = list(sites)
        if self.masks is not None:
            in_roster = [name for name in sites if name in self.masks.sites]
            asked = [name for name in sites if name not in self.masks.sites]
            if in_roster:
                self.masks.add_up(statistics, in_roster, weights, totals, exchange)
                exchange.bytes_down += self.journal.bytes_to_send(statistics, self.masks.sites)
        if asked:
            self._add_up(statistics, asked, weights, everyone, totals, exchange, checks_layout)
        for statistic, total in zip(statistics, totals, strict=True):
            exchange.items |= self._items_in(statistic, total)
        self.journal.record(exchange)
        return totals

    def _concerned(self, statistics: Sequence[Statistic]) -> list[str]:
        """Return the sites that have something to add to any of these statistics."""
        return [
            name
            for name, sides in self.transport.sizes.items()
            if any(statistic.is_for(name, sides) for statistic in statistics)
        ]

    def _add_up(
        self,
        statistics: Sequence[Statistic],
        sites: Sequence[str],
        weights: Mapping[str, float] | None,
        everyone: bool,
        totals: Sequence[Total],
        exchange: Exchange,
        checks_layout: bool,
    ) -> None:
        """Ask these sites without masks, and add their replies to the totals as they arrive."""
        transport = self.transport
        replied = set()
        for replies in transport.exchange(statistics, sites, everyone):
            name = replies[0].site
            replied.add(name)
            for statistic, reply, total in zip(statistics, replies, totals, strict=True):
                if not statistic.is_for(name, transport.sizes[name]):
                    continue
                if checks_layout and not transport.is_remote:
                    self._check_declared(statistic, reply)
                payload = reply.tensors()
                if name not in transport.pseudo_sites:
                    exchange.bytes_up += size(payload)
                if self.masks is not None:
                    reply.shown = {}
                if finite(payload):
                    total.include(reply, 1.0 if weights is None else weights[name])
                else:
                    total.invalid.append(name)
        for total in totals:
            total.absent += [name for name in sites if name not in replied]
        counted = [name for name in sites if name not in transport.pseudo_sites]
        exchange.bytes_down += self.journal.bytes_to_send(statistics, counted)

    def _check_declared(self, statistic: Statistic, reply: Reply) -> None:
        """Refuse in a simulation what the server of real sites would reject."""
        try:
            check_layout(reply.summed, statistic.layout(), self.transport.sizes[reply.site])
        except RejectedError as error:
            raise UndeclaredError(
                f"{type(statistic).__name__}.compute does not keep to its layout: {error}."
            ) from None

    def _items_in(self, statistic: Statistic, total: Total) -> set[str]:
        """Return the names of the items that sites sent for a total."""
        if not total.by_site:
            return set()
        shown = set().union(*(reply.shown for reply in total.by_site.values()))
        items = [*statistic.named_items(), *statistic.implied_items()]
        items += map(self.disclosure.item, (*total.sums, *shown))
        return {item.name for item in items}
