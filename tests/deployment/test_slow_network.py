"""Sites in network namespaces of their own, behind links that are slow and can be cut."""

import fcntl
import os
import queue
import select
import shutil
import struct
import subprocess
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from signal import SIGKILL

import psutil
import pytest
from programs import Programs
from real_sites import PATIENCE, Watch, assert_same_weights, logged, signal_and_wait, write_rows
from sites import NAMES, TABLE, deploy
from support import COMMAND, PATIENTS, flags, run, summary, wait_for

pytest.importorskip("flwr")

SERVER, RUN = "10.78.0.1", "deployment/run"
#: The server gives a silent site up after twice this, which is otherwise a minute.
HEARTBEAT_SECONDS = 4
#: Each way, so a round trip takes twice this.
DELAY_SECONDS = 0.1
#: Linux's request for a device that hands its IP packets to this process.
TUNSETIFF, BARE_TUN = 0x400454CA, 0x1001


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


class SlowLink:
    """Joins two namespaces, and carries their packets late. Many kernels lack netem."""

    def __init__(self, *ends):
        """Each end is a namespace, a device's name, its address and the other end's."""
        self.is_cut = False
        self._is_open = True
        self._devices = [self._device(*end) for end in ends]
        self._on_the_way = queue.Queue()
        self._threads = [threading.Thread(target=job) for job in (self._collect, self._deliver)]
        for thread in self._threads:
            thread.start()

    def _device(self, namespace, name, address, peer):
        device = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH", name.encode(), BARE_TUN))
        ip(f"link set dev {name} netns {namespace}")
        ip(f"-n {namespace} address add {address} peer {peer} dev {name}")
        ip(f"-n {namespace} link set dev {name} up")
        return device

    def _collect(self):
        while self._is_open:
            for device in select.select(self._devices, [], [], 0.2)[0]:
                packet = os.read(device, 65536)
                (other,) = set(self._devices) - {device}
                if not self.is_cut:
                    self._on_the_way.put((time.monotonic() + DELAY_SECONDS, other, packet))
        self._on_the_way.put(None)

    def _deliver(self):
        for due, device, packet in iter(self._on_the_way.get, None):
            time.sleep(max(0, due - time.monotonic()))
            os.write(device, packet)

    def close(self):
        self._is_open = False
        for thread in self._threads:
            thread.join()
        for device in self._devices:
            os.close(device)


@pytest.fixture
def network():
    """The command in each machine's namespace, and each site's link. Nothing else is reachable."""
    if not (shutil.which("ip") and os.geteuid() == 0 and Path("/dev/net/tun").exists()):
        pytest.skip("network namespaces need root, iproute2 and TUN devices")
    pid = os.getpid()
    spaces = {name: f"fedtail-{pid}-{at}" for at, name in enumerate(["server", *NAMES])}
    links = {}
    with ExitStack() as tidy:
        for space in spaces.values():
            ip(f"netns add {space}")
            tidy.callback(ip, f"netns delete {space}")
            ip(f"-n {space} link set lo up")
        for at, name in enumerate(NAMES, start=2):
            own = f"10.78.0.{at}"
            links[name] = SlowLink(
                (spaces["server"], f"to{at}-{pid}", SERVER, own),
                (spaces[name], f"at{at}-{pid}", own, SERVER),
            )
            tidy.callback(links[name].close)
        commands = {
            name: ["ip", "netns", "exec", space, *COMMAND] for name, space in spaces.items()
        }
        yield commands, links


@pytest.mark.slow
def test_delay_a_cut_link_and_kills_between_rounds_leave_the_model_the_same(network):
    """Two sites of three would be enough, so the model shows whether the third was waited for."""
    commands, links = network
    sites = [word for name in NAMES for word in ("--site", name)]
    options = flags(address=f"{SERVER}:8443", label="diagnosis", method="fedgrab", rounds=6)
    deploy("init", *sites, *options, "--no-secure")
    files = {name: f"deployment/sites/{name}.toml" for name in NAMES}
    for name, file in files.items():
        write_rows(name, f"deployment/sites/{name}.csv")
        deploy("key", file)
        deploy("admit", f"deployment/sites/{name}.pub")
        deploy("pin", file, "deployment/roster.json", "--no-secure")

    watch = Watch(HEARTBEAT_SECONDS)
    with Programs(**watch.settings) as programs:

        def start(name):
            step = ["site", files[name]] if name in files else ["server"]
            return programs.start(name, *commands[name], "deploy", *step)

        for number in (2, 3, 5):
            watch.stop_at(f"round {number}")
        server = start("server")
        names = {start(name).pid: name for name in NAMES}
        with watch.stopped_site(server) as site:
            cut_off = names[site.pid]
            links[cut_off].is_cut = True
        # The link stays cut until the server has given the site up.
        before = len(logged(RUN))
        wait_for(lambda: f"Not connected: {cut_off}." in logged(RUN)[before:], PATIENCE)
        assert "Finished round 3." not in logged(RUN)
        links[cut_off].is_cut = False

        with watch.stopped_site(server) as site:
            signal_and_wait(site, SIGKILL)
        start(names[site.pid])
        with watch.stopped_site(server):
            signal_and_wait(psutil.Process(server.pid), SIGKILL)
        assert start("server").wait(PATIENCE) == 0, programs.said("server")

    assert "left out" not in logged(RUN)
    assert summary(RUN)["resumed_from"] >= 3
    expected = run(data=TABLE, method="fedgrab", rounds=6, runtime="general", **PATIENTS)
    assert_same_weights(RUN, expected)
    # The other scores go by class counts, which this method does not disclose.
    for score in ("balanced", "accuracy"):
        assert summary(RUN)["settled"][score] == expected.summary["settled"][score]
