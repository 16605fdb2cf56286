"""A site's present session of secure aggregation, on disk, so that no restart can reuse a mask.

Two replies under one mask would show their difference. So a site stores each reply in `out/session`
before sending it. The same request gets the same bytes again, and any other request under a used
counter is refused. Resuming a run rolls none of this back. The session's key is deleted when the
run ends or the next session begins.
"""

import shutil
from collections.abc import Callable
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedtail import codec, files
from fedtail.config.deployment_options import SiteOptions
from fedtail.deployment import wire
from fedtail.deployment.signing_keys import read_identity
from fedtail.deployment.wire import Response
from fedtail.errors import RefusalError
from fedtail.privacy.key_roster import KeyRoster, public_text
from fedtail.privacy.sessions import Member, Session
from fedtail.sums.masks import Greet, Masked, offer_reply
from fedtail.sums.statistic import Reply

_FOLDER, _KEY = "session", "key.safetensors"
#: One message holds at most this many masked requests, so older replies are never asked for again.
_KEPT_REPLIES = 2


class SessionFiles:
    """A site has one session at a time."""

    def __init__(self, site: SiteOptions, terms: str, roster: str | None) -> None:
        """`terms` is the hash of what it acts under, and `roster` of the keys that it trusts."""
        self._site = site
        self._roster = roster
        self._terms = terms
        self._folder = Path(site.out, _FOLDER)

    def greet(self, request: Greet) -> Reply:
        """Return the site's signed offer. Any greeting but the last one begins a new session."""
        roster = self._pinned(request.roster)
        identity = read_identity(Path(str(self._site.identity)))
        if roster.keys.get(self._site.name) != public_text(identity):
            raise RefusalError("the roster does not have its key under its name")
        greeting = {"token": request.token, "terms": self._terms, "roster": request.roster}
        if not greeting.items() <= self._stored().items():
            end_session(self._site)
            files.make_folder(self._folder.parent)
            self._folder.mkdir(mode=0o700)
            key = X25519PrivateKey.generate().private_bytes_raw().hex()
            files.write(self._folder / _KEY, codec.dumps({**greeting, "key": key}))
        return offer_reply(self._member().offer(identity))

    def answer(self, request: Masked, seal: Callable[[Session], Reply]) -> Reply:
        """Return the reply that a request has had, or else the one that `seal` makes."""
        session = Session(self._member(), request.offers)
        path = self._folder / f"{request.counter}-{request.digest}.reply"
        if path.exists():
            return wire.decode(Response, path.read_bytes()).replies[0]
        used = {int(kept.name.rpartition("-")[0]): kept for kept in self._folder.glob("*.reply")}
        if request.counter in used or request.counter <= max(used, default=-1) - _KEPT_REPLIES:
            raise RefusalError("the request is a replay, or reuses the masks of an earlier one")
        reply = seal(session)
        files.write(path, wire.encode(Response(self._site.name, None, [reply])))
        files.sync_folder(self._folder)
        for counter, kept in used.items():
            if counter <= request.counter - _KEPT_REPLIES:
                kept.unlink()
        return reply

    def _member(self) -> Member:
        stored = self._stored()
        if stored.get("terms") != self._terms:
            raise RefusalError("the request is from a session that it has left")
        key = X25519PrivateKey.from_private_bytes(bytes.fromhex(stored["key"]))
        return Member(self._site.name, key, self._pinned(stored["roster"]), self._terms)

    def _stored(self) -> dict[str, str]:
        path = self._folder / _KEY
        return codec.loads(path.read_bytes(), path) if path.exists() else {}

    def _pinned(self, text: str) -> KeyRoster:
        roster = KeyRoster.parse(text)
        if not (self._site.identity and self._roster):
            raise RefusalError("it has pinned no roster. Its owner must run fedtail deploy pin")
        if roster.digest != self._roster:
            raise RefusalError(
                "the roster is not the one that it has pinned. Its owner must compare the new one "
                "with the other sites, and run fedtail deploy pin"
            )
        return roster


def end_session(site: SiteOptions) -> None:
    """Delete the session. The key goes first, so that it never outlives the record of its use."""
    folder = Path(site.out, _FOLDER)
    if folder.exists():
        (folder / _KEY).unlink(missing_ok=True)
        files.sync_folder(folder)
        shutil.rmtree(folder)
