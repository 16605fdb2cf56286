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
class Runner:
    """A pool's service. Workers get it, and with it the data, only once."""

    specs: list[RunSpec]
    folders: list[Path]
    reports: list[Callable[[Path], None]]

    def __call__(self, _: None, task: tuple[int, int | None], monitor: Monitor) -> str | None:
        """Do one run, and give the reason if it failed. A full disk stops the comparison."""
        index, workers = task
        spec, folder = self.specs[index], self.folders[index]
        try:
            error = execute(spec, folder, monitor, workers)["error"]
        except RunStoppedError:
            raise
        except Exception as failure:
            known = isinstance(failure, FedtailError)
            error = str(failure) if known else f"{type(failure).__name__}: {failure}"
        if error:
            monitor(failed(spec, error))
        if (folder / run_folder.SUMMARY).exists():
            self.reports[index](folder)
        return error or None


def failed(spec: RunSpec, error: str) -> Notice:
    return Notice(f"{spec.label}, seed {spec.config.seed}: {error}")
