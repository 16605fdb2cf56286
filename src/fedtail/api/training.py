"""`fedtail.run` and `fedtail.compare`."""

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedtail.analysis.stored_runs import read_comparison
from fedtail.api import planning
from fedtail.api.given_options import read_options
from fedtail.api.results import ComparisonResult, RunResult
from fedtail.api.watching import Callback, watching
from fedtail.config.layers import GivenOptions
from fedtail.errors import DivergedError, FedtailError
from fedtail.events import Notice, NoticeKind, Planned
from fedtail.hardware import one_run_at_a_time
from fedtail.runs.compare import carry_out
from fedtail.runs.execute import execute
from fedtail.store import run_folder
from fedtail.store.summary import read_summary, stored_summary


def run(
    config: str | Path | None = None,
    *,
    callback: Callback | None = None,
    tensorboard: str | Path | None = None,
    **options: Any,
) -> RunResult:
    """Train one method with one seed. The same call resumes an interrupted run.

    With no `method`, it fits `direct`, unless a preset, a model to train or an option about
    training is given. Then it trains `fedtail`, and says so.

    `config` is a TOML file. Keywords are the command's flags with underscores, such as
    `batch_size=16`, and they override the file. Other options go in `set`, such as
    `set={"crepa.beta": 0.5}`. Raises `FedtailError` for bad input, or if training diverges.

    `data` and `test_data` may also be a DataFrame, `(samples, labels)`, `(samples, labels,
    clients)`, a torch data set, or a dict with one of those for each client. `model` may be an
    `nn.Module`, or a function that makes one.

    `callback` is called with a dict for each scored round and split: that row of `metrics.csv`,
    with the run's `path`, `method`, `seed` and `rounds`. `direct` has one round. `tensorboard` is a
    folder to log them to, which needs the extra of that name. `eval_every=1` scores every round.
    Calls come one at a time, but not always on the main thread. A resumed run repeats the rounds
    since its checkpoint. If the callback raises, the work stops and can resume.

    Whatever was left out or assumed, or makes the result doubtful, is raised as a `FedtailWarning`.
    Calls from several threads take turns, since they share torch's generator.
    """
    return do_run(config, options, tensorboard, callback, in_python=True)


def do_run(
    config: str | Path | None,
    options: dict[str, Any],
    tensorboard: str | Path | None,
    callback: Callback | None = None,
    in_python: bool = False,
) -> RunResult:
    """Do what `run` describes, for the command or for a caller `in_python`."""
    given = _given(config, options)
    extra = given.explicit & {"seeds", "select", "ray"}
    if extra:
        raise FedtailError(f"{min(extra)} is an option of compare. run does one seed and setting.")
    with one_run_at_a_time():
        with watching(callback, tensorboard, in_python) as monitor:
            spec, folder = planning.one_run(given, "run", monitor)
            before = stored_summary(folder)
            monitor(Planned(1, spec.rounds_in_all))
            summary = execute(spec, folder, monitor, spec.config.running.workers)
            if summary == before and summary["status"] == run_folder.FINISHED:
                monitor(Notice(f"The run in {folder} had already finished.", NoticeKind.ROUTINE))
        run_folder.tidy(folder)
        if run_folder.lacks_report(folder, summary["status"] == run_folder.FINISHED):
            with _without_garbage_collection():
                write_report(folder)
    if summary["status"] == run_folder.DIVERGED:
        raise DivergedError(summary["error"])
    return RunResult(folder, summary)


def compare(
    config: str | Path | None = None,
    *,
    callback: Callback | None = None,
    tensorboard: str | Path | None = None,
    **options: Any,
) -> ComparisonResult:
    """Run methods × settings × seeds on paired partitions. The first method is the baseline.

    It takes the keywords of `run`, plus `seeds`, `select`, `ray`, `ray_cpus` and `ray_gpus`.
    A list of values makes a grid.
    `config` may also name a shipped experiment. The same call resumes, and skips finished runs. A
    run that fails or diverges is shown as such, and does not stop the others.
    """
    return do_comparison(config, options, tensorboard, callback, in_python=True)


def do_comparison(
    config: str | Path | None,
    options: dict[str, Any],
    tensorboard: str | Path | None,
    callback: Callback | None = None,
    in_python: bool = False,
) -> ComparisonResult:
    """Do what `compare` describes, for the command or for a caller `in_python`."""
    given = _given(config, options)
    with one_run_at_a_time(), watching(callback, tensorboard, in_python) as monitor:
        specs, folder, select = planning.comparison(given, monitor)
        return ComparisonResult(
            carry_out(specs, folder, select, monitor, write_report, given.cluster)
        )


def _given(config: object, options: dict[str, Any]) -> GivenOptions:
    """Return a call's options. Data may stand first, where scikit-learn has it."""
    if config is None or isinstance(config, str | os.PathLike):
        return read_options(None if config is None else Path(config), options)
    if "data" in options or (isinstance(config, Mapping) and "data" in config):
        raise FedtailError(
            f"The first argument is a config file or the data, and got a {type(config).__name__}. "
            "Give options as keywords."
        )
    return read_options(None, {"data": config, **options})


def rebuild(folder: Path) -> tuple[RunResult | ComparisonResult, list[str]]:
    """Write a folder's report again, with its exports, and return its result and any notices."""
    from fedtail.report.formats import page

    result: RunResult | ComparisonResult
    if (folder / run_folder.MANIFEST).is_file():
        result = ComparisonResult(read_comparison(folder))
    else:
        result = RunResult(folder, read_summary(folder))
    run_folder.tidy(folder)
    notices = page.write_report(folder, exports=True)
    return result, notices


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause the collector. Each full pass over torch's objects takes as long as a figure does."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def write_report(folder: Path, figures: bool = True) -> None:
    # matplotlib is slow to import, and a mistake in the options should not have to wait for it.
    from fedtail.report.formats import page

    page.write_report(folder, figures)
