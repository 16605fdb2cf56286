"""A deployment's server: the usual round loop and run folder, over real sites."""

import secrets
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import ValidationError

from fedtail import files
from fedtail.config.declared import read_schema
from fedtail.config.deployment_options import ServerOptions
from fedtail.config.layers import GivenMethod, GivenOptions, flag
from fedtail.config.schema import Config, Kind
from fedtail.data import declaring
from fedtail.data.description import sentences
from fedtail.data.names import ordered_names
from fedtail.data.split.assignment import census_warnings, options_allow_folds
from fedtail.data.split.holdout import named_sites
from fedtail.deployment import agreement
from fedtail.deployment.agreement import SitesBeforeTraining, key_roster
from fedtail.deployment.records import log_event
from fedtail.deployment.remote import Exchanges, RemoteClients
from fedtail.deployment.roster import Link, Roster
from fedtail.deployment.setup_record import SetupRecord
from fedtail.deployment.terms import SITES, JobTerms, Terms
from fedtail.errors import FedtailError, listing
from fedtail.events import Connected, Event, Monitor, Notice, NoticeKind, Reached, silent
from fedtail.federation.blanks import blank_samples
from fedtail.federation.disclosure import CHECK_ITEMS, optional_items
from fedtail.federation.messages import (
    BUNDLED_COUNTS,
    CROSS_SCORING,
    INPUT_IMPORTANCE,
    SCORE_HISTOGRAMS,
    SMALL_CLASSES,
)
from fedtail.federation.protected.secure_clients import SecureClients, job_slots
from fedtail.federation.set_up import screening_items
from fedtail.federation.totals import Clients
from fedtail.hardware import repeatable
from fedtail.migrate import FORMAT
from fedtail.models.joined_features import pretrained_digests
from fedtail.models.network import Network
from fedtail.runs.conclusion import conclude
from fedtail.runs.cross_validation import (
    OutOfFold,
    finished_fold,
    only_progress,
    reopen_incomplete_folds,
)
from fedtail.runs.explaining.importance import (
    can_be_shuffled,
    loss_sums,
    save_losses,
    summed_over_folds,
)
from fedtail.runs.recording import RunIdentity, ended_before, new_summary, recorded, state_privacy
from fedtail.runs.rounds import RoundRunner
from fedtail.runs.shared_inputs import SharedInputs
from fedtail.runs.spec import GridPoint, grid_points, windowed
from fedtail.runs.start.server_setup import ServerSetup, check_census, set_up_server
from fedtail.simulation.trial import Trial
from fedtail.store import run_folder
from fedtail.store.run_folder import fold_folders
from fedtail.store.summary import DataDescription, Summary, stored_summary

SETUP_RECORD = "deployment.json"
#: Options that need all samples in one place.
SIMULATION_ONLY = (
    *("partition.clients", "partition.imbalance", "partition.local_imbalance", "partition.alpha"),
    *("partition.equal_sizes", "partition.classes_each"),
    *("data.split_file", "data.test_source", "data.validation_per_class"),
    *("scoring.audit_every", "exclude.dropped_in"),
)


@dataclass(frozen=True)
class DeploymentSpec:
    """A run for real sites. Its defaults wait for the kind of data that they turn out to have."""

    point: GridPoint
    seed: Any
    inputs: SharedInputs

    @classmethod
    def of(cls, given: GivenOptions, entry: GivenMethod) -> Self:
        """Return the run that the options describe, or refuse what real sites cannot do."""
        seed = given.seeds[0] if given.seeds else 0
        point = grid_points(given, [entry], seed)[0]
        refused = [
            flag(key) for key in SIMULATION_ONLY if point.values.get(key) not in (None, "none")
        ]
        if refused:
            raise FedtailError(
                f"Real sites keep their own samples, so leave out {listing(refused)}."
            )
        if point.method.needing("pooled data"):
            raise FedtailError("Real sites keep their own samples, so they cannot be pooled.")
        check_declared(point.provisional)
        values = {**point.values, "data.source": SITES, "data.client_column": None}
        return cls(replace(point, values=values), seed, SharedInputs({}, silent))

    def of_fold(self, number: int) -> Self:
        """Return the run of one of this one's folds."""
        point = replace(
            self.point,
            values={**self.point.values, "data.fold": number},
            provisional=self.point.provisional.changed("data", fold=number),
        )
        return replace(self, point=point)

    def configured(self, kind: Kind = "table") -> tuple[Config, Network]:
        """Return the configuration and the network for a kind of data."""
        config, network = self.point.configured(kind, True, self.seed, self.inputs)
        return windowed(config, self.point.method.cycle), network


