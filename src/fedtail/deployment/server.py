"""A deployment's server: the usual round loop and run folder, over real sites."""

import secrets
import time
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from fedtail import files
from fedtail.config.deployment_options import ServerOptions
from fedtail.config.layers import GivenMethod, GivenOptions, flag
from fedtail.config.options import separated
from fedtail.config.presets import KIND_DEFAULTS
from fedtail.config.schema import FORMAT, Config, Kind, Model
from fedtail.data import names
from fedtail.data.description import sentences
from fedtail.data.split.assignment import class_notices
from fedtail.deployment import setup
from fedtail.deployment.identity import log
from fedtail.deployment.remote import Check, Exchanges, RemoteClients
from fedtail.deployment.roster import Link, Roster
from fedtail.deployment.setup import SetupRecord
from fedtail.deployment.terms import SITES, JobTerms, Terms
from fedtail.errors import FedtailError, listing, unknown
from fedtail.events import Event, Notice, Reached
from fedtail.hardware import repeatable
from fedtail.models.network import find_network
from fedtail.runs.conclusion import conclude
from fedtail.runs.recording import done_before, header, recorded
from fedtail.runs.rounds import RoundRunner
from fedtail.runs.server_setup import check_census, set_up_server
from fedtail.runs.spec import checked_points, resolved, windowed
from fedtail.store import run_folder

FINDINGS = "deployment.json"
#: Options that need all samples in one place.
SIMULATION_ONLY = (
    *("partition.clients", "partition.imbalance", "partition.local_imbalance", "partition.alpha"),
    *("data.split_file", "data.test_source", "data.validation_per_class"),
    *("scoring.audit_every", "exclude.dropped_in"),
)


class Wish:
    """A request for a deployment. Its defaults depend on the kind of data that the sites have."""

    def __init__(self, request: GivenOptions, entry: GivenMethod) -> None:
        seed = (request.seeds or [0])[0]
        _, self.method, values, first = checked_points(request, [entry], seed)[0]
        if refused := [
            flag(key) for key in SIMULATION_ONLY if values.get(key) not in (None, "none")
        ]:
            raise FedtailError(
                f"Real sites keep their own samples, so leave out {listing(refused)}."
            )
        if self.method.needing("pooled data"):
            raise FedtailError("Real sites keep their own samples, so they cannot be pooled.")
        self.typed = entry.method
        self._values = values | {"seed": seed, "data.source": SITES, "data.client_column": None}
        self.network = find_network(first.model, {})

    def config(self, kind: Kind) -> Config:
        if "model.name" not in self._values:
            usual = Model(
                name=KIND_DEFAULTS[kind]["model"], widths=self._values.get("model.widths", ())
            )
            self.network = find_network(usual, {})
        return windowed(
            resolved(self._values, self.method, self.network, kind, True), self.method.cycle
        )


def serve(wish: Wish, options: ServerOptions, link: Link, folder: Path) -> dict[str, Any]:
    """Start, resume or skip a deployed run, and give its summary."""
    began, notice = time.perf_counter(), partial(log, folder)

    def monitor(event: Event) -> None:
        if isinstance(event, Notice):
            notice(event.text)
        elif isinstance(event, Reached):
            notice(f"{'Resuming after' if event.resumed else 'Finished'} round {event.round}.")

    if not (folder / FINDINGS).is_file():
        run_folder.check_unused(folder)
    with run_folder.locked(folder), repeatable():
        roster, found = Roster(link, options, notice), _earlier_findings(folder, options)
        run = found.run if found else secrets.token_hex(8)
        exchanges = Exchanges(roster, options, run, folder, notice)
        found = found or _set_up(wish, options, run, roster, exchanges)
        config, census, method = wish.config(found.form.kind), found.census(), wish.method
        check_census(config, census)
        setting = set_up_server(
            config, method, wish.network, census, found.form, found.preprocessing
        )
        code = method.fingerprints | wish.network.fingerprints
        summary = header(wish.typed, config, method, code, census, _about_data(found))
        if earlier := done_before(folder, summary):
            notice(f"The run in {folder} had already ended.")
            return earlier
        files.write_json(folder / FINDINGS, {"format": FORMAT, **found.model_dump(mode="json")})
        for line in (*summary["data"]["description"], *summary["data"]["notices"]):
            notice(line)
        task = setting.job.task
        plan = JobTerms(
            run=run,
            config=config,
            form=found.form,
            preprocessing=found.preprocessing,
            classes=task.classes,
            sizes=dict(task.sizes),
            counts=None if task.counts is None else tuple(task.counts.tolist()),
        )
        summary |= {"runtime": "flower", "device": None}
        with recorded(folder, summary, config):
            clients = RemoteClients(setting.job, plan, found.held, exchanges)
            training = RoundRunner(setting, clients, folder, monitor, began)
            served = training.finish()
            summary |= conclude(setting, training, served, clients.personal(), folder)
    return summary


