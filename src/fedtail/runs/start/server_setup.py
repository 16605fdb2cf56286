"""What a run's server knows before round one, in a simulation or in a deployment."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from fedtail.config.schema import Config
from fedtail.data.dataset import Array, Form
from fedtail.data.feed import mirrors
from fedtail.data.preprocessing import Preprocessing
from fedtail.data.split.assignment import IF_EMPTY
from fedtail.data.split.census import Census
from fedtail.data.subgroups import Subgrouping
from fedtail.data.targets import Target
from fedtail.errors import FedtailError, listing, unknown
from fedtail.federation.job import Job, parameter_shapes
from fedtail.federation.loop import ServerState
from fedtail.federation.protected.releases import budget_of
from fedtail.federation.totals import Clients, Total
from fedtail.hardware import choose_device
from fedtail.methods.method import Method
from fedtail.methods.presentation import multi_label_parts
from fedtail.methods.tail import Tail, choose_tail
from fedtail.methods.views import Task
from fedtail.models.catalogue import PERCEPTRONS
from fedtail.models.classifier import HEAD_WEIGHT
from fedtail.models.frozen import brightest
from fedtail.models.input_form import InputForm
from fedtail.models.network import Network
from fedtail.runs.start.scaling import fit_scaling


@dataclass(frozen=True)
class ServerSetup:
    config: Config
    network: Network
    census: Census
    #: The form of the samples as they are read.
    form: Form
    preprocessing: Preprocessing
    job: Job
    tail: Tail
    subgroups: Sequence[Subgrouping]
    #: What the job's class counts come from, if it has any.
    tally: tuple[int, ...] | None = None
    #: The column whose rows were kept together, whether it was named or found.
    group_column: str | None = None

    def initial_state(self) -> ServerState:
        """Return the server's state before round one."""
        return ServerState(self.job.initial_tensors()[0])


def fit_preprocessing(
    clients: Clients, described: Total, form: Form, config: Config, network: Network
) -> Preprocessing:
    """Return the preprocessing for samples of this form, as training sees them."""
    if network.pretrained is None or network.frozen:
        return fit_scaling(clients, described, form, bool(config.data.exact_names))
    # A backbone that is fine-tuned standardises its images itself.
    channels = form.shape[-1]
    return Preprocessing(
        kind="image",
        raw_shape=form.shape,
        mean=(0.0,) * channels,
        scale=(brightest(form),) * channels,
        white=form.white,
        pixels=form.pixels,
    )


def training_device(config: Config, method: Method) -> torch.device:
    """Return the device that a run trains on.

    A perceptron's step is too short to cover the cost of launching it on a GPU, and a fit with no
    rounds is many small sums, so `auto` leaves those on the CPU.
    """
    is_perceptron = config.model.name in PERCEPTRONS or bool(config.model.frozen)
    heavy = method.trains_in_rounds and not is_perceptron
    return choose_device(config.running.device, config.training.precision, heavy)


def check_census(config: Config, census: Census) -> None:
    """Refuse a split that lacks a side which the run needs."""
    if not census.tallies.any():
        raise FedtailError("No client has any training samples.")
    if census.multi_label and not census.target.others(census.tally).any():
        raise FedtailError(f"No training sample is known to lack any label. {IF_EMPTY}")
    if config.data.fold and not census.test:
        raise FedtailError(f"Fold {config.data.fold} has no samples. Lower --folds.")
    if config.data.folds and config.scoring.audit_every:
        raise FedtailError("The audit needs a test set, so it cannot go with --folds.")
    if not (census.test or config.data.folds):
        raise FedtailError(
            "No sample is left for testing. Each class needs two samples or more, from different "
            "patients."
        )
    if config.data.validation and not census.validation:
        raise FedtailError("No sample fell into the validation split. Raise --validation.")


