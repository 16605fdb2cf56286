"""From a spec to a run that is ready to simulate: the split, the schema and the trial."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedtail.agreement.data_check import check_data
from fedtail.agreement.declared import declared_scaling
from fedtail.agreement.description import (
    Description,
    describe,
    description_disclosure,
    mask_notices,
    noisy_class_counts,
)
from fedtail.agreement.patients import Patients, PatientSums, describes_patients, sample_size_of
from fedtail.agreement.scaling import fit_preprocessing
from fedtail.agreement.site_doubts import ask_after_scaling
from fedtail.config.schema import Config, Data
from fedtail.data.dataset import TEST, TRAIN, UNUSED
from fedtail.data.feed import storable
from fedtail.data.patients.by_site import notices_of_shared, repeats_within_a_site
from fedtail.data.patients.grouping import copies_elsewhere
from fedtail.data.patients.rare_text import (
    nameable_categories,
    nameable_subgroups,
    notices_of_rare,
    notices_of_small_classes,
    patients_by_class,
    subgroup_counts,
)
from fedtail.data.preprocessing import Preprocessing
from fedtail.data.row_hashes import table_hashes
from fedtail.data.split.assignment import Split, copy_warnings, make_split, options_allow_folds
from fedtail.data.split.folds import NO_FOLD, check_enough_sites, folds_of, without_sites
from fedtail.data.split.holdout import by_site
from fedtail.data.split.split_file import read_split
from fedtail.data.subgroups import ValueCounts
from fedtail.data.table_encoding import stored_width
from fedtail.errors import FedtailError
from fedtail.events import Monitor, Notice
from fedtail.hardware import cores, free_gpu_memory, free_memory
from fedtail.rounds.learner import Rounds
from fedtail.runs.disclosure import needs_class_counts, run_disclosure, sent_to
from fedtail.runs.refusals import check_census
from fedtail.runs.resuming import scaling_as_begun
from fedtail.runs.server_data import ServerData, simulated_server_data, with_server_samples
from fedtail.runs.setup import Agreement, Setup, set_up, sizes_of_participants, training_device
from fedtail.runs.spec import RunSpec
from fedtail.runs.teaching import notice_of_teacher, teacher_logits
from fedtail.scoring.sample_size import notices_of_too_few_cases
from fedtail.simulation.guarded_sites import simulated_federation
from fedtail.simulation.simulated_clients import SimulatedClients
from fedtail.simulation.simulated_sites import SimulatedSites, with_pseudo_sites
from fedtail.simulation.simulator import Simulator
from fedtail.simulation.trial import Trial
from fedtail.store.sample_hashes import keyed_hashes
from fedtail.sums.federation import Federation
from fedtail.sums.policy import Policy
from fedtail.sums.raw_data import Nameable, RawData
from fedtail.sums.site import Holdings, Samples, Site
from fedtail.sums.transport import InProcess

#: A generous guess at one run's memory, for deciding how many fit side by side.
_RUN_BYTES = 1 << 30
_GPU_RUN_BYTES = 8 << 30


@dataclass(frozen=True)
class Prepared:
    """A simulated run that is ready."""

    setup: Setup
    split: Split
    simulator: Simulator
    #: Clients in one stacked step. Zero means the general runtime.
    stack: int
    #: What the check of the data found.
    findings: list[Notice]
    #: The samples that the server trains on, if it does.
    at_server: ServerData

    @property
    def runtime(self) -> str:
        return "batched" if self.stack else "general"

    def sites(self, workers: int | None, scratch: Path, monitor: Monitor) -> SimulatedSites:
        """Return the sites, which the caller must close."""

        def notice(text: str) -> None:
            monitor(Notice(text))

        if isinstance(self.setup.learner, Rounds):
            return SimulatedClients(self.simulator, workers, scratch, notice, self.stack)
        return SimulatedSites(self.simulator, workers, scratch, notice)

    def federation(self, sites: SimulatedSites) -> Federation:
        """Return the sites as the server sees them, under whatever masks and noise the run has."""
        setup = self.setup
        return simulated_federation(sites, setup.schema.order, self.simulator.policy, setup.config)


def side_by_side(spec: RunSpec) -> int:
    """Return how many such runs to do at once."""
    fitting = min(cores(), free_memory() // _RUN_BYTES)
    device = training_device(spec.config, spec.method)
    if device.type != "cpu":
        # One host thread cannot keep a GPU busy with small batches, so several runs share it.
        fitting = min(fitting, free_gpu_memory(device) // _GPU_RUN_BYTES)
    return spec.config.running.workers or max(1, fitting)


def split_for(spec: RunSpec) -> Split:
    """Return who holds which of a run's samples."""
    file = spec.config.data.split_file
    if spec.listed_split is not None:
        split = Split(spec.dataset, *spec.listed_split, "file")
    elif file is not None:
        split = read_split(Path(file), spec.dataset)
    else:
        split = make_split(spec.dataset, spec.config)
    if spec.config.data.leaves_sites_out:
        split = _in_fold_of_sites(split, spec.config.data)
    elif spec.config.data.folds is not None:
        split = _in_fold(split, spec.config)
    return split.pooled() if spec.method.needing("pooled data") else split