def _earlier_findings(folder: Path, options: ServerOptions) -> SetupRecord | None:
    if not (folder / run_folder.SUMMARY).is_file():
        return None
    try:
        found = SetupRecord.model_validate(run_folder.read_record(folder / FINDINGS, ["run"]))
    except ValidationError as error:
        raise FedtailError(f"{folder / FINDINGS} is damaged: {error.errors()[0]['msg']}.") from None
    if set(found.counts) != set(options.sites):
        raise FedtailError(
            f"{folder} holds a run with the sites {listing(found.counts)}. Choose another folder."
        )
    return found


def _set_up(
    wish: Wish, options: ServerOptions, run: str, roster: Roster, exchanges: Exchanges
) -> SetupRecord:
    """Every site must answer. If the run cannot start, the sites are told why."""

    def from_all(
        request: str, config: Config, body: Mapping[str, Any], check: Check
    ) -> dict[str, Any]:
        whole = {"terms": Terms(run=run, config=config).model_dump_json(), **body}
        bodies = dict.fromkeys(names.ordered_names(options.sites), whole)
        good, failed = exchanges.once(request, 0, bodies, check, len(bodies))
        failed |= dict.fromkeys(roster.duplicates(), "more than one node gives that name")
        if failed:
            raise FedtailError(
                " ".join(
                    f"The site {n} cannot take part: {why}." for n, why in sorted(failed.items())
                )
            )
        return {name: good[name] for name in bodies}

    config = wish.config("table")
    wanted = separated(config.data.test_clients, options.sites.__contains__)
    if -1 in (chosen := names.positions(wanted, options.sites)):
        raise unknown("site to hold out", wanted[chosen.index(-1)], options.sites)
    outlines = from_all("outline", config, {}, setup.checked_outline)
    try:
        form, notices = setup.agreed_form(outlines, config.data, wish.network)
    except FedtailError as error:
        exchanges.once(
            "stop", 0, {n: {"reason": str(error)} for n in options.sites}, lambda *_: None, 0
        )
        raise
    config = wish.config(form.kind)
    digests = from_all("summarise", config, {"form": asdict(form)}, setup.checked_digest)
    return setup.findings(run, form, digests, config, wish.network, notices)


def _about_data(found: SetupRecord) -> dict[str, Any]:
    census = found.census()
    sizes = census.counts.sum(axis=1) + [sum(own.values()) for own in found.held.values()]
    form = found.form if found.form.kind != "table" else found.preprocessing.form
    thin = class_notices(found.classes, census.counts.sum(axis=0), np.array(found.tested))
    return {
        "fingerprint": files.digest(found.preprocessing.model_dump(mode="json"))[:32],
        "split": files.digest([found.counts, found.held])[:32],
        "description": sentences(
            form, found.classes, np.array(found.totals), census.clients, sizes
        ),
        "notices": [*found.notices, *thin],
    }
