"""Answering a server's messages. One may come to a new process, so what must last is on disk."""

import json
import traceback
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from fedtail import checkpoint, files, migrate
from fedtail.agreement.patients import Patients, PatientSums, describes_patients
from fedtail.config.deployment_options import SiteOptions
from fedtail.data.dataset import Form
from fedtail.data.names import Finder
from fedtail.data.split.assignment import Split
from fedtail.data.split.split_file import split_text
from fedtail.data.targets import target_of
from fedtail.deployment import wire
from fedtail.deployment.at_site import site_data
from fedtail.deployment.at_site.approval import (
    allowed_items,
    check_approved,
    check_pretrained,
    pinned_roster,
)
from fedtail.deployment.at_site.conditions import check_agreed, check_protection
from fedtail.deployment.at_site.holdings import holdings_at_site
from fedtail.deployment.at_site.ledger import ChargedNoise
from fedtail.deployment.at_site.own_terms import check_sizes, form_to_read, private_terms
from fedtail.deployment.at_site.results import (
    save_evaluation_record,
    save_predictions,
    save_results,
)
from fedtail.deployment.at_site.sent_items import sent_items
from fedtail.deployment.at_site.session_files import SessionFiles, end_session
from fedtail.deployment.at_site.stored_arguments import StoredArguments, drop_arguments
from fedtail.deployment.at_site.uploads import check_floor, record_upload
from fedtail.deployment.consent import needed_whatever_the_data, set_up_disclosure
from fedtail.deployment.evaluating.site_rows import SiteRows
from fedtail.deployment.evaluating.statistics import evaluation_disclosure
from fedtail.deployment.plan import Plan
from fedtail.deployment.records import ERROR, log, log_request, log_sent
from fedtail.deployment.terms import JobTerms, Terms, outside_code
from fedtail.deployment.wire import Close, Message, Ready, Response, Stop
from fedtail.errors import FedtailError, RefusalError, listing
from fedtail.evaluation.score import NoisyScore, Score
from fedtail.hardware import repeatable
from fedtail.methods.method import Method
from fedtail.models.joined_features import pretrained_digests
from fedtail.models.network import Network, find_network
from fedtail.rounds.statistics import Train, Upload
from fedtail.runs.disclosure import run_disclosure
from fedtail.runs.setup import schema_for
from fedtail.site_models import OwnModel
from fedtail.store import run_folder
from fedtail.store.site_offsets import write_offsets
from fedtail.sums.guard import Guard
from fedtail.sums.masks import Masked
from fedtail.sums.policy import Policy
from fedtail.sums.raw_data import RawData
from fedtail.sums.schema import Schema
from fedtail.sums.site import Site, answer
from fedtail.sums.statistic import Reply, Request, Statistic

_JOB_TERMS, _PLAN = "plan.json", "roster.json"
_STATE, _DATA = "state.safetensors", "data.fingerprint"
#: A hash of the options under which the cached samples were read.
_OPTIONS = "options.digest"
_UNKNOWN = "it does not know this request"

#: The request that an item left for, the item, and its content.
_Sent = tuple[str | None, str, str]


class Responder:
    """Answers messages, and keeps the present run's samples and model in memory between them."""

    def __init__(self) -> None:
        self._run: _RunAtSite | None = None

    def handle(self, options: SiteOptions, content: bytes) -> bytes:
        """Return the response to one message. What it holds is logged before it leaves."""
        out, subject, operator = Path(options.out), None, ""
        try:
            message = wire.decode(Message, content)
            subject, operator = message.subject, message.operator
            if self._run is None or not self._run.goes_on_with(options, message):
                self._run = _RunAtSite(options, message)
            with repeatable():
                replies, sent = self._run.replies(message)
            response = Response(options.name, subject, replies)
        except Exception as error:
            self._run = None
            reason = error if isinstance(error, FedtailError) else traceback.format_exc()
            log(out, f"Error: {reason}")
            told = "it failed, and its own log says why"
            if isinstance(error, RefusalError):
                told = str(error)
            response = Response(options.name, subject, error=told)
            sent = [(subject.request if subject else None, ERROR, told)]
        encoded = wire.encode(response)
        about = [subject.run, subject.round, subject.request] if subject else [None] * 3
        outcome = [options.name, response.error or "answered", len(content), len(encoded)]
        log_request(out, [operator, options.plan, *about, *outcome])
        log_sent(out, [[*about[:2], *row] for row in sent])
        return encoded


