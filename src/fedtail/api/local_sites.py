"""A rehearsal's sites: a process each, as under `deploy site`, which ends when the rehearsal does.

One launcher imports fedtail while the rehearsal is still being prepared, and then starts the sites.
Its standard input closes however the rehearsal ends, even by SIGKILL, and that ends them all.
"""

import gc
import json
import multiprocessing
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path
from queue import SimpleQueue
from typing import NoReturn, Self

from fedtail import files
from fedtail.deployment.hosting.environment import HOST, QUIET

#: A forked site need not import anything again, but only Linux can fork safely.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_SITES_IMPORTS = ("fedtail.api.joining", "fedtail.deployment.hosting.node")


class LocalSites:
    """Entering the block starts the launcher, and leaving it ends the sites."""

    def __enter__(self) -> Self:
        unproxied = ",".join(filter(None, [HOST, os.environ.get("no_proxy")]))
        settings = {"OMP_NUM_THREADS": "1", "NO_PROXY": unproxied, "no_proxy": unproxied}
        self._launcher = subprocess.Popen(
            [sys.executable, "-m", __name__],
            env=os.environ | QUIET | settings,
            bufsize=0,
            stdin=subprocess.PIPE,
            start_new_session=True,  # So that Ctrl-C reaches only this process.
        )
        assert self._launcher.stdin is not None
        self._pipe = self._launcher.stdin
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """End the sites, and wait until they have gone."""
        self._pipe.close()
        self._launcher.wait()

    def start(self, site_files: Sequence[Path], when_ended: Callable[[], None]) -> None:
        """Start each file's site. If one ends, all do, and another thread calls `when_ended`."""

        def watch() -> None:
            self._launcher.wait()
            when_ended()

        with suppress(BrokenPipeError):
            self._pipe.write(json.dumps([str(path) for path in site_files]).encode() + b"\n")
        threading.Thread(target=watch, daemon=True).start()


def _launch() -> NoReturn:
    """Start the sites whose files come on standard input, and end with it or with any of them."""
    orders: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_listen, args=(orders,), daemon=True).start()
    for module in _SITES_IMPORTS:
        import_module(module)
    # The collector would otherwise touch, and so copy, all that the sites can share.
    gc.freeze()
    site_files = json.loads(orders.get())
    multiprocessing.set_start_method(_START_METHOD)
    sites = [multiprocessing.Process(target=_be_site, args=(Path(path),)) for path in site_files]
    for site in sites:
        site.start()
    wait([site.sentinel for site in sites])
    _end()


def _listen(orders: SimpleQueue[bytes]) -> None:
    """Queue the lines of standard input, and end everything when it closes."""
    # A buffer's lock would be held during a fork, and for ever in the site.
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as pipe:
        for line in pipe:
            orders.put(line)
    _end()


def _end() -> NoReturn:
    """End the sites and the launcher. What a site must keep is on its disk at every moment."""
    sites = multiprocessing.active_children()
    for site in sites:
        site.kill()
    for site in sites:
        site.join()
    os._exit(0)


def _be_site(path: Path) -> None:
    """Take part as the site in a file, with all output in a log beside it."""
    from fedtail.api.joining import take_part

    threading.Thread(target=_end_with_launcher, daemon=True).start()
    with files.appending(path.with_suffix(".log")) as output:
        os.dup2(output.fileno(), sys.stdout.fileno())
        os.dup2(output.fileno(), sys.stderr.fileno())
    take_part(path)


def _end_with_launcher() -> None:
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    os._exit(0)


if __name__ == "__main__":
    _launch()
