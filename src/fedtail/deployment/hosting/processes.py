"""Flower's own programs on this machine's loopback address, started and stopped as a group."""

import json
import os
import shutil
import socket
import subprocess
import sysconfig
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Self

import psutil
import tomli_w

from fedtail import files
from fedtail.errors import RunStoppedError, missing_extra

HOST = "127.0.0.1"
CONNECTION = "local"
#: The files in a folder of certificates.
AUTHORITY, CERTIFICATE, SERVER_KEY = "authority.crt", "server.crt", "server.key"
#: Flower reports usage, looks for updates and installs packages unless it is told not to.
QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
#: The versions whose private code `internals.py` has been tested with.
_TESTED_FLOWER = "1.42."
#: The id and starting time of each program, for a later start to end what a kill left behind.
_STARTED = "programs.json"
_START_SECONDS = 120
_STOP_SECONDS = 5


def flower_version() -> str:
    """Return the installed version of Flower, or raise if there is none."""
    try:
        return version("flwr")
    except PackageNotFoundError:
        raise missing_extra("A deployment", "flower", "flwr") from None


def flower_is_tested() -> bool:
    """Return whether `internals.py` may be used with the installed Flower."""
    return flower_version().startswith(_TESTED_FLOWER)


def free_port() -> int:
    """Return a port on the loopback address that nothing is using now."""
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


class Programs:
    """Each program's output goes to a log in `folder`. Leaving the block ends them all."""

    def __init__(
        self,
        folder: Path,
        settings: Mapping[str, str] | None = None,
        first_on_path: Path | None = None,
    ) -> None:
        """`settings` are environment variables, and `first_on_path` is a folder of modules."""
        flower_version()
        self._folder = folder.resolve()
        self.flower_home = self._folder / "flower"
        self.port = free_port()
        self.running: dict[str, subprocess.Popen[bytes]] = {}
        self._started: list[tuple[int, float]] = []
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
        # The working folder is where users' own parts are found.
        modules = [first_on_path, os.environ.get("PYTHONPATH"), Path.cwd()]
        unproxied = ",".join(filter(None, [HOST, os.environ.get("no_proxy")]))
        usual_settings = {
            "PATH": path,
            "PYTHONPATH": os.pathsep.join(str(folder) for folder in modules if folder),
            "FLWR_HOME": str(self.flower_home),
            # Flower would otherwise log each of the many requests a second.
            "FLWR_LOG_LEVEL": os.environ.get("FLWR_LOG_LEVEL", "WARNING"),
            "OMP_NUM_THREADS": "1",
            "NO_PROXY": unproxied,
            "no_proxy": unproxied,
        }
        self._environment = os.environ | QUIET | usual_settings | dict(settings or {})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(*self.running)

    def start(self, name: str, *command: str) -> subprocess.Popen[bytes]:
        """Start a program under this name, and return its process."""
        files.make_folder(self._folder)
        with files.appending(self.log(name)) as output:
            self.running[name] = subprocess.Popen(
                self._located(*command),
                env=self._environment,
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # So that Ctrl-C reaches only this process.
            )
        pid = self.running[name].pid
        self._started.append((pid, psutil.Process(pid).create_time()))
        files.write_json(self._folder / _STARTED, self._started)
        return self.running[name]

    def output_of(self, *command: str) -> str:
        """Run a short command to its end, and return what it printed."""
        return subprocess.run(
            self._located(*command),
            env=self._environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            check=False,
        ).stdout

    def end_leftovers(self) -> None:
        """End the programs that a killed process started here. The caller holds the folder."""
        path = self._folder / _STARTED
        for pid, began in json.loads(path.read_bytes()) if path.exists() else []:
            with suppress(psutil.Error):
                if psutil.Process(pid).create_time() == began:
                    _end_all(_family(pid), psutil.Process.kill)

    def _located(self, program: str, *arguments: str) -> list[str]:
        return [shutil.which(program, path=self._environment["PATH"]) or program, *arguments]

    def log(self, name: str) -> Path:
        return self._folder / f"{name}.log"

    def start_superlink(self, tls: Path | None = None) -> None:
        """Start the SuperLink, make it Flower's default connection, and wait until it listens.

        With a folder of certificates, it uses TLS and takes only registered nodes.
        """
        flags = [f"--host={HOST}", f"--port={self.port}", "--insecure"]
        connection: dict[str, object] = {"address": f"{HOST}:{self.port}", "insecure": True}
        if tls is not None:
            authority = (tls / AUTHORITY).resolve()
            flags[-1:] = [
                "--enable-supernode-auth",
                f"--ssl-ca-certfile={authority}",
                f"--ssl-certfile={authority.with_name(CERTIFICATE)}",
                f"--ssl-keyfile={authority.with_name(SERVER_KEY)}",
            ]
            connection |= {"insecure": False, "root-certificates": str(authority)}
        flags.append("--disable-runtime-dependency-installation")
        self.start("superlink", "flower-superlink", *flags)
        files.make_folder(self.flower_home)
        files.write(
            self.flower_home / "config.toml",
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

    def stop(self, *names: str, at_once: bool = False) -> None:
        """End these programs and whatever they have started."""
        family: list[psutil.Process] = []
        for name in names:
            started = self.running.pop(name)
            if started.poll() is None:
                with suppress(psutil.Error):
                    family += _family(started.pid)
        if not at_once:
            family = _end_all(family, psutil.Process.terminate)
        _end_all(family, psutil.Process.kill)


def _family(pid: int) -> list[psutil.Process]:
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def _end_all(
    processes: list[psutil.Process], end: Callable[[psutil.Process], None]
) -> list[psutil.Process]:
    """Signal each process, and return those that are still alive after a wait."""
    for process in processes:
        with suppress(psutil.Error):
            end(process)
    alive: list[psutil.Process] = psutil.wait_procs(processes, _STOP_SECONDS)[1]
    return alive
