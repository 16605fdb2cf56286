"""The guide's commands as written, on one real deployment that is disturbed in every way."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from signal import SIGKILL, SIGTERM

import psutil
import pytest
from programs import Programs
from real_sites import (
    PATIENCE,
    Watch,
    assert_same_weights,
    guide,
    logged,
    signal_and_wait,
    write_rows,
)
from sites import NAMES, TABLE
from support import PATIENTS, command, summary, wait_for

import fedtail
from fedtail.deployment.hosting.environment import HOST, free_port

pytest.importorskip("flwr")
pytestmark = pytest.mark.slow

FOLDER, RUN = Path("server/deployment"), Path("server/deployment/run")
#: While a site holds its reply to this request, who gets which signal.
KILLS = [
    ("outline", "server", SIGKILL),
    ("scatter", "site", SIGTERM),
    ("moments", "site", SIGKILL),
    ("gradients", "server", SIGTERM),
    ("score", "site", SIGKILL),
    ("shuffle", "server", SIGKILL),
]
#: Prints the status that a server at a port gives to calls for each of Flower's APIs.
CALLER = """
import http.client, ssl, sys
trusting = ssl.create_default_context(cadata=sys.argv[2])
for path in ("control/start-run", "runtime/acquire-task", "fleet/pull-messages"):
    connection = http.client.HTTPSConnection("127.0.0.1", int(sys.argv[1]), context=trusting)
    connection.request("POST", "/v1/" + path, b"")
    print(connection.getresponse().status)
"""


class Study:
    """A server and three sites, each in a folder of its own, as if on a machine of its own."""

    def __init__(self, stack):
        self.port = free_port()
        self.watch = Watch()
        self.machines = {"server": Programs("server", ADDRESS=f"{HOST}:{self.port}")}
        for name in NAMES:
            self.machines[name] = Programs(name, SITE=name, **self.watch.settings)
        for machine in self.machines.values():
            stack.enter_context(machine)

    def start(self, name, step):
        block = guide("sites.md", step)
        return self.machines[name].start(step, "bash", "-ec", f"exec {block}")

    def do(self, step, *names):
        """Run a step to its end on these machines."""
        for name, process in {name: self.start(name, step) for name in names}.items():
            assert process.wait(PATIENCE) == 0, self.machines[name].said(step)

    def running(self, name):
        return self.machines[name].running["server" if name == "server" else "site"]

    def restart(self, name, signal):
        signal_and_wait(psutil.Process(self.running(name).pid), signal)
        self.start(name, "server" if name == "server" else "site")


@pytest.fixture
def in_an_open_folder(monkeypatch):
    """Work in a folder that every account can enter, which pytest's own is not."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        monkeypatch.chdir(folder)
        usual = os.umask(0o022)
        yield
        os.umask(usual)


def as_another_account(*words):
    """What a command prints. Only root can run one as somebody else."""
    account = {"user": "nobody", "group": 65534, "extra_groups": []}
    return subprocess.run(words, capture_output=True, text=True, check=False, **account).stdout


def assert_closed_to_other_accounts(study):
    server = psutil.Process(study.running("server").pid)
    listening = [found.laddr for found in server.net_connections("all") if found.laddr]
    assert set(listening) == {(HOST, study.port)}
    assert server.children() == []

    with Programs("outsider") as outsider:
        authority = (FOLDER / "tls/authority.crt").resolve()
        outsider.connect_flower(
            {"address": f"{HOST}:{study.port}", "root-certificates": str(authority)}
        )
        assert outsider.start("run", "flwr", "run", (FOLDER / "app").resolve()).wait() != 0
        assert "Successfully started" not in outsider.said("run")

    if os.geteuid() == 0:
        python = shutil.which("python3", path=os.defpath) or sys.executable
        statuses = as_another_account(python, "-c", CALLER, str(study.port), authority.read_text())
        assert statuses.split() == ["403", "403", "401"]
        readable = as_another_account("find", FOLDER, "-readable").splitlines()
        assert str(FOLDER / "server.toml") in readable
        assert (RUN / "exchanges.csv").exists()
        private = (str(RUN), str(FOLDER / "tls/server.key"), f"{FOLDER}/server/")
        assert [path for path in readable if f"{path}/".startswith(private)] == []
        assert as_another_account("find", FOLDER, "-writable") == ""


@pytest.mark.usefixtures("in_an_open_folder")
def test_the_guide_gives_the_simulation_s_model_whatever_is_killed_and_whoever_else_calls():
    with ExitStack() as stack:
        study = Study(stack)
        study.do("init", "server")
        for name in NAMES:
            shutil.copy(FOLDER / f"sites/{name}.toml", name)
            write_rows(name, f"{name}/{name}.csv")
        study.do("key", *NAMES)
        for name in NAMES:
            shutil.copy(f"{name}/{name}.pub", "server")
        study.do("admit", "server")
        for name in NAMES:
            shutil.copy(FOLDER / "roster.json", name)
        study.do("pin", *NAMES)
        study.start("server", "server")
        wait_for(lambda: "Listening" in study.machines["server"].said("server"), PATIENCE)
        assert study.machines["server"].said("server").count("Admitted") == 3

        assert "admits this key" in command("deploy", "check", "north/north.toml")[1]
        assert not Path("north/north/sent.csv").exists()
        shutil.copytree("north", "stranger", ignore=shutil.ignore_patterns("*.key"))
        command("deploy", "key", "stranger/north.toml")
        code, _, errors = command("deploy", "check", "stranger/north.toml")
        assert (code, "has not admitted this site's key" in errors) == (2, True)

        study.start("north", "site")
        wait_for(lambda: "Connected: north." in logged(RUN), PATIENCE)
        study.restart("north", SIGKILL)
        study.restart("server", SIGKILL)
        study.watch.stop_at(KILLS[0][0])
        for name in NAMES[1:]:
            study.start(name, "site")
        for (place, victim, signal), following in zip(KILLS, [*KILLS[1:], None], strict=True):
            with study.watch.stopped_site(study.running("server")) as site:
                if place == "moments":
                    assert_closed_to_other_accounts(study)
                if following is not None:
                    study.watch.stop_at(following[0])
                (holder,) = (name for name in NAMES if study.running(name).pid == site.pid)
                study.restart(holder if victim == "site" else "server", signal)
        assert study.running("server").wait(PATIENCE) == 0, study.machines["server"].said("server")

        study.watch.assert_no_mask_was_reused()
        expected = fedtail.run(data=TABLE, secure=True, device="cpu", workers=1, **PATIENTS)
        assert expected.summary["method"] == summary(RUN)["method"]
        assert_same_weights(RUN, expected)
        assert_a_revoked_site_is_shut_out(study)


def assert_a_revoked_site_is_shut_out(study):
    """The sites are still there for a second run, in which one of them loses its key."""
    study.watch.stop_at("outline")
    machine = study.machines["server"]
    server = machine.start("again", "fedtail", "deploy", "server", "--out", "again")
    with study.watch.stopped_site(server):
        assert command("deploy", "revoke", "south", "--folder", FOLDER)[0] == 0
        wait_for(lambda: "Revoked south's key" in machine.said("again"))
    wait_for(lambda: "not admitted this site's key, or has revoked it" in logged("south/south"))
    wait_for(
        lambda: logged("server/again").count("Connected: north, zürich. Not connected: south.")
    )
    assert server.poll() is None
