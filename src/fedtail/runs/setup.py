"""What a run's server has agreed with its sites, and the learner that follows from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from fedtail.agreement.patients import Patients
from fedtail.config.schema import Config, FeaturePrecision
from fedtail.data.dataset import Array, Form
from fedtail.data.feed import mirrors
from fedtail.data.preprocessing import Preprocessing
from fedtail.data.split.census import Census
from fedtail.data.subgroups import Subgrouping
from fedtail.data.targets import Target, shares_of
from fedtail.errors import FedtailError, unknown
from fedtail.hardware import choose_device
from fedtail.methods.method import Method
from fedtail.methods.tail import choose_tail
from fedtail.models.catalogue import PERCEPTRONS
from fedtail.models.input_form import InputForm
from fedtail.models.network import Network
from fedtail.rounds.job import Job
from fedtail.rounds.learner import Rounds
from fedtail.runs.class_names import class_names_for
from fedtail.runs.disclosure import fit_disclosure
from fedtail.runs.refusals import check_job, check_needs, check_protected
from fedtail.sums.learner import Learner
from fedtail.sums.noise import budget_of
from fedtail.sums.schema import Schema


@dataclass(frozen=True)
class Agreement:
    """What the server has learned from its sites before any fit, simulated or real."""

    #: The form of the samples as they are read.
    form: Form
    preprocessing: Preprocessing
    census: Census
    #: Whether some samples belong together, as copies do or those of one patient.
    grouped: bool
    #: As in `Schema`.
    groups_only_in_test: bool = False
    #: The column whose rows were kept together, whether it was named or found.
    group_column: str | None = None
    subgroups: Sequence[Subgrouping] = ()
    #: In a private run: each class's training units, as they were released with noise.
    released_counts: Array | None = None
    #: The items that the sites sent for all this, with their meanings.
    sent: Mapping[str, str] = field(default_factory=dict)
    #: The flow of rows and the table of patients, where the run has them.
    patients: Patients | None = None
    #: The precision of any frozen encoder's features. Real sites may differ in theirs and do not
    #: tell it, so their model predicts in float32.
    feature_precision: FeaturePrecision = "float32"


@dataclass(frozen=True)
class Setup:
    """A run that is ready to be fitted."""

    config: Config
    method: Method
    network: Network
    agreement: Agreement
    schema: Schema
    learner: Learner

    @property
    def census(self) -> Census:
        return self.agreement.census

    @property
    def has_global_model(self) -> bool:
        return not isinstance(self.learner, Rounds) or self.learner.job.has_global_model

    @property
    def has_personal_models(self) -> bool:
        if self.method.using("serve_clusters"):
            return True
        return isinstance(self.learner, Rounds) and self.learner.job.has_personal_models

    def training_mix(self) -> Array:
        """Return each class's share of the participants' samples."""
        if self.method.private:
            return shares_of(self.schema.counts.numpy())
        return self.schema.target.shares(self.census.tallies_of(self.schema.order).sum(axis=0))

    def client_mixes(self) -> Array:
        """Return the class mix of each client's training samples, in the schema's order."""
        return self.schema.target.shares(self.census.tallies_of(self.schema.order))

    def prevalences(self) -> Array:
        """Return the class mix at which the global model states its risks, or each client's."""
        return self.training_mix()[None] if self.has_global_model else self.client_mixes()


def set_up(config: Config, method: Method, network: Network, agreement: Agreement) -> Setup:
    """Return the schema and the learner, or refuse a run that cannot work on this data."""
    census = replace(agreement.census, group_shares=config.scoring.group_shares)
    check_needs(config, method, census, agreement.form, agreement.preprocessing)
    sizes = sizes_of_participants(census, config.exclude.clients)
    tally = None
    if agreement.released_counts is not None:
        tally = tuple(agreement.released_counts.tolist())
    elif method.needing("class counts"):
        tally = tuple(census.tallies_of(list(sizes)).sum(axis=0).round().astype(int).tolist())
    agreed = agreement.form, agreement.preprocessing, census.target, sizes, tally
    schema = schema_for(config, network, *agreed, agreement.grouped)
    schema = replace(
        schema,
        subgroups=agreement.subgroups,
        groups_only_in_test=agreement.groups_only_in_test,
        names=class_names_for(config, network, schema),
    )
    for each in method.learners.values():
        each.check(schema)
    check_protected(config, fit_disclosure(config, method, schema))

    learner = learner_for(config, method, network, schema)
    audited = config.scoring.audit_every is not None
    totals, few = census.totals.tolist(), census.groups["few"]
    tail = choose_tail(config.data.tail, census.classes, totals, few, method, audited)
    if isinstance(learner, Rounds):
        check_job(config, learner.job)
        learner = Rounds(job=learner.job, tail=tail, census=census, window=config.scoring.window)
    return Setup(config, method, network, replace(agreement, census=census), schema, learner)


def schema_for(
    config: Config,
    network: Network,
    form: Form,
    preprocessing: Preprocessing,
    target: Target,
    sizes: Mapping[str, int],
    tally: tuple[int, ...] | None,
    grouped: bool,
) -> Schema:
    """Return the schema that the server and every site arrive at from the same facts."""
    is_private = config.privacy.epsilon is not None
    inputs = InputForm(
        kind="features"
        if _are_one_kind_of_features(preprocessing, network)
        else preprocessing.kind,
        shape=preprocessing.shape,
        numeric=preprocessing.standardised,
        mirrors=mirrors(config.training.augment),
        grouped=grouped,
        declared=is_private,
        multi_label=target.multi_label,
        blocks=preprocessing.blocks,
        described=config.data.class_names is not None,
    )
    # Mixed precision keeps the parameters in float32.
    dtype = torch.float64 if config.training.precision == "float64" else torch.float32
    noise = budget_of(config.privacy, len(sizes)).in_total if is_private else 0.0
    return Schema(form, preprocessing, inputs, target, sizes, tally, dtype, noise=noise)


def learner_for(config: Config, method: Method, network: Network, schema: Schema) -> Learner:
    """Return the learner that a method names, or else the rounds that its parts make."""
    return method.sole_learner or Rounds(job=Job.of(schema, method, config, network))


def _are_one_kind_of_features(preprocessing: Preprocessing, network: Network) -> bool:
    """Return whether training sees the features of one image or one text, and nothing else."""
    if not preprocessing.blocks:
        return network.frozen
    return len(preprocessing.spans) == 1


def training_device(config: Config, method: Method) -> torch.device:
    """Return the device that a run trains on.

    A perceptron's step is too short to cover the cost of launching it on a GPU, and a fit with no
    rounds is many small sums, so `auto` leaves those on the CPU.
    """
    is_perceptron = config.model.name in PERCEPTRONS or bool(config.model.frozen)
    heavy = method.trains_in_rounds and not is_perceptron
    return choose_device(config.running.device, config.training.precision, heavy)


def sizes_of_participants(census: Census, excluded: Sequence[str]) -> dict[str, int]:
    """Return the number of training samples of each client that takes part."""
    sizes = census.sizes
    for name in excluded:
        if name not in sizes:
            raise unknown("client to exclude", name, sizes)
    taking_part = {name: size for name, size in sizes.items() if size and name not in excluded}
    if not taking_part:
        raise FedtailError("Every client that has training samples is excluded.")
    return taking_part
