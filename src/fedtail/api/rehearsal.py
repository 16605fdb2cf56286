"""`fedtail deploy local`: a deployment on this machine, with each client as a site of its own.

It takes the options of `fedtail run`, and gives the same model as that command does with
`--secure --runtime general`. While it runs, `rehearsal/data` in its folder holds a copy of all
rows, which only your account can read. That copy is deleted when the command ends, also after a
failure, and is made again to resume. The sites' own files stay in `rehearsal/sites`.
"""

import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedtail import files
from fedtail.api import planning
from fedtail.api.deploy import (
    certified,
    explaining_masks,
    masked_by_default,
    run_server,
    server_options,
    spec_in,
)
from fedtail.api.given_options import read_options
from fedtail.api.local_sites import LocalSites
from fedtail.api.results import RunResult
from fedtail.api.site_keys import store_app
from fedtail.config.deployment_options import Address, read_site
from fedtail.config.layers import GivenOptions
from fedtail.config.options import config_text
from fedtail.config.schema import Config, Partition
from fedtail.data.dataset import UNUSED, Array
from fedtail.data.patients.rare_text import subgroup_counts
from fedtail.data.split.assignment import Split
from fedtail.data.split.folds import NO_FOLD, folds_of
from fedtail.deployment.at_site import site_data, site_files
from fedtail.deployment.consent import make_plan, site_entries
from fedtail.deployment.history import SETUP_RECORD
from fedtail.deployment.hosting import scaffold
from fedtail.deployment.hosting.environment import HOST, free_port, require_flower
from fedtail.deployment.hosting.vetting import CONFIG
from fedtail.deployment.signing_keys import make_identity
from fedtail.deployment.spec import check_declared
from fedtail.deployment.terms import SITES
from fedtail.errors import FedtailError, RunStoppedError
from fedtail.events import Monitor, Notice, NoticeKind, Planned
from fedtail.hardware import free_memory, repeatable
from fedtail.privacy.key_roster import public_text
from fedtail.report.formats.terminal import ProgressBar
from fedtail.runs.exclusion import with_exclusions
from fedtail.runs.prepare import nameable_before_dealing, prepare, split_for
from fedtail.runs.spec import RunSpec
from fedtail.runs.used_options import used_options
from fedtail.store import run_folder
from fedtail.store.run_folder import REHEARSAL
from fedtail.store.summary import Summary

_IDENTITY, _DATA = "identity", "data"
_NOT_COVERED = (
    "This folder holds what real sites keep to themselves: their keys, exact logs and per-sample "
    "files. The run's privacy statement does not cover it.\n"
)
#: The memory that a site's process takes.
_SITE_BYTES = 600 << 20


@dataclass(frozen=True)
class Staged:
    """A rehearsal whose files are written."""

    folder: Path
    app: scaffold.App
    address: Address
    #: The stem of each site's files.
    stems: dict[str, str]
    rounds: int


def rehearse(
    config: str | None, options: Mapping[str, Any], server: Mapping[str, Any]
) -> RunResult:
    """Run a server and its sites on loopback, as `deploy server` and `deploy site` would."""
    require_flower()
    given = read_options(config, options)
    with LocalSites() as sites, ProgressBar() as monitor:
        staged = stage(given, server, monitor)
        work = staged.folder / REHEARSAL
        try:
            summary = _serve(staged, sites, monitor)
        except FedtailError as error:
            raise type(error)(
                f"{error} The sites' logs are under {work / scaffold.SITE_FILES}. Their copy of "
                f"the rows, {work / _DATA}, has been deleted."
            ) from None
        finally:
            sites.stop()
            _delete_copies(work)
    return RunResult(staged.folder, summary)


def _serve(staged: Staged, sites: LocalSites, monitor: Monitor) -> Summary:
    """Admit the sites, start them, and take the run to its end."""
    from fedtail.deployment.hosting import admissions, credentials
    from fedtail.deployment.hosting.coordinator import open_server

    work = staged.folder / REHEARSAL
    folder = (work / scaffold.SITE_FILES).resolve()
    for name, stem in staged.stems.items():
        admissions.admit(work, credentials.make_site_key(folder / f"{stem}.key", name))
    starting = (
        f"Starting a server and {len(staged.stems)} sites on this machine. Until they end, "
        f"{work / _DATA} holds a copy of all rows, which only your account can read."
    )
    monitor(Notice(starting, NoticeKind.ROUTINE))
    monitor(Planned(1, staged.rounds))
    ended = RunStoppedError("A site's process has ended. The same command resumes the run.")
    with open_server(work, staged.app, staged.address, monitor) as link:
        paths = [folder / f"{stem}.toml" for stem in staged.stems.values()]
        sites.start(paths, when_ended=partial(link.fail, ended))
        config = work / scaffold.APP / CONFIG
        return run_server(config, staged.app.options, link, staged.folder, monitor)


def _delete_copies(work: Path) -> None:
    """Delete the sites' rows and their decoded copies. A resumed run makes both again."""
    shutil.rmtree(work / _DATA, ignore_errors=True)
    for path in (work / scaffold.SITE_FILES).glob("*.toml"):
        site = read_site(path)
        site_data.drop_copies(site, [run.name for run in Path(site.out).glob("*")])


