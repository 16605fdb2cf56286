"""Which node is which site, and asking sites with a time-out. It trusts nothing that comes back."""

import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, Protocol

from fedtail.config.deployment_options import ServerOptions
from fedtail.deployment.identity import WHO, WORK, question
from fedtail.errors import FedtailError
from fedtail.store import codec

_POLL_SECONDS = 0.25
#: A node that has not answered after this many time-outs is asked again.
_FORGET_AFTER = 3


class Link(Protocol):
    def nodes(self) -> Iterable[int]:
        """The nodes that are connected. One that has just died may still be among them."""

    def send(self, node: int, kind: str, content: bytes, seconds: float) -> str:
        """Send a request that lapses after some seconds. Gives its ticket."""

    def receive(self, tickets: Sequence[str]) -> Mapping[str, bytes | str]:
        """The replies that have come, each once. Text says why there will be none."""


class RejectedError(Exception):
    """What is wrong with a site's reply."""


@dataclass
class Answers:
    good: dict[str, Any] = field(default_factory=dict)
    #: Why each of the other sites has no answer.
    failed: dict[str, str] = field(default_factory=dict)
    bytes_down: int = 0
    bytes_up: int = 0


@dataclass(frozen=True)
class _Asked:
    node: int
    kind: str
    at: float


class Roster:
    """Sites go by their configured names, since a node's id changes when it restarts."""

    def __init__(self, link: Link, options: ServerOptions, notice: Callable[[str], None]) -> None:
        self._link, self._options, self._notice = link, options, notice
        self._open: dict[str, _Asked] = {}
        #: The name that each node gave, in order of arrival; empty for one that is not taken.
        self._claims: dict[int, str] = {}
        self._holders: dict[str, int] = {}
        self._failing: set[int] = set()
        #: Nodes that gave no name. They are asked again at the next request.
        self._silent: set[int] = set()
        #: Sites whose node cannot take part, and why.
        self.turned_away: dict[str, str] = {}

    def ask(
        self,
        requests: Mapping[str, dict[str, Any]],
        check: Callable[[str, dict[str, Any]], Any],
        needed: int,
    ) -> Answers:
        """Send each site its request, and give what `check` makes of the replies.

        It waits for every site that is there and free, and for others only while fewer than
        `needed` have answered. Late replies are thrown away, and their sites are then free again.
        """
        found, deadline = Answers(), time.monotonic() + self._options.timeout
        waiting: dict[str, str] = {}
        unsent = set(requests)
        for node in self._silent:
            self._claims.pop(node, None)
        self._silent.clear()
        while True:
            for ticket, reply in self._poll().items():
                if (name := waiting.pop(ticket, None)) is not None:
                    self._take(name, requests[name], reply, check, found)
            busy = {asked.node for asked in self._open.values()}
            for name in sorted(unsent & self._holders.keys()):
                if self._holders[name] not in busy:
                    content = codec.dumps(requests[name])
                    waiting[self._send(self._holders[name], WORK, content)] = name
                    found.bytes_down += len(content)
                    unsent.remove(name)
            hopeful = unsent - self.turned_away.keys() and len(found.good) < needed
            if not (waiting or hopeful) or time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)
        for ticket, name in waiting.items():
            found.failed[name] = f"it did not answer within {self._options.timeout:g} s"
            self._failing.add(self._open[ticket].node)
        for name in unsent:
            there = (
                "it is still busy with an earlier request"
                if name in self._holders
                else "it is not connected"
            )
            found.failed[name] = self.turned_away.get(name, there)
        return found

    def duplicates(self) -> list[str]:
        names = [name for name in self._claims.values() if name]
        return sorted({name for name in names if names.count(name) > 1})

    def _take(
        self,
        name: str,
        request: dict[str, Any],
        reply: bytes | str,
        check: Callable[..., Any],
        found: Answers,
    ) -> None:
        try:
            if isinstance(reply, str):
                raise RejectedError(reply)
            found.bytes_up += len(reply)
            content = codec.loads(reply, "its reply")
            if "error" in content:
                raise RejectedError(str(content["error"])[:500])
            if content["site"] != name:
                raise RejectedError(f"it answered as {str(content['site'])[:80]!r}")
            if any(content[key] != request[key] for key in ("run", "round", "request")):
                raise RejectedError("its reply is for another round or request")
            found.good[name] = check(name, content)
        except (RejectedError, FedtailError) as error:
            found.failed[name] = str(error)
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError, ArithmeticError):
            found.failed[name] = "its reply is not of the form that was asked for"

    def _send(self, node: int, kind: str, content: bytes) -> str:
        ticket = self._link.send(node, kind, content, _FORGET_AFTER * self._options.timeout)
        self._open[ticket] = _Asked(node, kind, time.monotonic())
        return ticket

    def _poll(self) -> dict[str, bytes | str]:
        """Bring the roster up to date, and give the replies to work."""
        replies = dict(self._link.receive(list(self._open))) if self._open else {}
        nodes, old = (
            set(self._link.nodes()),
            time.monotonic() - _FORGET_AFTER * self._options.timeout,
        )
        for ticket, asked in list(self._open.items()):
            if ticket not in replies and (asked.node not in nodes or asked.at < old):
                replies[ticket] = "its node has gone"
            if ticket in replies:
                del self._open[ticket]
                (self._failing.add if isinstance(replies[ticket], str) else self._failing.discard)(
                    asked.node
                )
                if asked.kind == WHO:
                    self._meet(asked.node, replies.pop(ticket))
        self._claims = {node: name for node, name in self._claims.items() if node in nodes}
        for node in nodes - self._claims.keys() - {asked.node for asked in self._open.values()}:
            self._send(node, WHO, question())
        # The first node to give a name keeps it for as long as it answers.
        before, self._holders = self._holders, {}
        ranked = sorted(
            self._claims, key=lambda n: (n in self._failing, before.get(self._claims[n]) != n)
        )
        for node in filter(self._claims.get, ranked):
            self._holders.setdefault(self._claims[node], node)
        return replies

    def _meet(self, node: int, reply: bytes | str) -> None:
        self._claims[node] = ""
        try:
            told = json.loads(reply)
            name, theirs = str(told["name"])[:200], str(told["version"])[:40]
        except (ValueError, TypeError, LookupError):
            why = reply if isinstance(reply, str) else "its reply is not fedtail's"
            self._notice(f"Node {node} did not say which site it is: {why}.")
            self._silent.add(node)
            return
        if name not in self._options.sites:
            self._notice(f"Ignoring the site {name!r}, which is not in this run's list of sites.")
        elif theirs != (ours := version("fedtail")):
            self.turned_away[name] = f"it runs fedtail {theirs}, and the server runs {ours}"
        else:
            if name in self._holders and self._holders[name] not in self._failing:
                self._notice(
                    f"A second node says it is {name}. It is not used while the first answers."
                )
            self._claims[node] = name
            self.turned_away.pop(name, None)
