"""Carrying a deployment's bytes in Flower's messages."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from flwr.app import Array, ArrayRecord, Message, RecordDict

if TYPE_CHECKING:
    from flwr.serverapp import Grid

_KEY = "fedtail"


def wrapped(content: bytes) -> RecordDict:
    """Return the bytes as the content of a Flower message."""
    # Flower sends an array in chunks, so a large model fits.
    array = Array(dtype="uint8", shape=(len(content),), stype="bytes", data=content)
    return RecordDict({_KEY: ArrayRecord({_KEY: array})})


def unwrapped(message: Message) -> bytes:
    """Return the bytes that `wrapped` put in a message."""
    return bytes(message.content.array_records[_KEY][_KEY].data)


class GridLink:
    """A deployment's link over Flower's grid. A ticket is a message's id."""

    def __init__(self, grid: "Grid") -> None:
        self._grid = grid
        #: The tickets of requests that Flower did not accept, until `receive` has said so.
        self._lost: set[str] = set()

    def nodes(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def send(self, node: int, kind: str, content: bytes, seconds: float) -> str:
        """Send a request that lapses after some seconds, and return its ticket."""
        message = Message(wrapped(content), node, f"query.{kind}", ttl=seconds)
        ticket = next(iter(self._grid.push_messages([message])), None)
        if not ticket:
            ticket = uuid.uuid4().hex
            self._lost.add(ticket)
        return ticket

    def receive(self, tickets: Sequence[str]) -> Mapping[str, bytes | str]:
        """Return the replies that have come, by ticket. Text says why there will be none."""
        replies: dict[str, bytes | str] = {}
        sent = []
        for ticket in tickets:
            if ticket in self._lost:
                self._lost.remove(ticket)
                replies[ticket] = "its node has gone"
            else:
                sent.append(ticket)
        for reply in self._grid.pull_messages(sent):
            # The error for a dead node comes from the SuperLink, so the sender says nothing.
            replies[reply.metadata.reply_to_message_id] = _content_or_error(reply)
        return replies


def _content_or_error(reply: Message) -> bytes | str:
    """Return a reply's bytes, which are empty if it is not fedtail's, or Flower's error."""
    if reply.has_error():
        reason = str(reply.error.reason)[-300:].rstrip(". ")
        return f"Flower reports: {reason}"
    if _KEY not in reply.content.array_records.get(_KEY, {}):
        return b""
    return unwrapped(reply)
