"""A deployment at a site: making its key, checking what it would send, and taking part."""

import os
from pathlib import Path
from typing import NoReturn

from fedtail import files
from fedtail.config.deployment_options import Address, SiteOptions, read_site
from fedtail.deployment.hosting.environment import QUIET, require_flower
from fedtail.deployment.signing_keys import make_identity, public_line
from fedtail.errors import FedtailError


def make_key(path: Path) -> tuple[Path, str]:
    """Make the site's key unless it has one. Return the public key's path and fingerprint."""
    site = _connectable(path)
    from fedtail.deployment.hosting.credentials import make_site_key

    key = make_site_key(Path(str(site.key)), site.name)
    public = Path(str(site.key)).with_suffix(".pub")
    lines = key.line
    if site.identity is not None:
        lines += public_line(make_identity(Path(site.identity)), site.name)
    files.write(public, lines, shared=True)
    return public, key.fingerprint


def preview(path: Path, label: str | None) -> list[str]:
    """Read the site's data, and return the names and counts that a run could get of it."""
    from fedtail.api import planning
    from fedtail.api.given_options import read_options
    from fedtail.deployment.at_site.preview import what_would_leave
    from fedtail.deployment.spec import DeploymentSpec
    from fedtail.deployment.terms import SITES
    from fedtail.methods.registry import DEFAULT_WITHOUT_ROUNDS

    site = read_site(path)
    options = {
        "method": DEFAULT_WITHOUT_ROUNDS,
        "label": site.label or label,
        "text": site.text or None,
    }
    given = read_options(None, options, usual_data=SITES)
    return what_would_leave(site, DeploymentSpec.of(given, planning.one_method(given, "deploy")))


def try_connection(path: Path) -> str:
    """Return a sentence if the site could join its server, and raise if not. It does not join."""
    if read_site(path).server is None:
        return "Its file names no `server`, so the connection was not tested."
    site = _connectable(path)
    from fedtail.deployment.hosting.node import connection_problem

    problem = connection_problem(site)
    if problem is not None:
        raise FedtailError(f"The site cannot join the server at {site.server}: {problem}.")
    return f"The server at {site.server} answers, has the right certificate, and admits this key."


def take_part(path: Path) -> NoReturn:
    """Answer the server's runs until the process is stopped."""
    site = _connectable(path)
    from fedtail.deployment.hosting.credentials import read_site_key
    from fedtail.deployment.hosting.node import WarmNode
    from fedtail.store.run_folder import locked

    read_site_key(Path(str(site.key)))
    with locked(Path(site.out)):
        WarmNode(path).run()


def _connectable(path: Path) -> SiteOptions:
    """Return a site's options, if it has all that a connection needs."""
    require_flower()
    os.environ.update(QUIET)
    site = read_site(path)
    if site.server is None or site.key is None:
        raise FedtailError(
            f"{path} needs lines for `server` and `key`. Ask the server's operator for a file from "
            "fedtail deploy init --address."
        )
    Address.of(site.server)
    from fedtail.deployment.hosting.credentials import check_authority

    if site.authority is not None:
        check_authority(site.authority, path)
    return site