def check_declared(config: Config) -> None:
    """Refuse a private deployment with no schema, and a schema that would go unused."""
    privacy = config.privacy
    if privacy.epsilon is not None and privacy.declared is None:
        raise FedtailError(
            "At real sites, --epsilon needs --schema, since ε would not cover what is found in the "
            "data. fedtail schema drafts one for people to review."
        )
    if privacy.epsilon is None and privacy.declared is not None:
        raise FedtailError("At real sites, --schema goes only with --epsilon.")


def serve(spec: DeploymentSpec, options: ServerOptions, link: Link, folder: Path) -> Summary:
    """Start, resume or skip a deployed run, and return its summary."""
    monitor = partial(_log, folder)
    roster = Roster(link, options, monitor)
    return _serve(spec, options, roster, folder, monitor)


def _serve(
    spec: DeploymentSpec, options: ServerOptions, roster: Roster, folder: Path, log: Monitor
) -> Summary:
    """Serve a run or one of its folds. `log` writes to the whole run's folder."""
    began = time.perf_counter()
    monitor = log if spec.point.provisional.data.fold is None else only_progress(log)

    def notice(text: str) -> None:
        monitor(Notice(text))

    if not (folder / SETUP_RECORD).is_file():
        run_folder.check_unused(folder)
    with run_folder.locked(folder), repeatable():
        exchanges = Exchanges(roster, options, folder, lambda text: log(Notice(text)))
        record = _earlier_record(folder, options) or _set_up(spec, options, exchanges, folder)
        setup = _server_setup(spec, record)
        code = setup.job.method.fingerprints | setup.network.fingerprints
        begun = stored_summary(folder)
        data = _described(record, setup.config) if begun is None else begun["data"]
        identity = RunIdentity(setup.config, setup.job.method, data, code)
        earlier = ended_before(folder, identity)
        if earlier is not None:
            notice(f"The run in {folder} had already ended.")
            return earlier
        blanks = blank_samples(setup.job, record.preprocessing, [0, 1])
        Trial(setup.job, setup.tail, blanks, torch.device("cpu")).check_serving()

        files.write_json(
            folder / SETUP_RECORD, {"format": FORMAT, **record.model_dump(mode="json")}
        )
        for line in identity.data["description"]:
            monitor(Notice(line, NoticeKind.ROUTINE))
        for line in identity.data["notices"]:
            notice(line)
        summary = new_summary(spec.point.entry.method, identity, setup, "flower", None)
        state_privacy(summary, monitor)
        with recorded(folder, summary):
            spent = time.perf_counter() - began
            if SCORE_HISTOGRAMS in setup.job.allowed:
                reopen_incomplete_folds(folder, setup.config, has_predictions=False)
            finished = [
                finished_fold(path, _serve(spec.of_fold(number), options, roster, path, log))
                for number, path in fold_folders(folder, setup.config.data.fold_numbers).items()
            ]
            folds = OutOfFold.if_any(finished, setup)
            terms = _job_terms(setup, record)
            sites = RemoteClients(setup.job, terms, record.held_by_site(), exchanges)
            clients: Clients = sites
            if setup.job.method.secure:
                slots_for = job_slots(setup.job, setup.preprocessing, sites)
                clients = SecureClients(sites, key_roster(options), slots_for)
            scorer = None if folds is None else folds.outcomes
            began = time.perf_counter() - spent
            runner = RoundRunner(setup, clients, folder, monitor, began, scorer=scorer)
            summary["resumed_from"] = runner.resumed_from
            _finish(setup, clients, runner, folds, folder, summary)
            if folds is not None or setup.job.method.secure:
                sites.close()
    return summary


