"""What a run's server knows before round one, in a simulation or in a deployment."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from fedtail.config.schema import Config
from fedtail.data.dataset import Form
from fedtail.data.preprocessing import Moments, Preprocessing
from fedtail.data.split.census import Census
from fedtail.errors import FedtailError, unknown
from fedtail.federation.job import Job, seeded
from fedtail.federation.loop import ServerState
from fedtail.federation.tail import Tail, choose_tail
from fedtail.methods.method import Method
from fedtail.methods.views import Task
from fedtail.models.frozen import brightest
from fedtail.models.network import Network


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

    def initial_state(self) -> ServerState:
        return ServerState(self.job.initial_state()[0])


def fit_preprocessing(form: Form, summaries: Iterable[Moments], network: Network) -> Preprocessing:
    if network.pretrained is None or network.frozen:
        return Preprocessing.fit(form, summaries)
    # A backbone that is fine-tuned standardises its images itself.
    mean, scale = (0.0,) * form.shape[-1], (brightest(form),) * form.shape[-1]
    return Preprocessing(
        kind="image",
        raw_shape=form.shape,
        mean=mean,
        scale=scale,
        white=form.white,
        pixels=form.pixels,
    )


def check_census(config: Config, census: Census) -> None:
    if not census.counts.any():
        raise FedtailError("No client has any training samples.")
    if not census.test:
        raise FedtailError("No sample is left for testing. Each class needs two samples or more.")
    if config.data.validation and not census.validation:
        raise FedtailError("No sample fell into the validation split. Raise --validation.")


def set_up_server(
    config: Config,
    method: Method,
    network: Network,
    census: Census,
    form: Form,
    preprocessing: Preprocessing,
) -> ServerSetup:
    if config.training.augment != "none" and form.kind != "image":
        raise FedtailError(
            f"training.augment works on images, and this data holds {form.kind}s. "
            "Add --set training.augment=none."
        )
    sizes = {name: int(own.sum()) for name, own in zip(census.clients, census.counts, strict=True)}
    for name in config.exclude.clients:
        if name not in sizes:
            raise unknown("client to exclude", name, sizes)
    sizes = {
        name: size for name, size in sizes.items() if size and name not in config.exclude.clients
    }
    if not sizes:
        raise FedtailError("Every client that has training samples is excluded.")
    audited = config.scoring.audit_every is not None
    if audited and (keepers := method.using("keeps")):
        raise FedtailError(f"The audit scores a global model, and {min(keepers)} has none.")
    totals, few = census.counts.sum(axis=0).tolist(), census.groups["few"]
    tail = choose_tail(config.data.tail, census.classes, totals, few, method, audited)
    counts = census.counts_of(list(sizes)).sum(axis=0).tolist()
    job = make_job(
        config,
        method,
        network,
        preprocessing,
        census.classes,
        sizes,
        counts if method.needing("class counts") else None,
    )
    return ServerSetup(config, network, census, form, preprocessing, job, tail)


def make_job(
    config: Config,
    method: Method,
    network: Network,
    preprocessing: Preprocessing,
    classes: Sequence[str],
    sizes: dict[str, int],
    counts: Sequence[int] | None,
) -> Job:
    backbone = partial(network.backbone, preprocessing.shape, len(classes))
    with seeded(config.seed):
        features = backbone()[1]
    task = Task(tuple(classes), sizes, features, None if counts is None else torch.tensor(counts))
    return Job(task, method, config.training, config.seed, backbone)
