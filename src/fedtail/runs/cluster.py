"""A comparison's runs on a Ray cluster. Data goes out and run folders come back through Ray.

`--ray` takes Ray's address, `auto`, or `local` for a private cluster on this machine. `--ray-cpus`
and `--ray-gpus` are for each run. Your own modules travel with the data, and each run's folder
comes back when it ends. A run whose node is lost starts again, up to three times, and finished runs
are kept. The data must fit in memory, and each node must be able to load a backbone that is
fine-tuned. A run's `callback` is called when it ends.
"""

import inspect
import json
import logging
import os
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from fedtail import files
from fedtail.config.schema import Cluster
from fedtail.data.dataset import Dataset
from fedtail.data.split.split_file import read_split
from fedtail.errors import FedtailError, missing_extra
from fedtail.events import Event, Monitor, Notice, Reached, Scored
from fedtail.runs.exclusion import with_exclusions
from fedtail.runs.prepare import split_for
from fedtail.runs.runner import Runner, RunTask, failed
from fedtail.runs.spec import RunSpec
from fedtail.store import model_file, run_folder, trust
from fedtail.store.sample_hashes import keyed_hashes

#: How often Ray starts a run again after its worker or node is lost.
_RETRIES = 3
_LOOK_SECONDS = 10

#: A folder's files, by their relative paths.
Files = dict[str, bytes]


@dataclass(frozen=True)
class _NodeTask:
    """What a node is told. The data set goes separately, so that runs share one copy of it."""

    spec: RunSpec
    #: The run's folder so far, from which it resumes.
    earlier: Files
    report: Callable[[Path], None]
    #: The version of fedtail that the node must have.
    version: str
    workers: int
    #: The user's home folder, which a private cluster was started without.
    home: str | None


@dataclass(frozen=True)
class _NodeResult:
    """What a node returns."""

    error: str | None
    contents: Files = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)


