"""Programs that a test starts on this machine, and stops as a group."""

import os
import shutil
import socket
import subprocess
import sysconfig
from contextlib import suppress
from pathlib import Path

import psutil
import tomli_w
from support import wait_for

from fedtail.deployment.hosting.environment import HOST, QUIET, free_port


class Programs:
    """They work in `folder`, where each has a log. Leaving the block ends them all."""

    def __init__(self, folder=".", **settings):
        """`settings` are environment variables."""
        self.folder = Path(folder).resolve()
        self.folder.mkdir(exist_ok=True)
        self.running = {}
        usual = {
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
            "FLWR_HOME": str(self.folder / "flower"),
            "NO_PROXY": "*",
            "no_proxy": "*",
        }
        self._environment = os.environ | QUIET | usual | settings

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill(*self.running)

    def start(self, name, program, *arguments):
        located = shutil.which(program, path=self._environment["PATH"])
        with self.log(name).open("ab") as output:
            self.running[name] = subprocess.Popen(
                [located, *map(str, arguments)],
                env=self._environment,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        return self.running[name]

    def log(self, name):
        return self.folder / f"{name}.log"

    def said(self, name):
        return self.log(name).read_text(encoding="utf-8")

    def kill(self, *names):
        """End these programs and whatever they have started."""
        for name in names:
            started = self.running.pop(name)
            if started.poll() is None:
                for process in family(started):
                    with suppress(psutil.Error):
                        process.kill()
                started.wait()

    def connect_flower(self, connection):
        """Give Flower's command a connection that is called `local`."""
        (self.folder / "flower").mkdir(exist_ok=True)
        settings = tomli_w.dumps({"superlink": {"default": "local", "local": connection}})
        (self.folder / "flower/config.toml").write_text(settings)

    def start_superlink(self):
        """Start Flower's own SuperLink without TLS, and return its address once it listens."""
        port = free_port()
        flags = ["--insecure", f"--host={HOST}", f"--port={port}"]
        flags.append("--disable-runtime-dependency-installation")
        superlink = self.start("superlink", "flower-superlink", *flags)
        self.connect_flower({"address": f"{HOST}:{port}", "insecure": True})

        def listens():
            assert superlink.poll() is None, self.said("superlink")
            with socket.socket() as probe:
                return probe.connect_ex((HOST, port)) == 0

        wait_for(listens)
        return f"{HOST}:{port}"

    def start_supernode(self, name, server, node_config, *flags):
        places = [f"--superlink={server}", f"--host={HOST}", f"--port={free_port()}"]
        return self.start(name, "flower-supernode", *places, "--node-config", node_config, *flags)


def family(started):
    """A started process and all its descendants."""
    parent = psutil.Process(started.pid)
    return [parent, *parent.children(recursive=True)]


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
