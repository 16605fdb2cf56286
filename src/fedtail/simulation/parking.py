"""Where trained models wait between their clients' reports and the server's request."""

from dataclasses import dataclass
from pathlib import Path

import torch

from fedtail.methods.views import Tensors
from fedtail.rounds.packing import FLOATS

#: A round's models stay in memory up to this many bytes in all. Past it, they all go to disk.
MEMORY_BUDGET = 256 << 20
#: They stay on a GPU, and are averaged there, if they take up to this share of its free memory.
GPU_SHARE = 0.25


@dataclass(frozen=True)
class Parked:
    """A group's packed models, with a row for each client."""

    in_memory: Tensors
    #: The file that holds the floats, if they are not in memory.
    file: Path | None = None
    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32

    def fetch(self) -> Tensors:
        """Return the models."""
        if self.file is None:
            return self.in_memory
        floats = torch.empty(self.shape, dtype=self.dtype)
        with self.file.open("rb") as stream:
            if stream.readinto(floats.numpy().data.cast("B")) != floats.nbytes:
                raise OSError(f"{self.file} was cut short while the run was using it")
        return {FLOATS: floats, **self.in_memory}


def park(models: Tensors, file: Path | None, on_device: bool = False) -> Parked:
    """Keep models where they are, or else in the host's memory, or in `file` if one is given."""
    if on_device:
        return Parked(models)
    models = {name: vector.cpu() for name, vector in models.items()}
    if file is None or FLOATS not in models:
        return Parked(models)
    floats = models[FLOATS]
    file.write_bytes(floats.numpy().data)
    rest = {name: vector for name, vector in models.items() if name != FLOATS}
    return Parked(rest, file, floats.shape, floats.dtype)
