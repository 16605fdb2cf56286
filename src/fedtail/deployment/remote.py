"""How the server asks real sites, and what it does when one fails.

- The server waits up to `--timeout` for a site, and sends again what was lost. If the site is back
  by then, the model is the same. If not, it is left out until it answers, and rejoins with its
  saved state.
- If fewer than `--min-sites` answer, the request is made three times. Then the run stops, and can
  resume.
- Every site is needed under secure aggregation, in all of `direct`, and for the queries and the
  scoring of the last round. A missing site then stops the run, which can resume.
- If a site misses a query or the scoring of an earlier round, `partial_totals` in the summary says
  who was there, and that round stays out of `settled` and `best`.
- A reply with a wrong shape, NaN, an impossible count, an old round or another site's name is
  rejected. The site is named, and `clients.csv` marks it `invalid`.
- A server that is killed leaves no process behind. It resumes with new keys for the masks.

A round of training takes one exchange of a request and its replies. It takes two under secure
aggregation, or if the method drops clients, since those must not upload. An evaluated round adds
one for each query of a served head. `exchanges.csv` records every exchange.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fedtail.config.deployment_options import ServerOptions
from fedtail.data.dataset import Form
from fedtail.deployment.connected_sites import Check, Collected, ConnectedSites
from fedtail.deployment.outliers import oversized_replies
from fedtail.deployment.plan import Plan
from fedtail.deployment.records import EXCHANGES, account, append_rows, log_request
from fedtail.deployment.terms import JobTerms, Terms
from fedtail.deployment.wire import Close, Encoded, Message, Stop, Subject, encoded, request_name
from fedtail.errors import DivergedError, FedtailError, RunStoppedError, listing
from fedtail.evaluation.score import NoisyScore, Score
from fedtail.evaluation.shuffle import Shuffle
from fedtail.rounds.statistics import PartAnswer, Personal, Train, Upload
from fedtail.sums.checks import check_reply
from fedtail.sums.cluster_models import ClusterModels
from fedtail.sums.masks import Greet, Masked, check_masked, statistics_in
from fedtail.sums.policy import Disclosure
from fedtail.sums.statistic import RejectedError, Reply, Request, SideSizes, Statistic, Tensors
from fedtail.sums.transport import Transport

_HEADER = ("round", "request", "asked", "answered", "seconds", "bytes_down", "bytes_up")
#: How often a message goes out before too few answers stop the run.
_TRIES = 3

#: Given each site's replies, returns the sites that are too far from the others, and why.
Compare = Callable[[Mapping[str, list[Reply]]], Mapping[str, str]]


class Exchanges:
    """Messages with retries and a minimum of answers. Each try is a row of `exchanges.csv`."""

    def __init__(
        self,
        connected: ConnectedSites,
        options: ServerOptions,
        folder: Path,
        notice: Callable[[str], None],
    ) -> None:
        self.connected = connected
        self.options = options
        self.plan = Plan.parse(options.plan or "")
        self._path = folder / EXCHANGES
        self._notice = notice
        self._has_met_sites = False
        self.why_everyone = "The saved model and its scores need every site."
        if self.plan.is_masked:
            self.why_everyone = "A secure sum needs every site."

    def once(self, messages: Mapping[str, Message], check: Check, needed: int) -> Collected:
        """Send each site its message, and wait for absent ones until `needed` have answered."""
        subject = next(iter(messages.values())).subject
        messages = {
            name: replace(message, operator=account()) for name, message in messages.items()
        }
        began = time.perf_counter()
        found = self.connected.ask(messages, check, needed)
        seconds = round(time.perf_counter() - began, 2)
        row = [subject.round, subject.request, len(messages), len(found.good), seconds]
        append_rows(self._path, _HEADER, [[*row, found.bytes_down, found.bytes_up]])
        outcome = "; ".join(f"{name}: {why}" for name, why in sorted(found.failed.items()))
        asked = [account(), self.plan.digest, subject.run, subject.round, subject.request]
        answered = [", ".join(messages), outcome or "answered", found.bytes_down, found.bytes_up]
        log_request(self._path.parent, [*asked, *answered])
        return found

    def enough(
        self,
        messages: Mapping[str, Message],
        in_full: Callable[[str], Message],
        check: Check,
        compare: Compare,
        counted: Collection[str],
        everyone: bool,
    ) -> dict[str, list[Reply]]:
        """Return the good replies, in the order of `messages`. Each site without any is named.

        The minimum of answers must come from the `counted` sites. A site that is asked again gets
        its message `in_full`, in case it has lost what it was sent before.
        """
        subject = next(iter(messages.values())).subject
        least = len(counted)
        if not everyone:
            least = min(least, self.options.min_sites or len(counted) // 2 + 1)
        good: dict[str, list[Reply]] = {}
        answered = 0
        for attempt in range(_TRIES):
            missing = messages
            if attempt:
                missing = {name: in_full(name) for name in messages if name not in good}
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
                return {name: good[name] for name in messages if name in good}
            if not good and found.not_finite == found.failed.keys():
                raise DivergedError(
                    f"In round {subject.round}, every site sent NaN or infinity. Try a lower --lr."
                )
        lacking = [name for name in counted if name not in good]
        why = f" {self.why_everyone}" if everyone else ""
        raise RunStoppedError(
            f"In round {subject.round}, {answered} of {len(counted)} sites answered, and {least} "
            f"must.{why} {_causes(lacking, found)}: it resumes where it stopped."
        )


def _causes(sites: Sequence[str], found: Collected) -> str:
    """Return why these sites gave no reply, and when the run can go on."""
    absent = [name for name in sites if name not in found.refusing]
    refusing = [name for name in sites if name in found.refusing]
    sentences = [f"The site {name} cannot go on: {found.failed[name]}." for name in refusing]
    if absent:
        sentences.append(f"Missing: {listing(absent)}.")
    when = "once that is put right" if refusing else "when they are back"
    return " ".join([*sentences, f"Start the run again {when}"])


def check_against(request: Request, reply: Reply, sizes: SideSizes, disclosure: Disclosure) -> None:
    """Raise `RejectedError` unless a reply can be that of an honest site with so many rows."""
    if isinstance(request, Greet | Masked):
        check_masked(request, reply, disclosure)
    elif isinstance(request, Statistic):
        check_reply(request, reply, sizes, disclosure)


class SitesInSetUp(Transport):
    """Real sites in set-up or in an evaluation, when every one must answer at the first try."""

    is_remote = True

    def __init__(
        self,
        exchanges: Exchanges,
        terms: Terms,
        disclosure: Disclosure,
        names: Sequence[str],
        form: Form | None,
    ) -> None:
        """`form` is the one that the samples must take, once that is agreed."""
        self.sizes = {name: {} for name in names}
        self._exchanges = exchanges
        self._terms = terms
        self._disclosure = disclosure
        self._form = form
        self._has_failed = False

    def exchange(
        self, requests: Sequence[Request], names: Sequence[str], everyone: bool
    ) -> Iterator[list[Reply]]:
        def check(replies: list[Reply]) -> None:
            for request, reply in _paired(requests, replies):
                check_against(request, reply, {}, self._disclosure)

        found = self._exchanges.once(
            dict.fromkeys(names, self._message(requests)), check, len(names)
        )
        twins = self._exchanges.connected.duplicates()
        failed = found.failed | dict.fromkeys(twins, "more than one node gives that name")
        if failed:
            self._has_failed = True
            reasons = sorted(failed.items())
            raise FedtailError(
                " ".join(f"The site {name} cannot take part: {why}." for name, why in reasons)
            )
        return (found.good[name] for name in names)

    def call_off(self, reason: str) -> None:
        """Tell the sites why the run will not start, unless one site's failure is the reason."""
        if not self._has_failed:
            messages = dict.fromkeys(self.sizes, self._message([Stop(reason)]))
            self._exchanges.once(messages, lambda _: None, 0)

    def close(self) -> None:
        """Tell the sites that nothing more will be asked. One that misses it tidies up later."""
        self._exchanges.once(dict.fromkeys(self.sizes, self._message([Close()])), lambda _: None, 0)

    def _message(self, requests: Sequence[Request]) -> Message:
        subject = Subject(self._terms.run, 0, request_name(requests))
        parts = [encoded(request) for request in requests]
        terms = self._terms.model_dump_json()
        plan = self._exchanges.plan.text
        return Message.of(subject, parts, terms=terms, plan=plan, is_set_up=True, form=self._form)


