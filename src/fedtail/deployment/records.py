"""What each end of a deployment writes down. It imports no torch, so that it is quick."""

import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from fedtail import files
from fedtail.events import Connected, Exchanged, Failed, Monitor, Notice, Reached
from fedtail.spreadsheet import to_csv

LOG, SENT, EXCHANGES, EVENTS = "deployment.log", "sent.csv", "exchanges.csv", "events.jsonl"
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
    _append(folder / LOG, f"{_now()} {_one_line(text)}\n")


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
    append_rows(folder / SENT, _SENT_HEADER, ([_now(), *row] for row in rows))


def append_rows(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Add rows to a CSV file, which is begun with its header."""
    _append(path, to_csv(rows), to_csv([header]))


def _append(path: Path, text: str, header: str = "") -> None:
    files.make_folder(path.parent)
    with files.appending(path) as stream:
        stream.write((text if stream.tell() else header + text).encode())


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
