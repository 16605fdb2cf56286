"""The keys that a deployment's server admits, and its roster. This imports no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fedtail.config.layers import read_options
from fedtail.config.schema import Privacy
from fedtail.config.validation import validated
from fedtail.deployment.history import PastRun, mark_revoked, past_runs
from fedtail.deployment.hosting import admissions, credentials, scaffold
from fedtail.deployment.hosting.environment import require_flower
from fedtail.deployment.hosting.scaffold import App
from fedtail.deployment.hosting.vetting import CONFIG
from fedtail.deployment.pages.data_protection import planned_document, write_page
from fedtail.deployment.plan import Plan
from fedtail.deployment.signing_keys import signing_key_in
from fedtail.errors import FedtailError, unknown
from fedtail.privacy.key_roster import KeyRoster


def admit_keys(folder: Path, paths: Sequence[Path], site: str | None) -> dict[str, str]:
    """Let the holders of these public keys connect, and return each site's fingerprint."""
    require_flower()
    app = App.read(folder)
    sites = app.options.sites
    keys = [credentials.read_public_key(path) for path in paths]
    if site is not None:
        keys = [replace(key, site=site) for key in keys]
    for path, key in zip(paths, keys, strict=True):
        if key.site not in sites:
            raise FedtailError(
                f"{path} is for {key.site!r}, which is not one of this deployment's sites. Name "
                "its site with --site, or add that one with fedtail deploy add."
            )
    if len({key.site for key in keys}) < len(keys):
        raise FedtailError("Two of these keys are for one site, which can have only one.")
    signing = {}
    if _is_secure(folder):
        signing = {key.site: signing_key_in(path) for key, path in zip(keys, paths, strict=True)}
    for key in keys:
        admissions.admit(folder, key)
    if signing:
        store_app(folder, app, signing_keys(app) | signing)
    return {key.site: key.fingerprint for key in keys}


def revoke_site(folder: Path, name: str) -> list[PastRun]:
    """Delete a site's key, take it off later runs, and mark and return those with its data."""
    require_flower()
    app = App.read(folder)
    if name not in app.options.sites:
        raise unknown("site", name, app.options.sites)
    admissions.revoke(folder, name)
    others = tuple(site for site in app.options.sites if site != name)
    options = app.options.model_copy(update={"sites": others})
    keys = {site: key for site, key in signing_keys(app).items() if site != name}
    store_app(folder, replace(app, options=options), keys)
    holding = [run for run in past_runs(folder) if name in run.sites and run.holds_data]
    for run in holding:
        mark_revoked(run, name)
    return holding


def stored_plan(app: App) -> Plan | None:
    """Return an app's plan for its present sites and keys, unless it has none yet."""
    if app.options.plan is None:
        return None
    return Plan.parse(app.options.plan).with_sites(app.options.sites, signing_keys(app))


def signing_keys(app: App) -> dict[str, str]:
    """Return the signing key of each site that has one in the app's roster."""
    return dict(KeyRoster.parse(app.options.roster or "{}").keys)


def store_app(folder: Path, app: App, keys: Mapping[str, str]) -> None:
    """Write the app with these signing keys, and its plan for the sites and their officers."""
    if keys:
        roster = KeyRoster(keys).text
        app = replace(app, options=app.options.model_copy(update={"roster": roster}))
    scaffold.write_files(folder, app.files(), replace=True)
    plan = stored_plan(app)
    if plan is not None:
        scaffold.write_files(folder, {Path(scaffold.ROSTER_FILE): plan.text}, replace=True)
        write_page(folder, planned_document(plan))


def _is_secure(folder: Path) -> bool:
    """Return whether the deployment's run masks its sums."""
    given = read_options(folder / scaffold.APP / CONFIG, {})
    stated = given.grid.get("privacy.secure", [None])[0]
    return bool(validated(Privacy, {"secure": stated}, "privacy").secure)
