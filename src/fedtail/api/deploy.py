"""A deployment at its server: making it, adding sites, and serving its run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fedtail.api import planning, training
from fedtail.api.given_options import read_options
from fedtail.api.results import RunResult
from fedtail.api.site_keys import signing_keys, store_app, stored_plan
from fedtail.config.declared import read_schema
from fedtail.config.deployment_options import Address, ServerOptions
from fedtail.config.layers import GivenMethod, GivenOptions
from fedtail.config.options import SERVER_SOURCES, config_text, section_of, separated
from fedtail.config.privacy_limits import check_no_mend_for_one_site, check_privacy
from fedtail.config.schema import Config, Data
from fedtail.config.validation import validated
from fedtail.data import names
from fedtail.data.dataset import Dataset
from fedtail.data.read import sources
from fedtail.data.split.folds import check_enough_sites
from fedtail.deployment.agreement import key_roster
from fedtail.deployment.connected_sites import Link
from fedtail.deployment.consent import (
    at_both_extremes,
    current_plan,
    make_plan,
    possible_schemas,
    schema_of_sample,
    site_entries,
)
from fedtail.deployment.history import remember_run
from fedtail.deployment.hosting import scaffold
from fedtail.deployment.hosting.environment import AUTHORITY, require_flower
from fedtail.deployment.hosting.scaffold import App
from fedtail.deployment.hosting.vetting import CONFIG
from fedtail.deployment.plan import Plan
from fedtail.deployment.records import log_event
from fedtail.deployment.server import serve
from fedtail.deployment.spec import DeploymentSpec
from fedtail.deployment.terms import SITES
from fedtail.errors import CannotMaskError, DivergedError, FedtailError
from fedtail.events import Failed, Monitor, Notice, Planned, silent
from fedtail.privacy.key_roster import check_cohort
from fedtail.report.formats.terminal import ProgressBar
from fedtail.runs.disclosure import fit_disclosure
from fedtail.runs.refusals import check_protected
from fedtail.runs.shared_inputs import joins_images
from fedtail.store import run_folder
from fedtail.store.summary import Summary

USUAL_FOLDER = Path("deployment")
_WITHOUT_MASKS = (
    "A deployment has masks unless you add --no-secure. The server then sees each site's own sums, "
    "which can give away a patient of a rare class, and each site's owner must agree to that."
)


def run_server(
    config: Path, options: ServerOptions, link: Link, folder: Path, monitor: Monitor | None = None
) -> Summary:
    """Serve a run. What happens is logged in its folder, and printed unless there is a monitor."""
    log = partial(log_event, folder, monitor=monitor)
    try:
        summary = serve(spec_in(config, log), options, link, folder, monitor)
        training.write_report(folder)
        if summary["status"] == run_folder.DIVERGED:
            raise DivergedError(summary["error"])
    except FedtailError as error:
        log(Failed(str(error)))
        raise
    return summary


def init(
    config: str | None,
    options: Mapping[str, Any],
    server: Mapping[str, Any],
    address: str | None = None,
) -> tuple[Path, list[Path]]:
    """Write the app, its plan, the sites' files and with an address the certificates.

    The sites and the columns may come from the data. Returns the folder, and the files to read.
    """
    given = masked_by_default(read_options(config, options, usual_data=SITES))
    given = _with_server_files_located(given)
    with ProgressBar() as monitor, explaining_masks():
        entry = planning.one_method(given, "deploy init", monitor)
        spec = DeploymentSpec.of(given, entry)
        provisional, network = spec.configured()
        sample = None
        if not server.get("sites"):
            sample = _data_given(given, joins_images(provisional, network))
        sites = server.get("sites") or (sample.sites if sample else ())
        if not sites:
            raise FedtailError("Name the sites with --site NAME, once for each.")
        checked = server_options({**server, "sites": tuple(sites)})
        if spec.point.method.secure:
            _check_maskable(spec, checked, address)
        check_enough_sites(provisional.data, checked.sites)
    entries = _agreed(provisional, sample)
    # A sample may have fewer rows than the sites do, and show no repeated patients.
    schemas = at_both_extremes([schema_of_sample(sample, provisional, network)] if sample else [])
    plan = make_plan(spec, schemas, entries.get("columns"))
    folder = given.out or USUAL_FOLDER
    text = _config_text(given, entry, provisional.seed)
    checked = checked.model_copy(update={"plan": plan.text})
    app = App(text, checked, str((folder / scaffold.RUN).resolve()))
    texts = app.files()
    if address is not None:
        at = Address.of(address)
        texts[Path(scaffold.SERVER_FILE)] = scaffold.server_text(at, entries)
        scaffold.check_free(folder, texts)
        entries |= certified(folder, at)
    texts |= _site_files(folder, plan, checked.sites, entries)
    scaffold.write_files(folder, texts)
    store_app(folder, app, {})
    return folder, [folder / path for path in texts if path.suffix == ".toml"]


def masked_by_default(given: GivenOptions) -> GivenOptions:
    """Return a deployment's options, with masks on unless they say otherwise."""
    return replace(given, grid={"privacy.secure": [True], **given.grid})


