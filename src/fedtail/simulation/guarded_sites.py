"""Simulated sites under masks and noise, which pass through the same `Guard` as real ones."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedtail import files
from fedtail.config.schema import Config
from fedtail.errors import FedtailError, RefusalError
from fedtail.privacy.fixed_point import UnsummableError
from fedtail.privacy.key_roster import KeyRoster, check_cohort, public_text
from fedtail.privacy.sessions import Member, Session, framed
from fedtail.sums.federation import Federation
from fedtail.sums.guard import Guard, Work
from fedtail.sums.masks import Greet, Masked, Masks, offer_reply, statistics_in
from fedtail.sums.noise import budget_of, is_bounded, noised
from fedtail.sums.policy import Policy
from fedtail.sums.statistic import Reply, Request, Statistic
from fedtail.sums.transport import Transport


def simulated_federation(
    sites: Transport, names: Sequence[str], policy: Policy, config: Config
) -> Federation:
    """Return the federation of some sites, with the run's masks and noise at those `names`."""
    privacy, masks = config.privacy, None
    if privacy.secure:
        check_cohort(len(names))
    if privacy.secure or privacy.epsilon is not None:
        sites = guarded = GuardedSites(sites, names, policy, config)
        samples = sum(sizes.get("training", 0) for sizes in sites.sizes.values())
        masks = Masks(guarded, guarded.roster, samples) if privacy.secure else None
    return Federation(sites, policy.disclosure, seed=config.seed, masks=masks)


class _SessionInMemory:
    """One simulated site's keys."""

    def __init__(self, identity: Ed25519PrivateKey, member: Member) -> None:
        self._offer = member.offer(identity)
        self._member = member
        self._session: Session | None = None

    def greet(self, request: Greet) -> Reply:
        return offer_reply(self._offer)

    def answer(self, request: Masked, seal: Callable[[Session], Reply]) -> Reply:
        self._session = self._session or Session(self._member, request.offers)
        return seal(self._session)


@dataclass(frozen=True)
class _SeededNoise:
    """Noise from the run's seed, which repeats and so protects nobody."""

    config: Config

    def release(self, statistic: Statistic, work: Work, sites: int) -> Reply:
        reply = work(statistic)
        # A simulation's scores are exact, since they are the experimenter's.
        if not is_bounded(statistic):
            return reply
        purpose = framed("noise", str(self.config.seed), statistic.name, reply.site)
        budget = budget_of(self.config.privacy, sites)
        return noised(statistic, reply, budget, hashlib.sha256(purpose).digest())


class GuardedSites(Transport):
    """Has another transport work out the exact replies, and puts each through its site's guard."""

    def __init__(
        self, sites: Transport, names: Sequence[str], policy: Policy, config: Config
    ) -> None:
        self.sizes = sites.sizes
        self.pseudo_sites = sites.pseudo_sites
        self._sites = sites
        identities = {name: Ed25519PrivateKey.generate() for name in names}
        self.roster = KeyRoster({name: public_text(key) for name, key in identities.items()})
        terms = files.digest(config.flat())
        noise = None if config.privacy.epsilon is None else _SeededNoise(config)
        self._guards = {}
        for name, identity in identities.items():
            session = None
            if config.privacy.secure:
                member = Member(name, X25519PrivateKey.generate(), self.roster, terms)
                session = _SessionInMemory(identity, member)
            self._guards[name] = Guard(name, policy, session, noise)

    def exchange(
        self, requests: Sequence[Request], names: Sequence[str], everyone: bool
    ) -> Iterator[list[Reply]]:
        first = requests[0]
        statistics = [statistic for request in requests for statistic in statistics_in(request)]
        working = [name for name in names if statistics]
        if isinstance(first, Masked):
            working = list(filter(first.needs_share_of, names))
        exact = self._sites.exchange(statistics, working, True) if working else iter(())
        for name in names:
            replies = next(exact) if name in working else []
            if name in self._guards:
                replies = self._guarded(name, requests, iter(replies))
            yield replies
        # A pool is free again only once its results have run out.
        next(exact, None)

    def _guarded(
        self, name: str, requests: Sequence[Request], exact: Iterator[Reply]
    ) -> list[Reply]:
        try:
            return [self._guards[name].reply(each, lambda _: next(exact)) for each in requests]
        except (RefusalError, UnsummableError) as error:
            kind = UnsummableError if isinstance(error, UnsummableError) else FedtailError
            asked = statistics_in(requests[0])[0].name
            raise kind(f"{name} refuses the {asked}: {error}.") from None
