"""Carrying a deployment's bytes in Flower's messages."""

import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict

if TYPE_CHECKING:
    from flwr.serverapp import Grid

_KEY = "fedtail"
#: Flower sends an array in chunks, so a large model fits. Plain bytes take fewer round trips.
_LARGEST_PLAIN = 4 << 20
_NODE_LIST_SECONDS = 1.0
_PULL_WAIT_SECONDS = 0.25
_MOST_PULLS = 256


def wrapped(content: bytes) -> RecordDict:
    """Return the bytes as the content of a Flower message."""
    if len(content) <= _LARGEST_PLAIN:
        return RecordDict({_KEY: ConfigRecord({_KEY: content})})
    array = Array(dtype="uint8", shape=(len(content),), stype="bytes", data=content)
    return RecordDict({_KEY: ArrayRecord({_KEY: array})})


def unwrapped(message: Message) -> bytes:
    """Return the bytes that `wrapped` put in a message, or none if it is not fedtail's."""
    record = message.content.get(_KEY)
    value = None if record is None else record.get(_KEY)
    if isinstance(value, Array):
        return bytes(value.data)
    return value if isinstance(value, bytes) else b""


class GridLink:
    """A deployment's link over the grid of Flower's own SuperLink. A ticket is a message's id."""

    def __init__(self, grid: "Grid") -> None:
        self._grid = grid
        #: The node of each request that has had no reply. None if Flower did not accept it.
        self._addressees: dict[str, int | None] = {}
        # Flower's pull blocks while a reply is uploading, so each node's are pulled in a thread.
        self._threads = ThreadPoolExecutor(_MOST_PULLS)
        self._pulls: dict[int, Future[Iterable[Message]]] = {}
        self._nodes: list[int] = []
        self._listed_at = -_NODE_LIST_SECONDS

    def nodes(self) -> Iterable[int]:
        if time.monotonic() - self._listed_at >= _NODE_LIST_SECONDS:
            self._nodes = list(self._grid.get_node_ids())
            self._listed_at = time.monotonic()
        return self._nodes

    def owner(self, node: int) -> None:
        """Return None, since the SuperLink does not tie a key to a site's name."""

    def wait(self, seconds: float) -> None:
        time.sleep(seconds)

    def send(self, node: int, kind: str, content: bytes, seconds: float) -> str:
        """Send a request that lapses after some seconds, and return its ticket."""
        message = Message(wrapped(content), node, f"query.{kind}", ttl=seconds)
        accepted = next(iter(self._grid.push_messages([message])), None)
        ticket = accepted or uuid.uuid4().hex
        self._addressees[ticket] = node if accepted else None
        return ticket

    def receive(self, tickets: Sequence[str]) -> Mapping[str, bytes | str]:
        """Return the replies that have come, by ticket. Text says why there will be none."""
        self._addressees = {ticket: self._addressees[ticket] for ticket in tickets}
        replies: dict[str, bytes | str] = {}
        by_node: dict[int, list[str]] = defaultdict(list)
        for ticket, node in self._addressees.items():
            if node is None:
                replies[ticket] = "its node has gone"
            elif node not in self._pulls:
                by_node[node].append(ticket)
        for node, wanted in by_node.items():
            self._pulls[node] = self._threads.submit(self._grid.pull_messages, wanted)
        wait([self._pulls[node] for node in by_node], _PULL_WAIT_SECONDS)

        for node in [node for node, pull in self._pulls.items() if pull.done()]:
            for reply in self._pulls.pop(node).result():
                # The error for a dead node comes from the SuperLink, so the sender says nothing.
                replies[reply.metadata.reply_to_message_id] = content_or_error(reply)
        return replies


def content_or_error(reply: Message) -> bytes | str:
    """Return a reply's bytes, or as text why it has none."""
    if reply.has_error():
        reason = str(reply.error.reason)[-300:].rstrip(". ")
        return f"Flower reports: {reason}"
    return unwrapped(reply)
