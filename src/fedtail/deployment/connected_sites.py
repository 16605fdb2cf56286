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
from fedtail.deployment.wire import Message, Response
from fedtail.errors import FedtailError
from fedtail.events import Connected, Monitor, Notice
from fedtail.sums.checks import NotFiniteError
from fedtail.sums.statistic import RejectedError, Reply

#: Unless its link wakes it, the server looks for answers more rarely the longer it has waited.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_PAUSE_PER_SECOND_WAITED = 0.1
#: After this long without an answer, a node is asked a question to see if its message was lost.
_PROBE_SECONDS = 30
#: A node that gave no name is asked again after this long.
_NAMELESS_SECONDS = 10
#: How often a message is sent within one time-out, if the way to its site keeps failing.
_MOST_SENDS = 4
#: A node that has not answered after this many time-outs is asked again.
_FORGET_AFTER = 3
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RuntimeError, ArithmeticError)

#: Raises `RejectedError` unless a site's replies can be believed.
Check = Callable[[list[Reply]], None]


class Link(Protocol):
    def nodes(self) -> Iterable[int]:
        """Return the nodes that are connected. One that has just died may still be among them."""

    def owner(self, node: int) -> str | None:
        """Return the site that a node's key was admitted for. None if keys have no names."""

    def send(self, node: int, kind: str, content: bytes, seconds: float) -> str:
        """Send a message that lapses after some seconds, and return its ticket."""

    def receive(self, tickets: Sequence[str]) -> Mapping[str, bytes | str]:
        """Return the answers that have come, each once, and a node's in the order asked.

        Text says why there will be none.
        """

    def wait(self, seconds: float) -> None:
        """Return after some seconds, or sooner if an answer or a node may have come."""


@dataclass
class Collected:
    """What one round of messages brought."""

    good: dict[str, list[Reply]] = field(default_factory=dict)
    #: Why each of the other sites has no reply, and those among them that sent NaN or infinity.
    failed: dict[str, str] = field(default_factory=dict)
    not_finite: set[str] = field(default_factory=set)
    #: Those among them that answered with a refusal or a failure of their own.
    refusing: set[str] = field(default_factory=set)
    bytes_down: int = 0
    bytes_up: int = 0


@dataclass(frozen=True)
class _Unanswered:
    node: int
    kind: str
    sent_at: float


