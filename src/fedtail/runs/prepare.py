"""From a spec to a job that is ready to train: the split, the scaling and the checks."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedtail.data.dataset import TEST, VALIDATION
from fedtail.data.feed import storable
from fedtail.data.preprocessing import summarise
from fedtail.data.split.assignment import Split, make_split
from fedtail.data.split.split_file import read_split
from fedtail.errors import FedtailError
from fedtail.events import Monitor, Notice
from fedtail.federation.client import Samples
from fedtail.federation.job import Job, float_type
from fedtail.federation.loop import first_broadcast
from fedtail.hardware import choose_device, free_memory
from fedtail.runs.server_setup import ServerSetup, check_census, fit_preprocessing, set_up_server
from fedtail.runs.spec import RunSpec
from fedtail.simulation.choice import Choice, choose
from fedtail.simulation.service import Simulator
from fedtail.simulation.simulated_clients import HeldOut, SimulatedClients


@dataclass(frozen=True)
class Prepared:
    setup: ServerSetup
    split: Split
    simulator: Simulator
    choice: Choice
    held_out: dict[str, HeldOut]

    @property
    def job(self) -> Job:
        return self.simulator.job

    def clients(self, workers: int | None, scratch: Path, monitor: Monitor) -> SimulatedClients:
        def notice(text: str) -> None:
            monitor(Notice(text))

        return SimulatedClients(
            self.simulator, self.choice, self.held_out, workers, scratch, notice
        )


def split_for(spec: RunSpec) -> Split:
    file, dataset = spec.config.data.split_file, spec.dataset
    if spec.listed_split is not None:
        split = Split(dataset, *spec.listed_split, "file")
    else:
        split = (
            make_split(dataset, spec.config) if file is None else read_split(Path(file), dataset)
        )
    return split.pooled() if spec.method.needing("pooled data") else split


def prepare(spec: RunSpec, split: Split, monitor: Monitor) -> Prepared:
    """Everything that can be refused is refused here, before any file is written."""
    config, dataset, network, shards = spec.config, spec.dataset, spec.network, split.shards()
    check_census(config, split.census)
    summaries = (summarise(dataset, own) for own in shards.values())
    preprocessing = fit_preprocessing(dataset.form, summaries, network)
    setup = set_up_server(
        config, spec.method, network, split.census, spec.source.form, preprocessing
    )
    job, shards = setup.job, {name: shards[name] for name in setup.job.task.sizes}
    size = 4 * len(dataset.labels) * preprocessing.shape[0]
    if dataset.kind == "table" and size > free_memory():
        raise FedtailError(
            f"With a column for each category, the table needs {size / 1e9:,.1f} GB, which is more "
            "than is free. Leave out the columns with the most categories, with --ignore."
        )
    inputs = storable(preprocessing, dataset.inputs, dataset.columns, float_type(config.training))
    device = choose_device(config.running.device, config.training.precision)
    simulator = Simulator(job, Samples(preprocessing, inputs, dataset.labels, shards), device)
    first = first_broadcast(job, setup.tail)
    choice = choose(simulator, first, config.running.runtime, lambda text: monitor(Notice(text)))

    holders = np.array([*split.clients, ""])
    held_out = {
        name: HeldOut(rows, holders[split.owners[rows]])
        for name, side in (("validation", VALIDATION), ("test", TEST))
        if len(rows := np.flatnonzero(split.sides == side))
    }
    return Prepared(setup, split, simulator, choice, held_out)
