"""Doing one run of a comparison, so that its failure does not stop the others."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fedtail.errors import FedtailError, RunStoppedError
from fedtail.events import Monitor, Notice
from fedtail.runs.execute import execute
from fedtail.runs.spec import RunSpec
from fedtail.store import run_folder


@dataclass(frozen=True)
class RunTask:
    """Which of a runner's runs to do."""

    index: int
    #: The processes that the run may spread its clients over. None lets it choose.
    workers: int | None


@dataclass(frozen=True)
class Runner:
    """A pool's service. Workers get it, and with it the data, only once."""

    specs: list[RunSpec]
    folders: list[Path]
    reports: list[Callable[[Path], None]]

    def __call__(self, _: None, task: RunTask, monitor: Monitor) -> str | None:
        """Do one run, and return the reason if it failed. A full disk stops the comparison."""
        spec = self.specs[task.index]
        folder = self.folders[task.index]
        try:
            error = execute(spec, folder, monitor, task.workers)["error"]
        except RunStoppedError:
            raise
        except FedtailError as failure:
            error = str(failure)
        except Exception as failure:
            error = f"{type(failure).__name__}: {failure}"
        if error:
            monitor(failed(spec, error))
        if (folder / run_folder.SUMMARY).exists():
            self.reports[task.index](folder)
        return error or None


def failed(spec: RunSpec, error: str) -> Notice:
    """Return the notice that a run has failed."""
    return Notice(f"{spec.label}, seed {spec.config.seed}: {error}")
