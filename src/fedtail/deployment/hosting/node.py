"""A site's long-running process: it connects, answers, and connects again whenever it must.

It runs only the installed fedtail, and what the `code` list in the site's file names. It compares
the server's app with fedtail's own in memory, refuses any other, and never unpacks or imports
either. That relies on Flower's private code, so the `flower` extra pins Flower's version, and any
other version is refused.

A slow upload has the whole `--timeout`. A call that breaks, or that a proxy answers with 502, 503
or 504, is made up to ten times.
"""

import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import NoReturn

import httpx
from flwr.app import Error, Message

from fedtail import files
from fedtail.config.deployment_options import SiteOptions, read_site
from fedtail.deployment.at_site.responder import Responder
from fedtail.deployment.hosting.credentials import read_site_key
from fedtail.deployment.hosting.grid_link import unwrapped, wrapped
from fedtail.deployment.hosting.internals import (
    CONNECTION_ERRORS,
    HEARTBEAT_SECONDS,
    MOST_SECONDS_AHEAD,
    MOST_SECONDS_BEHIND,
    NodeConnection,
)
from fedtail.deployment.hosting.vetting import ForeignAppError, check_bundle
from fedtail.deployment.identity import WHO, WORK, identify
from fedtail.deployment.records import log
from fedtail.errors import FedtailError

#: The id that the server last gave it. After a kill, it frees the site's place at once.
_NODE_ID = "node-id"
#: Where a server does not hold its call until there is a message, as Flower's own does not, it
#: asks more rarely the longer it has had none, between these pauses.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.08, 3.0
_PAUSE_PER_IDLE_SECOND = 0.1
_RECONNECT_SECONDS = 2
#: The date in a response is cut to whole seconds, and renewed once a second.
_DATE_LAG_SECONDS = 2
#: Flower's code for an app that fails.
_APP_ERROR = 2
_NOT_ADMITTED = "it has not admitted this site's key, or has revoked it"


def connection_problem(site: SiteOptions) -> str | None:
    """Return why the site could not join its server, or None. It does not join."""
    try:
        return None if _connection(site).is_admitted() else _NOT_ADMITTED
    except CONNECTION_ERRORS as error:
        return _in_words(error)


class WarmNode:
    """The node of the site in a file. The file is read again for each message."""

    def __init__(self, path: Path) -> None:
        site = read_site(path)
        self._path = path
        self._server = site.server
        self._out = Path(site.out)
        self._connection = _connection(site)
        self._site = Responder()
        #: Flower's run whose app has passed the check.
        self._trusted_run: int | None = None
        self._last_said = ""
        self._online = threading.Event()

    def run(self) -> NoReturn:
        """Serve until the process is stopped."""
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        try:
            while True:
                problem = self._stay_connected()
                self._site = Responder()
                self._say(f"Not connected to {self._server}: {problem}. It keeps trying.")
                time.sleep(_RECONNECT_SECONDS)
        finally:
            if self._online.is_set():
                self._leave()

    def _stay_connected(self) -> str:
        """Join, answer messages for as long as that works, and return what ended it."""
        try:
            if not self._connection.is_admitted():
                return _NOT_ADMITTED
            while True:
                self._leave()
                files.write(self._out / _NODE_ID, str(self._connection.join()))
                self._online.set()
                self._say(f"Connected to {self._server}.")
                self._answer_messages()
        except CONNECTION_ERRORS as error:
            self._online.clear()
            return _in_words(error)

    def _leave(self) -> None:
        with suppress(FileNotFoundError, ValueError):
            self._connection.leave(int((self._out / _NODE_ID).read_text()))

    def _send_heartbeats(self) -> None:
        while self._online.wait():
            self._connection.send_heartbeat()
            time.sleep(HEARTBEAT_SECONDS / 3)

    def _answer_messages(self) -> None:
        """Return once it is idle and its file has changed: only a new node is asked its plan."""
        file_as_joined = self._file_content()
        idle_since = time.monotonic()
        while True:
            asked_at = time.monotonic()
            message = self._connection.next_message()
            if message is not None:
                self._connection.send(self._reply(message))
                idle_since = time.monotonic()
                continue
            if self._file_content() != file_as_joined:
                return
            pause = _PAUSE_PER_IDLE_SECOND * (asked_at - idle_since)
            pause = min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            time.sleep(max(0, asked_at + pause - time.monotonic()))

    def _file_content(self) -> bytes | None:
        with suppress(OSError):
            return self._path.read_bytes()
        return None

    def _reply(self, message: Message) -> Message:
        try:
            answer = self._handler(message)(read_site(self._path), unwrapped(message))
        except (FedtailError, ValueError) as error:
            self._say(f"Error: {error}")
            told = str(error) if isinstance(error, ForeignAppError) else "Its own log says why."
            return Message(Error(_APP_ERROR, told), reply_to=message)
        return Message(wrapped(answer), reply_to=message)

    def _handler(self, message: Message) -> Callable[[SiteOptions, bytes], bytes]:
        """Return the installed code that answers a message, if it comes from fedtail's own app."""
        run = message.metadata.run_id
        if run != self._trusted_run:
            check_bundle(self._connection.app_bundle(run))
            self._trusted_run = run
        if message.metadata.message_type == f"query.{WHO}":
            return identify
        if message.metadata.message_type == f"query.{WORK}":
            return self._site.handle
        raise ForeignAppError("sends other messages")

    def _say(self, text: str) -> None:
        """Log a line, unless it repeats the last one in all but its numbers."""
        words = re.sub(r"\d", "", text)
        if words != self._last_said:
            log(self._out, text)
        self._last_said = words


def _connection(site: SiteOptions) -> NodeConnection:
    assert site.server is not None
    assert site.key is not None
    return NodeConnection(site.server, site.authority, read_site_key(Path(site.key)))


def _in_words(error: Exception) -> str:
    """Return why a connection failed, as the end of a sentence."""
    if not isinstance(error, httpx.HTTPStatusError):
        text = str(error).rstrip(".") or "it does not answer"
        if "certificate is not yet valid" in text or "certificate has expired" in text:
            text += f". Check this machine's clock, by which today is {datetime.now(UTC):%Y-%m-%d}"
        return text
    if error.response.status_code == httpx.codes.UNAUTHORIZED:
        no_node = "it no longer knows this site. It has restarted, or has revoked the key"
        return _clock_problem(error.response) or no_node
    return f"it answers {error.response.status_code} {error.response.text[:200]}".rstrip(". ")


def _clock_problem(response: httpx.Response) -> str | None:
    """Return how this machine's clock is too far from the one in a response, if it is."""
    try:
        server_time = parsedate_to_datetime(response.headers["date"])
        ahead = (datetime.now(UTC) - server_time).total_seconds()
    except (KeyError, ValueError, TypeError):
        return None
    if _DATE_LAG_SECONDS - MOST_SECONDS_BEHIND < ahead < MOST_SECONDS_AHEAD:
        return None
    direction = "ahead of" if ahead > 0 else "behind"
    return (
        f"this machine's clock is about {abs(ahead):,.0f} s {direction} the server's, and may be "
        f"at most {MOST_SECONDS_AHEAD} s ahead or {MOST_SECONDS_BEHIND} s behind. Set both clocks "
        "from a time service"
    )
