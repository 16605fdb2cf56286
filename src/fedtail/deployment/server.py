"""A deployment's server: the usual driver and run folder, over real sites."""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from fedtail import files
from fedtail.agreement.counts import CLASS_COUNTS
from fedtail.analysis.run_facts import FinishedRun
from fedtail.config.declared import read_schema
from fedtail.config.deployment_options import ServerOptions
from fedtail.config.schema import Config
from fedtail.data import declaring
from fedtail.data.dataset import Array
from fedtail.data.description import sentences
from fedtail.data.names import ordered_names
from fedtail.data.split.assignment import census_warnings, options_allow_folds
from fedtail.data.split.folds import check_enough_sites
from fedtail.data.split.holdout import named_sites
from fedtail.deployment.agreement import Negotiation, key_roster
from fedtail.deployment.connected_sites import ConnectedSites, Link
from fedtail.deployment.consent import current_plan, whole_disclosure
from fedtail.deployment.delivery import deliveries, write_record
from fedtail.deployment.history import SETUP_RECORD, PastRun
from fedtail.deployment.patient_counts import SMALL_CLASSES
from fedtail.deployment.records import log_event, today
from fedtail.deployment.remote import Exchanges, RemoteSites
from fedtail.deployment.setup_record import SetupRecord
from fedtail.deployment.spec import DeploymentSpec
from fedtail.deployment.terms import JobTerms
from fedtail.deployment.wire import Close
from fedtail.errors import FedtailError, listing
from fedtail.evaluation.score import CROSS_SCORING, SCORE_HISTOGRAMS
from fedtail.evaluation.shuffle import INPUT_IMPORTANCE
from fedtail.events import Connected, Event, Exchanged, Monitor, Notice, NoticeKind, Reached
from fedtail.hardware import repeatable
from fedtail.migrate import FORMAT
from fedtail.rounds.learner import Rounds
from fedtail.rounds.probe import blank_samples
from fedtail.runs.cross_validation import (
    Fold,
    OutOfFold,
    finished_fold,
    only_progress,
    reopen_incomplete_folds,
)
from fedtail.runs.disclosure import run_disclosure
from fedtail.runs.driver import Run
from fedtail.runs.explaining.importance import loss_sums, save_losses, summed_over_folds
from fedtail.runs.recording import RunIdentity, ended_before
from fedtail.runs.refusals import check_census
from fedtail.runs.rounds import RoundRunner
from fedtail.runs.scoreboard import Scoreboard
from fedtail.runs.server_data import with_server_samples
from fedtail.runs.setup import Agreement, Setup, set_up
from fedtail.simulation.simulator import Simulator
from fedtail.simulation.trial import Trial
from fedtail.site_models import TRAINING_RISK_SUMS
from fedtail.store import run_folder
from fedtail.store.summary import DataDescription, Summary, stored_summary
from fedtail.sums.federation import Federation
from fedtail.sums.learner import Model
from fedtail.sums.masks import Masks
from fedtail.sums.policy import Policy
from fedtail.sums.site import Holdings


def serve(
    spec: DeploymentSpec,
    options: ServerOptions,
    link: Link,
    folder: Path,
    monitor: Monitor | None = None,
) -> Summary:
    """Start, resume or skip a deployed run, and return its summary. See `log_event`."""
    options = options.model_copy(update={"plan": current_plan(spec, options).text})
    log = partial(_log, folder, monitor)
    return _serve(spec, options, ConnectedSites(link, options, log), folder, log)


def _serve(
    spec: DeploymentSpec,
    options: ServerOptions,
    connected: ConnectedSites,
    folder: Path,
    log: Monitor,
) -> Summary:
    """Serve a run or one of its folds. `log` writes to the whole run's folder."""
    began = time.perf_counter()
    monitor = log if spec.point.provisional.data.fold is None else only_progress(log)

    def notice(text: str) -> None:
        monitor(Notice(text))

    if not (folder / SETUP_RECORD).is_file():
        run_folder.check_unused(folder)
    with run_folder.locked(folder), repeatable():
        exchanges = Exchanges(connected, options, folder, lambda text: log(Notice(text)))
        record = _earlier_record(folder, options) or _set_up(spec, options, exchanges, folder)
        setup = _server_setup(spec, record)
        code = setup.method.fingerprints | setup.network.fingerprints
        begun = stored_summary(folder)
        data = _described(record, setup.config) if begun is None else begun["data"]
        identity = RunIdentity(setup.config, setup.method, data, code)
        earlier = ended_before(folder, identity)
        if earlier is not None:
            notice(
                f"Nothing was trained: these are the results of the run that ended in {folder} on "
                f"{PastRun(folder, record.sites).day}, on the rows that the sites had then. To "
                "train on their present rows, give a new folder as --out."
            )
            return earlier
        if setup.method.needing("server samples"):
            server_data = spec.inputs.server_files(
                record.form, group_column=None, network=setup.network, config=setup.config
            )
            setup = with_server_samples(setup, server_data)
        _check_serving(setup)
        files.write_json(
            folder / SETUP_RECORD, {"format": FORMAT, **record.model_dump(mode="json")}
        )
        for line in identity.data["description"]:
            monitor(Notice(line, NoticeKind.ROUTINE))
        for line in identity.data["notices"]:
            notice(line)
        typed = spec.point.entry.method

        def serve_fold(fold: Fold) -> Summary:
            return _serve(spec.of_fold(fold.options), options, connected, fold.folder, log)

        run = _DeployedRun(setup, identity, typed, folder, monitor, record, exchanges, serve_fold)
        return run.carry_out(began, "flower", None)