class ConnectedSites:
    """Sites go by their configured names, since a node's id changes when it restarts."""

    def __init__(self, link: Link, options: ServerOptions, monitor: Monitor) -> None:
        self._link = link
        self._options = options
        self._monitor = monitor
        self._open: dict[str, _Unanswered] = {}
        #: The name that each node gave, in order of arrival. None for one that is not taken.
        self._claims: dict[int, str | None] = {}
        #: The hash of the plan that each named node last said it has pinned.
        self._plans: dict[int, str | None] = {}
        self._last_shown: Connected | None = None
        #: The node that stands for each site.
        self._holders: dict[str, int] = {}
        self._failing: set[int] = set()
        #: When each node failed to give a name.
        self._nameless: dict[int, float] = {}
        #: Sites whose node cannot take part, and why.
        self._turned_away: dict[str, str] = {}
        #: The sites that answered their last message.
        self._dependable: set[str] = set()
        self._said: set[str] = set()

    def wait_for_all(self) -> None:
        """Return once every site is connected."""
        self._show_connected()
        while True:
            self._poll()
            if self._holders.keys() >= set(self._options.sites):
                return
            self._link.wait(_LONGEST_PAUSE)

    def wait_for_approval(self, plan: str) -> None:
        """Return once every site is connected, and says that it has pinned this plan's hash."""
        self._show_connected()
        while True:
            self._poll()
            approving = {name for name, node in self._holders.items() if self._plans[node] == plan}
            if approving >= set(self._options.sites):
                return
            for name in self._holders.keys() - approving:
                self._notice(f"Waiting for {name} to approve the plan.")
            self._link.wait(_LONGEST_PAUSE)

    def ask(self, messages: Mapping[str, Message], check: Check, needed: int) -> Collected:
        """Send each site its message, and return the replies that pass the check.

        It waits for every site that is there and free, and for one that has only just dropped out,
        whose message it sends again. It waits for others only while fewer than `needed` have
        answered. Late replies are thrown away, and their sites are then free again.
        """
        found = Collected()
        began = time.monotonic()
        waiting: dict[str, str] = {}
        unsent = set(messages)
        sends: Counter[str] = Counter()
        lost: dict[str, str] = {}
        self._forget_nameless(before=began)
        while True:
            for ticket, answer in self._poll().items():
                name = waiting.pop(ticket, None)
                if name is None:
                    continue
                if isinstance(answer, bytes):
                    self._take(name, messages[name], answer, check, found)
                elif needed and sends[name] < _MOST_SENDS:
                    lost[name] = answer
                    unsent.add(name)
                else:
                    found.failed[name] = answer
            for name in sorted(unsent & self._free_sites()):
                content = wire.encode(messages[name])
                waiting[self._send(self._holders[name], WORK, content)] = name
                found.bytes_down += len(content)
                sends[name] += 1
                unsent.remove(name)
            awaited = unsent - self._turned_away.keys()
            if not needed:
                awaited = set()
            elif len(found.good) >= needed:
                awaited &= self._dependable
            waited = time.monotonic() - began
            if not (waiting or awaited) or waited > self._options.timeout:
                break
            pause = _PAUSE_PER_SECOND_WAITED * waited
            self._link.wait(min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE))
        for ticket, name in waiting.items():
            found.failed[name] = f"it did not answer within {self._options.timeout:g} s"
            self._failing.add(self._open[ticket].node)
        for name in unsent:
            found.failed[name] = lost.get(name) or self._why_unsent(name)
        self._dependable = (self._dependable - found.failed.keys()) | found.good.keys()
        return found

    def duplicates(self) -> list[str]:
        """Return the names that more than one node gives."""
        claims = Counter(name for name in self._claims.values() if name is not None)
        return sorted(name for name, nodes in claims.items() if nodes > 1)

    def _free_sites(self) -> set[str]:
        busy = {unanswered.node for unanswered in self._open.values() if unanswered.kind == WORK}
        return {name for name, node in self._holders.items() if node not in busy}

    def _why_unsent(self, name: str) -> str:
        if name in self._turned_away:
            return self._turned_away[name]
        if name in self._holders:
            return "it is still busy with an earlier request"
        return "it is not connected"

    def _take(
        self, name: str, message: Message, answer: bytes, check: Check, found: Collected
    ) -> None:
        found.bytes_up += len(answer)
        try:
            response = wire.decode(Response, answer)
            if response.error is not None:
                found.refusing.add(name)
            replies = _replies_in(response, name, message)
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
        """Note which nodes have come and gone, and return the answers to messages."""
        answers = dict(self._link.receive(list(self._open))) if self._open else {}
        nodes = set(self._link.nodes())
        answers = self._never_coming(answers, nodes) | answers
        for ticket in [ticket for ticket in self._open if ticket in answers]:
            unanswered = self._open.pop(ticket)
            if isinstance(answers[ticket], str):
                self._failing.add(unanswered.node)
            else:
                self._failing.discard(unanswered.node)
            if unanswered.kind == WHO and self._claims.get(unanswered.node) is None:
                self._meet(unanswered.node, answers[ticket])
            if unanswered.kind == WHO and isinstance(answers[ticket], bytes):
                self._plans[unanswered.node] = _plan_in(answers[ticket])
        self._claims = {node: name for node, name in self._claims.items() if node in nodes}
        self._forget_nameless(before=time.monotonic() - _NAMELESS_SECONDS)
        for node in nodes:
            if self._needs_question(node):
                self._send(node, WHO, question())
        self._choose_holders()
        return answers

    def _never_coming(
        self, answers: Mapping[str, bytes | str], nodes: set[int]
    ) -> dict[str, bytes | str]:
        """Return the open messages that can have no answer now, with the reason."""
        too_old = time.monotonic() - _FORGET_AFTER * self._options.timeout
        answered_later: set[int] = set()
        reasons: dict[str, bytes | str] = {}
        for ticket, unanswered in reversed(self._open.items()):
            if isinstance(answers.get(ticket), bytes):
                answered_later.add(unanswered.node)
            elif unanswered.node not in nodes or unanswered.sent_at < too_old:
                reasons[ticket] = "its node has gone"
            elif unanswered.node in answered_later:
                reasons[ticket] = "the request or its reply was lost on the way"
        return reasons

    def _needs_question(self, node: int) -> bool:
        """Return whether a node is new, or has been silent for long. Probes come ever more rarely.

        A node answers in order, so its answer to a probe shows that an earlier message was lost.
        """
        sent = [unanswered.sent_at for unanswered in self._open.values() if unanswered.node == node]
        if not sent:
            return node not in self._claims
        return time.monotonic() - sent[-1] > max(_PROBE_SECONDS, sent[-1] - sent[0])

    def _forget_nameless(self, before: float) -> None:
        for node, failed_at in list(self._nameless.items()):
            if failed_at <= before:
                del self._nameless[node]
                self._claims.pop(node, None)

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
        if holders or before:
            self._show_connected()

    def _show_connected(self) -> None:
        """Tell the monitor who is connected, and with which plan, if that has changed."""
        sites = self._options.sites
        here = [name for name in sites if name in self._holders]
        away = [name for name in sites if name not in self._holders]
        event = Connected(here, away, {name: self._plans[self._holders[name]] for name in here})
        if event != self._last_shown:
            self._last_shown = event
            self._monitor(event)

    def _notice(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._monitor(Notice(text))

    def _meet(self, node: int, answer: bytes | str) -> None:
        self._claims[node] = None
        self._nameless.pop(node, None)
        owner = self._link.owner(node)
        try:
            told = json.loads(answer)
            name = str(told["name"])[:200]
            theirs = str(told["version"])[:40]
        except (ValueError, TypeError, LookupError):
            why = answer if isinstance(answer, str) else "its reply is not fedtail's"
            self._notice(f"Node {owner or node} did not say which site it is: {why}.")
            self._nameless[node] = time.monotonic()
            return
        ours = version("fedtail")
        if owner is not None and name != owner:
            self._notice(f"Ignoring a node that has {owner}'s key, and says it is {name!r}.")
        elif name not in self._options.sites:
            self._notice(f"Ignoring the site {name!r}, which is not in this run's list of sites.")
        elif theirs != ours:
            self._turned_away[name] = f"it runs fedtail {theirs}, and the server runs {ours}"
            self._notice(f"The site {name} cannot take part: {self._turned_away[name]}.")
        else:
            if name in self._holders and self._holders[name] not in self._failing:
                self._notice(
                    f"A second node says it is {name}. It is not used while the first answers."
                )
            self._claims[node] = name
            self._turned_away.pop(name, None)


def _plan_in(answer: bytes | str) -> str | None:
    """Return the hash of the plan in a node's answer to the question who it is."""
    try:
        plan = json.loads(answer)["plan"]
    except (ValueError, TypeError, LookupError):
        return None
    return plan[:200] if isinstance(plan, str) else None


def _replies_in(response: Response, name: str, message: Message) -> list[Reply]:
    if response.error is not None:
        raise RejectedError(response.error[:500])
    for claimed in (response.site, *(reply.site for reply in response.replies)):
        if claimed != name:
            raise RejectedError(f"it answered as {claimed[:80]!r}")
    if response.subject != message.subject:
        raise RejectedError("its reply is for another round or request")
    return response.replies
