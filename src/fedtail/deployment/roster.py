"""Which node is which site, and asking sites with a time-out. It trusts nothing that comes back."""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Protocol

from fedtail.config.deployment_options import ServerOptions
from fedtail.deployment import wire
from fedtail.deployment.identity import WHO, WORK, question
from fedtail.deployment.wire import Letter, Response
from fedtail.errors import FedtailError
from fedtail.federation.messages import Reply

_POLL_SECONDS = 0.25
#: A node that has not answered after this many time-outs is asked again.
_FORGET_AFTER = 3
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RuntimeError, ArithmeticError)

#: Raises `RejectedError` unless a site's replies can be believed.
Check = Callable[[list[Reply]], None]


class Link(Protocol):
    def nodes(self) -> Iterable[int]:
        """Return the nodes that are connected. One that has just died may still be among them."""

    def send(self, node: int, kind: str, content: bytes, seconds: float) -> str:
        """Send a message that lapses after some seconds, and return its ticket."""

    def receive(self, tickets: Sequence[str]) -> Mapping[str, bytes | str]:
        """Return the answers that have come, each once. Text says why there will be none."""


class RejectedError(Exception):
    """What is wrong with a site's reply."""


class NotFiniteError(RejectedError):
    def __init__(self) -> None:
        super().__init__("it sent NaN or infinity")


@dataclass
class Collected:
    """What one round of letters brought."""

    good: dict[str, list[Reply]] = field(default_factory=dict)
    #: Why each of the other sites has no reply, and those among them that sent NaN or infinity.
    failed: dict[str, str] = field(default_factory=dict)
    not_finite: set[str] = field(default_factory=set)
    bytes_down: int = 0
    bytes_up: int = 0


@dataclass(frozen=True)
class _Unanswered:
    node: int
    kind: str
    sent_at: float


