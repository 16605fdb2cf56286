"""The server's messages to each node, and their replies, in memory.

The run's thread uses `Mailboxes` as its link. The gate's thread hands messages out and takes
replies in, while it holds `Mailboxes.lock`.
"""

import secrets
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from fedtail.deployment.hosting.grid_link import content_or_error
from fedtail.deployment.hosting.internals import HEARTBEAT_SECONDS, Parcel, request_parcel
from fedtail.errors import FedtailError

#: A node that has made no call for this long counts as gone.
_SILENT_SECONDS = 2 * HEARTBEAT_SECONDS


@dataclass
class Node:
    """A site from one joining to the next. Each joining gives it a new id and an empty mailbox."""

    id: int
    heard_at: float
    #: By ticket, oldest first: the messages that it has neither answered nor confirmed as received.
    inbox: dict[str, Parcel] = field(default_factory=dict)
    #: The tickets whose replies the server still wants, each with as much as has arrived.
    replies: dict[str, Parcel | None] = field(default_factory=dict)
    #: What its latest call for messages is waiting on.
    bell: Future[None] = field(default_factory=Future)

    @property
    def is_online(self) -> bool:
        return time.monotonic() - self.heard_at < _SILENT_SECONDS

    def ring(self) -> None:
        """End the wait of its latest call for messages."""
        bell, self.bell = self.bell, Future()
        bell.set_result(None)


class Mailboxes:
    """The link to admitted sites. A node exists only under a key that was admitted for a name."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.run_id = _new_id()
        #: Set when there may be something new for the run's thread.
        self.news = threading.Event()
        #: The site of each admitted public key, and the node of each key that has joined.
        self.site_of: Mapping[bytes, str] = {}
        self.joined: dict[bytes, Node] = {}
        #: The site of every node that has ever joined, so that a late reply is still tied to it.
        self._owners: dict[int, str] = {}
        self._failure: FedtailError | None = None

    def admit_only(self, site_of: Mapping[bytes, str]) -> None:
        """Replace the admitted keys, and drop the nodes whose key is no longer their site's."""
        with self.lock:
            self.site_of = site_of
            for key, node in list(self.joined.items()):
                if site_of.get(key) != self._owners[node.id]:
                    self.drop(key)

    def join(self, key: bytes) -> Node:
        """Return a new node for an admitted key. The caller holds the lock."""
        self.drop(key)
        node = self.joined[key] = Node(_new_id(), time.monotonic())
        self._owners[node.id] = self.site_of[key]
        self.news.set()
        return node

    def drop(self, key: bytes) -> None:
        """Forget a key's node and its messages. The caller holds the lock."""
        if key in self.joined:
            self.joined.pop(key).ring()
            self.news.set()

    def fail(self, error: FedtailError) -> None:
        """Make the run stop with this error when it next waits. Any thread may call it."""
        self._failure = error
        self.news.set()

    def nodes(self) -> Iterable[int]:
        with self.lock:
            return [node.id for node in self.joined.values() if node.is_online]

    def owner(self, node: int) -> str:
        return self._owners[node]

    def send(self, node: int, kind: str, content: bytes, seconds: float) -> str:
        parcel = request_parcel(self.run_id, node, kind, content, seconds)
        with self.lock:
            for addressee in self.joined.values():
                if addressee.id == node:
                    addressee.inbox[parcel.id] = parcel
                    addressee.replies[parcel.id] = None
                    addressee.ring()
        return parcel.id

    def receive(self, tickets: Sequence[str]) -> Mapping[str, bytes | str]:
        """Return the replies that have come whole, and forget all messages with other tickets."""
        wanted = set(tickets)
        arrived = {}
        with self.lock:
            for node in self.joined.values():
                for ticket, reply in list(node.replies.items()):
                    if ticket not in wanted:
                        node.inbox.pop(ticket, None)
                        del node.replies[ticket]
                    elif reply is not None and not reply.missing():
                        arrived[ticket] = reply
                        del node.replies[ticket]
        return {ticket: _opened(reply) for ticket, reply in arrived.items()}

    def wait(self, seconds: float) -> None:
        self.news.wait(seconds)
        self.news.clear()
        if self._failure is not None:
            raise self._failure


def _new_id() -> int:
    return secrets.randbits(63)


def _opened(reply: Parcel) -> bytes | str:
    try:
        return content_or_error(reply.message())
    except Exception:  # Flower's decoders raise errors of many kinds for a damaged message.
        return "its reply is not a Flower message"
