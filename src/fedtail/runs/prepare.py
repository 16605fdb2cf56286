"""From a spec to a job that is ready to simulate: the split, the scaling and the trial."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from fedtail.config.schema import Config
from fedtail.data.dataset import TRAIN, UNUSED, Array
from fedtail.data.feed import storable
from fedtail.data.patients.grouping import copies_elsewhere
from fedtail.data.patients.rare_text import (
    nameable_subgroups,
    notices_of_rare,
    notices_of_small_classes,
    patients_by_class,
    subgroup_counts,
)
from fedtail.data.preprocessing import Preprocessing
from fedtail.data.split.assignment import Split, copy_warnings, make_split, options_allow_folds
from fedtail.data.split.folds import NO_FOLD, folds_of
from fedtail.data.split.holdout import by_site
from fedtail.data.split.split_file import read_split
from fedtail.data.subgroups import ValueCounts
from fedtail.data.table_encoding import stored_width
from fedtail.errors import FedtailError
from fedtail.events import Monitor, Notice
from fedtail.federation.disclosure import Exit
from fedtail.federation.job import Job, float_type
from fedtail.federation.messages import BUNDLED_COUNTS, SCORE_HISTOGRAMS, Describe
from fedtail.federation.protected.pooled_description import describe_securely
from fedtail.federation.protected.secure_clients import SecureClients, job_slots, scatter_slots
from fedtail.federation.set_up import SetUpHost, allowed_by_all
from fedtail.federation.totals import Clients
from fedtail.federation.workspace import Samples
from fedtail.hardware import free_memory
from fedtail.runs.resuming import scaling_as_begun
from fedtail.runs.spec import RunSpec
from fedtail.runs.start.data_check import check_data
from fedtail.runs.start.protected_start import declared_scaling, headcount_slots, noisy_counts
from fedtail.runs.start.server_setup import (
    ServerSetup,
    check_census,
    fit_preprocessing,
    set_up_server,
    sizes_of_participants,
    training_device,
)
from fedtail.simulation.protected_sites import protected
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
    findings: list[Notice]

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

    def as_the_server_sees(self, clients: SimulatedClients) -> Clients:
        """Return the clients under whatever masks and noise the run has."""
        job, setup = self.job, self.setup
        if not (job.method.secure or job.method.private):
            return clients
        slots_for = job_slots(job, setup.preprocessing, clients)
        return protected(clients, job.order, setup.config, job.method, slots_for)


@dataclass(frozen=True)
class _Start:
    """What the server has learned from the clients before training."""

    preprocessing: Preprocessing
    allowed: list[str]
    findings: list[Notice]
    released_counts: Array | None = None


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


def split_notices(spec: RunSpec, split: Split) -> list[Notice]:
    """Return what a user should know before trusting a run's split, or sharing its model."""
    config, dataset = spec.config, split.dataset
    notices = split.notices(options_allow_folds(config))
    if config.data.fold_numbers:
        folds = folds_of(split, config)
        copied = copies_elsewhere(dataset, folds, folds != NO_FOLD)
        notices += map(Notice, copy_warnings(int(copied.sum()), int((folds != NO_FOLD).sum())))
    if not spec.method.private:
        notices += small_class_notices(split)
    return notices


def small_class_notices(split: Split) -> list[Notice]:
    """Return a notice of the classes that the model learns from only a few patients."""
    dataset = split.dataset
    patients = patients_by_class(dataset, np.flatnonzero(split.sides == TRAIN))
    return notices_of_small_classes(dict(zip(dataset.classes, patients.tolist(), strict=True)))


def _subgroup_counts(split: Split, config: Config) -> list[ValueCounts]:
    """Return the subgroups' values as each of the data's own sites would count them."""
    dataset, rows = split.dataset, np.flatnonzero(split.sides != UNUSED)
    if not split.has_own_sites:
        return [subgroup_counts(dataset, rows, config.data)]
    return [subgroup_counts(dataset, owned, config.data) for _, owned in by_site(dataset, rows)]


def prepare(
    spec: RunSpec, split: Split, monitor: Monitor, begun_in: Path | None = None
) -> Prepared:
    """Return a run that is ready. Whatever can be refused is refused before any file is written.

    A run that was `begun_in` a folder keeps the scaling that it had there.
    """
    config, method, network = spec.config, spec.method, spec.network
    check_census(config, split.census)
    start = _private_start(spec, split) if method.private else _start(spec, split)
    preprocessing = start.preprocessing
    if begun_in is not None:
        preprocessing = scaling_as_begun(preprocessing, split, begun_in)
    census = split.census.with_totals_only() if method.secure else split.census
    setup = set_up_server(
        config,
        method,
        network,
        census,
        spec.source.form,
        preprocessing,
        start.allowed,
        nameable_subgroups(_subgroup_counts(split, config), config.data),
        start.released_counts,
        grouped=spec.dataset.groups is not None,
        group_column=spec.dataset.group_column or config.data.named_group,
    )

    samples = _samples(split, setup)
    device = training_device(config, method)
    trial = Trial(setup.job, setup.tail, samples, device)
    stack = trial.choose_stack(config.running.runtime, lambda text: monitor(Notice(text)))
    trial.check_serving()
    return Prepared(setup, split, Simulator(setup.job, samples, device), stack, start.findings)


def findings_in(spec: RunSpec, split: Split) -> list[Notice]:
    """Return what the check of the data finds, without preparing a run."""
    if not split.shards:
        return []
    host, names = _before_training(spec, split)
    described = host.total(Describe(), names)
    return check_data(described, split.census, spec.source.form, spec.config.data)


def _before_training(spec: RunSpec, split: Split) -> tuple[Clients, list[str]]:
    """Return the clients before training, and the names of those that describe their samples."""
    names = sizes_of_participants(split.census, spec.config.exclude.clients)
    return SetUpHost(split, Exit(spec.method), spec.config), list(names)


def _start(spec: RunSpec, split: Split) -> _Start:
    config, form = spec.config, spec.dataset.form
    clients, names = _before_training(spec, split)
    notices: list[str] = []
    if spec.method.secure:
        clients = protected(clients, names, config, spec.method, scatter_slots)
        assert isinstance(clients, SecureClients)
        pooled = describe_securely(clients, form, config)
        described, notices = pooled.total, pooled.notices
    else:
        described = clients.total(Describe(), names)
    preprocessing = fit_preprocessing(clients, described, form, config, spec.network)
    findings = check_data(described, split.census, spec.source.form, config.data)
    findings += notices_of_rare(
        spec.dataset, np.flatnonzero(split.sides == TRAIN), preprocessing.columns
    )
    return _Start(preprocessing, allowed_by_all(described), [*map(Notice, notices), *findings])


def _private_start(spec: RunSpec, split: Split) -> _Start:
    assert spec.schema is not None
    preprocessing = declared_scaling(spec.schema, spec.network)
    host, names = _before_training(spec, split)
    slots_for = partial(headcount_slots, len(spec.schema.classes))
    counts = noisy_counts(protected(host, names, spec.config, spec.method, slots_for), names)
    # A simulation scores exactly, with all its evidence.
    return _Start(preprocessing, [SCORE_HISTOGRAMS, BUNDLED_COUNTS], [], counts)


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
