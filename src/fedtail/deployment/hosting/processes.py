"""Flower's own programs on this machine's loopback address, started and stopped as a group."""

import json
import os
import shutil
import socket
import subprocess
import sysconfig
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil
import tomli_w

from fedtail import files
from fedtail.errors import RunStoppedError, missing_extra

HOST = "127.0.0.1"
CONNECTION = "local"
#: Flower reports usage, looks for updates and installs packages unless it is told not to.
QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
_START_SECONDS = 120
_STOP_SECONDS = 5


def free_port() -> int:
    """Return a port on the loopback address that nothing is using now."""
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


class Programs:
    """Each program's output goes to a log in `folder`. Leaving the block ends them all."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self.port = free_port()
        self.running: dict[str, subprocess.Popen[bytes]] = {}
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
        # The working folder is where users' own parts are found.
        modules = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path.cwd())]))
        settings = {
            "PATH": path,
            "PYTHONPATH": modules,
            "FLWR_HOME": str(self._folder / "flower"),
            "OMP_NUM_THREADS": "1",
            "NO_PROXY": HOST,
            "no_proxy": HOST,
        }
        self._environment = os.environ | QUIET | settings
        if shutil.which("flower-superlink", path=path) is None:
            raise missing_extra("A deployment", "flower", "flwr")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(*self.running)

    def start(self, name: str, *command: str) -> subprocess.Popen[bytes]:
        """Start a program under this name, and return its process."""
        self._folder.mkdir(parents=True, exist_ok=True)
        program = shutil.which(command[0], path=self._environment["PATH"]) or command[0]
        with self.log(name).open("ab") as output:
            self.running[name] = subprocess.Popen(
                [program, *command[1:]],
                env=self._environment,
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # So that Ctrl-C reaches only this process.
            )
        return self.running[name]

    def log(self, name: str) -> Path:
        return self._folder / f"{name}.log"

    def start_superlink(self) -> None:
        """Start the SuperLink, make it Flower's default connection, and wait until it listens."""
        address = ["--host", HOST, "--port", str(self.port)]
        self.start(
            "superlink",
            "flower-superlink",
            "--insecure",
            *address,
            "--disable-runtime-dependency-installation",
        )
        home = Path(self._environment["FLWR_HOME"])
        home.mkdir(exist_ok=True)
        connection = {"address": f"{HOST}:{self.port}", "insecure": True}
        files.write(
            home / "config.toml",
            tomli_w.dumps({"superlink": {"default": CONNECTION, CONNECTION: connection}}),
        )
        self.wait_for_port("superlink")

    def wait_for_port(self, name: str) -> None:
        """Wait until a program listens on `port`. Raises if it ends first, or takes too long."""
        deadline = time.monotonic() + _START_SECONDS
        while self.running[name].poll() is None and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection((HOST, self.port), 1):
                return
            time.sleep(0.2)
        raise RunStoppedError(f"Flower did not start. Its output is in {self.log(name)}.")

    def start_site(self, name: str, configuration: Path) -> None:
        """Start a SuperNode for the site that a file describes."""
        # Flower's parser takes no quotes inside a value, and a whole path may hold some.
        relative = Path(os.path.relpath(configuration.resolve(), self._folder))
        quoted = json.dumps(relative.as_posix())
        addresses = [
            "--superlink",
            f"{HOST}:{self.port}",
            "--host",
            HOST,
            "--port",
            str(free_port()),
        ]
        self.start(
            name, "flower-supernode", "--insecure", *addresses, "--node-config", f"site={quoted}"
        )

    def stop(self, *names: str, at_once: bool = False) -> None:
        """End these programs and whatever they have started."""
        family: list[psutil.Process] = []
        for name in names:
            started = self.running.pop(name)
            if started.poll() is None:
                with suppress(psutil.Error):
                    parent = psutil.Process(started.pid)
                    family += [parent, *parent.children(recursive=True)]
        if not at_once:
            family = _end_all(family, psutil.Process.terminate)
        _end_all(family, psutil.Process.kill)


def _end_all(
    processes: list[psutil.Process], end: Callable[[psutil.Process], None]
) -> list[psutil.Process]:
    """Signal each process, and return those that are still alive after a wait."""
    for process in processes:
        with suppress(psutil.Error):
            end(process)
    alive: list[psutil.Process] = psutil.wait_procs(processes, _STOP_SECONDS)[1]
    return alive