def sites_in_use(spec: RunSpec) -> list[str]:
    """Return the data's own sites that have training samples, if the run leaves each out."""
    if not spec.config.data.leaves_sites_out:
        return []
    return list(make_split(spec.dataset, spec.config).shards)


def _in_fold_of_sites(split: Split, options: Data) -> Split:
    """Return the split of a run that leaves sites out. That of the saved model stays as it is."""
    if not split.has_own_sites:
        raise FedtailError(
            "--folds sites needs data with sites of its own, since simulated clients say nothing "
            "of a new site. Name their column with --client-column and leave out --clients, or "
            "give a number, such as --folds 5."
        )
    check_enough_sites(options, list(split.shards))
    return split if options.fold is None else without_sites(split, options.test_clients)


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
    if config.data.fold is None and config.data.leaves_sites_out:
        notices += notices_of_shared(dataset, split.sides != UNUSED)
    elif config.data.fold is None and config.data.folds:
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
    if config.data.leaves_sites_out:
        # A fold may leave out shared patients, and must still have the whole run's subgroups.
        split = make_split(split.dataset, config)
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
    config, method = spec.config, spec.method
    check_census(config, split.census)
    agreement, findings = _agree(spec, split)
    if begun_in is not None:
        scaling = scaling_as_begun(agreement.preprocessing, split, begun_in)
        agreement = replace(agreement, preprocessing=scaling)
    setup = set_up(config, method, spec.network, agreement)
    at_server, notices = _server_data(spec, split)
    if at_server.labelled is not None:
        setup = with_server_samples(setup, at_server)
    samples, device = _samples(split, setup), training_device(config, method)
    samples = replace(samples, teacher_logits=teacher_logits(setup.learner, split, config, monitor))
    if samples.teacher_logits is not None:
        notices.append(notice_of_teacher(samples.teacher_logits, split))
    holdings = Holdings(setup.schema, samples, device, config.training.augment, setup.learner)
    disclosure = run_disclosure(config, method, setup.schema, is_simulated=True)
    simulator = Simulator(holdings, Policy(disclosure))
    stack = 0
    if isinstance(setup.learner, Rounds):
        trial = Trial(setup.learner, simulator)
        stack = trial.choose_stack(config.running.runtime, lambda text: monitor(Notice(text)))
        trial.check_serving()
    return Prepared(setup, split, simulator, stack, findings + notices, at_server)


def _server_data(spec: RunSpec, split: Split) -> tuple[ServerData, list[Notice]]:
    """Return the samples that the server trains on, and what the user should know of them."""
    if spec.method.needing("server samples"):
        hashes = keyed_hashes(spec.source) if spec.source_hashes is None else spec.source_hashes
        return simulated_server_data(spec.server_files, split, hashes, spec.config.data)
    if spec.server_files.selections:
        return ServerData(), [Notice(f"{spec.label} does not use the server's own samples.")]
    return ServerData(), []


def findings_in(spec: RunSpec, split: Split) -> list[Notice]:
    """Return what the check of the data finds, without preparing a run."""
    if not split.shards:
        return []
    unprotected = spec.changed("privacy", secure=None, epsilon=None, delta=None)
    description = _describe(unprotected, split, *_sites_before_the_fit(unprotected, split))
    return check_data(description, split.census, spec.source.form, spec.config.data)


def nameable_before_dealing(split: Split, config: Config) -> Nameable | None:
    """Return the categories that may be named, or None where the clients are the data's own."""
    if split.has_own_sites:
        return None
    excluded = [at for at, name in enumerate(split.clients) if name in config.exclude.clients]
    rows = np.flatnonzero((split.sides == TRAIN) & ~np.isin(split.owners, excluded))
    return nameable_categories(split.dataset, rows)


