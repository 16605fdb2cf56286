"""Answering a server's letters. One may come to a new process, so what must last is on disk."""

import json
import re
import traceback
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path

from fedtail import checkpoint, files, migrate
from fedtail.config.deployment_options import SiteOptions
from fedtail.data.split.assignment import Split
from fedtail.data.split.split_file import split_text
from fedtail.data.targets import target_of
from fedtail.deployment import wire
from fedtail.deployment.at_site import site_data
from fedtail.deployment.at_site.conditions import check_agreed, check_protection
from fedtail.deployment.at_site.holdings import holdings_at_site
from fedtail.deployment.at_site.ledger import ChargedNoise
from fedtail.deployment.at_site.sent_items import sent_items
from fedtail.deployment.at_site.session_files import SessionFiles, end_session
from fedtail.deployment.at_site.stored_arguments import StoredArguments, drop_arguments
from fedtail.deployment.consent import needed_whatever_the_data, set_up_disclosure
from fedtail.deployment.records import log, log_sent
from fedtail.deployment.terms import JobTerms, Terms, outside_code
from fedtail.deployment.wire import Close, Letter, Ready, Response, Stop
from fedtail.errors import FedtailError, RefusalError, listing
from fedtail.evaluation.predictions import SentModel, predict
from fedtail.evaluation.score import NoisyScore, Score
from fedtail.evaluation.shuffle import INPUT_IMPORTANCE, Shuffle
from fedtail.hardware import repeatable
from fedtail.methods.method import Method
from fedtail.models.network import Network, find_network
from fedtail.rounds.statistics import Train
from fedtail.runs.disclosure import run_disclosure
from fedtail.runs.setup import schema_for
from fedtail.store import run_folder
from fedtail.store.predictions import HeldOutAnswers, held_out_text
from fedtail.sums.guard import Guard
from fedtail.sums.policy import Policy
from fedtail.sums.schema import Schema
from fedtail.sums.site import Site, answer
from fedtail.sums.statistic import Reply, Request, Statistic

_JOB_TERMS, _STATE, _DATA = "plan.json", "state.safetensors", "data.fingerprint"
_UNKNOWN = "it does not know this request"

#: The request that an item left for, the item, and its content.
_Sent = tuple[str | None, str, str]


class Responder:
    """Answers letters, and keeps the present run's samples and model in memory between them."""

    def __init__(self) -> None:
        self._run: _RunAtSite | None = None

    def handle(self, options: SiteOptions, content: bytes) -> bytes:
        """Return the response to one letter. What it holds is logged before it leaves."""
        subject = None
        try:
            letter = wire.decode(Letter, content)
            subject = letter.subject
            if self._run is None or not self._run.goes_on_with(options, letter):
                self._run = _RunAtSite(options, letter)
            with repeatable():
                replies, sent = self._run.replies(letter)
            response = Response(options.name, subject, replies)
        except Exception as error:
            self._run = None
            reason = error if isinstance(error, FedtailError) else traceback.format_exc()
            log(Path(options.out), f"Error: {reason}")
            told = "it failed, and its own log says why"
            if isinstance(error, RefusalError):
                told = str(error)
            response = Response(options.name, subject, error=told)
            sent = [(subject.request if subject else None, "error", told)]
        about = [subject.run, subject.round] if subject else [None, None]
        log_sent(Path(options.out), [[*about, *row] for row in sent])
        return wire.encode(response)