@dataclass
class _DeployedRun(Run):
    """A run whose sites are on machines of their own."""

    record: SetupRecord
    exchanges: Exchanges
    serve_fold: Callable[[Fold], Summary]
    _importance: Array | None = field(init=False, default=None)
    #: Each finished fold's folder, by the name that its run has at the sites.
    _folds: dict[str, Path] = field(init=False, default_factory=dict)

    @property
    def sites(self) -> Sequence[str]:
        return [name for name, size in self.setup.census.sizes.items() if size]

    def begin(self, folds: Sequence[Fold]) -> None:
        if SCORE_HISTOGRAMS.name in self.record.allowed or self.setup.config.data.leaves_sites_out:
            reopen_incomplete_folds(folds, has_predictions=False)

    def run_folds(self, folds: Sequence[Fold]) -> list[FinishedRun]:
        finished = [finished_fold(fold.folder, self.serve_fold(fold)) for fold in folds]
        for _, folder in folds:
            self._folds[run_folder.read_record(folder / SETUP_RECORD, ["run"])["run"]] = folder
        return finished

    @contextmanager
    def federation(self) -> Iterator[Federation]:
        config, method, schema = self.setup.config, self.setup.method, self.setup.schema
        disclosure = run_disclosure(config, method, schema)
        terms, sizes = _job_terms(self.setup, self.record), self.record.sizes_by_side(schema)
        sites = RemoteSites(self.exchanges, terms, disclosure, sizes)
        masks = None
        if method.secure:
            masks = Masks(sites, key_roster(self.exchanges.options), sum(schema.sizes.values()))
        allowed = self.record.allowed
        yield Federation(sites, disclosure, seed=config.seed, allowed=allowed, masks=masks)
        self._close(sites)

    def _close(self, sites: RemoteSites) -> None:
        """End the run at each site. Unless it is one fold, they get its model with that."""
        names = list(sites.sizes)
        if self.setup.config.data.fold is not None:
            sites.close(dict.fromkeys(names, Close()))
            return
        for name, why in sites.close(deliveries(self.folder, names, tuple(self._folds))).items():
            self.monitor(
                Notice(f"{name} did not get the model, because {why}. Send it the model's file.")
            )

    def round_runner(self, rounds: Rounds, scoreboard: Scoreboard) -> RoundRunner:
        return RoundRunner(rounds, scoreboard)

    def inspect(self, scoreboard: Scoreboard, model: Model, folds: OutOfFold | None) -> None:
        """Shuffle the inputs now, since `explain` cannot reach the sites later."""
        if folds is not None:
            self._importance = summed_over_folds(folds.folds)
        elif scoreboard.federation.allows(INPUT_IMPORTANCE):
            # A site's own model stays there, and so do the others'.
            self._importance = loss_sums(self.setup, scoreboard.federation, model.tensors, {})

    def end(
        self, scoreboard: Scoreboard, model: Model, folds: OutOfFold | None, summary: Summary
    ) -> None:
        if self._importance is not None:
            inputs = list(model.schema.preprocessing.spans)
            save_losses(self.folder, inputs, model.schema.target.classes, self._importance)
        stored = run_folder.read_record(self.folder / SETUP_RECORD, ["run"])
        files.write_json(self.folder / SETUP_RECORD, stored | {"ended": today()})
        if self.setup.config.data.fold is None:
            runs = {self.record.run: self.folder, **self._folds}
            write_record(self.folder, self.exchanges.plan, summary, runs)


def _check_serving(setup: Setup) -> None:
    """Refuse a user's part whose served model would not load, before any site trains."""
    if isinstance(setup.learner, Rounds):
        schema = setup.schema
        holdings = Holdings(schema, blank_samples(schema, [0, 1]), learner=setup.learner)
        disclosure = run_disclosure(setup.config, setup.method, schema)
        Trial(setup.learner, Simulator(holdings, Policy(disclosure))).check_serving()


def _log(folder: Path, monitor: Monitor | None, event: Event) -> None:
    if isinstance(event, Notice | Connected | Reached | Exchanged):
        log_event(folder, event, monitor)


def _earlier_record(folder: Path, options: ServerOptions) -> SetupRecord | None:
    if not (folder / run_folder.SUMMARY).is_file():
        return None
    path = folder / SETUP_RECORD
    try:
        record = SetupRecord.model_validate(run_folder.read_record(path, ["run"]))
    except ValidationError as error:
        raise FedtailError(f"{path} is damaged: {error.errors()[0]['msg']}.") from None
    if set(record.sites) != set(options.sites):
        raise FedtailError(
            f"{folder} holds a run with the sites {listing(record.sites)}. Choose another --out."
        )
    return record


