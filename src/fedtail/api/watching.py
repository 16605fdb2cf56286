"""Passing each round's scores to the user's callback and to TensorBoard."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from fedtail.api.python_warnings import PythonWarnings
from fedtail.config.options import option_in
from fedtail.errors import FedtailError, RunStoppedError
from fedtail.events import Event, Monitor, Scored
from fedtail.report.formats.tensorboard import TensorBoard
from fedtail.report.formats.terminal import ProgressBar
from fedtail.store.summary import read_summary

Callback = Callable[[dict[str, Any]], object]


@contextmanager
def watching(
    callback: Callback | None, tensorboard: str | Path | None, in_python: bool
) -> Iterator[Monitor]:
    """Yield a monitor that shows progress, and calls the callbacks.

    For a caller `in_python`, notices that are not routine become Python warnings.
    """
    if callback is not None and not callable(callback):
        raise FedtailError(f"callback takes a function of one argument, and got {callback!r}.")
    with ExitStack() as stack:
        callbacks = [] if callback is None else [callback]
        if tensorboard is not None:
            callbacks.append(stack.enter_context(closing(TensorBoard(Path(tensorboard)))))
        bar = stack.enter_context(ProgressBar())
        yield _Watcher(PythonWarnings(bar) if in_python else bar, callbacks)


class _Watcher:
    """Runs that go side by side report from several threads, so calls take turns.

    The bar and the callbacks each have a lock, so that a slow callback never holds up a notice.
    """

    def __init__(self, bar: Monitor, callbacks: Sequence[Callback]) -> None:
        self._bar = bar
        self._bar_lock = threading.Lock()
        self._callbacks = callbacks
        self._callback_lock = threading.Lock()
        self._identities: dict[str, dict[str, Any]] = {}
        self._failure: Exception | None = None

    def __call__(self, event: Event) -> None:
        with self._bar_lock:
            self._bar(event)
        if isinstance(event, Scored):
            with self._callback_lock:
                self._call_back(event)
        # Every run stops at its next event, whichever one the callback failed in.
        failure = self._failure
        if failure is not None:
            raise RunStoppedError(
                f"A callback raised {type(failure).__name__}: {failure}. The same call resumes."
            ) from failure

    def _call_back(self, scored: Scored) -> None:
        """Pass the scores to each callback, unless one has failed before."""
        if self._failure is not None:
            return
        try:
            for callback in self._callbacks:
                callback(self._identity(scored.run) | scored.row)
        except Exception as error:
            self._failure = error

    def _identity(self, run: str) -> dict[str, Any]:
        """Return the fields that tell a callback which run the scores are from."""
        if run not in self._identities:
            summary = read_summary(Path(run))
            self._identities[run] = {
                "path": Path(run),
                "method": summary["method"],
                "seed": summary["seed"],
                "rounds": option_in(summary["config"], "training.rounds"),
            }
        return self._identities[run]
