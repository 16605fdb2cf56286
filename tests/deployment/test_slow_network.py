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

import pytest
import torch
from real_sites import PATIENCE, Consortium, logged
from sites import NAMES, TABLE
from support import COMMAND, PATIENTS, run, wait_for, weights

pytest.importorskip("flwr")

SERVER = "10.78.0.1"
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
def test_delay_and_a_link_that_is_cut_for_a_minute_leave_the_model_the_same(network):
    commands, links = network
    with Consortium(NAMES, "--method", "fedgrab", "--rounds", "5", host=SERVER) as consortium:
        server = consortium.start_server(commands["server"])
        for name in NAMES:
            consortium.start_site(name, commands[name])
        wait_for(lambda: "Finished round 2." in logged("deployment/run"), PATIENCE)
        links["south"].is_cut = True
        time.sleep(60)
        assert "Finished round 4." not in logged("deployment/run")
        links["south"].is_cut = False
        assert server.wait(PATIENCE) == 0, consortium.programs.log("server").read_text()
    assert "left out" not in logged("deployment/run")
    expected = run(data=TABLE, method="fedgrab", rounds=5, runtime="general", **PATIENTS)
    torch.testing.assert_close(weights("deployment/run"), weights(expected.path), rtol=0, atol=0)