def _run_name(folder: Path, is_private: bool) -> str:
    """Return a new run's name. A private one keeps it from its first try, to be charged once."""
    path = folder / SETUP_RECORD
    if not is_private:
        return secrets.token_hex(8)
    if not path.is_file():
        files.write_json(path, {"format": FORMAT, "run": secrets.token_hex(8)})
    return str(run_folder.read_record(path, ["run"])["run"])


def _set_up(
    spec: DeploymentSpec, options: ServerOptions, exchanges: Exchanges, folder: Path
) -> SetupRecord:
    """Ask the sites about their data. Every one must answer."""
    run = _run_name(folder, spec.point.method.private)
    names = ordered_names(options.sites)
    config, network = spec.configured()
    named_sites(config.data.test_clients, options.sites)
    check_enough_sites(config.data, options.sites)
    if config.privacy.secure:
        key_roster(options)
    if options.wait_for_all:
        exchanges.connected.wait_for_all()
    negotiation = Negotiation(exchanges, run, names)
    if config.privacy.declared is not None:
        schema = read_schema(config.privacy.declared)
        config, network = spec.configured(declaring.form_of(schema).kind)
        return negotiation.agree_privately(config, network, schema)
    form = negotiation.agree_on_form(config, network)
    config, network = spec.configured(form.kind)
    record = negotiation.agree_on_samples(config, network, form)

    setup = _server_setup(spec, record)
    disclosure = whole_disclosure(config, setup.method, setup.schema)
    negotiation.check_allowed(disclosure, config.method)
    allowed = negotiation.allowed_by_all(disclosure)
    notices = [*record.notices, *_notices_of_withheld(disclosure.optional, allowed, record)]
    return record.model_copy(update={"allowed": tuple(allowed), "notices": notices})


def _notices_of_withheld(
    optional: Sequence[str], allowed: Sequence[str], record: SetupRecord
) -> list[str]:
    """Return a notice of the optional items that the run has to do without, if that matters."""
    harmless = [CLASS_COUNTS.name] if record.left_out else [CLASS_COUNTS.name, SMALL_CLASSES.name]
    # The run has a warning of its own for these.
    harmless.append(TRAINING_RISK_SUMS.name)
    withheld = [name for name in optional if name not in (*allowed, *harmless)]
    if not withheld:
        return []
    text = f"The run does without what some site does not allow: {listing(withheld)}."
    if CROSS_SCORING.name in withheld:
        text += " Each personal model is scored on its own site's samples only."
    return [text]


def _server_setup(spec: DeploymentSpec, record: SetupRecord) -> Setup:
    config, network = spec.configured(record.form.kind)
    method, group_column = spec.point.method, config.data.named_group
    agreement = Agreement(
        record.form,
        record.preprocessing,
        record.census(),
        grouped=record.grouped or (group_column is not None and not record.has_minimum),
        groups_only_in_test=record.groups_only_in_test,
        group_column=group_column,
        subgroups=record.subgroups,
        sent=record.sent,
        patients=record.patients,
    )
    if not method.private:
        check_census(config, agreement.census)
    return set_up(config, method, network, agreement)


def _job_terms(setup: Setup, record: SetupRecord) -> JobTerms:
    return JobTerms(
        run=record.run,
        config=setup.config,
        form=record.form,
        preprocessing=record.preprocessing,
        classes=record.classes,
        sizes=dict(setup.schema.sizes),
        counts=setup.schema.tally,
        left_out=record.left_out,
        grouped=record.grouped,
        groups_only_in_test=record.groups_only_in_test,
        has_minimum=record.has_minimum,
    )


def _described(record: SetupRecord, config: Config) -> DataDescription:
    census = record.census()
    sizes = None
    if record.sizes is None:
        held = [sum(sizes.values()) for sizes in record.held.values()]
        sizes = np.array(list(census.sizes.values())) + held
    form = record.form
    if form.kind == "table":
        form = replace(form, columns=record.preprocessing.columns[: len(form.columns)])
    totals = np.array(record.totals)
    warnings = census_warnings(census, options_allow_folds(config) and not record.has_minimum)
    description = sentences(form, census.target, totals, census.clients, sizes)
    if config.privacy.epsilon is not None:
        description[0] = (
            "Classes and columns are as declared. Counts are of training units, with noise."
        )
        warnings = []
    # A stored run that resumes may have no shares, so they are no part of the fingerprint.
    scaling = record.preprocessing.model_dump(mode="json", exclude={"empty_shares", "value_shares"})
    return {
        "fingerprint": files.digest(scaling)[:32],
        "split": files.digest([record.counts, record.held])[:32],
        "description": description,
        "notices": [*record.notices, *warnings],
        "group_column": config.data.named_group,
        "protects_patients": True,
        "scaled_with_outliers": False,
    }
