"""What each end of a deployment writes down. It imports no torch, so that it is quick."""

import json
import platform
import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import psutil

from fedtail import files
from fedtail.events import Connected, Exchanged, Failed, Monitor, Notice, Reached
from fedtail.spreadsheet import read_csv, to_csv

LOG, SENT, EXCHANGES, EVENTS = "deployment.log", "sent.csv", "exchanges.csv", "events.jsonl"
REQUESTS = "requests.csv"
#: The item under which `sent.csv` has a site's reason for giving no answer.
ERROR = "error"
_REQUESTS_HEADER = (
    *("time", "operator", "plan", "run", "round", "request", "sites", "outcome"),
    *("bytes_down", "bytes_up"),
)
_SENT_HEADER = ("time", "run", "round", "request", "item", "content")

ServerEvent = Notice | Connected | Reached | Exchanged | Failed
_EVENT_TYPES: dict[str, type[ServerEvent]] = {
    "notice": Notice,
    "connected": Connected,
    "reached": Reached,
    "exchanged": Exchanged,
    "failed": Failed,
}


def log(folder: Path, text: str, with_cells: str = "") -> None:
    """Add a line to a server's or a site's log, and show it. `with_cells` is shown in its place."""
    print(_one_line(with_cells or text), file=sys.stderr, flush=True)
    _add_to_log(folder, text)


def _add_to_log(folder: Path, text: str) -> None:
    _append(folder / LOG, f"{now()} {_one_line(text)}\n")


def _one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def log_event(folder: Path, event: ServerEvent, monitor: Monitor | None = None) -> None:
    """Log what happened at the server: in words for people, and as JSON for programs.

    The words are printed too, unless there is a monitor to show the event.
    """
    if isinstance(event, Notice):
        # The server holds no data, so it neither shows nor stores a cell.
        event = Notice(event.text, event.kind)
    (name,) = (name for name, kind in _EVENT_TYPES.items() if isinstance(event, kind))
    _append(folder / EVENTS, json.dumps({"event": name, **asdict(event)}) + "\n")
    if monitor is None:
        log(folder, _in_words(event))
    else:
        _add_to_log(folder, _in_words(event))
        monitor(event)


def _in_words(event: ServerEvent) -> str:
    if isinstance(event, Notice | Connected):
        return event.text
    if isinstance(event, Reached):
        return f"{'Resuming after' if event.resumed else 'Finished'} round {event.round}."
    if isinstance(event, Exchanged):
        return f"Finished exchange {event.exchanges}."
    return f"Error: {event.reason}"


def log_sent(folder: Path, rows: Iterable[Sequence[object]]) -> None:
    """Add rows of run, round, request, item and content to a site's record of what left."""
    append_rows(folder / SENT, _SENT_HEADER, ([now(), *row] for row in rows))


def log_request(folder: Path, row: Sequence[object]) -> None:
    """Add a row, less its time, to either end's record of who asked for what."""
    append_rows(folder / REQUESTS, _REQUESTS_HEADER, [[now(), *row]])


def traffic(folders: Iterable[Path], runs: Collection[str]) -> tuple[int, int]:
    """Return the bytes that left sites and that came to them in these runs, by these logs."""
    paths = [folder / REQUESTS for folder in folders if (folder / REQUESTS).exists()]
    rows = [row for path in paths for row in read_csv(path) if row["run"] in runs]
    return sum(int(row["bytes_up"]) for row in rows), sum(int(row["bytes_down"]) for row in rows)


def append_rows(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Add rows to a CSV file, which is begun with its header."""
    _append(path, to_csv(rows), to_csv([header]))


def _append(path: Path, text: str, header: str = "") -> None:
    files.make_folder(path.parent)
    with files.appending(path) as stream:
        stream.write((text if stream.tell() else header + text).encode())


def now() -> str:
    """Return the time as the logs state it."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def today() -> str:
    """Return the date as the logs state it."""
    return datetime.now(UTC).date().isoformat()


@cache
def account() -> str:
    """Return who runs this command, as ACCOUNT@MACHINE."""
    return f"{psutil.Process().username()}@{platform.node()}"
