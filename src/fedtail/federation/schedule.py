"""Which samples and random draws a client uses in each step of a round."""

from dataclasses import dataclass

import numpy as np
import torch

from fedtail.data.dataset import Array
from fedtail.data.feed import AUGMENT_DRAWS
from fedtail.federation.client import ClientHost
from fedtail.federation.messages import ByPart
from fedtail.seeds import generator

#: The key of the augmentation's draws, among those of the parts.
AUGMENT = ""


@dataclass(frozen=True)
class Schedule:
    """One client's round, with its samples in the order that they are trained on."""

    rows: Array
    #: The size of each batch. Every epoch ends with whatever is left, even one sample.
    sizes: list[int]
    #: Uniform draws with a row for each entry of `rows`, by part.
    random: dict[str, Array]


class Scheduler:
    """Makes schedules. They depend on the seed, round and client, not on the runtime."""

    def __init__(self, site: ClientHost) -> None:
        job = site.job
        draws = {name: part.draws(job.task) for name, part in job.method.parts.items()}
        draws[AUGMENT] = 0 if job.training.augment == "none" else AUGMENT_DRAWS
        self._site, self._draws = site, {name: count for name, count in draws.items() if count}
        self.resamplers = job.method.using("resample")

    def schedule(self, client: str, memory: ByPart) -> Schedule:
        site, training, seed = self._site, self._site.job.training, self._site.job.seed
        shard = site.shards[client]
        rng = generator(seed, "order", site.round, client)
        epochs, sizes = [], []
        for epoch in range(training.epochs):
            order = rng.permutation(len(shard))
            for name, part in self.resamplers.items():
                view = site.view(client, name, memory, "resample", epoch)
                order = part.resample(view, torch.from_numpy(order).to(site.device)).cpu().numpy()
            full, rest = divmod(len(order), training.batch_size)
            sizes += [training.batch_size] * full + [rest] * bool(rest)
            epochs.append(shard[order])
        rows = np.concatenate(epochs)
        random = {
            name: generator(seed, "draws", name, site.round, client)
            .random((len(rows), count), np.float32)
            .clip(2.0**-25)
            for name, count in self._draws.items()
        }
        return Schedule(rows, sizes, random)