@contextmanager
def explaining_masks() -> Iterator[None]:
    """Add to a refusal of masks that they are the default, and what it means to do without."""
    try:
        yield
    except CannotMaskError as error:
        raise FedtailError(f"{error} {_WITHOUT_MASKS}") from None


def _check_maskable(spec: DeploymentSpec, options: ServerOptions, address: str | None) -> None:
    """Refuse now what would rule out masks once the sites are there."""
    method, (config, _) = spec.point.method, spec.configured()
    check_cohort(len(options.sites))
    check_privacy(config)
    check_no_mend_for_one_site(config)
    for schema in possible_schemas(config, method):
        check_protected(config, fit_disclosure(config, method, schema))
    if address is None:
        raise CannotMaskError("--secure needs --address, so that the sites can make their keys.")


def add_site(folder: Path, name: str) -> Path:
    """Put another site on the list for later runs, and return the path of its file."""
    app = App.read(folder)
    address, agreed = scaffold.read_server(folder)
    options = server_options({**dict(app.options), "sites": (*app.options.sites, name)})
    plan = current_plan(spec_in(folder / scaffold.APP / CONFIG), options)
    options = options.model_copy(update={"plan": plan.with_sites((), {}).text})
    ((path, text),) = _site_files(folder, plan, [name], agreed | certified(folder, address)).items()
    if not (folder / path).exists():
        scaffold.write_files(folder, {path: text})
    store_app(folder, replace(app, options=options), signing_keys(app))
    return folder / path


def host(
    folder: Path, out: Path | None, listen: str | None, server: Mapping[str, Any]
) -> RunResult:
    """Open the server to its admitted sites, and start or resume its run when they are there."""
    require_flower()
    from fedtail.deployment.hosting.coordinator import open_server

    App.read(folder)  # This refuses a folder that holds no deployment.
    address, _ = scaffold.read_server(folder)
    app = with_current_plan(folder)
    changes = {option: value for option, value in server.items() if value is not None}
    options = server_options({**dict(app.options), **changes, "wait_for_all": True})
    out = out or folder / scaffold.RUN
    app = App(app.config, options, str(out.resolve()))
    config, _ = spec_in(folder / scaffold.APP / CONFIG).configured()
    if config.privacy.secure:
        key_roster(options)
    at = Address.of(listen) if listen else address.to_listen_on()
    with ProgressBar() as monitor, open_server(folder, app, at, monitor) as link:
        remember_run(folder, out, options.sites)
        monitor(Planned(1, config.rounds_in_all(len(options.sites))))
        summary = run_server(folder / scaffold.APP / CONFIG, options, link, out, monitor)
    return RunResult(out, summary)


def with_current_plan(folder: Path) -> App:
    """Return a deployment's app. If its options or fedtail have changed, its plan is made anew."""
    app = App.read(folder)
    plan = current_plan(spec_in(folder / scaffold.APP / CONFIG), app.options)
    if plan.digest == getattr(stored_plan(app), "digest", None):
        return app
    options = app.options.model_copy(update={"plan": plan.with_sites((), {}).text})
    app = replace(app, options=options)
    store_app(folder, app, signing_keys(app))
    with ProgressBar() as monitor:
        text = f"The plan is new. Send every site {folder / scaffold.ROSTER_FILE} to approve."
        monitor(Notice(text))
    return app


