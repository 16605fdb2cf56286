"""A comparison's runs on a Ray cluster. Data goes out and run folders come back through Ray."""

import inspect
import json
import logging
import os
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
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
from fedtail.runs.runner import Runner, failed
from fedtail.runs.spec import RunSpec
from fedtail.store import model_file, run_folder, trust

#: How often Ray starts a run again after its worker or node is lost.
_RETRIES = 3
_LOOK_SECONDS = 10

Files = dict[str, bytes]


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
    """Each run's error, or None. A folder is written as soon as its run has ended."""
    import ray

    needs = {"CPU": cluster.cpus, "GPU": cluster.gpus}
    task = ray.remote(num_cpus=cluster.cpus, num_gpus=cluster.gpus, max_retries=_RETRIES)(_on_node)
    home = os.environ.get("HOME") if cluster.address == "local" else None
    stored: dict[int, Any] = {}
    errors: list[str | None] = [None] * len(runner.specs)
    waiting = {}
    for index, (spec, folder) in enumerate(zip(runner.specs, runner.folders, strict=True)):
        if id(dataset := spec.dataset) not in stored:
            stored[id(dataset)] = ray.put(
                replace(dataset, inputs=np.asarray(dataset.inputs), identity=dataset.fingerprint)
            )
        try:
            light = _portable(spec, monitor)
        except FedtailError as error:
            monitor(failed(spec, str(error)))
            errors[index] = str(error)
            continue
        about = version("fedtail"), cluster.cpus, home
        waiting[
            task.remote(light, stored[id(dataset)], _read(folder), runner.reports[index], about)
        ] = index
    while waiting:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if not any(
            all(own.get(name, 0) >= amount for name, amount in needs.items()) for own in nodes
        ):
            monitor(
                Notice(
                    f"Waiting: no node has {cluster.cpus} CPUs and {cluster.gpus:g} GPUs for a run."
                )
            )
        for done in ray.wait(list(waiting), timeout=_LOOK_SECONDS)[0]:
            index = waiting.pop(done)
            spec, folder = runner.specs[index], runner.folders[index]
            try:
                errors[index], contents, events = ray.get(done)
            except ray.exceptions.RayError as error:
                reason = str(error).strip().splitlines()[-1]
                errors[index], contents = f"Ray could not finish it: {reason}", {}
                events = [failed(spec, str(errors[index]))]
            if contents:
                with run_folder.locked(folder):
                    _write(folder, contents)
            if run_folder.MODEL in contents:
                trust.remember(model_file.load(folder)[0])
            for event in (*events, Reached(str(folder), spec.config.training.rounds)):
                monitor(replace(event, run=str(folder)) if isinstance(event, Scored) else event)
    return errors


def _portable(spec: RunSpec, monitor: Monitor) -> RunSpec:
    """The spec without its samples, and needing none of this machine's files."""
    from ray import cloudpickle

    if spec.config.exclude.dropped_in:
        spec = with_exclusions(spec, split_for(spec), monitor)
    if file := spec.config.data.split_file:
        split = read_split(Path(file), spec.dataset)
        spec = replace(spec, listed_split=(split.clients, split.owners, split.sides))
    installed = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"))
    for own in (*spec.method.parts.values(), spec.network.factory):
        module = inspect.getmodule(
            own if inspect.isroutine(own) or isinstance(own, type) else type(own)
        )
        file = getattr(module, "__file__", None)
        if (
            module
            and file
            and not (module.__name__.startswith("fedtail.") or file.startswith(installed))
        ):
            cloudpickle.register_pickle_by_value(module)
    source = replace(spec.source, inputs=np.array(spec.source.inputs[:0]))
    return replace(spec, source=source, dataset=source)


def _on_node(
    spec: RunSpec,
    dataset: Dataset,
    earlier: Files,
    report: Callable[[Path], None],
    about: tuple[str, int, str | None],
) -> tuple[str | None, Files, list[Event]]:
    expected, workers, home = about
    if (found := version("fedtail")) != expected:
        return f"A node has fedtail {found}, and the comparison needs {expected}.", {}, []
    events: list[Event] = []
    # Ray's arrays are read-only, and torch wants its own.
    own = replace(dataset, inputs=dataset.inputs.copy(), labels=dataset.labels.copy())
    with tempfile.TemporaryDirectory() as scratch, _environment({"HOME": home} if home else {}):
        _write(folder := Path(scratch), earlier)
        error = Runner([replace(spec, dataset=own)], [folder], [report])(
            None, (0, workers), events.append
        )
        return (
            error,
            _read(folder),
            [event for event in events if isinstance(event, Notice | Scored)],
        )


def _read(folder: Path) -> Files:
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {
        name.as_posix(): (folder / name).read_bytes()
        for name in found
        if not name.as_posix().startswith(".")
    }


def _write(folder: Path, contents: Files) -> None:
    """The summary says `interrupted` until the rest is there, so a crash here loses one run."""
    if contents and not (folder / run_folder.SUMMARY).exists():
        started = json.loads(contents[run_folder.SUMMARY]) | {"status": run_folder.INTERRUPTED}
        files.write_json(folder / run_folder.SUMMARY, started)
    for name in sorted(contents, key=lambda name: (name == run_folder.SUMMARY, "/" in name)):
        (folder / name).parent.mkdir(exist_ok=True)
        files.write(folder / name, contents[name])


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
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
