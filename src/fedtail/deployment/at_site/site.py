"""A real site. A letter may come to a new process, so all that it must remember is on disk."""

import json
import re
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fedtail import files, migrate
from fedtail.config.deployment_options import SiteOptions
from fedtail.data.feed import storable
from fedtail.data.join import united
from fedtail.data.patients.grouping import each_alone
from fedtail.data.patients.rare_text import notices_of_rare
from fedtail.data.read.reading import unlisted_mark
from fedtail.data.screening.channel_findings import scale_against_all_sites
from fedtail.data.screening.site_findings import against_all_sites
from fedtail.data.split.assignment import Split
from fedtail.data.split.split_file import split_text
from fedtail.data.targets import target_of
from fedtail.deployment import wire
from fedtail.deployment.at_site import site_data
from fedtail.deployment.at_site.conditions import check_agreed, check_protection
from fedtail.deployment.at_site.guard import Guard
from fedtail.deployment.at_site.session_files import end_session
from fedtail.deployment.patient_counts import SitePatients
from fedtail.deployment.records import log, log_sent
from fedtail.deployment.terms import JobTerms, Terms, outside_code
from fedtail.deployment.wire import (
    FIRST_GREETING,
    Close,
    CountPatients,
    Letter,
    Outline,
    Ready,
    Response,
    Stop,
)
from fedtail.errors import FedtailError, RefusalError, listing
from fedtail.federation.client import ClientHost
from fedtail.federation.disclosure import Exit, part_item, required_items
from fedtail.federation.job import float_type
from fedtail.federation.memory import Memory
from fedtail.federation.messages import (
    CLASS_COUNTS,
    SMALL_CLASSES,
    SUBGROUP_COUNTS,
    Describe,
    Headcount,
    ModelRequest,
    NoisyScore,
    Reply,
    Request,
    Scatter,
    Score,
    Shuffle,
    Train,
    Upload,
    size,
    upload_reply,
)
from fedtail.federation.protected.masked import Masked, unwrapped
from fedtail.federation.set_up import SetUpHost
from fedtail.federation.workspace import Samples, Workspace
from fedtail.hardware import repeatable
from fedtail.methods.method import Method
from fedtail.models.joined_features import pretrained_digests
from fedtail.models.network import find_network
from fedtail.runs.start.server_setup import make_job, training_device
from fedtail.store import checkpoint, run_folder
from fedtail.store.predictions import HeldOutAnswers, held_out_text

_JOB_TERMS, _STATE, _DATA = "plan.json", "state.safetensors", "data.fingerprint"
_SETTING_UP = (
    FIRST_GREETING,
    *(kind.name for kind in (Outline, CountPatients, Ready, Describe, Headcount, Scatter)),
)
_NO_ROWS = np.zeros(0, np.int64)
#: The request that an item left for, the item, and its content.
_Sent = tuple[str | None, str, str]


class Site:
    """Answers letters, and keeps the present run's samples and model in memory between them."""

    def __init__(self) -> None:
        self._run: _SiteRun | None = None

    def handle(self, options: SiteOptions, content: bytes) -> bytes:
        """Return the response to one letter. What it holds is logged before it leaves."""
        subject = None
        try:
            letter = wire.decode(Letter, content)
            subject = letter.subject
            with repeatable():
                replies, sent = self._replies(options, letter)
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

    def _replies(self, options: SiteOptions, letter: Letter) -> tuple[list[Reply], list[_Sent]]:
        if self._run is None or not self._run.goes_on_with(options, letter):
            self._run = _SiteRun(options, letter)
        replies = []
        sent: list[_Sent] = []
        for request in _opened(letter):
            replies.append(self._run.reply(request))
            name = unwrapped(request).name
            sent += [(name, *item) for item in self._run.items_in(request, replies[-1])]
        return replies, sent


def _opened(letter: Letter) -> list[Request]:
    try:
        return letter.opened()
    except (KeyError, TypeError, ValueError):
        raise RefusalError("it does not know this request") from None