@contextmanager
def connected(cluster: Cluster) -> Iterator[None]:
    """Join the cluster, or start a private one. A connection that the caller has made is used."""
    settings = {"RAY_USAGE_STATS_ENABLED": "0"}
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    with ExitStack() as stack:
        if cluster.address == "local":
            # Ray asks cloud metadata services where it is, unless its home has this file.
            home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (home / "ray_bootstrap_config.yaml").write_text("{}")
            settings |= {"HOME": str(home), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
            options |= {"include_dashboard": False}
        with _environment(settings):  # Ray reads some of these when it is imported.
            try:
                import ray
            except ImportError:
                raise missing_extra("--ray", "ray", "ray") from None
            if not ray.is_initialized():
                try:
                    ray.init(cluster.address, **options)
                except Exception as error:  # Ray raises its own kinds, and plain ones.
                    raise FedtailError(f"Cannot join Ray at {cluster.address}: {error}") from None
                stack.callback(ray.shutdown)
        yield


def on_cluster(runner: Runner, cluster: Cluster, monitor: Monitor) -> list[str | None]:
    """Do the runs, and return each one's error or None. A folder is written when its run ends."""
    import ray

    as_remote = ray.remote(num_cpus=cluster.cpus, num_gpus=cluster.gpus, max_retries=_RETRIES)
    on_node = as_remote(_on_node)
    home = os.environ.get("HOME") if cluster.address == "local" else None
    stored: dict[int, Any] = {}
    errors: list[str | None] = [None] * len(runner.specs)
    waiting = {}
    for index, (spec, folder) in enumerate(zip(runner.specs, runner.folders, strict=True)):
        dataset = spec.dataset
        if id(dataset) not in stored:
            stored[id(dataset)] = ray.put(
                replace(dataset, inputs=np.asarray(dataset.inputs), identity=dataset.fingerprint)
            )
        try:
            portable = _portable(spec, monitor)
        except FedtailError as error:
            monitor(failed(spec, str(error)))
            errors[index] = str(error)
            continue
        task = _NodeTask(
            spec=portable,
            earlier=_read(folder),
            report=runner.reports[index],
            version=version("fedtail"),
            workers=cluster.cpus,
            home=home,
        )
        reference = on_node.remote(task, stored[id(dataset)])
        waiting[reference] = index
    while waiting:
        if not _some_node_fits(cluster):
            text = f"Waiting: no node has {cluster.cpus} CPUs and {cluster.gpus:g} GPUs for a run."
            monitor(Notice(text))
        ended, _ = ray.wait(list(waiting), timeout=_LOOK_SECONDS)
        for reference in ended:
            index = waiting.pop(reference)
            result = _result_of(reference, runner.specs[index])
            errors[index] = result.error
            _bring_home(result, runner.specs[index], runner.folders[index], monitor)
    return errors


def _some_node_fits(cluster: Cluster) -> bool:
    """Return whether a living node has the CPUs and GPUs for one run."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return any(
        resources.get("CPU", 0) >= cluster.cpus and resources.get("GPU", 0) >= cluster.gpus
        for resources in nodes
    )


def _result_of(reference: Any, spec: RunSpec) -> _NodeResult:
    """Return what an ended task gave, or a failure if Ray could not finish it."""
    import ray

    try:
        result: _NodeResult = ray.get(reference)
    except ray.exceptions.RayError as error:
        last_line = str(error).strip().splitlines()[-1]
        reason = f"Ray could not finish it: {last_line}"
        return _NodeResult(reason, events=[failed(spec, reason)])
    return result


def _bring_home(result: _NodeResult, spec: RunSpec, folder: Path, monitor: Monitor) -> None:
    """Write a run's folder on this machine, and pass its events on."""
    if result.contents:
        with run_folder.locked(folder):
            _write(folder, result.contents)
    if run_folder.MODEL in result.contents:
        metadata, _ = model_file.load(folder)
        trust.remember(metadata)
    for event in result.events:
        if isinstance(event, Scored):
            monitor(replace(event, run=str(folder)))
        else:
            monitor(event)
    monitor(Reached(str(folder), spec.rounds_in_all))


def _portable(spec: RunSpec, monitor: Monitor) -> RunSpec:
    """Return the spec without its samples, and needing none of this machine's files."""
    if spec.config.exclude.dropped_in:
        spec = with_exclusions(spec, split_for(spec), monitor)
    if spec.config.data.split_file:
        split = read_split(Path(spec.config.data.split_file), spec.dataset)
        spec = replace(spec, listed_split=(split.clients, split.owners, split.sides))
    for code in (*spec.method.parts.values(), spec.network.factory):
        _send_source_of(code)
    source = spec.source.with_inputs_of(np.zeros(0, np.int64))
    return replace(spec, source=source, dataset=source, source_hashes=keyed_hashes(spec.source))


def _send_source_of(code: object) -> None:
    """Have Ray send a part's or a network's whole module, unless nodes have it installed."""
    from ray import cloudpickle

    is_definition = inspect.isroutine(code) or isinstance(code, type)
    module = inspect.getmodule(code if is_definition else type(code))
    file = getattr(module, "__file__", None)
    if module is None or not file:
        return
    installed = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"))
    if not (module.__name__.startswith("fedtail.") or file.startswith(installed)):
        cloudpickle.register_pickle_by_value(module)


def _on_node(task: _NodeTask, dataset: Dataset) -> _NodeResult:
    """Do one run in a temporary folder, and return that folder's files."""
    installed = version("fedtail")
    if installed != task.version:
        return _NodeResult(
            f"A node has fedtail {installed}, and the comparison needs {task.version}."
        )
    # Ray's arrays are read-only, and torch wants its own.
    writable = replace(dataset, inputs=dataset.inputs.copy(), labels=dataset.labels.copy())
    settings = {"HOME": task.home} if task.home else {}
    events: list[Event] = []
    with tempfile.TemporaryDirectory() as scratch, _environment(settings):
        folder = Path(scratch)
        _write(folder, task.earlier)
        runner = Runner([replace(task.spec, dataset=writable)], [folder], [task.report])
        error = runner(None, RunTask(0, task.workers), events.append)
        contents = _read(folder)
    shown: list[Event] = [event for event in events if isinstance(event, Notice | Scored)]
    return _NodeResult(error, contents, shown)


def _read(folder: Path) -> Files:
    """Return a run folder's files, without its lock and scratch files."""
    contents = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if path.is_file() and not any(part.startswith(".") for part in name.split("/")):
            contents[name] = path.read_bytes()
    return contents


def _write(folder: Path, contents: Files) -> None:
    """Write a run folder's files, the summary last.

    The summary says `interrupted` until the rest is there, so a crash here loses one run.
    """
    if contents and not (folder / run_folder.SUMMARY).exists():
        files.make_folder(folder)
        started = json.loads(contents[run_folder.SUMMARY]) | {"status": run_folder.INTERRUPTED}
        files.write_json(folder / run_folder.SUMMARY, started)
    for name in sorted(contents, key=_order_of_writing):
        files.make_folder((folder / name).parent)
        files.write(folder / name, contents[name])


def _order_of_writing(name: str) -> tuple[bool, bool, int]:
    """Return a key under which checkpoints follow their logs, and summaries all that they cover."""
    return name == run_folder.SUMMARY, Path(name).name == run_folder.SUMMARY, name.count("/")


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the length of the block."""
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