def set_up_server(
    config: Config,
    method: Method,
    network: Network,
    census: Census,
    form: Form,
    preprocessing: Preprocessing,
    allowed: Collection[str],
    subgroups: Sequence[Subgrouping],
    released_counts: Array | None = None,
    *,
    grouped: bool,
    group_column: str | None,
) -> ServerSetup:
    """Return the job and the tail. `allowed` are the optional items that every client allows.

    A private run's method goes by the `released_counts` of its classes. The samples are `grouped`
    if some belong together, as copies do or those that share a value of the `group_column`.
    """
    _check_needs(config, method, census, form, preprocessing)
    census = replace(census, group_shares=config.scoring.group_shares)
    sizes = sizes_of_participants(census, config.exclude.clients)
    tally = None
    if released_counts is not None:
        tally = tuple(released_counts.tolist())
    elif method.needing("class counts"):
        tally = tuple(census.tallies_of(list(sizes)).sum(axis=0).round().astype(int).tolist())
    target = census.target
    job = make_job(config, method, network, preprocessing, target, sizes, tally, allowed, grouped)

    audited = config.scoring.audit_every is not None
    if audited and not job.has_global_model:
        keeper = min(method.using("keeps"))
        raise FedtailError(f"The audit scores a global model, and {keeper} has none.")
    readers = list(method.using("report")) if method.secure else method.needing("head gradient")
    if readers and HEAD_WEIGHT not in job.task.shapes:
        raise FedtailError(
            f"{readers[0]} compares how clients move the head's weight, and this head has no "
            "`weight` that trains, so every client would score 0."
        )
    totals = census.totals.tolist()
    few = census.groups["few"]
    tail = choose_tail(config.data.tail, census.classes, totals, few, method, audited)
    return ServerSetup(
        config, network, census, form, preprocessing, job, tail, subgroups, tally, group_column
    )


def make_job(
    config: Config,
    method: Method,
    network: Network,
    preprocessing: Preprocessing,
    target: Target,
    sizes: Mapping[str, int],
    tally: Sequence[int] | None,
    allowed: Collection[str],
    grouped: bool,
) -> Job:
    """Return the job that the server and every site arrive at from the same facts."""
    only_features = _are_one_kind_of_features(preprocessing, network)
    form = InputForm(
        kind="features" if only_features else preprocessing.kind,
        shape=preprocessing.shape,
        numeric=preprocessing.standardised,
        mirrors=mirrors(config.training.augment),
        grouped=grouped,
        declared=method.private,
        multi_label=target.multi_label,
        blocks=preprocessing.blocks,
    )
    counts = others = None
    if tally is not None:
        counts = torch.tensor(target.cases(np.array(tally)))
        others = torch.tensor(target.others(np.array(tally)))
    task = Task(
        tuple(target.classes),
        sizes,
        features=0,
        counts=counts,
        others=others,
        rounds=config.training.rounds,
        form=form,
        balanced_loss=method.has_balanced_loss,
        noise=budget_of(config.privacy, len(sizes)).in_total if method.private else 0.0,
    )
    backbone = partial(network.backbone, preprocessing.shape, len(target))
    draft = Job(task, method, config.training, config.seed, backbone, frozenset(allowed))
    model = draft.new_model()
    return replace(
        draft, task=replace(task, features=model.features, shapes=parameter_shapes(model))
    )


def _are_one_kind_of_features(preprocessing: Preprocessing, network: Network) -> bool:
    """Return whether training sees the features of one image or one text, and nothing else."""
    if not preprocessing.blocks:
        return network.frozen
    return len(preprocessing.spans) == 1


def _check_needs(
    config: Config, method: Method, census: Census, form: Form, preprocessing: Preprocessing
) -> None:
    if census.multi_label:
        check_multi_label(config, method)
    if config.training.augment != "none" and form.kind != "image":
        raise FedtailError(
            f"training.augment works on images, and this data holds {form.kind}s. "
            "Add --set training.augment=none."
        )
    needy = method.needing("pixels")
    if needy and preprocessing.kind != "image":
        seen = "a frozen backbone's features" if form.kind == "image" else f"{form.kind}s"
        raise FedtailError(f"{needy[0]} needs the pixels of images, and training sees {seen}.")
    needy = method.needing("validation rows")
    if needy and not census.validation:
        raise FedtailError(f"{needy[0]} asks about validation samples. Add --validation 0.2.")
    if config.scoring.audit_every is not None and not method.trains_in_rounds:
        raise FedtailError(f"The audit judges rounds of training, and {method.text} has none.")


def check_multi_label(config: Config, method: Method) -> None:
    """Refuse what needs each sample to have exactly one class."""
    needy = method.single_label_parts
    if method.private:
        needy = ["--epsilon"]
    if config.scoring.audit_every is not None:
        needy.append("The audit")
    if needy:
        raise FedtailError(
            f"{needy[0]} needs one class a sample, and this data has several labels. These parts "
            f"take several: {listing(multi_label_parts(), 30)}."
        )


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
