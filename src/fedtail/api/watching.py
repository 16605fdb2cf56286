"""Passing each round's scores to the user's callback and to TensorBoard."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from fedtail.errors import FedtailError, RunStoppedError
from fedtail.events import Event, Monitor, Scored
from fedtail.report.formats.tensorboard import TensorBoard
from fedtail.report.formats.terminal import ProgressBar
from fedtail.store.summary import read_summary

Callback = Callable[[dict[str, Any]], object]


@contextmanager
def watching(callback: Callback | None, tensorboard: str | Path | None) -> Iterator[Monitor]:
    """A monitor that shows progress, and calls the callbacks."""
    if callback is not None and not callable(callback):
        raise FedtailError(f"callback takes a function of one argument, and got {callback!r}.")
    with ExitStack() as stack:
        callbacks = [] if callback is None else [callback]
        if tensorboard is not None:
            callbacks.append(stack.enter_context(closing(TensorBoard(Path(tensorboard)))))
        yield _Watcher(stack.enter_context(ProgressBar()), callbacks)


class _Watcher:
    """Runs that go side by side report from several threads, so calls take turns."""

    def __init__(self, bar: Monitor, callbacks: Sequence[Callback]) -> None:
        self._bar, self._callbacks, self._turn = bar, callbacks, threading.Lock()
        self._runs: dict[str, dict[str, Any]] = {}
        self._failure: Exception | None = None

    def __call__(self, event: Event) -> None:
        with self._turn:
            self._bar(event)
            if isinstance(event, Scored) and self._failure is None:
                try:
                    for callback in self._callbacks:
                        callback(self._about(event.run) | event.row)
                except Exception as error:
                    self._failure = error
        # Every run stops at its next event, whichever one the callback failed in.
        if (failure := self._failure) is not None:
            raise RunStoppedError(
                f"A callback raised {type(failure).__name__}: {failure}. The same call resumes."
            ) from failure

    def _about(self, run: str) -> dict[str, Any]:
        if run not in self._runs:
            summary = read_summary(Path(run))
            named = {name: summary[name] for name in ("method", "seed")}
            self._runs[run] = {
                "path": Path(run),
                **named,
                "rounds": summary["config"]["training.rounds"],
            }
        return self._runs[run]