class _RunAtSite:
    """Hosts the one `Site` for a letter of set-up, or for all of a run's later letters."""

    def __init__(self, options: SiteOptions, letter: Letter) -> None:
        if not re.fullmatch("[0-9a-f]{8,64}", letter.subject.run):
            raise RefusalError(_UNKNOWN)
        self._options = options
        self._first_letter = letter
        self._is_set_up = letter.is_set_up
        self._folder = Path(options.out, letter.subject.run)
        self._arguments = StoredArguments(self._folder)

    def goes_on_with(self, options: SiteOptions, letter: Letter) -> bool:
        """Return whether all that it has read still holds for another letter."""
        if self._is_set_up or letter.is_set_up:
            return False
        is_same = letter.subject.run == self._folder.name and options == self._options
        return is_same and (self._folder / _JOB_TERMS).exists()

    def replies(self, letter: Letter) -> tuple[list[Reply], list[_Sent]]:
        """Carry out a letter's requests, and return the replies with the items that they hold."""
        if letter.subject.request in (Stop.name, Close.name):
            return [self._end(request) for request in self._opened(letter, {})], []
        disclosure = self._policy.disclosure
        self._arguments.add(letter.arguments, on_disk=not self._is_set_up)
        replies = []
        sent: list[_Sent] = []
        for request in self._opened(letter, disclosure.statistics):
            replies.append(self._reply(request))
            items = sent_items(request, replies[-1], disclosure, self._method.private)
            sent += [(wire.request_name([request]), *item) for item in items]
        return replies, sent

    def _opened(self, letter: Letter, statistics: Mapping[str, type[Statistic]]) -> list[Request]:
        try:
            return letter.opened(statistics, self._arguments)
        except (KeyError, TypeError, ValueError):
            raise RefusalError(_UNKNOWN) from None

    def _end(self, request: Request) -> Reply:
        if isinstance(request, Stop):
            log(Path(self._options.out), f"Error: the server will not start. {request.reason}")
        end_session(self._options)
        self._drop_copies([self._folder.name])
        return Reply(self._options.name)

    def _reply(self, request: Request) -> Reply:
        if isinstance(request, Ready) and self._method.private and self._is_set_up:
            ChargedNoise(self._options, self._terms).check_limit()
            # The run keeps its name after a failed start, and its data may have been mended since.
            self._drop_copies([self._folder.name])
            self._read_for_set_up()
            return Reply(self._options.name)
        return self._guard.reply(request, self._exact_reply)

    def _exact_reply(self, statistic: Statistic) -> Reply:
        """Return the site's reply before any noise and masks, and store what must outlast it."""
        site = self._site
        (reply,) = answer(statistic, [site])
        if isinstance(statistic, Train):
            checkpoint.save(self._folder / _STATE, dict(site.memory))
        if isinstance(statistic, NoisyScore) or (isinstance(statistic, Score) and statistic.final):
            self._write_predictions(statistic.model)
            site_data.drop_copies(self._options, [self._folder.name])
            if not self._may_be_shuffled:
                drop_arguments(self._folder)
        if isinstance(statistic, Shuffle):
            self._drop_copies([self._folder.name])
        return reply

    def _write_predictions(self, model: SentModel) -> None:
        site = self._site
        if not site.sizes.get("test"):
            return
        tested, target = predict(model, [site])[site.name]["test"], site.schema.target
        labels = site.holdings.samples.labels[tested.rows]
        answers = HeldOutAnswers.of(target, tested.rows, tested.answers, tested.probabilities)
        text = held_out_text(answers, [site.name] * len(tested.rows), labels, target)
        files.write(self._folder / run_folder.PREDICTIONS, text)
        log(Path(self._options.out), f"Scored the final model. Its answers are in {self._folder}.")

    def _drop_copies(self, runs: Collection[str]) -> None:
        """Delete what these runs keep only for speed: decoded samples, and large arguments."""
        site_data.drop_copies(self._options, runs)
        for run in runs:
            drop_arguments(self._folder.with_name(run))

    @property
    def _may_be_shuffled(self) -> bool:
        """Whether the final model may be needed once more, to score it on shuffled inputs."""
        is_declared = INPUT_IMPORTANCE.name in self._policy.disclosure.items
        return is_declared and self._policy.allows(INPUT_IMPORTANCE)

    @cached_property
    def _terms(self) -> Terms:
        if self._is_set_up:
            return Terms.model_validate_json(self._first_letter.terms or "")
        return self._job_terms

    @cached_property
    def _job_terms(self) -> JobTerms:
        path = self._folder / _JOB_TERMS
        if not (self._folder / _DATA).exists():
            raise RefusalError("it has no saved state for this run")
        if self._first_letter.terms is not None and not path.exists():
            files.write(path, self._first_letter.terms)
        return JobTerms.model_validate(migrate.site_terms(json.loads(path.read_bytes()), path))

    @cached_property
    def _method(self) -> Method:
        """The method, if this site may import its code."""
        needed = outside_code(self._terms.config)
        unlisted = [name for name in needed if name not in self._options.code]
        if unlisted:
            raise RefusalError(f"its `code` list does not have {listing(unlisted)}")
        return self._terms.method()

    @cached_property
    def _network(self) -> Network:
        return find_network(self._terms.config.model, {})

    @cached_property
    def _schema(self) -> Schema:
        terms, config = self._job_terms, self._job_terms.config
        target = target_of(terms.classes, terms.form.multi_label)
        grouped = terms.grouped or config.data.named_group is not None
        agreed = terms.form, terms.preprocessing, target, terms.sizes, terms.counts, grouped
        return schema_for(config, self._network, *agreed)

    @cached_property
    def _policy(self) -> Policy:
        """What may leave. A change in the file renews it, so a site can withdraw during a run."""
        options, config, method = self._options, self._terms.config, self._method
        form = self._first_letter.form if self._is_set_up else self._job_terms.form
        check_agreed(options, config.data, form)
        check_protection(options, config)
        if self._is_set_up:
            disclosure = set_up_disclosure(config, None)
            needed = needed_whatever_the_data(config, method)
        else:
            disclosure = run_disclosure(config, method, self._schema)
            needed = disclosure.needed
        lacking = [item for item in needed if item not in options.allow]
        if lacking:
            raise RefusalError(
                f"{config.method} discloses more than its `allow` list has: {listing(lacking, 30)}"
            )
        return Policy(disclosure, options.allow, options.min_count)

    @cached_property
    def _guard(self) -> Guard:
        options, terms, sessions = self._options, self._terms, None
        if self._method.secure:
            sessions = SessionFiles(options, files.digest(terms.model_dump(mode="json")))
        noise = ChargedNoise(options, terms) if self._method.private else None
        return Guard(options.name, self._policy, sessions, noise)

    @cached_property
    def _site(self) -> Site:
        options = self._options
        if self._is_set_up:
            raw = site_data.SiteData(options, self._terms.config, self._read_for_set_up)
            return Site(options.name, self._policy, _raw=raw)
        agreed = self._job_terms, self._method, self._network, self._schema
        holdings = holdings_at_site(options, *agreed, self._split_as_begun())
        state = self._folder / _STATE
        memory = checkpoint.load(state) if state.exists() else {}
        return Site(options.name, self._policy, holdings, memory=memory)

    def _read_for_set_up(self) -> Split:
        """Return the site's split, and store it with a fingerprint of the data."""
        options, terms, form = self._options, self._terms, self._first_letter.form
        if form is None:
            raise RefusalError("it was not told the form of the data")
        split = site_data.site_split(options, terms.config, form, terms.run, terms.left_out)
        runs = {path.parent.name for path in self._folder.parent.glob(f"*/{_DATA}")}
        self._drop_copies(runs - {self._folder.name})
        files.make_folder(self._folder.parent)
        files.make_folder(self._folder)
        files.write(self._folder / _DATA, split.dataset.fingerprint)
        files.write(self._folder / run_folder.SPLIT, split_text(split))
        return split

    def _split_as_begun(self) -> Split:
        terms = self._job_terms
        split = site_data.site_split(
            self._options, terms.config, terms.form, terms.run, terms.left_out
        )
        fingerprint = (self._folder / _DATA).read_text()
        if split.dataset.fingerprint != fingerprint:
            split = site_data.with_stored_sides(split, self._folder / run_folder.SPLIT)
        if split.dataset.fingerprint != fingerprint:
            raise RefusalError("its data has changed since the run began")
        return split
