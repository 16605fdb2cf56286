"""`fedtail deploy init` and `fedtail deploy local`, and what the server app runs."""

import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from fedtail.api import planning, training
from fedtail.api.results import RunResult
from fedtail.config.deployment_options import ServerOptions
from fedtail.config.layers import GivenMethod, GivenOptions, read_options
from fedtail.config.options import section_of
from fedtail.config.schema import CONFIG_FORMAT, Config, Data, Partition, validated
from fedtail.data import names
from fedtail.data.dataset import Array
from fedtail.data.read import sources
from fedtail.data.split.assignment import Split
from fedtail.data.split.folds import NO_FOLD, folds_of
from fedtail.deployment.at_site import site_files
from fedtail.deployment.hosting import scaffold
from fedtail.deployment.hosting.processes import CONNECTION, Programs
from fedtail.deployment.records import EventReader, log_event
from fedtail.deployment.roster import Link
from fedtail.deployment.server import SETUP_RECORD, DeploymentSpec, serve
from fedtail.deployment.terms import SITES, consent_for
from fedtail.errors import DivergedError, FedtailError, RunStoppedError
from fedtail.events import Failed, Monitor, Notice, NoticeKind, Planned
from fedtail.federation.messages import CLASS_COUNTS
from fedtail.hardware import free_memory, repeatable
from fedtail.report.formats.terminal import ProgressBar
from fedtail.runs.exclusion import with_exclusions
from fedtail.runs.prepare import prepare, split_for
from fedtail.runs.spec import RunSpec
from fedtail.store import run_folder
from fedtail.store.summary import Summary, read_summary

_REHEARSAL, _IDENTITY = "rehearsal", "identity"
#: A site's programs and the process that it starts for a request.
_SITE_BYTES = 600 << 20
_FOLLOW_SECONDS = 0.3


@dataclass(frozen=True)
class _Staged:
    """A rehearsal whose files are written."""

    folder: Path
    #: The stem of each site's files.
    slugs: list[str]
    rounds: int


def run_server(config: Path, options: ServerOptions, link: Link, folder: Path) -> Summary:
    """Serve a run. Whatever stops it is also in the folder's log, since Flower may not show it."""
    try:
        given = read_options(config, {})
        spec = DeploymentSpec.of(given, planning.one_method(given, "deploy"))
        summary = serve(spec, options, link, folder)
        training.write_report(folder)
        if summary["status"] == run_folder.DIVERGED:
            raise DivergedError(summary["error"])
    except FedtailError as error:
        log_event(folder, Failed(str(error)))
        raise
    return summary


def init(config: str | None, options: Mapping[str, Any], server: Mapping[str, Any]) -> list[Path]:
    """Write the app and the sites' files, and return their paths. Sites may come from the data."""
    given = read_options(config, options, usual_data=SITES)
    entry = planning.one_method(given, "deploy init")
    spec = DeploymentSpec.of(given, entry)
    sites = server.get("sites") or _sites_in_data(given)
    if not sites:
        raise FedtailError("Name the sites with --site NAME, once for each.")
    checked = _server_options({**server, "sites": tuple(sites)})
    folder = given.out or Path("deployment")
    provisional, _ = spec.configured()
    consent = consent_for(spec.point.method, provisional)
    texts = scaffold.deployment_files(
        _config_text(given, entry, provisional.seed),
        checked,
        str((folder / "run").resolve()),
        dict.fromkeys(sites, consent),
    )
    scaffold.write_files(folder, texts)
    return [folder / path for path in texts if path.suffix == ".toml"]


def rehearse(
    config: str | None, options: Mapping[str, Any], server: Mapping[str, Any]
) -> RunResult:
    """Run on real Flower programs on loopback, with each client as a site of its own."""
    given = read_options(config, options)
    with ProgressBar() as monitor:
        staged = _stage(given, server, monitor)
        folder = staged.folder
        work = folder / _REHEARSAL
        events = EventReader(folder)
        starting = f"Starting a SuperLink and {len(staged.slugs)} SuperNodes on loopback."
        monitor(Notice(starting, NoticeKind.ROUTINE))
        monitor(Planned(1, staged.rounds))
        with Programs(work) as programs:
            programs.start_superlink()
            for slug in staged.slugs:
                programs.start_site(f"site-{slug}", work / scaffold.SITE_FILES / f"{slug}.toml")
            programs.start("run", "flwr", "run", scaffold.APP, CONNECTION, "--stream")
            failure = _follow(programs, events, monitor)
    if failure is not None:
        logs = work / scaffold.SITE_FILES
        raise RunStoppedError(f"{failure.reason} The sites' logs are under {logs}.")
    started = (folder / run_folder.SUMMARY).exists()
    if not started or read_summary(folder)["status"] != run_folder.FINISHED:
        raise RunStoppedError(f"Flower ended before the run did. Its logs are in {work}.")
    shutil.rmtree(work / "data")
    return RunResult(folder, read_summary(folder))


def _sites_in_data(given: GivenOptions) -> list[str]:
    if given.grid["data.source"] == [SITES]:
        return []
    reading = {
        key.removeprefix("data."): values[0]
        for key, values in given.grid.items()
        if section_of(key) == "data"
    }
    return list(sources.load(validated(Data, reading, "data")).sites)


