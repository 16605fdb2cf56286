"""`fedtail deploy init` and `fedtail deploy local`, and what the server app runs."""

import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from fedtail.api import planning, training
from fedtail.api.results import RunResult
from fedtail.config.deployment_options import ServerOptions
from fedtail.config.layers import GivenOptions, read_options
from fedtail.config.options import section_of
from fedtail.config.schema import FORMAT, Data, Partition, validated
from fedtail.data import names
from fedtail.data.read import sources
from fedtail.deployment import scaffold, site_files
from fedtail.deployment.identity import LOG, log
from fedtail.deployment.processes import CONNECTION, Programs
from fedtail.deployment.roster import Link
from fedtail.deployment.server import FINDINGS, Wish, serve
from fedtail.deployment.terms import CLASS_COUNTS, SITES, Terms, needed
from fedtail.errors import DivergedError, FedtailError, RunStoppedError
from fedtail.events import Monitor, Notice, NoticeKind, Planned, Reached
from fedtail.hardware import free_memory, repeatable
from fedtail.report.formats.terminal import ProgressBar
from fedtail.runs.exclusion import with_exclusions
from fedtail.runs.prepare import prepare, split_for
from fedtail.store import run_folder
from fedtail.store.summary import read_summary

_REHEARSAL = "rehearsal"
#: A site's programs and the process that it starts for a request.
_SITE_BYTES = 600 << 20


def run_server(config: Path, options: ServerOptions, link: Link, folder: Path) -> dict[str, Any]:
    """Whatever stops the run is also in the folder's log, since Flower may not show it."""
    try:
        request = read_options(config, {})
        summary = serve(
            Wish(request, planning.one_method(request, "deploy")), options, link, folder
        )
        training.write_report(folder)
        if summary["status"] == run_folder.DIVERGED:
            raise DivergedError(summary["error"])
    except FedtailError as error:
        log(folder, f"Error: {error}")
        raise
    return summary


def init(config: str | None, options: Mapping[str, Any], server: Mapping[str, Any]) -> list[Path]:
    """Write the app and the sites' files, and give their paths. Sites may come from the data."""
    request = read_options(config, options, usual_data=SITES)
    entry = planning.one_method(request, "deploy init")
    wish, sites = Wish(request, entry), server.get("sites")
    if not sites and request.grid["data.source"] != [SITES]:
        given = {
            k.removeprefix("data."): v[0]
            for k, v in request.grid.items()
            if section_of(k) == "data"
        }
        sites = sources.load(validated(Data, given, "data")).sites
    if not sites:
        raise FedtailError("Name the sites with --site NAME, once for each.")
    checked = _server_options({**server, "sites": tuple(sites)})
    folder = request.out or Path("deployment")
    tree: dict[str, Any] = {
        "format": FORMAT,
        "method": entry.method,
        "seed": wish.config("table").seed,
    }
    values = request.grid | entry.options | request.overrides
    for key, (value,) in (values | {"data.source": [SITES]}).items():
        if section_of(key) != "running" and key != "data.client_column":
            tree.setdefault(section_of(key), {})[key.rpartition(".")[2]] = value
    terms = Terms(run="", config=wish.config("table"))
    own = {"allow": needed(wish.method, terms.config), "code": terms.outside_code()}
    out = str((folder / "run").resolve())
    texts = scaffold.deployment_files(tomli_w.dumps(tree), checked, out, dict.fromkeys(sites, own))
    scaffold.write_files(folder, texts)
    return [folder / path for path in texts if path.suffix == ".toml"]


def rehearse(
    config: str | None, options: Mapping[str, Any], server: Mapping[str, Any]
) -> RunResult:
    request = read_options(config, options)
    with ProgressBar() as monitor:
        folder, sites, rounds = _stage(request, server, monitor)
        work, log_file = folder / _REHEARSAL, folder / LOG
        seen = log_file.stat().st_size if log_file.exists() else 0
        monitor(
            Notice(
                f"Starting a SuperLink and {len(sites)} SuperNodes on loopback.", NoticeKind.ROUTINE
            )
        )
        monitor(Planned(1, rounds))
        with Programs(work) as programs:
            programs.start_superlink()
            for name in sites:
                programs.start_site(f"site-{name}", work / scaffold.SITE_FILES / f"{name}.toml")
            programs.start("run", "flwr", "run", scaffold.APP, CONNECTION, "--stream")
            error = _follow(programs, log_file, seen, monitor)
    if error is not None:
        raise RunStoppedError(f"{error} The sites' logs are under {work / scaffold.SITE_FILES}.")
    if (
        not (folder / run_folder.SUMMARY).exists()
        or read_summary(folder)["status"] != run_folder.FINISHED
    ):
        raise RunStoppedError(f"Flower ended before the run did. Its logs are in {work}.")
    shutil.rmtree(work / "data")
    return RunResult(folder, read_summary(folder))