class Roster:
    """Sites go by their configured names, since a node's id changes when it restarts."""

    def __init__(self, link: Link, options: ServerOptions, notice: Callable[[str], None]) -> None:
        self._link = link
        self._options = options
        self._notice = notice
        self._open: dict[str, _Unanswered] = {}
        #: The name that each node gave, in order of arrival. None for one that is not taken.
        self._claims: dict[int, str | None] = {}
        #: The node that stands for each site.
        self._holders: dict[str, int] = {}
        self._failing: set[int] = set()
        #: Nodes that gave no name. They are asked again with the next letters.
        self._nameless: set[int] = set()
        #: Sites whose node cannot take part, and why.
        self._turned_away: dict[str, str] = {}

    def ask(self, letters: Mapping[str, Letter], check: Check, needed: int) -> Collected:
        """Send each site its letter, and return the replies that pass the check.

        It waits for every site that is there and free, and for others only while fewer than
        `needed` have answered. Late replies are thrown away, and their sites are then free again.
        """
        found = Collected()
        deadline = time.monotonic() + self._options.timeout
        waiting: dict[str, str] = {}
        unsent = set(letters)
        while self._nameless:
            self._claims.pop(self._nameless.pop(), None)
        while True:
            for ticket, answer in self._poll().items():
                if ticket in waiting:
                    name = waiting.pop(ticket)
                    self._take(name, letters[name], answer, check, found)
            busy = {message.node for message in self._open.values()}
            for name in sorted(unsent & self._holders.keys()):
                if self._holders[name] not in busy:
                    content = wire.encode(letters[name])
                    waiting[self._send(self._holders[name], WORK, content)] = name
                    found.bytes_down += len(content)
                    unsent.remove(name)
            hopes_for_more = unsent - self._turned_away.keys() and len(found.good) < needed
            if not (waiting or hopes_for_more) or time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)
        for ticket, name in waiting.items():
            found.failed[name] = f"it did not answer within {self._options.timeout:g} s"
            self._failing.add(self._open[ticket].node)
        for name in unsent:
            found.failed[name] = self._why_unsent(name)
        return found

    def duplicates(self) -> list[str]:
        """Return the names that more than one node gives."""
        claims = Counter(name for name in self._claims.values() if name is not None)
        return sorted(name for name, nodes in claims.items() if nodes > 1)

    def _why_unsent(self, name: str) -> str:
        if name in self._turned_away:
            return self._turned_away[name]
        if name in self._holders:
            return "it is still busy with an earlier request"
        return "it is not connected"

    def _take(
        self, name: str, letter: Letter, answer: bytes | str, check: Check, found: Collected
    ) -> None:
        if isinstance(answer, str):
            found.failed[name] = answer
            return
        found.bytes_up += len(answer)
        try:
            replies = _replies_in(wire.decode(Response, answer), name, letter)
            check(replies)
            found.good[name] = replies
        except (RejectedError, FedtailError) as error:
            found.failed[name] = str(error)
            if isinstance(error, NotFiniteError):
                found.not_finite.add(name)
        except _MALFORMED:
            found.failed[name] = "its reply is not of the form that was asked for"

    def _send(self, node: int, kind: str, content: bytes) -> str:
        ticket = self._link.send(node, kind, content, _FORGET_AFTER * self._options.timeout)
        self._open[ticket] = _Unanswered(node, kind, time.monotonic())
        return ticket

    def _poll(self) -> dict[str, bytes | str]:
        """Bring the roster up to date, and return the answers to letters."""
        answers = dict(self._link.receive(list(self._open))) if self._open else {}
        nodes = set(self._link.nodes())
        too_old = time.monotonic() - _FORGET_AFTER * self._options.timeout
        for ticket, message in list(self._open.items()):
            if ticket not in answers and (message.node not in nodes or message.sent_at < too_old):
                answers[ticket] = "its node has gone"
            if ticket not in answers:
                continue
            del self._open[ticket]
            if isinstance(answers[ticket], str):
                self._failing.add(message.node)
            else:
                self._failing.discard(message.node)
            if message.kind == WHO:
                self._meet(message.node, answers.pop(ticket))
        self._claims = {node: name for node, name in self._claims.items() if node in nodes}
        being_asked = {message.node for message in self._open.values()}
        for node in nodes - self._claims.keys() - being_asked:
            self._send(node, WHO, question())
        self._choose_holders()
        return answers

    def _choose_holders(self) -> None:
        """Let the first node to give a name keep it for as long as it answers."""
        claims = {node: name for node, name in self._claims.items() if name is not None}
        before = self._holders

        def rank(node: int) -> tuple[bool, bool]:
            return node in self._failing, before.get(claims[node]) != node

        holders: dict[str, int] = {}
        for node in sorted(claims, key=rank):
            holders.setdefault(claims[node], node)
        self._holders = holders

    def _meet(self, node: int, answer: bytes | str) -> None:
        self._claims[node] = None
        try:
            told = json.loads(answer)
            name = str(told["name"])[:200]
            theirs = str(told["version"])[:40]
        except (ValueError, TypeError, LookupError):
            why = answer if isinstance(answer, str) else "its reply is not fedtail's"
            self._notice(f"Node {node} did not say which site it is: {why}.")
            self._nameless.add(node)
            return
        ours = version("fedtail")
        if name not in self._options.sites:
            self._notice(f"Ignoring the site {name!r}, which is not in this run's list of sites.")
        elif theirs != ours:
            self._turned_away[name] = f"it runs fedtail {theirs}, and the server runs {ours}"
        else:
            if name in self._holders and self._holders[name] not in self._failing:
                self._notice(
                    f"A second node says it is {name}. It is not used while the first answers."
                )
            self._claims[node] = name
            self._turned_away.pop(name, None)


def _replies_in(response: Response, name: str, letter: Letter) -> list[Reply]:
    if response.error is not None:
        raise RejectedError(response.error[:500])
    for claimed in (response.site, *(reply.client for reply in response.replies)):
        if claimed != name:
            raise RejectedError(f"it answered as {claimed[:80]!r}")
    if response.subject != letter.subject:
        raise RejectedError("its reply is for another round or request")
    return response.replies
