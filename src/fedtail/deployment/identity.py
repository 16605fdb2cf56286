"""A site's answer to "who are you?". It imports no torch, so that it is quick."""

import json
from importlib.metadata import version
from pathlib import Path

from fedtail.config.deployment_options import SiteOptions
from fedtail.deployment.records import log, log_sent

#: The two kinds of message: this question, and all others.
WHO, WORK = "who", "work"


def question() -> bytes:
    """Return the server's question, which states its version."""
    return json.dumps({"version": version("fedtail")}).encode()


def identify(site: SiteOptions, request: bytes) -> bytes:
    """Return the site's name and version."""
    folder = Path(site.out)
    theirs = json.loads(request).get("version")
    ours = version("fedtail")
    if theirs != ours:
        log(folder, f"Error: the server runs fedtail {theirs}, and this site runs {ours}.")
    reply = {"name": site.name, "version": ours}
    log_sent(folder, [[None, None, WHO, item, text] for item, text in reply.items()])
    return json.dumps(reply).encode()