def _server_options(given: Mapping[str, Any]) -> ServerOptions:
    options = validated(ServerOptions, {k: v for k, v in given.items() if v is not None}, "deploy")
    if len(set(map(names.key, options.sites))) < len(options.sites):
        raise FedtailError("Two sites have the same name. Give each its own.")
    if (options.min_sites or 0) > len(options.sites):
        raise FedtailError(
            f"--min-sites is {options.min_sites}, and there are {len(options.sites)} sites."
        )
    return options


def _stage(
    request: GivenOptions, server: Mapping[str, Any], monitor: Monitor
) -> tuple[Path, list[str], int]:
    """Check the run as a simulation would, and write the app and each site's files."""
    spec = planning.one_spec(request, "deploy local", monitor)
    split = split_for(spec)
    spec = with_exclusions(spec, split, monitor)
    config, dataset = spec.config, spec.source
    if config.scoring.audit_every or spec.method.needing("pooled data"):
        raise FedtailError("An audit and pooled training need all samples in one place. Use run.")
    with repeatable():
        prepare(spec.changed("running", runtime="general"), split, monitor)
    owners, alone = site_files.site_owners(split), site_files.sites_split_alone(split, config)
    held = {
        name: rows
        for at, name in enumerate(split.clients)
        if len(rows := np.flatnonzero(owners == at))
    }
    if len(held) * _SITE_BYTES > free_memory():
        raise FedtailError(
            f"{len(held):,} sites need more memory than is free. Rehearse with fewer --clients."
        )
    options = _server_options({**server, "sites": tuple(held)})
    usual = planning.run_folder(request, spec)
    folder = request.out or usual.with_name(f"{usual.name}-deployed")
    if not (folder / FINDINGS).is_file():
        run_folder.check_unused(folder)

    config = config.changed("data", source=SITES, **site_files.reading_options(dataset, config))
    config = config.model_copy(update={"partition": Partition()})
    terms, work, sites = Terms(run="", config=config), folder / _REHEARSAL, {}
    allowed = list(dict.fromkeys([CLASS_COUNTS, *needed(spec.method, config)]))
    identity = f"{spec.dataset.fingerprint} {split.fingerprint}"
    with run_folder.locked(folder):
        if (folder / run_folder.SUMMARY).exists() and (work / "identity").read_text() != identity:
            raise FedtailError(
                f"{folder} holds a run on other data or another split. Choose another --out."
            )
        shutil.rmtree(work / "data", ignore_errors=True)
        (work / "data").mkdir(mode=0o700, parents=True)
        slugs = scaffold.site_slugs(options.sites)
        for name, rows in held.items():
            path = site_files.deal(
                dataset,
                rows,
                None if alone else split.sides,
                config.data.label,
                work / "data" / slugs[name],
            )
            own = {
                "data": f"../data/{path.name}",
                "hold_out": alone,
                "device": config.running.device,
            }
            sites[name] = own | {"allow": allowed, "code": terms.outside_code()}
        texts = scaffold.deployment_files(config.to_toml(), options, str(folder.resolve()), sites)
        scaffold.write_files(work, texts | {Path("identity"): identity}, replace=True)
    return folder, list(slugs.values()), config.training.rounds


def _follow(programs: Programs, log_file: Path, seen: int, monitor: Monitor) -> str | None:
    """Show the server's log until a program ends. Gives the server's error, if it had one."""
    error, ended = None, False
    while not ended:
        ended = any(own.poll() is not None for own in programs.running.values())
        time.sleep(0.3)
        new = log_file.read_bytes()[seen:] if log_file.exists() else b""
        for line in new[: new.rfind(b"\n") + 1].splitlines(keepends=True):
            seen, text = seen + len(line), line.decode().rstrip().partition(" ")[2]
            if text.startswith("Error: "):
                error = text.removeprefix("Error: ")
            elif text.startswith(("Finished round", "Resuming after round")):
                monitor(Reached(str(log_file.parent), int(text.split()[-1][:-1]), text[0] == "R"))
            else:
                monitor(Notice(text))
    return error
