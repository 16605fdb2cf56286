"""From a spec to a job that is ready to simulate: the split, the scaling and the trial."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedtail.config.schema import Config
from fedtail.data.dataset import UNUSED
from fedtail.data.feed import storable
from fedtail.data.split.assignment import Split, make_split
from fedtail.data.split.folds import NO_FOLD, folds_of
from fedtail.data.split.split_file import read_split
from fedtail.data.subgroups import subgroupings, value_counts
from fedtail.data.table_encoding import stored_width
from fedtail.errors import FedtailError
from fedtail.events import Monitor, Notice
from fedtail.federation.disclosure import Exit
from fedtail.federation.job import Job, float_type
from fedtail.federation.messages import Describe
from fedtail.federation.set_up import SetUpHost, allowed_by_all
from fedtail.federation.totals import Total
from fedtail.federation.workspace import Samples
from fedtail.hardware import free_memory
from fedtail.runs.spec import RunSpec
from fedtail.runs.start.data_check import check_data
from fedtail.runs.start.server_setup import (
    ServerSetup,
    check_census,
    fit_preprocessing,
    left_out_of_scaling,
    set_up_server,
    sizes_of_participants,
    training_device,
)
from fedtail.simulation.simulated_clients import SimulatedClients, with_stand_ins
from fedtail.simulation.simulator import Simulator
from fedtail.simulation.trial import Trial


@dataclass(frozen=True)
class Prepared:
    setup: ServerSetup
    split: Split
    simulator: Simulator
    #: Clients in one stacked step. Zero means the general runtime.
    stack: int
    #: What the check of the data found.
    findings: list[str]

    @property
    def job(self) -> Job:
        return self.setup.job

    @property
    def runtime(self) -> str:
        return "batched" if self.stack else "general"

    def clients(self, workers: int | None, scratch: Path, monitor: Monitor) -> SimulatedClients:
        """Return the clients, which the caller must close."""
        return SimulatedClients(
            self.simulator, self.stack, workers, scratch, lambda text: monitor(Notice(text))
        )


def split_for(spec: RunSpec) -> Split:
    """Return who holds which of a run's samples."""
    file = spec.config.data.split_file
    if spec.listed_split is not None:
        split = Split(spec.dataset, *spec.listed_split, "file")
    elif file is not None:
        split = read_split(Path(file), spec.dataset)
    else:
        split = make_split(spec.dataset, spec.config)
    if spec.config.data.folds is not None:
        split = _in_fold(split, spec.config)
    return split.pooled() if spec.method.needing("pooled data") else split


def _in_fold(split: Split, config: Config) -> Split:
    """Return the split of a fold's run. That of the saved model stays as it is."""
    folds = folds_of(split, config)
    filled = len(np.unique(folds[folds != NO_FOLD]))
    if filled != config.data.folds:
        raise FedtailError(
            f"The samples or their groups fill only {filled} of {config.data.folds} folds. Lower "
            "--folds."
        )
    return split if config.data.fold is None else split.testing_on(folds == config.data.fold)


def prepare(spec: RunSpec, split: Split, monitor: Monitor) -> Prepared:
    """Return a run that is ready. Whatever can be refused is refused before any file is written."""
    config, method, network = spec.config, spec.method, spec.network
    check_census(config, split.census)
    host, described = _described(spec, split)
    preprocessing = fit_preprocessing(host, described, spec.dataset.form, config, network)
    allowed = allowed_by_all(described)
    counted = value_counts(spec.dataset.subgroups, split.sides != UNUSED)
    subgroups = subgroupings([counted], config.data)
    setup = set_up_server(
        config, method, network, split.census, spec.source.form, preprocessing, allowed, subgroups
    )

    samples = _samples(split, setup)
    device = training_device(config, method)
    trial = Trial(setup.job, setup.tail, samples, device)
    stack = trial.choose_stack(config.running.runtime, lambda text: monitor(Notice(text)))
    trial.check_serving()
    findings = check_data(described, split.census, spec.dataset.columns, config.data)
    return Prepared(setup, split, Simulator(setup.job, samples, device), stack, findings)


def findings_in(spec: RunSpec, split: Split) -> list[str]:
    """Return what the check of the data finds, without preparing a run."""
    if not split.shards:
        return []
    _, described = _described(spec, split)
    return check_data(described, split.census, spec.dataset.columns, spec.config.data)


def _described(spec: RunSpec, split: Split) -> tuple[SetUpHost, Total]:
    """Return the clients before training, and the total of what they tell of their samples."""
    host = SetUpHost(split, Exit(spec.method), spec.config)
    names = sizes_of_participants(split.census, left_out_of_scaling(spec.config))
    return host, host.total(Describe(), list(names))


def _samples(split: Split, setup: ServerSetup) -> Samples:
    dataset, preprocessing = split.dataset, setup.preprocessing
    size = 4 * len(dataset.labels) * stored_width(preprocessing)
    if dataset.kind == "table" and size > free_memory():
        raise FedtailError(
            f"Training on the table needs {size / 1e9:,.1f} GB, which is more than is free. Leave "
            "out some columns with --ignore."
        )
    dtype = float_type(setup.job.training)
    inputs = storable(preprocessing, dataset.inputs, dataset.columns, dtype)
    held_out = with_stand_ins(split, inputs)
    return Samples(
        preprocessing,
        inputs,
        dataset.labels,
        shards={name: split.shards[name] for name in setup.job.order},
        held_out=held_out,
        stand_ins=frozenset(held_out.keys() - split.held_out.keys()),
        groups=dataset.groups,
        subgroups=dataset.subgroups,
    )