def _sites_before_the_fit(spec: RunSpec, split: Split) -> tuple[Federation, list[str]]:
    """Return the federation of the sites that take part with their raw samples, and their names."""
    config = spec.config
    names = list(sizes_of_participants(split.census, config.exclude.clients))
    raw = RawData(split, config.data, nameable_before_dealing(split, config))
    policy = Policy(description_disclosure(config, spec.dataset.form))
    sites = InProcess([Site(name, policy, _raw=raw) for name in names])
    return simulated_federation(sites, names, policy, config), names


def _describe(
    spec: RunSpec, split: Split, federation: Federation, names: Sequence[str]
) -> Description:
    dataset, compares = spec.dataset, split.census.has_real_sites
    form, target = dataset.form, dataset.target
    # The simulation knows its census, so class counts are asked only if the server would need them.
    needs_counts = needs_class_counts(spec.config, spec.method)
    hiding = () if needs_counts else names
    return describe(
        federation, names, form, target, spec.config, compares_sites=compares, hiding_classes=hiding
    )


def _agree(spec: RunSpec, split: Split) -> tuple[Agreement, list[Notice]]:
    """Return what the server learns from the sites before any fit, and what seems wrong."""
    config, dataset = spec.config, spec.dataset
    federation, names = _sites_before_the_fit(spec, split)
    released_counts = None
    findings: list[Notice] = []
    if spec.schema is not None and spec.method.private:
        preprocessing = declared_scaling(spec.schema, spec.network)
        released_counts = noisy_class_counts(federation, names, len(spec.schema.classes))
    else:
        description = _describe(spec, split, federation, names)
        if spec.method.secure:
            findings += map(
                Notice, mask_notices(description, dataset.classes, config, dataset.form)
            )
        preprocessing = fit_preprocessing(
            federation, description, dataset.form, config, spec.network
        )
        doubts, _ = ask_after_scaling(federation, names, preprocessing)
        findings += doubts
        findings += check_data(description, split.census, spec.source.form, config.data)
        trained = np.flatnonzero(split.sides == TRAIN)
        findings += notices_of_rare(dataset, trained, preprocessing.columns)
        size = sample_size_of(spec.source.form, preprocessing, split.census, config)
        findings += notices_of_too_few_cases(size)
    grouped = dataset.groups is not None
    if config.data.is_fold_of_sites and config.data.named_group is None:
        grouped = repeats_within_a_site(dataset, np.flatnonzero(split.sides == TRAIN))
    agreement = Agreement(
        spec.source.form,
        preprocessing,
        split.census.with_totals_only() if spec.method.secure else split.census,
        grouped=grouped,
        groups_only_in_test=dataset.groups is not None and not grouped,
        group_column=dataset.group_column or config.data.named_group,
        subgroups=nameable_subgroups(_subgroup_counts(split, config), config.data),
        released_counts=released_counts,
        sent=sent_to(federation),
        patients=_patients(spec, split, preprocessing),
        feature_precision=dataset.feature_precision,
    )
    return agreement, findings


def _patients(spec: RunSpec, split: Split, scaling: Preprocessing) -> Patients | None:
    """Return the record of all the rows, of which held-out ones may be at no simulated client."""
    config, form = spec.config, spec.source.form
    if not describes_patients(config):
        return None
    sites = len(split.clients) if split.has_own_sites else 0
    statistic = PatientSums.of(form, scaling, spec.dataset.classes, config, sites)
    patients = statistic.from_rows(RawData(split, config.data), form.columns)
    given = split.dataset.sides
    patients["has_own_test_set"] = given is not None and bool((given == TEST).any())
    return patients


def _samples(split: Split, setup: Setup) -> Samples:
    dataset, schema = split.dataset, setup.schema
    size = 4 * len(dataset.labels) * stored_width(schema.preprocessing)
    if dataset.kind == "table" and size > free_memory():
        raise FedtailError(
            f"Training on the table needs {size / 1e9:,.1f} GB, which is more than is free. Leave "
            "out some columns with --ignore."
        )
    inputs = storable(schema.preprocessing, dataset.inputs, dataset.columns, schema.dtype)
    return Samples(
        inputs,
        dataset.labels,
        shards={name: split.shards[name] for name in schema.order},
        held_out=with_pseudo_sites(split, inputs),
        groups=dataset.groups,
        hashes=table_hashes(dataset) if dataset.kind == "table" and setup.method.learners else None,
        subgroups=dataset.subgroups,
    )
