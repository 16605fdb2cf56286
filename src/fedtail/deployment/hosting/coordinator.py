"""A server's programs, from start to end: the SuperLink, its gate, and the run."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedtail.config.deployment_options import Address
from fedtail.deployment.hosting import scaffold
from fedtail.deployment.hosting.credentials import write_certificates
from fedtail.deployment.hosting.gate import open_gate
from fedtail.deployment.hosting.processes import AUTHORITY, CONNECTION, HOST, Programs
from fedtail.deployment.hosting.registrations import Registrations
from fedtail.deployment.records import EventReader
from fedtail.errors import RunStoppedError
from fedtail.events import Failed, Monitor, Notice, NoticeKind
from fedtail.store import run_folder
from fedtail.store.summary import Summary, read_summary

#: Flower's logs and working files, in a deployment's folder.
_WORK = "server"
_FOLLOW_SECONDS = 0.3


class Coordinator:
    """The server of the deployment in a folder."""

    def __init__(self, folder: Path, programs: Programs, monitor: Monitor) -> None:
        self._folder = folder
        self.programs = programs
        self._monitor = monitor

    @classmethod
    @contextmanager
    def opened(cls, folder: Path, monitor: Monitor) -> Iterator["Coordinator"]:
        """Yield a folder's only coordinator. Leaving the block ends all its programs."""
        with run_folder.locked(folder / _WORK), Programs(folder / _WORK) as programs:
            programs.end_leftovers()
            yield cls(folder, programs, monitor)

    def run(self, app: scaffold.App, listen: Address) -> Summary:
        """Let the admitted sites in, take the app's run to its end, and return its summary."""
        work, out = self._folder / _WORK, Path(app.out)
        loopback_tls = work / scaffold.TLS
        write_certificates(loopback_tls, HOST)
        scaffold.write_files(work, app.files(), replace=True)
        events = EventReader(out)
        self.programs.start_superlink(loopback_tls)
        registrations = Registrations(self._folder, self.programs, self._monitor)
        self.programs.start("run", "flwr", "run", scaffold.APP, CONNECTION, "--stream")
        registrations.update()
        superlink = Address(HOST, self.programs.port)
        with open_gate(listen, self._folder / scaffold.TLS, superlink, loopback_tls / AUTHORITY):
            self._monitor(Notice(f"Listening on {listen}.", NoticeKind.ROUTINE))
            self._follow(events, registrations)
        started = (out / run_folder.SUMMARY).exists()
        if not started or read_summary(out)["status"] != run_folder.FINISHED:
            raise RunStoppedError(f"Flower ended before the run did. Its logs are in {work}.")
        return read_summary(out)

    def _follow(self, events: EventReader, registrations: Registrations) -> None:
        """Show the run's events until a program ends. Raises if the run failed."""
        ended = False
        while not ended:
            ended = any(program.poll() is not None for program in self.programs.running.values())
            time.sleep(_FOLLOW_SECONDS)
            registrations.update()
            for event in events.new_events():
                if isinstance(event, Failed):
                    raise RunStoppedError(event.reason)
                self._monitor(event)