@dataclass
class _Question:
    """Requests for some sites, and each site's replies once they have come."""

    round: int
    requests: Sequence[Request]
    names: Sequence[str]
    everyone: bool
    replies: dict[str, list[Reply]] = field(default_factory=dict)


class RemoteSites(Transport):
    """Real sites once the schema is agreed. Nothing that they send is used before it is checked."""

    is_remote = True

    def __init__(
        self,
        exchanges: Exchanges,
        terms: JobTerms,
        disclosure: Disclosure,
        sizes: Mapping[str, SideSizes],
    ) -> None:
        self.sizes = sizes
        self._exchanges = exchanges
        self._terms = terms
        self._terms_text = terms.model_dump_json()
        self._disclosure = disclosure
        #: For each site that has stored the terms, the digests of the large arguments that it has.
        self._stored: dict[str, set[str]] = {}
        #: The models that came with this round's reports.
        self._uploads: dict[str, Reply] = {}
        #: The model that was last sent to be trained, which updates are measured from.
        self._start: Tensors = {}
        self._clusters: ClusterModels | None = None
        self._round = 0
        self._postponed: Callable[[], None] | None = None
        #: A question that waits for the postponed work's first one, to share its exchange.
        self._waiting: _Question | None = None

    def postpone(self, work: Callable[[], None]) -> None:
        self._postponed = work

    def exchange(
        self, requests: Sequence[Request], names: Sequence[str], everyone: bool
    ) -> Iterator[list[Reply]]:
        first = requests[0]
        if isinstance(first, Upload) and self._uploads:
            return ([self._uploads.pop(name)] for name in names)
        self._round = _round_of(first, self._round)
        if isinstance(first, Train):
            self._start, self._uploads = first.broadcast.model, {}
            self._clusters = first.broadcast.clusters
        if not (isinstance(first, Train) and first.upload):
            return iter(self._ask(_Question(self._round, requests, names, everyone)).values())
        found = self._ask(_Question(self._round, [first, first.upload], names, everyone))
        self._uploads = {name: upload for name, (_, upload) in found.items()}
        return ([report] for report, _ in found.values())

    def close(self, requests: Mapping[str, Close]) -> dict[str, str]:
        """Tell each site that the run is over, and return why some did not take that in.

        One that misses it tidies up at its next run. So only a model is worth waiting for.
        """
        subject = Subject(self._terms.run, self._terms.config.training.rounds, Close.name)
        parts = {name: [encoded(request)] for name, request in requests.items()}
        messages = {name: self._message(name, subject, own) for name, own in parts.items()}
        needed = sum(request.metadata is not None for request in requests.values())
        failed = self._exchanges.once(messages, lambda _: None, needed).failed
        if failed and needed:
            messages = {name: self._in_full(subject, parts[name]) for name in failed}
            failed = self._exchanges.once(messages, lambda _: None, 0).failed
        return failed if needed else {}

    def _message(self, site: str, subject: Subject, parts: Sequence[Encoded]) -> Message:
        """Return a message without what the site is known to have stored."""
        if site in self._stored:
            return Message.of(subject, parts, self._stored[site])
        return self._in_full(subject, parts)

    def _in_full(self, subject: Subject, parts: Sequence[Encoded]) -> Message:
        return Message.of(subject, parts, terms=self._terms_text, plan=self._exchanges.plan.text)

    def _ask(self, question: _Question) -> dict[str, list[Reply]]:
        """Return the replies to a question, which may share an exchange with postponed work."""
        if self._waiting is not None:
            waiting, self._waiting = self._waiting, None
            self._send(waiting, question)
        elif self._postponed is not None:
            work, self._postponed = self._postponed, None
            self._waiting = question
            work()
            if self._waiting is question:
                self._waiting = None
                self._send(question)
        else:
            self._send(question)
        return question.replies

    def _send(self, main: _Question, *others: _Question) -> None:
        """Send each site one message for all its questions. The others take whoever answers."""
        subject = Subject(self._terms.run, main.round, request_name(main.requests))
        asked: dict[str, list[Request]] = defaultdict(list)
        parts: dict[str, list[Encoded]] = defaultdict(list)
        for question in (main, *others):
            question_parts = [encoded(request) for request in question.requests]
            for name in question.names:
                asked[name] += question.requests
                parts[name] += question_parts

        def in_full(name: str) -> Message:
            return self._in_full(subject, parts[name])

        def check(replies: list[Reply]) -> None:
            site = replies[0].site if replies else ""
            for request, reply in _paired(asked.get(site, ()), replies):
                check_against(request, reply, self.sizes[site], self._disclosure)

        def compare(by_site: Mapping[str, list[Reply]]) -> Mapping[str, str]:
            if self._terms.config.privacy.epsilon is not None:
                return {}
            pairs = [pair for name in by_site for pair in _paired(asked[name], by_site[name])]
            return oversized_replies(self._terms.sizes, self._start, pairs, self._clusters)

        messages = {name: self._message(name, subject, own) for name, own in parts.items()}
        found = self._exchanges.enough(messages, in_full, check, compare, main.names, main.everyone)
        for name in messages.keys() - found.keys():
            self._stored.pop(name, None)
        for name in found:
            self._stored.setdefault(name, set()).update(*(part.arguments for part in parts[name]))
        for question in (main, *others):
            count = len(question.requests)
            for name in filter(found.__contains__, question.names):
                question.replies[name], found[name] = found[name][:count], found[name][count:]


def _paired(requests: Sequence[Request], replies: Sequence[Reply]) -> list[tuple[Request, Reply]]:
    if not replies or len(replies) != len(requests):
        raise RejectedError("it did not reply to each request")
    return list(zip(requests, replies, strict=True))


def _round_of(request: Request, otherwise: int) -> int:
    """Return the round that a request is about, for the logs."""
    for statistic in statistics_in(request):
        if isinstance(statistic, Train | PartAnswer | Personal):
            return statistic.broadcast.round
        if isinstance(statistic, Score | NoisyScore | Shuffle):
            return statistic.model.round
        if isinstance(statistic, Upload):
            return statistic.round
    return otherwise