class _SiteRun:
    """Hosts the one client for a letter of set-up, or for any of a run's later letters."""

    def __init__(self, options: SiteOptions, letter: Letter) -> None:
        if not re.fullmatch("[0-9a-f]{8,64}", letter.subject.run):
            raise RefusalError("it does not know this request")
        self._options = options
        self._name = options.name
        self._letter = letter
        self._is_setting_up = letter.subject.request in _SETTING_UP
        self._folder = Path(options.out, letter.subject.run)

    def goes_on_with(self, options: SiteOptions, letter: Letter) -> bool:
        """Return whether all that it has read still holds for another letter."""
        if self._is_setting_up or letter.subject.request in _SETTING_UP:
            return False
        is_same = letter.subject.run == self._folder.name and options == self._options
        return is_same and (self._folder / _JOB_TERMS).exists()

    def reply(self, request: Request) -> Reply:
        """Carry out one request."""
        if isinstance(request, Stop):
            log(Path(self._options.out), f"Error: the server will not start. {request.reason}")
        if isinstance(request, Stop | Close):
            end_session(self._options)
            site_data.drop_copies(self._options, [self._folder.name])
            return Reply(self._name)
        return self._guard.reply(request, self._exact_reply, self._held_out)

    def _held_out(self) -> Mapping[str, object]:
        return {} if self._is_setting_up else self._split.held_out.get(self._name, {})

    def _exact_reply(self, request: Request) -> Reply:
        if (request.name in _SETTING_UP) != self._is_setting_up:
            raise RefusalError("it does not know this request")
        way_out = self._exit
        if isinstance(request, Outline):
            outline = site_data.outline(self._options, self._terms.config)
            return way_out.release(request, Reply(self._name, described=outline))
        if isinstance(request, CountPatients | Ready | Describe | Headcount | Scatter):
            return self._set_up(request)
        if isinstance(request, Train):
            return self._train(request)
        if isinstance(request, Upload):
            return way_out.release(request, self._upload(request))
        assert isinstance(request, ModelRequest)
        memories = {self._name: self._memory_after(request.rounds_trained())[0]}
        (reply,) = self._host.reply(request, [self._name], memories)
        is_final = isinstance(request, NoisyScore) or (isinstance(request, Score) and request.final)
        if is_final and "test" in self._held_out():
            self._write_predictions(request, memories)
        if is_final or isinstance(request, Shuffle):
            site_data.drop_copies(self._options, [self._folder.name])
        return reply

    def items_in(self, request: Request, reply: Reply) -> Iterator[tuple[str, str]]:
        """Yield each item of a reply with its content, or for tensors their size."""
        if isinstance(request, Masked):
            for slot in request.slots:
                yield self._named(slot.group, slot.key, f"shape {slot.shape}, masked")
            reply = replace(reply, summed={})
        if reply.samples:
            yield "samples", str(reply.samples)
        for item, value in reply.described.items():
            yield item, str(value)
        for group, tensors in (*reply.summed.items(), *reply.shown.items()):
            for key, tensor in tensors.items():
                amount = f"shape {tuple(tensor.shape)}, {size([tensor]):,} bytes"
                yield self._named(group, key, amount)

    def _named(self, group: str, key: str, amount: str) -> tuple[str, str]:
        if self._method.private:
            amount += ", with noise"
        if group in self._method.parts:
            return part_item(group, key), amount
        return group, f"{key}: {amount}"

    def _set_up(self, request: CountPatients | Ready | Describe | Headcount | Scatter) -> Reply:
        form = self._letter.form
        if form is None:
            raise RefusalError("it was not told the form of the data")
        if isinstance(request, Ready):
            # The run keeps its name after a failed start, and its data may have been mended since.
            site_data.drop_copies(self._options, [self._folder.name])
        terms = self._terms
        split = site_data.site_split(self._options, terms.config, form, terms.run, terms.left_out)
        if not isinstance(request, Scatter):
            runs = {path.parent.name for path in self._folder.parent.glob(f"*/{_DATA}")}
            site_data.drop_copies(self._options, runs - {self._folder.name})
            files.make_folder(self._folder.parent)
            files.make_folder(self._folder)
            files.write(self._folder / _DATA, split.dataset.fingerprint)
            files.write(self._folder / run_folder.SPLIT, split_text(split))
        if isinstance(request, Ready):
            return Reply(self._name)
        if isinstance(request, CountPatients):
            tells_counts = any(map(self._exit.allows, (SMALL_CLASSES, CLASS_COUNTS)))
            told = SitePatients.of(split.dataset, terms.config.data, tells_counts)
            return Reply(self._name, described=told.model_dump())
        dealt = site_data.dealt_to(self._options)
        nameable = dealt.categories or site_data.nameable_at_site(split, terms.config.data)
        host = SetUpHost(split, self._exit, terms.config, nameable)
        reply = next(host.replies(request, [self._name], everyone=True))
        if isinstance(request, Describe) and self._terms.config.data.subgroups:
            # A simulation's server counts these itself, since some of its samples are nobody's.
            reply.described[SUBGROUP_COUNTS] = site_data.subgroups_at_site(
                split, dealt, terms.config.data
            )
        return reply

    def _train(self, request: Train) -> Reply:
        before = self._memory_after(request.rounds_trained())
        trained = self._host.train(request, [self._name], before)
        state = {
            "round": request.broadcast.round,
            "before": before.stored(),
            "after": trained.memory.stored(),
            "model": {vector: stack[0].cpu() for vector, stack in trained.models.items()},
        }
        checkpoint.save(self._folder / _STATE, state)
        return trained.replies[0]

    def _upload(self, request: Upload) -> Reply:
        saved = self._saved()
        if saved is None or saved["round"] != request.round:
            raise RefusalError("it has no model from this round")
        return upload_reply(self._name, request, saved["model"])

    def _write_predictions(self, request: ModelRequest, memories: dict[str, Memory]) -> None:
        scoring = request
        if isinstance(request, NoisyScore):
            scoring = Score(request.broadcast, risk_shift=request.risk_shift)
        assert isinstance(scoring, Score)
        tested = self._host.predict(scoring, [self._name], memories)[self._name]["test"]
        labels = self._host.workspace.samples.labels[tested.rows]
        owners = [self._name] * len(tested.rows)
        target = self._host.workspace.job.target
        answers = HeldOutAnswers.of(target, tested.rows, tested.answers, tested.probabilities)
        text = held_out_text(answers, owners, labels, target)
        files.write(self._folder / run_folder.PREDICTIONS, text)
        log(Path(self._options.out), f"Scored the final model. Its answers are in {self._folder}.")

    def _memory_after(self, rounds: int) -> Memory:
        """Return the client's memory after a round, as a stack of one.

        A restarted server goes back to its last whole round, which may be one behind this site's.
        """
        saved = self._saved()
        if saved is None or rounds == 0:
            return Memory.initial(self._host.workspace.job).repeated(1)
        if saved["round"] > rounds + 1:
            raise RefusalError(f"it has already trained round {saved['round']}")
        return Memory.from_stored(saved["before" if saved["round"] > rounds else "after"])

    def _saved(self) -> dict[str, Any] | None:
        path = self._folder / _STATE
        return checkpoint.load(path) if path.exists() else None

    @cached_property
    def _terms(self) -> Terms:
        if self._is_setting_up:
            return Terms.model_validate_json(self._letter.terms or "")
        return self._job_terms

    @cached_property
    def _job_terms(self) -> JobTerms:
        path = self._folder / _JOB_TERMS
        if not (self._folder / _DATA).exists():
            raise RefusalError("it has no saved state for this run")
        if self._letter.terms is not None and not path.exists():
            files.write(path, self._letter.terms)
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
    def _exit(self) -> Exit:
        """The way out. A change in the file renews it, so a site can withdraw during a run."""
        config, allow = self._terms.config, self._options.allow
        form = self._letter.form if self._is_setting_up else self._job_terms.form
        check_agreed(self._options, config.data, form)
        check_protection(self._options, config)
        lacking = [item for item in required_items(self._method, config.data) if item not in allow]
        if lacking:
            raise RefusalError(
                f"{config.method} discloses more than its `allow` list has: {listing(lacking)}"
            )
        return Exit(self._method, allow, self._options.min_count)

    @cached_property
    def _guard(self) -> Guard:
        return Guard(self._options, self._terms, self._method, self._exit)

    @cached_property
    def _split(self) -> Split:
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

    @cached_property
    def _host(self) -> ClientHost:
        terms, split = self._job_terms, self._split
        config, dataset, preprocessing = terms.config, split.dataset, terms.preprocessing
        network = find_network(config.model, {})
        for what, digest in pretrained_digests(config.data, network).items():
            if terms.pretrained.get(what, digest) != digest:
                raise RefusalError(f"its {what} has the name of the server's, but other files")
        job = make_job(
            config,
            self._method,
            network,
            preprocessing,
            target_of(terms.classes, terms.form.multi_label),
            terms.sizes,
            terms.counts,
            terms.allowed,
            terms.grouped or config.data.named_group is not None,
        )
        _, (_, agreed_labels) = united(
            [terms.classes, dataset.classes], bool(config.data.exact_names)
        )
        shards, held_out = split.shards, split.held_out
        if job.method.private:
            # Whether the site has any rows on a side must not show.
            shards = {self._name: shards.get(self._name, _NO_ROWS)}
            held_out = {self._name: {"test": _NO_ROWS} | held_out.get(self._name, {})}
        elif job.method.secure and terms.form.columns:
            for text in against_all_sites(
                dataset.without_features(), shards[self._name], preprocessing
            ):
                log(Path(self._options.out), text)
        elif job.method.secure and dataset.kind != "table" and config.model.frozen is None:
            for text in scale_against_all_sites(dataset, shards[self._name], preprocessing):
                log(Path(self._options.out), text)
        if not job.method.private:
            trained = shards.get(self._name, _NO_ROWS)
            for notice in notices_of_rare(dataset, trained, preprocessing.columns):
                log(Path(self._options.out), notice.text)
        groups = dataset.groups
        if groups is None and job.task.form.grouped:
            groups = each_alone(dataset)
        samples = Samples(
            preprocessing,
            storable(preprocessing, dataset.inputs, dataset.columns, float_type(config.training)),
            job.target.renumbered(dataset.labels, agreed_labels, unlisted_mark(config.data)),
            shards,
            held_out,
            groups=groups,
            subgroups=dataset.subgroups,
        )
        device = training_device(config.changed("running", device=self._options.device), job.method)
        return ClientHost(Workspace(job, samples, device), self._exit)
