"""`Clients` for real sites, and the retries behind it."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from fedtail.config.deployment_options import ServerOptions
from fedtail.deployment.checks import Expectation
from fedtail.deployment.masked_checks import check_masked
from fedtail.deployment.outliers import oversized_replies
from fedtail.deployment.records import EXCHANGES, append_rows
from fedtail.deployment.roster import Check, Collected, RejectedError, Roster
from fedtail.deployment.terms import JobTerms
from fedtail.deployment.wire import Close, Letter, Subject, enclosed
from fedtail.errors import DivergedError, RunStoppedError, listing
from fedtail.federation.blanks import BlankClient
from fedtail.federation.job import Job
from fedtail.federation.messages import ModelRequest, Reply, Request, Train, Upload
from fedtail.federation.protected.masked import Greet, Masked, unwrapped
from fedtail.federation.totals import Clients
from fedtail.methods.views import Tensors

_HEADER = ("round", "request", "asked", "answered", "seconds", "bytes_down", "bytes_up")
#: How often a letter goes out before too few answers stop the run.
_TRIES = 3

#: Given each site's replies, returns the sites that are too far from the others, and why.
Compare = Callable[[Mapping[str, list[Reply]]], Mapping[str, str]]


class Exchanges:
    """Letters with retries and a minimum of answers. Each try is a row of `exchanges.csv`."""

    def __init__(
        self, roster: Roster, options: ServerOptions, folder: Path, notice: Callable[[str], None]
    ) -> None:
        self.roster = roster
        self.options = options
        self._path = folder / EXCHANGES
        self._notice = notice
        self._has_met_sites = False
        self.why_everyone = "The saved model and its scores need every site."
        if options.roster is not None:
            self.why_everyone = "A secure sum needs every site."

    def once(self, letters: Mapping[str, Letter], check: Check, needed: int) -> Collected:
        """Send each site its letter, and wait for absent ones until `needed` have answered."""
        subject = next(iter(letters.values())).subject
        began = time.perf_counter()
        found = self.roster.ask(letters, check, needed)
        seconds = round(time.perf_counter() - began, 2)
        row = [subject.round, subject.request, len(letters), len(found.good), seconds]
        append_rows(self._path, _HEADER, [[*row, found.bytes_down, found.bytes_up]])
        return found

    def enough(
        self,
        letters: Mapping[str, Letter],
        check: Check,
        compare: Compare,
        counted: Collection[str],
        everyone: bool,
    ) -> dict[str, list[Reply]]:
        """Return the good replies, in the order of `letters`. Each site without any is named.

        The minimum of answers must come from the `counted` sites.
        """
        subject = next(iter(letters.values())).subject
        least = len(counted)
        if not everyone:
            least = min(least, self.options.min_sites or len(counted) // 2 + 1)
        good: dict[str, list[Reply]] = {}
        answered = 0
        for _ in range(_TRIES):
            missing = {name: letter for name, letter in letters.items() if name not in good}
            # After a restart no site is known yet, and all deserve the wait.
            needed = least - answered if self._has_met_sites else len(missing)
            found = self.once(missing, check, needed)
            self._has_met_sites = True
            good |= found.good
            for name, reason in compare(good).items():
                found.failed[name] = reason
                del good[name]
            answered = sum(name in good for name in counted)
            for name, reason in sorted(found.failed.items()):
                where = f"Round {subject.round}, {subject.request}"
                outcome = "no answer from" if everyone else "left out"
                self._notice(f"{where}: {outcome} {name}, because {reason}.")
            if answered >= least:
                return {name: good[name] for name in letters if name in good}
            if not good and found.not_finite == found.failed.keys():
                raise DivergedError(
                    f"In round {subject.round}, every site sent NaN or infinity. Try a lower --lr."
                )
        absent = listing(name for name in counted if name not in good)
        why = f" {self.why_everyone}" if everyone else ""
        raise RunStoppedError(
            f"In round {subject.round}, {answered} of {len(counted)} sites answered, and {least} "
            f"must.{why} Missing: {absent}. Start the run again when they are back: it resumes "
            "from the last round."
        )


@dataclass
class _Errand:
    """Requests for some sites, and each site's replies once they have come."""

    round: int
    requests: Sequence[Request]
    names: Sequence[str]
    everyone: bool
    replies: dict[str, list[Reply]] = field(default_factory=dict)