def _finish(
    setup: ServerSetup,
    clients: Clients,
    runner: RoundRunner,
    folds: OutOfFold | None,
    folder: Path,
    summary: Summary,
) -> None:
    """Train to the end. The inputs are shuffled now, since `explain` cannot reach the sites."""
    model = runner.finish()
    sums = None
    if folds is not None:
        sums = summed_over_folds(folds.folds)
    elif INPUT_IMPORTANCE in setup.job.allowed and _has_inputs_to_shuffle(setup):
        # A site's own model stays there, and so do the others'.
        sums = loss_sums(setup, clients, replace(model, personal={}))
    conclude(folder, summary, setup, runner, model, folds)
    if folds is not None:
        for text in folds.warnings(summary["warnings"]):
            runner.warn(text)
    if sums is not None:
        save_losses(folder, list(setup.preprocessing.spans), setup.census.classes, sums)


def _has_inputs_to_shuffle(setup: ServerSetup) -> bool:
    are_features = setup.job.task.form.kind == "features"
    return not are_features and can_be_shuffled(setup.preprocessing, setup.census.classes)


def _log(folder: Path, event: Event) -> None:
    if isinstance(event, Notice | Connected | Reached):
        log_event(folder, event)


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
    if config.privacy.secure:
        key_roster(options)
    if options.wait_for_all:
        exchanges.roster.wait_for_all()
    if config.privacy.declared is not None:
        schema = read_schema(config.privacy.declared)
        config, network = spec.configured(declaring.form_of(schema).kind)
        terms = Terms(run=run, config=config)
        return agreement.agree_privately(exchanges, terms, names, schema, network)
    sites = SitesBeforeTraining(exchanges, Terms(run=run, config=config))
    form, notices = agreement.agree_on_form(sites, names, network)
    config, network = spec.configured(form.kind)
    terms = Terms(run=run, config=config)
    record = agreement.agree_on_samples(exchanges, terms, names, form, network, notices)
    withheld = [item for item in optional_items(spec.point.method) if item not in record.allowed]
    of_no_use = set(CHECK_ITEMS) - set(screening_items(config, form, CHECK_ITEMS))
    withheld = [item for item in withheld if item not in of_no_use]
    if not record.left_out:
        withheld = [item for item in withheld if item != SMALL_CLASSES]
    if not record.grouped:
        withheld = [item for item in withheld if item != BUNDLED_COUNTS]
    are_features = network.frozen and form.kind == "image"
    if are_features or not can_be_shuffled(record.preprocessing, record.classes):
        withheld = [item for item in withheld if item != INPUT_IMPORTANCE]
    if not withheld:
        return record
    text = f"The run does without what some site does not allow: {listing(withheld)}."
    if CROSS_SCORING in withheld:
        text += " Each personal model is scored on its own site's samples only."
    return record.model_copy(update={"notices": [*record.notices, text]})


def _server_setup(spec: DeploymentSpec, record: SetupRecord) -> ServerSetup:
    config, network = spec.configured(record.form.kind)
    census = record.census()
    method = spec.point.method
    if not method.private:
        check_census(config, census)
    return set_up_server(
        config,
        method,
        network,
        census,
        record.form,
        record.preprocessing,
        record.allowed,
        record.subgroups,
        grouped=record.grouped or config.data.named_group is not None,
        group_column=config.data.named_group,
    )


def _job_terms(setup: ServerSetup, record: SetupRecord) -> JobTerms:
    task = setup.job.task
    return JobTerms(
        run=record.run,
        config=setup.config,
        form=record.form,
        preprocessing=record.preprocessing,
        classes=task.classes,
        sizes=dict(task.sizes),
        counts=setup.tally,
        allowed=record.allowed,
        left_out=record.left_out,
        grouped=record.grouped,
        pretrained=pretrained_digests(setup.config.data, setup.network),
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
    return {
        "fingerprint": files.digest(record.preprocessing.model_dump(mode="json"))[:32],
        "split": files.digest([record.counts, record.held])[:32],
        "description": description,
        "notices": [*record.notices, *warnings],
        "group_column": config.data.named_group,
        "protects_patients": True,
        "scaled_with_outliers": False,
    }
