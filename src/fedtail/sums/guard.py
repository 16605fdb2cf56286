"""The last step before a reply leaves a site, simulated or real: its noise, and then its masks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from fedtail.errors import RefusalError
from fedtail.privacy.sessions import Session
from fedtail.sums.masks import Greet, Masked, check_request, sealed
from fedtail.sums.policy import Policy
from fedtail.sums.statistic import Reply, Request, Statistic

#: Gives a site's exact reply to a statistic.
Work = Callable[[Statistic], Reply]


class Sessions(Protocol):
    """Where a site keeps its keys for the masks."""

    def greet(self, request: Greet) -> Reply:
        """Begin a session, and return the site's signed offer."""

    def answer(self, request: Masked, seal: Callable[[Session], Reply]) -> Reply:
        """Return the reply that `seal` makes in the present session."""


class Noise(Protocol):
    """Where a site's noise comes from, and who is charged for it."""

    def release(self, statistic: Statistic, work: Work, sites: int) -> Reply:
        """Return the reply with noise. Under masks, so many `sites` share the noise."""


@dataclass(frozen=True)
class Guard:
    """Holds a site to the run's privacy. No reply goes around it."""

    site: str
    policy: Policy
    #: Only in a secure run, and only in a private one.
    sessions: Sessions | None = None
    noise: Noise | None = None

    def reply(self, request: Request, work: Work) -> Reply:
        """Return what may leave."""
        if self.sessions is None and isinstance(request, Statistic):
            return self._released(request, work, sites=1)
        if self.sessions is not None and isinstance(request, Greet):
            return self.sessions.greet(request)
        if self.sessions is not None and isinstance(request, Masked):
            return self.sessions.answer(request, lambda keys: self._sealed(request, work, keys))
        raise RefusalError("it masks all of a secure run's replies, and no others")

    def _sealed(self, request: Masked, work: Work, session: Session) -> Reply:
        check_request(request, session)
        replies = [Reply(self.site) for _ in request.inner]
        if request.needs_share_of(self.site):
            replies = [self._released(each, work, len(session.sites)) for each in request.inner]
        return sealed(request, replies, session, self.policy)

    def _released(self, statistic: Statistic, work: Work, sites: int) -> Reply:
        if self.noise is None:
            return work(statistic)
        return self.noise.release(statistic, work, sites)