@explaining_masks()
def stage(given: GivenOptions, server: Mapping[str, Any], monitor: Monitor) -> Staged:
    """Check the run as a simulation would, and write the app and each site's files."""
    spec, folder = planning.one_run(masked_by_default(given), "deploy local", monitor, "-deployed")
    check_declared(spec.config)
    split = split_for(spec)
    spec = with_exclusions(spec, split, monitor)
    if spec.config.scoring.audit_every or spec.method.needing("pooled data"):
        raise FedtailError("An audit and pooled training need all samples in one place. Use run.")
    if spec.method.needing("server samples") and spec.config.data.mends:
        raise FedtailError(
            "A rehearsal corrects the sites' tables before it deals them out, and cannot correct "
            "--server-data. Make the corrections in the files themselves."
        )
    with repeatable():
        schema = prepare(spec.changed("running", runtime="general"), split, monitor).setup.schema
    rows_by_site = _rows_by_site(split)
    options = server_options({**server, "sites": tuple(rows_by_site)})
    if not (folder / SETUP_RECORD).is_file():
        run_folder.check_unused(folder)
    if any((folder / REHEARSAL).glob("*")) and not (folder / REHEARSAL / _IDENTITY).exists():
        raise FedtailError(f"{folder / REHEARSAL} is not fedtail's. Choose another --out.")

    reading = site_files.reading_options(spec.source, spec.config)
    config = spec.config.changed("data", source=SITES, **reading)
    config = config.changed("partition", **dict(Partition()))
    work = folder / REHEARSAL
    identity = f"{spec.dataset.fingerprint} {split.fingerprint}"
    with run_folder.locked(folder), ExitStack() as on_failure:
        if (folder / run_folder.SUMMARY).exists() and (work / _IDENTITY).read_text() != identity:
            raise FedtailError(
                f"{folder} holds a run on other data or another split. Choose another --out."
            )
        scaffold.write_files(work, {Path(_IDENTITY): identity}, replace=True)
        stems = scaffold.site_stems(work, options.sites)
        rows_by_stem = {stems[name]: rows for name, rows in rows_by_site.items()}
        on_failure.callback(shutil.rmtree, work / _DATA, ignore_errors=True)
        entries = _write_site_data(spec, split, config, rows_by_stem, work / _DATA)
        address = Address(HOST, free_port())
        connection = certified(work, address)
        keys = _signing_keys(work / scaffold.SITE_FILES, stems) if spec.method.secure else {}
        text = config_text(used_options(config, spec.method))
        scaffold.write_files(work, {Path(scaffold.APP, CONFIG): text}, replace=True)
        # The simulation's report has each client's class counts, so the rehearsal's has them too.
        plan = make_plan(spec_in(work / scaffold.APP / CONFIG), [schema], asks_class_counts=True)
        options = options.model_copy(update={"plan": plan.text})
        store_app(work, scaffold.App(text, options, str(folder.resolve())), keys)
        app = scaffold.App.read(work)
        # Whoever rehearses owns every site, and so approves for all of them.
        approval = {"plan": plan.with_sites(options.sites, keys).digest, "secure": plan.is_masked}
        shared = connection | site_entries(plan) | approval
        texts = {}
        if spec.method.secure or spec.method.private:
            texts[Path("not-covered.txt")] = _NOT_COVERED
        for name, stem in stems.items():
            texts |= scaffold.site_file(name, stem, entries[stem] | shared)
        scaffold.write_files(work, texts, replace=True)
        on_failure.pop_all()
    return Staged(folder, app, address, stems, config.rounds_in_all(len(stems)))


def _signing_keys(folder: Path, stems: Mapping[str, str]) -> dict[str, str]:
    """Make each site's signing key unless it has one, and return their public halves."""
    files.make_folder(folder)
    keys = {name: make_identity(folder / f"{stem}.identity") for name, stem in stems.items()}
    return {name: public_text(key) for name, key in keys.items()}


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
    spec: RunSpec, split: Split, config: Config, rows_by_stem: Mapping[str, Array], folder: Path
) -> dict[str, dict[str, Any]]:
    """Write each site's samples, and return the entries of its file. `config` is the sites'."""
    shutil.rmtree(folder, ignore_errors=True)
    files.make_folder(folder)
    split_alone = site_files.sites_split_alone(split, spec.config)
    sides = None if split_alone else split.sides
    folds = np.full(len(split.sides), NO_FOLD)
    if config.data.folds and not config.data.leaves_sites_out:
        folds = folds_of(split, spec.config)
    nameable = nameable_before_dealing(split, spec.config)
    counts = None
    if not split.has_own_sites:
        # The first site tells the counts of all, so that they add up to the simulation's.
        counts = subgroup_counts(split.dataset, np.flatnonzero(split.sides != UNUSED), config.data)
    sites = {}
    for stem, rows in rows_by_stem.items():
        path = site_files.deal(spec.source, rows, sides, config.data, folder / stem)
        sites[stem] = {
            "data": f"../{folder.name}/{path.name}",
            "hold_out": split_alone,
            "device": config.running.device,
        }
        as_read = site_files.in_order_read(spec.source, rows, sides)
        if spec.source.groups is not None:
            groups = site_files.deal_groups(spec.source, as_read, folder / stem)
            sites[stem]["groups"] = f"../{folder.name}/{groups.name}"
        patients = spec.source.patients
        dealt = site_files.Dealt(
            folds[as_read],
            None if patients is None else patients[as_read],
            {column: texts[as_read] for column, texts in spec.source.subgroups.items()},
            nameable,
            counts,
        )
        path = site_files.write_dealt(dealt, folder / stem)
        sites[stem]["dealt"] = f"../{folder.name}/{path.name}"
        if counts is not None:
            counts = {column: {} for column in counts}
    return sites
