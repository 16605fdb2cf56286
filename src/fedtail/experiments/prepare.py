"""From a recipe to a job that is ready to train: the split, the scaling and the checks."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from fedtail.data.dataset import TEST, VALIDATION, Form
from fedtail.data.feed import storable
from fedtail.data.partition import class_groups
from fedtail.data.preprocessing import Preprocessing, Summary, summarise
from fedtail.data.split import Split, make_split
from fedtail.data.split_file import read_split
from fedtail.errors import FedtailError, unknown
from fedtail.experiments.features import brightest
from fedtail.experiments.monitor import Monitor, Notice
from fedtail.experiments.recipe import Recipe
from fedtail.federation.job import Job, float_type, seeded
from fedtail.federation.loop import ServerState, first_broadcast
from fedtail.federation.site import Samples
from fedtail.federation.tail import Tail, choose_tail
from fedtail.methods.views import Task
from fedtail.models.network import Network
from fedtail.runtimes.choice import Choice, choose
from fedtail.runtimes.hardware import choose_device, free_memory
from fedtail.runtimes.local import HeldOut, LocalClients
from fedtail.runtimes.service import Simulator


@dataclass(frozen=True)
class Prepared:
    recipe: Recipe
    split: Split
    tail: Tail
    simulator: Simulator
    choice: Choice
    held_out: dict[str, HeldOut]

    @property
    def job(self) -> Job:
        return self.simulator.job

    def clients(self, workers: int | None, scratch: Path, monitor: Monitor) -> LocalClients:
        def notice(text: str) -> None:
            monitor(Notice(text))

        return LocalClients(self.simulator, self.choice, self.held_out, workers, scratch, notice)

    def initial_state(self) -> ServerState:
        return ServerState(self.job.initial_state()[0])


def split_for(recipe: Recipe) -> Split:
    file, dataset = recipe.config.data.split_file, recipe.dataset
    split = make_split(dataset, recipe.config) if file is None else read_split(Path(file), dataset)
    return split.pooled() if recipe.method.needing("pooled data") else split


def fit_preprocessing(form: Form, summaries: Iterable[Summary], network: Network) -> Preprocessing:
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


def prepare(recipe: Recipe, split: Split, monitor: Monitor) -> Prepared:
    """Everything that can be refused is refused here, before any file is written."""
    config, dataset, method = recipe.config, recipe.dataset, recipe.method
    if config.training.augment != "none" and dataset.kind != "image":
        raise FedtailError(
            f"training.augment works on images, and this data holds {dataset.kind}s. "
            "Add --set training.augment=none."
        )
    shards = split.shards()
    if not shards:
        raise FedtailError("No client has any training samples.")
    if not (split.sides == TEST).any():
        raise FedtailError("No sample is left for testing. Each class needs two samples or more.")
    if config.data.validation and not (split.sides == VALIDATION).any():
        raise FedtailError("No sample fell into the validation split. Raise --validation.")
    summaries = (summarise(dataset, own) for own in shards.values())
    preprocessing = fit_preprocessing(dataset.form, summaries, recipe.network)
    if (
        dataset.kind == "table"
        and (size := 4 * len(dataset.labels) * preprocessing.shape[0]) > free_memory()
    ):
        raise FedtailError(
            f"With a column for each category, the table needs {size / 1e9:,.1f} GB, which is more "
            "than is free. Leave out the columns with the most categories, with --ignore."
        )
    for name in config.exclude.clients:
        if name not in split.clients:
            raise unknown("client to exclude", name, split.clients)
        shards.pop(name, None)
    if not shards:
        raise FedtailError("Every client that has training samples is excluded.")

    totals = split.counts.sum(axis=0)
    few = class_groups(totals)["few"]
    audited = config.scoring.audit_every is not None
    if audited and (keepers := method.using("keeps")):
        raise FedtailError(f"The audit scores a global model, and {min(keepers)} has none.")
    tail = choose_tail(config.data.tail, dataset.classes, totals.tolist(), few, method, audited)
    backbone = partial(recipe.network.backbone, preprocessing.shape, len(dataset.classes))
    with seeded(config.seed):
        features = backbone()[1]
    task = Task(tuple(dataset.classes), {name: len(own) for name, own in shards.items()}, features)
    if method.needing("class counts"):
        task = replace(task, counts=torch.from_numpy(split.counts_of(list(shards)).sum(axis=0)))
    job = Job(task, method, config.training, config.seed, backbone)

    inputs = storable(preprocessing, dataset.inputs, dataset.columns, float_type(config.training))
    device = choose_device(config.running.device, config.training.precision)
    simulator = Simulator(job, Samples(preprocessing, inputs, dataset.labels, shards), device)
    first = first_broadcast(job, tail)
    choice = choose(simulator, first, config.running.runtime, lambda text: monitor(Notice(text)))

    holders = np.array([*split.clients, ""])
    held_out = {
        name: HeldOut(rows, holders[split.owners[rows]])
        for name, side in (("validation", VALIDATION), ("test", TEST))
        if len(rows := np.flatnonzero(split.sides == side))
    }
    return Prepared(recipe, split, tail, simulator, choice, held_out)
