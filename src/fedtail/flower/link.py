"""Carrying a deployment's bytes in Flower's messages."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from flwr.app import Array, ArrayRecord, Message, RecordDict

if TYPE_CHECKING:
    from flwr.serverapp import Grid

_KEY = "fedtail"


def wrapped(content: bytes) -> RecordDict:
    # Flower sends an array in chunks, so a large model fits.
    array = Array(dtype="uint8", shape=(len(content),), stype="bytes", data=content)
    return RecordDict({_KEY: ArrayRecord({_KEY: array})})


def unwrapped(message: Message) -> bytes:
    return bytes(message.content.array_records[_KEY][_KEY].data)


class GridLink:
    def __init__(self, grid: "Grid") -> None:
        self._grid = grid

    def nodes(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def send(self, node: int, kind: str, content: bytes, seconds: float) -> str:
        message = Message(wrapped(content), node, f"query.{kind}", ttl=seconds)
        return next(iter(self._grid.push_messages([message])), None) or f"lost {id(message)}"

    def receive(self, tickets: Sequence[str]) -> Mapping[str, bytes | str]:
        found: dict[str, bytes | str] = {
            t: "its node has gone" for t in tickets if t.startswith("lost")
        }
        for reply in self._grid.pull_messages(
            [ticket for ticket in tickets if ticket not in found]
        ):
            # The error for a dead node comes from the SuperLink, so the sender says nothing.
            ticket = reply.metadata.reply_to_message_id
            if reply.has_error():
                found[ticket] = f"Flower reports: {str(reply.error.reason)[-300:].rstrip('. ')}"
            else:
                found[ticket] = (
                    unwrapped(reply) if _KEY in reply.content.array_records.get(_KEY, {}) else b""
                )
        return found
