"""A site's answer to "who are you?". It imports no torch, so that it is quick."""

import json
from importlib.metadata import version
from pathlib import Path

from fedtail.config.deployment_options import SiteOptions
from fedtail.deployment.records import log, log_sent

#: The two kinds of message: this question, and all others.
WHO, WORK = "who", "work"
#: The item that a site's answer discloses.
NAME_AND_VERSION = "name and version"


def question() -> bytes:
    """Return the server's question, which states its version."""
    return json.dumps({"version": version("fedtail")}).encode()


def identify(site: SiteOptions, request: bytes) -> bytes:
    """Return the site's name and version, and the hash of the plan that it has approved."""
    folder = Path(site.out)
    theirs = json.loads(request).get("version")
    ours = version("fedtail")
    if theirs != ours:
        log(folder, f"Error: the server runs fedtail {theirs}, and this site runs {ours}.")
    if site.allow is not None and NAME_AND_VERSION not in site.allow:
        log(folder, f"Error: no site can take part without “{NAME_AND_VERSION}” under allow.")
        return b"{}"
    log_sent(folder, [[None, None, WHO, NAME_AND_VERSION, f"{site.name}, {ours}"]])
    return json.dumps({"name": site.name, "version": ours, "plan": site.plan}).encode()
