"""Which samples and random draws a client uses in each step of a round."""

from dataclasses import dataclass

import numpy as np
import torch

from fedtail.data.dataset import Array
from fedtail.data.feed import augment_draws
from fedtail.hardware import seeded
from fedtail.methods.hook_checks import HookError
from fedtail.rounds.memory import Memory
from fedtail.rounds.workspace import Workspace
from fedtail.seeds import generator

#: What stands in a part's place in the seed of the augmentation's draws. Stored runs depend on it.
_AUGMENTATION_PURPOSE = ""


@dataclass(frozen=True)
class Schedule:
    """One client's round, with its samples in the order that they are trained on."""

    #: The samples as positions among the client's own, and as rows of the workspace.
    indices: Array
    rows: Array
    #: The size of each batch. Every epoch ends with whatever is left, even one sample.
    sizes: list[int]
    #: Uniform draws with a row for each entry of `rows`: by part, and for the augmentation.
    random: dict[str, Array]
    augmentation: Array | None
    #: The client's class counts.
    counts: Array


class Scheduler:
    """Makes schedules. They depend on the seed, round and client, not on the runtime."""

    def __init__(self, workspace: Workspace) -> None:
        job = workspace.job
        self._workspace = workspace
        draws = {name: part.draws(job.task) for name, part in job.method.parts.items()}
        self._draws = {name: count for name, count in draws.items() if count}
        self.resamplers = job.method.using("resample")

    def schedule(self, client: str, memory: Memory) -> Schedule:
        """Return a client's schedule for the round that the workspace has received."""
        workspace = self._workspace
        training = workspace.job.training
        shard = workspace.samples.shards[client]
        rng = generator(workspace.job.seed, "order", workspace.round, client)
        epochs = [rng.permutation(len(shard)) for _ in range(training.epochs)]
        if self.resamplers:
            epochs = self._resampled(client, memory, epochs)
        sizes = []
        for order in epochs:
            full_batches, rest = divmod(len(order), training.batch_size)
            sizes += [training.batch_size] * full_batches
            if rest:
                sizes.append(rest)

        indices = np.concatenate(epochs)
        random = {
            part: self._uniform(part, client, (len(indices), count))
            for part, count in self._draws.items()
        }
        augmentation = None
        if training.augment != "none":
            shape = len(indices), augment_draws(training.augment)
            augmentation = self._uniform(_AUGMENTATION_PURPOSE, client, shape)
        counts = workspace.counts(shard)
        return Schedule(indices, shard[indices], sizes, random, augmentation, counts)

    def _resampled(self, client: str, memory: Memory, epochs: list[Array]) -> list[Array]:
        workspace = self._workspace
        workspace.load(memory.kept)
        resampled = []
        seed, device = workspace.job.seed, workspace.device
        with seeded(seed, "training", workspace.round, client, device=device):
            for epoch, shuffled in enumerate(epochs):
                order = torch.from_numpy(shuffled).to(device)
                for name, part in self.resamplers.items():
                    view = workspace.view(client, name, memory, ("resample", epoch))
                    order = part.resample(view, order)
                    if not isinstance(order, torch.Tensor) or order.is_floating_point():
                        raise HookError(f"{name}'s resample must return a tensor of positions.")
                resampled.append(order.cpu().numpy())
        return resampled

    def _uniform(self, purpose: str, client: str, shape: tuple[int, int]) -> Array:
        rng = generator(self._workspace.job.seed, "draws", purpose, self._workspace.round, client)
        return rng.random(shape, np.float32).clip(2.0**-25)
