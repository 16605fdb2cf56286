"""What each end of a deployment writes down. It imports no torch, so that it is quick."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from pydantic import TypeAdapter

from fedtail import files
from fedtail.events import Connected, Exchanged, Failed, Notice, Reached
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
    _append(folder / LOG, f"{_now()} {_one_line(text)}\n")


def _one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def log_event(folder: Path, event: ServerEvent) -> None:
    """Log what happened at the server: in words for people, and as JSON for programs."""
    if isinstance(event, Notice):
        # The server holds no data, so it neither shows nor stores a cell.
        event = Notice(event.text, event.kind)
    if isinstance(event, Notice | Connected):
        log(folder, event.text)
    elif isinstance(event, Reached):
        log(folder, f"{'Resuming after' if event.resumed else 'Finished'} round {event.round}.")
    elif isinstance(event, Exchanged):
        log(folder, f"Finished exchange {event.exchanges}.")
    else:
        log(folder, f"Error: {event.reason}")
    (name,) = (name for name, kind in _EVENT_TYPES.items() if isinstance(event, kind))
    _append(folder / EVENTS, json.dumps({"event": name, **asdict(event)}) + "\n")


class EventReader:
    """Follows the events that a server in another process logs from now on."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / EVENTS
        self._read = self._path.stat().st_size if self._path.exists() else 0

    def new_events(self) -> Iterator[ServerEvent]:
        """Yield the events that have been written whole since the last call."""
        unread = self._path.read_bytes()[self._read :] if self._path.exists() else b""
        for line in unread.split(b"\n")[:-1]:
            self._read += len(line) + 1
            fields = json.loads(line)
            yield TypeAdapter(_EVENT_TYPES[fields.pop("event")]).validate_python(fields)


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
