"""`Transport`: how requests reach the sites, and the simplest way, which is a function call."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence

from fedtail.sums.site import Site, answer
from fedtail.sums.statistic import Reply, Request, SideSizes, Statistic


class Transport(ABC):
    """Wherever the sites run: in this process, in workers, or on machines of their own."""

    #: Each site's number of rows on each side, as far as the server knows them.
    sizes: Mapping[str, SideSizes]
    #: Those of `sizes` that hold a benchmark's test samples, which belong to no site. Their traffic
    #: is not counted, and they use no masks.
    pseudo_sites: frozenset[str] = frozenset()
    #: Whether the sites are on other machines, so that their replies have to be checked.
    is_remote = False

    @abstractmethod
    def exchange(
        self, requests: Sequence[Request], names: Sequence[str], everyone: bool
    ) -> Iterator[list[Reply]]:
        """Yield each of these sites' replies to the requests, in order, less any site that failed.

        With `everyone`, a site that cannot reply stops the run.
        """

    def postpone(self, work: Callable[[], None]) -> None:
        """Do work that asks the sites: now, or with the next exchange where that saves a trip."""
        work()


class InProcess(Transport):
    """Sites that answer in this process, one after another."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self._sites = {site.name: site for site in sites}
        self.sizes = {site.name: site.sizes for site in sites}

    def exchange(
        self, requests: Sequence[Request], names: Sequence[str], everyone: bool
    ) -> Iterator[list[Reply]]:
        statistics = [request for request in requests if isinstance(request, Statistic)]
        for name in names:
            yield [answer(statistic, [self._sites[name]])[0] for statistic in statistics]
