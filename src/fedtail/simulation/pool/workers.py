"""Persistent worker processes that share a list of tasks with the process that owns them."""

import json
import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedtail.errors import RunStoppedError
from fedtail.simulation.pool import transport

#: `service(common, task, emit)` does one task. `emit` passes progress back while it runs.
Service = Callable[[Any, Any, Callable[[Any], None]], Any]

_MAX_REPLACEMENTS = 3
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")

# Workers start from this line and never import the user's script, so it needs no main guard.
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from fedtail.simulation.pool.worker_process import main; main()"
)


@dataclass
class _Work:
    """One call of `Pool.map`."""

    common: Any
    waiting: deque[tuple[int, Any]]
    emit: Callable[[Any], None]
    results: dict[int, Any] = field(default_factory=dict)
    error: BaseException | None = None
    #: `common`, serialised once for all workers.
    frame: bytes = b""


class _CannotStartError(Exception):
    """A worker could not rebuild the service."""


class Pool:
    """Runs tasks here and in any workers that are ready, first come first served.

    The owner works too, so nothing waits for a worker to start. That is sound because a task's
    result does not depend on who does it.
    """

    def __init__(self, service: Service, scratch: Path, notice: Callable[[str], None]) -> None:
        self._service, self._scratch, self._notice = service, scratch, notice
        self._changed = threading.Condition()
        self._work: _Work | None = None
        self._threads: list[threading.Thread] = []
        self._processes: set[subprocess.Popen[bytes]] = set()
        self._starting, self._closed, self._started = 0, False, False

    def start(self, workers: int, wait: bool = False) -> None:
        """Add worker processes. Only the first call does anything."""
        if self._started or workers < 1:
            return
        self._started = True
        try:
            shared = transport.share(self._service, self._scratch / "shared")
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            self._notice(f"Using one process, since the job cannot be sent to workers: {error}")
            return
        self._starting = workers
        for _ in range(workers):
            thread = threading.Thread(target=self._keep, args=(pickle.dumps(shared),), daemon=True)
            self._threads.append(thread)
            thread.start()
        with self._changed:
            self._changed.wait_for(lambda: not wait or self._starting <= 0)

    def map(
        self, common: Any, tasks: Sequence[Any], emit: Callable[[Any], None] = lambda _: None
    ) -> Iterator[Any]:
        """The tasks' results, in order. Tasks are started in that order too."""
        work = _Work(common, deque(enumerate(tasks)), emit)
        if self._threads and len(tasks) > 1:
            work.frame = transport.dumps(("common", common))
            with self._changed:
                self._work = work
                self._changed.notify_all()
        try:
            for index in range(len(tasks)):
                while (claimed := self._next_for_owner(work, index)) is not None:
                    work.results[claimed[0]] = self._service(common, claimed[1], emit)
                yield work.results.pop(index)
        finally:
            with self._changed:
                work.waiting.clear()

    def close(self) -> None:
        """End the workers, whatever they are doing."""
        with self._changed:
            self._closed = True
            for process in self._processes:
                process.kill()
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _next_for_owner(self, work: _Work, wanted: int) -> tuple[int, Any] | None:
        """A task to do while result `wanted` is outstanding, or None once it is there."""
        with self._changed:
            self._changed.wait_for(lambda: work.error or wanted in work.results or work.waiting)
            if work.error:
                raise work.error
            return None if wanted in work.results else work.waiting.popleft()

    def _keep(self, shared: bytes) -> None:
        """Keep one worker alive and busy, replacing it if it is killed."""
        for _ in range(_MAX_REPLACEMENTS + 1):
            with self._changed:
                if self._closed:
                    return
                process = _spawn()
                self._processes.add(process)
            try:
                self._feed(process, shared)
            except _CannotStartError as error:
                self._notice(f"A worker could not start, so the others do its share: {error}")
                return
            except (EOFError, OSError):
                if not self._closed:
                    self._notice(f"Worker process {process.pid} died. Its work is done again.")
            finally:
                _end(process)
                with self._changed:
                    self._processes.discard(process)
                    self._starting -= 1
                    self._changed.notify_all()
        self._notice("A worker keeps dying, perhaps for lack of memory. Going on without it.")

    def _feed(self, process: subprocess.Popen[bytes], shared: bytes) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        transport.send(process.stdin, shared)
        kind, value = pickle.loads(transport.receive(process.stdout))
        if kind == "error":
            raise _CannotStartError(value)
        with self._changed:
            self._starting -= 1
            self._changed.notify_all()
        known = None
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or (self._work and self._work.waiting))
                if self._closed or (work := self._work) is None:
                    return
                index, task = work.waiting.popleft()
            try:
                if work is not known:
                    transport.send(process.stdin, work.frame)
                    known = work
                transport.send(process.stdin, transport.dumps(("task", task)))
                while (reply := pickle.loads(transport.receive(process.stdout)))[0] == "event":
                    work.emit(reply[1])
            except (EOFError, OSError):
                with self._changed:
                    work.waiting.appendleft((index, task))
                    self._changed.notify_all()
                raise
            except RunStoppedError as error:  # Whoever watches the events wants to stop.
                reply = ("error", error)
            except Exception as error:
                reply = (
                    "error",
                    RunStoppedError(f"Could not exchange a task with a worker: {error}"),
                )
            with self._changed:
                if reply[0] == "error":
                    work.error = reply[1]
                else:
                    work.results[index] = reply[1]
                self._changed.notify_all()


def _spawn() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _START, json.dumps([str(entry) for entry in sys.path])],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | _ONE_THREAD,
        # Out of the terminal's process group, so that Ctrl-C reaches only the owner.
        start_new_session=True,
    )


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()
    for pipe in (process.stdin, process.stdout):
        with suppress(OSError):
            if pipe is not None:
                pipe.close()
