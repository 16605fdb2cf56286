"""The keys that a deployment's server admits, and its roster. This imports no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fedtail.config.layers import read_options
from fedtail.config.schema import Privacy
from fedtail.config.validation import validated
from fedtail.deployment.hosting import admissions, credentials, scaffold
from fedtail.deployment.hosting.environment import require_flower
from fedtail.deployment.hosting.scaffold import App
from fedtail.deployment.hosting.vetting import CONFIG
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


def revoke_site(folder: Path, name: str) -> None:
    """Delete a site's key, and take it off the list for later runs."""
    require_flower()
    app = App.read(folder)
    if name not in app.options.sites:
        raise unknown("site", name, app.options.sites)
    admissions.revoke(folder, name)
    others = tuple(site for site in app.options.sites if site != name)
    options = app.options.model_copy(update={"sites": others})
    keys = {site: key for site, key in signing_keys(app).items() if site != name}
    store_app(folder, replace(app, options=options), keys)


def roster_of(folder: Path) -> KeyRoster | None:
    """Return a secure deployment's roster, once it has every site's key."""
    app = App.read(folder)
    keys = signing_keys(app)
    return KeyRoster(keys) if keys and keys.keys() == set(app.options.sites) else None


def signing_keys(app: App) -> dict[str, str]:
    """Return the signing key of each site that has one in the app's roster."""
    return dict(KeyRoster.parse(app.options.roster or "{}").keys)


def store_app(folder: Path, app: App, keys: Mapping[str, str]) -> None:
    """Write the app with these keys as its roster, and a copy of that for the sites."""
    texts = {}
    if keys:
        roster = KeyRoster(keys).text
        app = replace(app, options=app.options.model_copy(update={"roster": roster}))
        texts[Path(scaffold.ROSTER_FILE)] = roster
    scaffold.write_files(folder, app.files() | texts, replace=True)


def _is_secure(folder: Path) -> bool:
    """Return whether the deployment's run masks its sums."""
    given = read_options(folder / scaffold.APP / CONFIG, {})
    stated = given.grid.get("privacy.secure", [None])[0]
    return bool(validated(Privacy, {"secure": stated}, "privacy").secure)
