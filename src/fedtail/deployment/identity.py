"""A site's answer to "who are you?", and its logs. Imports no torch, so that it is quick."""

import json
import sys
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from fedtail.config.deployment_options import SiteOptions
from fedtail.spreadsheet import to_csv

WHO, WORK = "who", "work"
LOG, SENT = "deployment.log", "sent.csv"
_SENT_HEADER = ("time", "run", "round", "request", "item", "content")


def question() -> bytes:
    return json.dumps({"version": version("fedtail")}).encode()


def identify(site: SiteOptions, request: bytes) -> bytes:
    theirs, ours = json.loads(request).get("version"), version("fedtail")
    if theirs != ours:
        log(Path(site.out), f"Error: the server runs fedtail {theirs}, and this site runs {ours}.")
    reply = {"name": site.name, "version": ours}
    log_sent(site, [["", "", WHO, item, text] for item, text in reply.items()])
    return json.dumps(reply).encode()


def log(folder: Path, text: str) -> None:
    """Add a line to a server's or a site's log, and show it."""
    line = "".join(letter if letter.isprintable() else " " for letter in text)
    print(line, file=sys.stderr, flush=True)
    append(folder / LOG, f"{_now()} {line}\n")


def log_sent(site: SiteOptions, rows: list[list[object]]) -> None:
    append(Path(site.out, SENT), to_csv([_now(), *row] for row in rows), to_csv([_SENT_HEADER]))


def append(path: Path, text: str, header: str = "") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as stream:
        stream.write((text if stream.tell() else header + text).encode())


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