def server_options(given: Mapping[str, Any]) -> ServerOptions:
    """Return the server's checked options. Those that are None take their defaults."""
    named = {option: value for option, value in given.items() if value is not None}
    options = validated(ServerOptions, named, "deploy")
    if not options.sites:
        raise FedtailError("The deployment has no sites. Add them with fedtail deploy add.")
    for name in options.sites:
        if not names.key(name) or name != name.strip() or len(name.splitlines()) > 1:
            raise FedtailError(
                f"{name!r} cannot be a site's name. Give one line of text, with no space around it."
            )
    if len(set(map(names.key, options.sites))) < len(options.sites):
        raise FedtailError("Two sites have the same name. Give each its own.")
    if (options.min_sites or 0) > len(options.sites):
        raise FedtailError(
            f"--min-sites is {options.min_sites}, and there are {len(options.sites)} sites."
        )
    return options


def certified(folder: Path, address: Address) -> dict[str, str]:
    """Make the certificates if there are none, and return the entries that sites connect by."""
    require_flower()
    from fedtail.deployment.hosting.credentials import write_certificates

    tls = folder / scaffold.TLS
    if not (tls / AUTHORITY).exists():
        write_certificates(tls, address.host)
    return {"server": str(address), "authority": (tls / AUTHORITY).read_text(encoding="utf-8-sig")}


def spec_in(config: Path, tell: Callable[[Notice], None] = silent) -> DeploymentSpec:
    """Return the run in an app's config file, and `tell` whatever the user should know of it."""
    given = read_options(config, {})
    for notice in given.notices:
        tell(notice)
    return DeploymentSpec.of(given, planning.one_method(given, "deploy"))


def _site_files(
    folder: Path, plan: Plan, sites: Sequence[str], entries: Mapping[str, Any]
) -> dict[Path, str]:
    entries = {**site_entries(plan), **entries}
    texts: dict[Path, str] = {}
    for name, stem in scaffold.site_stems(folder, sites).items():
        texts |= scaffold.site_file(name, stem, entries)
    return texts


def _agreed(config: Config, sample: Dataset | None) -> dict[str, Any]:
    """Return what each site's file states of the run's table."""
    data = config.data
    agreed: dict[str, Any] = {}
    if data.label is not None:
        agreed["label"] = data.label
    if sample is not None and sample.kind == "table":
        inputs = [*(column.name for column in sample.columns), *sample.texts]
        inputs += filter(None, [sample.image_column])
        subgroups = separated(data.subgroups or (), sample.subgroups.__contains__)
        agreed["columns"] = list(dict.fromkeys([*inputs, *subgroups]))
    if config.privacy.declared is not None and read_schema(config.privacy.declared).columns:
        agreed["columns"] = list(read_schema(config.privacy.declared).columns)
    if "columns" in agreed and data.named_group is not None:
        agreed["columns"] = list(dict.fromkeys([*agreed["columns"], data.named_group]))
    if data.text:
        agreed["text"] = list(sample.texts if sample else separated(data.text, lambda _: False))
    if data.label_separator is not None:
        agreed["label_separator"] = data.label_separator
    if data.rename:
        agreed["rename"] = list(data.rename)
    return agreed


def _with_server_files_located(given: GivenOptions) -> GivenOptions:
    """Return the options with absolute paths to the server's own samples, which must exist."""
    named = [key for key in SERVER_SOURCES if key in given.grid]
    paths = {key: list(map(sources.locate, given.grid[key])) for key in named}
    return replace(given, grid=given.grid | paths, overrides=given.overrides | paths)


def _data_given(given: GivenOptions, joins: bool) -> Dataset | None:
    if given.grid["data.source"] == [SITES]:
        return None
    reading = {
        key.removeprefix("data."): values[0]
        for key, values in given.grid.items()
        if section_of(key) == "data"
    }
    return sources.load(validated(Data, reading, "data"), joins_images=joins)


def _config_text(given: GivenOptions, entry: GivenMethod, seed: int) -> str:
    """Return the given options as a config file, without those that are each site's own affair."""
    grid = given.grid | entry.options | given.overrides | {"data.source": [SITES]}
    shared = {
        key: value
        for key, (value,) in grid.items()
        if section_of(key) != "running" and key != "data.client_column"
    }
    return config_text({"method": entry.method, "seed": seed, **shared})
