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
from typing import IO, Any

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
    frame: bytes | None = None


class _CannotStartError(Exception):
    """A worker could not rebuild the service."""


class Pool:
    """Runs tasks here and in any workers that are ready, first come first served.

    The owner works too, so nothing waits for a worker to start. That is sound because a task's
    result does not depend on who does it.
    """

    def __init__(self, service: Service, scratch: Path, notice: Callable[[str], None]) -> None:
        self._service = service
        self._scratch = scratch
        self._notice = notice
        self._changed = threading.Condition()
        self._work: _Work | None = None
        self._threads: list[threading.Thread] = []
        self._processes: set[subprocess.Popen[bytes]] = set()
        #: How many workers are not ready yet.
        self._starting = 0
        self._closed = False
        self._started = False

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
        if wait:
            with self._changed:
                self._changed.wait_for(lambda: self._starting <= 0)

    def map(
        self, common: Any, tasks: Sequence[Any], emit: Callable[[Any], None] = lambda _: None
    ) -> Iterator[Any]:
        """Yield the tasks' results, in order. Tasks are started in that order too."""
        work = _Work(common, deque(enumerate(tasks)), emit)
        if self._threads and len(tasks) > 1:
            work.frame = transport.dumps(transport.Common(common))
            with self._changed:
                self._work = work
                self._changed.notify_all()
        try:
            for index in range(len(tasks)):
                while (claimed := self._next_for_owner(work, index)) is not None:
                    position, task = claimed
                    work.results[position] = self._service(common, task, emit)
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
        """Return a task to do while result `wanted` is outstanding, or None once it is there."""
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
        """Give a worker the service, then waiting tasks until the pool closes."""
        assert process.stdin is not None
        assert process.stdout is not None
        transport.send(process.stdin, shared)
        greeting = _next_reply(process.stdout)
        if isinstance(greeting, transport.Failed):
            raise _CannotStartError(greeting.error)
        with self._changed:
            self._starting -= 1
            self._changed.notify_all()
        current_work = None
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or (self._work and self._work.waiting))
                work = self._work
                if self._closed or work is None:
                    return
                index, task = work.waiting.popleft()
            try:
                if work is not current_work:
                    assert work.frame is not None
                    transport.send(process.stdin, work.frame)
                    current_work = work
                transport.send(process.stdin, transport.dumps(transport.Task(task)))
                outcome = _await_outcome(process.stdout, work.emit)
            except (EOFError, OSError):
                with self._changed:
                    work.waiting.appendleft((index, task))
                    self._changed.notify_all()
                raise
            except RunStoppedError as error:  # Whoever watches the events wants to stop.
                outcome = transport.Failed(error)
            except Exception as error:
                stopped = RunStoppedError(f"Could not exchange a task with a worker: {error}")
                outcome = transport.Failed(stopped)
            with self._changed:
                if isinstance(outcome, transport.Failed):
                    work.error = outcome.error
                else:
                    work.results[index] = outcome.result
                self._changed.notify_all()


def _next_reply(pipe: IO[bytes]) -> transport.Reply:
    reply: transport.Reply = pickle.loads(transport.receive(pipe))
    return reply


def _await_outcome(
    pipe: IO[bytes], emit: Callable[[Any], None]
) -> transport.Done | transport.Failed:
    """Return how a worker's task ended, and pass its events on until then."""
    while True:
        reply = _next_reply(pipe)
        if isinstance(reply, transport.Progress):
            emit(reply.event)
        elif isinstance(reply, transport.Done | transport.Failed):
            return reply


def _spawn() -> subprocess.Popen[bytes]:
    """Start a worker process that has this one's import path."""
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _START, json.dumps([str(entry) for entry in sys.path])],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | _ONE_THREAD,
        # Out of the terminal's process group, so that Ctrl-C reaches only the owner.
        start_new_session=True,
    )


def _end(process: subprocess.Popen[bytes]) -> None:
    """Kill a worker process and close its pipes."""
    process.kill()
    process.wait()
    for pipe in (process.stdin, process.stdout):
        with suppress(OSError):
            if pipe is not None:
                pipe.close()
