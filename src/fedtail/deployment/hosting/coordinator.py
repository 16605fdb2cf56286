"""A server that is open to its admitted sites, within the process that carries out the run."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedtail import files
from fedtail.config.deployment_options import Address
from fedtail.deployment.hosting import scaffold
from fedtail.deployment.hosting.admissions import admitted
from fedtail.deployment.hosting.credentials import PublicKey
from fedtail.deployment.hosting.fleet_api import FleetApi
from fedtail.deployment.hosting.gate import open_gate
from fedtail.deployment.hosting.mailboxes import Mailboxes
from fedtail.errors import FedtailError, RunStoppedError
from fedtail.events import Monitor, Notice, NoticeKind
from fedtail.store import run_folder

#: In a deployment's folder. It holds the lock that keeps a second server out.
_WORK = "server"
_KEY_CHECK_SECONDS = 1.0


@contextmanager
def open_server(
    folder: Path, app: scaffold.App, listen: Address, monitor: Monitor
) -> Iterator[Mailboxes]:
    """Yield the link to the sites of the deployment in a folder. Its port is open meanwhile."""
    mailboxes = Mailboxes()
    api = FleetApi(mailboxes, app.files())
    with run_folder.locked(folder / _WORK):
        files.close_to_others(folder / _WORK)
        with _Admissions(folder, mailboxes, monitor), open_gate(listen, folder / scaffold.TLS, api):
            monitor(Notice(f"Listening on {listen}.", NoticeKind.ROUTINE))
            yield mailboxes


class _Admissions:
    """While its block lasts, the mailboxes follow the keys that are admitted and revoked."""

    def __init__(self, folder: Path, mailboxes: Mailboxes, monitor: Monitor) -> None:
        self._folder = folder
        self._mailboxes = mailboxes
        self._monitor = monitor
        self._keys: list[PublicKey] = []
        self._ended = threading.Event()

    def __enter__(self) -> None:
        self._update()
        threading.Thread(target=self._follow, daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._ended.set()

    def _follow(self) -> None:
        try:
            while not self._ended.wait(_KEY_CHECK_SECONDS):
                self._update()
        except (FedtailError, OSError) as error:
            # A server that went on could not be told of a revoked key.
            self._mailboxes.admit_only({})
            self._mailboxes.fail(RunStoppedError(f"Cannot read the admitted keys: {error}"))

    def _update(self) -> None:
        keys = list(admitted(self._folder))
        self._mailboxes.admit_only({key.pem: key.site for key in keys})
        for key in self._keys:
            if key not in keys:
                self._monitor(Notice(f"Revoked {key.site}'s key {key.fingerprint}."))
        for key in keys:
            if key not in self._keys:
                text = f"Admitted {key.site}'s key {key.fingerprint}."
                self._monitor(Notice(text, NoticeKind.ROUTINE))
        self._keys = keys