class _RunAtSite:
    """Hosts the one `Site` for a message of set-up, or for all of a run's later messages."""

    def __init__(self, options: SiteOptions, message: Message) -> None:
        self._options = options
        self._first_message = message
        self._is_set_up = message.is_set_up
        self._folder = Path(options.out, message.subject.run)
        self._arguments = StoredArguments(self._folder)

    def goes_on_with(self, options: SiteOptions, message: Message) -> bool:
        """Return whether all that it has read still holds for another message."""
        if self._is_set_up or message.is_set_up:
            return False
        is_same = message.subject.run == self._folder.name and options == self._options
        return is_same and (self._folder / _JOB_TERMS).exists()

    def replies(self, message: Message) -> tuple[list[Reply], list[_Sent]]:
        """Carry out a message's requests, and return the replies with the items that they hold."""
        if message.subject.request in (Stop.name, Close.name):
            self._arguments.add(message.arguments, on_disk=False)
            return [self._end(request) for request in self._opened(message, {})], []
        disclosure = self._policy.disclosure
        self._arguments.add(message.arguments, on_disk=not self._is_set_up)
        replies = []
        sent: list[_Sent] = []
        for request in self._opened(message, disclosure.statistics):
            replies.append(self._reply(request))
            items = sent_items(request, replies[-1], disclosure, self._method.private)
            sent += [(wire.request_name([request]), *item) for item in items]
        return replies, sent

    def _opened(self, message: Message, statistics: Mapping[str, type[Statistic]]) -> list[Request]:
        try:
            return message.opened(statistics, self._arguments)
        except (KeyError, TypeError, ValueError):
            raise RefusalError(_UNKNOWN) from None

    def _end(self, request: Request) -> Reply:
        if isinstance(request, Stop):
            log(Path(self._options.out), f"Error: the server will not start. {request.reason}")
        if isinstance(request, Close) and request.metadata is not None:
            self._keep_results(request)
        if isinstance(request, Close) and self._evaluation is not None:
            check_approved(self._options, self._evaluation, self._terms.config)
            save_evaluation_record(self._folder, self._options.name, self._evaluation)
        end_session(self._options)
        self._drop_copies([self._folder.name])
        return Reply(self._options.name)

    def _keep_results(self, close: Close) -> None:
        """Store the model, and write the site's pages."""
        check_approved(self._options, self._plan, self._told_terms.config)
        patients = None
        with self._failing_unseen("describing its patients"):
            patients = self._own_patients()
        with self._failing_unseen("keeping the results"):
            save_results(self._folder, self._options, self._plan, close, patients)

    def _own_patients(self) -> Patients | None:
        """Return the record of the site's own rows, for its own report."""
        terms = self._told_terms
        if not describes_patients(terms.config):
            return None
        sums = PatientSums.of(terms.form, terms.preprocessing, terms.classes, terms.config, sites=1)
        return sums.from_rows(
            RawData(self._split_as_begun(), terms.config.data), terms.form.columns
        )

    def _reply(self, request: Request) -> Reply:
        if isinstance(request, Ready) and self._method.private and self._is_set_up:
            ChargedNoise(self._options, self._terms).check_limit()
            # The run keeps its name after a failed start, and its data may have been mended since.
            self._drop_copies([self._folder.name])
            self._read_for_set_up()
            return Reply(self._options.name)
        weights = request.weights if isinstance(request, Masked) else None
        return self._guard.reply(request, partial(self._exact_reply, weights))

    def _exact_reply(self, weights: Mapping[str, float] | None, statistic: Statistic) -> Reply:
        """Return the site's reply before any noise and masks, and store what must outlast it."""
        if weights is not None and not isinstance(statistic, Upload):
            raise RefusalError("under masks it weighs nothing but its trained model")
        site = self._site
        (reply,) = answer(statistic, [site])
        if isinstance(statistic, Train):
            checkpoint.save(self._folder / _STATE, dict(site.memory))
        if isinstance(statistic, Upload) and self._method.secure:
            if weights is not None:
                check_floor(weights, self._job_terms.sizes)
            record_upload(self._folder, statistic, weights)
        if isinstance(statistic, OwnModel) and statistic.is_for(site.name, site.sizes):
            write_offsets(self._folder, {site.name: statistic.offsets(site)})
        if isinstance(statistic, NoisyScore) or (isinstance(statistic, Score) and statistic.final):
            with self._failing_unseen("keeping its predictions"):
                save_predictions(self._folder, site, statistic.model)
        return reply

    @contextmanager
    def _failing_unseen(self, work: str) -> Iterator[None]:
        """Only log a failure. It may depend on the rows, which a private run has not paid for."""
        try:
            yield
        except Exception:
            log(Path(self._options.out), f"Error in {work}: {traceback.format_exc()}")

    def _drop_copies(self, runs: Collection[str]) -> None:
        """Delete what these runs keep only for speed: decoded samples, and large arguments."""
        site_data.drop_copies(self._options, runs)
        for run in runs:
            drop_arguments(self._folder.with_name(run))

    @cached_property
    def _within_plan(self) -> SiteOptions:
        """The site's options, with only those columns that its approved plan lists too."""
        options, plan = self._options, self._plan
        if options.plan is None or plan is None or plan.columns is None:
            return options
        is_listed = Finder(options.columns or plan.columns)
        return options.model_copy(update={"columns": tuple(filter(is_listed, plan.columns))})

    @cached_property
    def _terms(self) -> Terms:
        """The terms as the server states them. Their name for the run must be the message's."""
        if self._is_set_up:
            terms = Terms.model_validate_json(self._first_message.terms or "")
        else:
            terms = self._told_terms
        if terms.run != self._folder.name:
            raise RefusalError("the message and its terms are for different runs")
        return terms

    @cached_property
    def _job_terms(self) -> JobTerms:
        """The terms that the site acts on, once the schema is agreed."""
        if self._method.private:
            return private_terms(self._told_terms, self._network)
        return self._told_terms

    @cached_property
    def _form(self) -> Form | None:
        if self._is_set_up:
            return form_to_read(self._terms.config, self._first_message.form)
        return self._job_terms.form

    @cached_property
    def _told_terms(self) -> JobTerms:
        path = self._folder / _JOB_TERMS
        if not (self._folder / _DATA).exists():
            raise RefusalError("it has no saved state for this run")
        if self._first_message.terms is not None and not path.exists():
            files.write(path, self._first_message.terms)
        return JobTerms.model_validate(migrate.site_terms(json.loads(path.read_bytes()), path))

    @cached_property
    def _plan(self) -> Plan | None:
        """The plan that the server offers. Once the schema is agreed, the site stores it."""
        path, text = self._folder / _PLAN, self._first_message.plan
        if text is None:
            return Plan.read(path) if path.exists() and not self._is_set_up else None
        plan = Plan.parse(text)
        if not self._is_set_up and self._options.plan in (None, plan.digest):
            files.write(path, text)
        return plan

    @property
    def _evaluation(self) -> Plan | None:
        """The plan, if it is an evaluation's. That agrees on no schema, so it stays in set-up."""
        plan = self._plan if self._is_set_up else None
        return plan if plan is not None and plan.models else None

    @cached_property
    def _method(self) -> Method:
        """The method, if the run is approved and this site may import its code."""
        config = self._terms.config
        check_approved(self._options, self._plan, config)
        check_protection(self._options, config)
        needed = outside_code(config)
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
        grouped = terms.grouped or (config.data.named_group is not None and not terms.has_minimum)
        agreed = terms.form, terms.preprocessing, target, terms.sizes, terms.counts, grouped
        schema = schema_for(config, self._network, *agreed)
        return replace(schema, groups_only_in_test=terms.groups_only_in_test)

    @cached_property
    def _policy(self) -> Policy:
        """What may leave. A change in the file renews it, so a site can withdraw during a run."""
        options, config, method = self._options, self._terms.config, self._method
        check_agreed(options, config.data, self._form)
        check_agreed(self._within_plan, config.data, self._form)
        if self._evaluation is not None:
            disclosure = evaluation_disclosure(config, len(self._evaluation.models))
            needed = disclosure.needed
        elif self._is_set_up:
            disclosure = set_up_disclosure(config, None)
            needed = needed_whatever_the_data(config, method)
        else:
            disclosure = run_disclosure(config, method, self._schema)
            needed = disclosure.needed
            digests = pretrained_digests(config.data, self._network, method.teacher)
            check_pretrained(self._plan, digests)
        allowed = allowed_items(options, self._plan, disclosure)
        lacking = [item for item in needed if item not in allowed]
        if lacking:
            items = listing(lacking, len(lacking))
            raise RefusalError(f"{config.method} discloses more than its owner approved: {items}")
        return Policy(disclosure, allowed, options.min_count)

    @cached_property
    def _guard(self) -> Guard:
        options, terms, sessions = self._options, self._terms, None
        if self._method.secure:
            # Sites that were told different terms, forms or plans then refuse each other's keys.
            plan_digest = self._plan and self._plan.digest
            agreed = [terms.model_dump(mode="json"), repr(self._form), plan_digest]
            roster = pinned_roster(options, self._plan)
            sessions = SessionFiles(options, files.digest(agreed), roster)
        noise = ChargedNoise(options, terms) if self._method.private else None
        return Guard(options.name, self._policy, sessions, noise)

    @cached_property
    def _site(self) -> Site:
        options = self._options
        if self._evaluation is not None:
            rows = SiteRows(options, self._terms.config, self._evaluation, self._folder)
            return Site(options.name, self._policy, _raw=rows)
        if self._is_set_up:
            raw = site_data.SiteData(self._within_plan, self._terms.config, self._read_for_set_up)
            return Site(options.name, self._policy, _raw=raw)
        agreed = self._job_terms, self._method, self._network, self._schema
        split = self._split_as_begun()
        if self._method.secure and not self._method.private:
            check_sizes(self._job_terms, self._plan, options.name, split)
        holdings = holdings_at_site(options, *agreed, split)
        state = self._folder / _STATE
        memory = checkpoint.load(state) if state.exists() else {}
        return Site(options.name, self._policy, holdings, memory=memory)

    def _read_for_set_up(self) -> Split:
        """Return the site's split, and store it with a fingerprint of the data."""
        options, terms, form = self._options, self._terms, self._form
        if form is None:
            raise RefusalError("it was not told the form of the data")
        read_under, stored = files.digest(terms.config.flat()), self._folder / _OPTIONS
        if not stored.exists() or stored.read_text() != read_under:
            self._drop_copies([self._folder.name])
        left_out = () if self._method.private else terms.left_out
        split = site_data.site_split(options, terms.config, form, terms.run, left_out)
        runs = {path.parent.name for path in self._folder.parent.glob(f"*/{_DATA}")}
        self._drop_copies(runs - {self._folder.name})
        files.make_folder(self._folder.parent)
        files.make_folder(self._folder)
        files.write(stored, read_under)
        files.write(self._folder / _DATA, split.dataset.fingerprint)
        files.write(self._folder / run_folder.SPLIT, split_text(split))
        return split

    def _split_as_begun(self) -> Split:
        terms = self._job_terms
        split = site_data.site_split(
            self._options, terms.config, terms.form, terms.run, terms.left_out
        )
        fingerprint = (self._folder / _DATA).read_text()
        if not site_data.has_fingerprint(split.dataset, fingerprint):
            split = site_data.with_stored_sides(split, self._folder / run_folder.SPLIT)
        if not site_data.has_fingerprint(split.dataset, fingerprint):
            raise RefusalError("its data has changed since the run began")
        return split