def _config_text(given: GivenOptions, entry: GivenMethod, seed: int) -> str:
    """Return the given options as a config file, without those that are each site's own affair."""
    file_format = 1 if given.from_release_1 else CONFIG_FORMAT
    tree: dict[str, Any] = {"format": file_format, "method": entry.method, "seed": seed}
    grid = given.grid | entry.options | given.overrides | {"data.source": [SITES]}
    for key, (value,) in grid.items():
        section, _, option = key.rpartition(".")
        if section != "running" and key != "data.client_column":
            tree.setdefault(section, {})[option] = value
    return tomli_w.dumps(tree)


def _server_options(given: Mapping[str, Any]) -> ServerOptions:
    named = {option: value for option, value in given.items() if value is not None}
    options = validated(ServerOptions, named, "deploy")
    if len(set(map(names.key, options.sites))) < len(options.sites):
        raise FedtailError("Two sites have the same name. Give each its own.")
    if (options.min_sites or 0) > len(options.sites):
        raise FedtailError(
            f"--min-sites is {options.min_sites}, and there are {len(options.sites)} sites."
        )
    return options


def _stage(given: GivenOptions, server: Mapping[str, Any], monitor: Monitor) -> _Staged:
    """Check the run as a simulation would, and write the app and each site's files."""
    spec, folder = planning.one_run(
        given, "deploy local", monitor, wants_rounds=True, suffix="-deployed"
    )
    split = split_for(spec)
    spec = with_exclusions(spec, split, monitor)
    if spec.config.scoring.audit_every or spec.method.needing("pooled data"):
        raise FedtailError("An audit and pooled training need all samples in one place. Use run.")
    with repeatable():
        prepare(spec.changed("running", runtime="general"), split, monitor)
    rows_by_site = _rows_by_site(split)
    options = _server_options({**server, "sites": tuple(rows_by_site)})
    if not (folder / SETUP_RECORD).is_file():
        run_folder.check_unused(folder)
    if any((folder / _REHEARSAL).glob("*")) and not (folder / _REHEARSAL / _IDENTITY).exists():
        raise FedtailError(f"{folder / _REHEARSAL} is not fedtail's. Choose another --out.")

    reading = site_files.reading_options(spec.source, spec.config)
    if (folder / run_folder.SUMMARY).exists():
        # Release 1's rehearsals did without the groups, and go on so.
        reading["group_column"] = read_summary(folder)["config"]["data.group_column"]
    config = spec.config.changed("data", source=SITES, **reading)
    config = config.changed("partition", **dict(Partition()))
    work = folder / _REHEARSAL
    identity = f"{spec.dataset.fingerprint} {split.fingerprint}"
    with run_folder.locked(folder):
        if (folder / run_folder.SUMMARY).exists() and (work / _IDENTITY).read_text() != identity:
            raise FedtailError(
                f"{folder} holds a run on other data or another split. Choose another --out."
            )
        scaffold.write_files(work, {Path(_IDENTITY): identity}, replace=True)
        sites = _write_site_data(spec, split, config, rows_by_site, work / "data")
        texts = scaffold.deployment_files(config.to_toml(), options, str(folder.resolve()), sites)
        scaffold.write_files(work, texts, replace=True)
    slugs = list(scaffold.site_slugs(options.sites).values())
    return _Staged(folder, slugs, config.rounds_in_all)


def _rows_by_site(split: Split) -> dict[str, Array]:
    owners = site_files.site_owners(split)
    by_site = {name: np.flatnonzero(owners == at) for at, name in enumerate(split.clients)}
    by_site = {name: rows for name, rows in by_site.items() if len(rows)}
    if len(by_site) * _SITE_BYTES > free_memory():
        raise FedtailError(
            f"{len(by_site):,} sites need more memory than is free. Rehearse with fewer --clients."
        )
    return by_site


def _write_site_data(
    spec: RunSpec, split: Split, config: Config, rows_by_site: Mapping[str, Array], folder: Path
) -> dict[str, dict[str, Any]]:
    """Write each site's samples, and return the entries of its file. `config` is the sites'."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(mode=0o700, parents=True)
    split_alone = site_files.sites_split_alone(split, spec.config)
    sides = None if split_alone else split.sides
    consent = consent_for(spec.method, config)
    consent["allow"] = list(dict.fromkeys([CLASS_COUNTS, *consent["allow"]]))
    slugs = scaffold.site_slugs(tuple(rows_by_site))
    folds = np.full(len(split.sides), NO_FOLD)
    if config.data.folds:
        folds = folds_of(split, spec.config)
    sites = {}
    for name, rows in rows_by_site.items():
        path = site_files.deal(spec.source, rows, sides, config.data.label, folder / slugs[name])
        sites[name] = {
            "data": f"../{folder.name}/{path.name}",
            "hold_out": split_alone,
            "device": config.running.device,
            **consent,
        }
        as_read = site_files.in_order_read(spec.source, rows, sides)
        if config.data.group_column is not None:
            groups = site_files.deal_groups(spec.source, as_read, folder / slugs[name])
            sites[name]["groups"] = f"../{folder.name}/{groups.name}"
        if config.data.folds or config.data.subgroups:
            dealt = site_files.deal_scoring(spec.source, as_read, folds, folder / slugs[name])
            sites[name]["dealt"] = f"../{folder.name}/{dealt.name}"
    return sites


def _follow(programs: Programs, events: EventReader, monitor: Monitor) -> Failed | None:
    """Show the server's events until a program ends, and return its failure if it had one."""
    failure = None
    ended = False
    while not ended:
        ended = any(program.poll() is not None for program in programs.running.values())
        time.sleep(_FOLLOW_SECONDS)
        for event in events.new_events():
            if isinstance(event, Failed):
                failure = event
            else:
                monitor(event)
    return failure