class RemoteClients(Clients):
    """A job's clients at real sites. Nothing that they send is used before it is checked."""

    def __init__(
        self,
        job: Job,
        terms: JobTerms,
        held_out: Mapping[str, Mapping[str, int]],
        exchanges: Exchanges,
    ) -> None:
        self.held_out = {name: sizes for name, sizes in held_out.items() if sizes}
        self._job = job
        self._run = terms.run
        self._terms = terms.model_dump_json()
        self._exchanges = exchanges
        self._blanks = (
            BlankClient(job, terms.preprocessing, [0, 1]),
            BlankClient(job, terms.preprocessing, [0, 0, 0]),
        )
        #: The sites that have stored the terms.
        self._informed: set[str] = set()
        #: The models that came with this round's reports.
        self._uploads: dict[str, Reply] = {}
        #: The model that was last sent to be trained, which updates are measured from.
        self._start: Tensors = {}
        #: The round of the last masked request.
        self._round = 0
        self._postponed: Callable[[], None] | None = None
        #: An errand that waits for the postponed work's first request, to take it along.
        self._carrier: _Errand | None = None

    def postpone(self, work: Callable[[], None]) -> None:
        """Do some work just before the next request, so that its first one goes out with that."""
        self._postponed = work

    def replies(self, request: Request, names: Sequence[str], everyone: bool) -> Iterator[Reply]:
        if isinstance(request, Greet | Masked):
            inner = unwrapped(request)
            if isinstance(inner, Upload | ModelRequest):
                self._round = inner.round if isinstance(inner, Upload) else inner.broadcast.round
            found = self._exchange(self._round, [request], names, everyone)
            return (reply for (reply,) in found.values())
        if isinstance(request, Upload):
            if self._uploads:
                return (self._uploads.pop(name) for name in names)
            found = self._exchange(request.round, [request], names, everyone)
            return (reply for (reply,) in found.values())
        assert isinstance(request, ModelRequest)
        number = request.broadcast.round
        requests: list[Request] = [request]
        if isinstance(request, Train):
            self._start = request.broadcast.model
        method = self._job.method
        may_drop = any(part.drops(number) for part in method.parts.values())
        if isinstance(request, Train) and not may_drop:
            requests.append(Upload(number, shown=bool(method.needing("uploads"))))
        found = self._exchange(number, requests, names, everyone)
        if isinstance(request, Train):
            self._uploads = {} if may_drop else {name: both[1] for name, both in found.items()}
        return (replies[0] for replies in found.values())

    def close(self) -> None:
        """Tell the sites that the run is over. One that misses it tidies up at its next run."""
        letter = Letter(
            Subject(self._run, self._job.training.rounds, Close.name), enclosed(Close())
        )
        self._exchanges.once(dict.fromkeys(self._job.order, letter), lambda _: None, 0)

    def _exchange(
        self, number: int, requests: Sequence[Request], names: Sequence[str], everyone: bool
    ) -> dict[str, list[Reply]]:
        if not names:
            return {}
        errand = _Errand(number, requests, names, everyone)
        if self._carrier is not None:
            carrier, self._carrier = self._carrier, None
            self._send(carrier, errand)
        elif self._postponed is not None:
            work, self._postponed = self._postponed, None
            self._carrier = errand
            work()
            if self._carrier is errand:
                self._carrier = None
                self._send(errand)
        else:
            self._send(errand)
        return errand.replies

    def _expectation(self, request: Request) -> Callable[[Reply], None]:
        job = self._job
        if isinstance(request, Greet | Masked):
            reporters = job.method.using("report")
            return partial(check_masked, request, reporters=reporters, classes=len(job.target))
        return Expectation(request, job, self.held_out, self._blanks).check

    def _send(self, main: _Errand, *riders: _Errand) -> None:
        """Send each site one letter for all its errands. The riders take whoever answers."""
        subject = Subject(self._run, main.round, unwrapped(main.requests[0]).name)
        contents: dict[str, list[tuple[str, dict[str, Any]]]] = defaultdict(list)
        expected: dict[str, list[Callable[[Reply], None]]] = defaultdict(list)
        for errand in (main, *riders):
            enclosures = enclosed(*errand.requests)
            expectations = list(map(self._expectation, errand.requests))
            for name in errand.names:
                contents[name] += enclosures
                expected[name] += expectations

        def check(replies: list[Reply]) -> None:
            if not replies or len(replies) != len(expected[replies[0].client]):
                raise RejectedError("it did not reply to each request")
            for expectation, reply in zip(expected[replies[0].client], replies, strict=True):
                expectation(reply)

        def compare(by_site: Mapping[str, list[Reply]]) -> Mapping[str, str]:
            if self._job.method.private:
                return {}
            replies = chain.from_iterable(by_site.values())
            return oversized_replies(self._job, self._start, replies)

        letters = {
            name: Letter(subject, requests, None if name in self._informed else self._terms)
            for name, requests in contents.items()
        }
        found = self._exchanges.enough(letters, check, compare, main.names, main.everyone)
        self._informed |= found.keys()
        for errand in (main, *riders):
            count = len(errand.requests)
            for name in errand.names:
                if name in found:
                    errand.replies[name] = found[name][:count]
                    found[name] = found[name][count:]
