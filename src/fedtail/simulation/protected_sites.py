"""Simulated clients that add noise and masks with the code that real sites use."""

import hashlib
from collections.abc import Iterator, Sequence

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedtail import files
from fedtail.config.schema import Config
from fedtail.errors import FedtailError, RefusalError
from fedtail.federation.disclosure import Exit
from fedtail.federation.messages import Headcount, Query, Reply, Request
from fedtail.federation.protected.masked import (
    Greet,
    Masked,
    has_a_share,
    offer_reply,
    sealed,
    unwrapped,
)
from fedtail.federation.protected.pooled_description import counts_in
from fedtail.federation.protected.releases import budget_of, noised
from fedtail.federation.protected.secure_clients import SecureClients, SlotsFor
from fedtail.federation.totals import Clients
from fedtail.methods.method import Method
from fedtail.privacy.fixed_point import UnsummableError
from fedtail.privacy.key_roster import KeyRoster, check_cohort, public_text
from fedtail.privacy.sessions import Member, Session, framed


def protected(
    clients: Clients, names: Sequence[str], config: Config, method: Method, slots_for: SlotsFor
) -> Clients:
    """Return the clients as the server sees them under the run's privacy options."""
    if not method.secure:
        return ProtectedSites(clients, names, config, method)
    check_cohort(len(names))
    sites = ProtectedSites(clients, names, config, method)
    return SecureClients(sites, sites.roster, slots_for)


class ProtectedSites(Clients):
    """Its noise comes from the run's seed, so it repeats, and protects nobody."""

    def __init__(
        self, clients: Clients, names: Sequence[str], config: Config, method: Method
    ) -> None:
        self.held_out = clients.held_out
        self.stand_ins = clients.stand_ins
        self._clients = clients
        self._config = config
        self._method = method
        self._exit = Exit(method)
        self._identities = {name: Ed25519PrivateKey.generate() for name in names}
        self.roster = KeyRoster({name: public_text(key) for name, key in self._identities.items()})
        self._members: dict[str, Member] = {}
        self._sessions: dict[str, Session] = {}

    @property
    def hosts(self) -> Clients:
        return self._clients

    def replies(self, request: Request, names: Sequence[str], everyone: bool) -> Iterator[Reply]:
        if isinstance(request, Greet):
            return map(self._greeted, names)
        if isinstance(request, Masked):
            return self._masked(request, names)
        return self._released(request, names)

    def _greeted(self, name: str) -> Reply:
        terms = files.digest(self._config.flat())
        self._members[name] = Member(name, X25519PrivateKey.generate(), self.roster, terms)
        self._sessions.pop(name, None)
        return offer_reply(self._members[name].offer(self._identities[name]))

    def _masked(self, request: Masked, names: Sequence[str]) -> Iterator[Reply]:
        sharing = [
            name for name in names if has_a_share(request, name, self.held_out.get(name, {}))
        ]
        replies = self._released(unwrapped(request), sharing)
        for name in names:
            reply = next(replies) if name in sharing else Reply(name)
            try:
                if name not in self._sessions:
                    self._sessions[name] = Session(self._members[name], request.offers)
                counts = counts_in(request, reply)
                yield sealed(request, reply, counts, self._sessions[name], self._exit)
            except (RefusalError, UnsummableError) as error:
                kind = UnsummableError if isinstance(error, UnsummableError) else FedtailError
                raise kind(f"{name} refuses the {request.inner.name}: {error}.") from None
        # A pool is free again only once its results have run out.
        next(replies, None)

    def _released(self, request: Request, names: Sequence[str]) -> Iterator[Reply]:
        """Yield the clients' replies. Scores are exact, since they are the experimenter's."""
        privacy = self._config.privacy
        for reply in self._clients.replies(request, names, everyone=True):
            if privacy.epsilon is not None and isinstance(request, Headcount | Query):
                purpose = framed("noise", str(self._config.seed), request.name, reply.client)
                budget = budget_of(privacy, len(self._identities))
                key = hashlib.sha256(purpose).digest()
                reply = noised(request, reply, self._method, budget, key)
            yield reply
