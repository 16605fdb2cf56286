"""Where trained models wait between their clients' reports and the server's request."""

from dataclasses import dataclass
from pathlib import Path

import torch

from fedtail.federation.messages import Packed

#: A round's models stay in memory up to this many bytes in all. Past it, they all go to disk.
MEMORY_BUDGET = 256 << 20


@dataclass(frozen=True)
class Parked:
    """A group's models, with a row for each client. The floats may be in a file."""

    floats: torch.Tensor | Path
    integers: torch.Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype

    def fetch(self) -> Packed:
        if not isinstance(self.floats, Path):
            return Packed(self.floats, self.integers)
        floats = torch.empty(self.shape, dtype=self.dtype)
        with self.floats.open("rb") as stream:
            if stream.readinto(floats.numpy().data.cast("B")) != floats.nbytes:
                raise OSError(f"{self.floats} was cut short while the run was using it")
        return Packed(floats, self.integers)


def park(models: Packed, file: Path | None) -> Parked:
    """Keep models in memory, or in `file` if one is given."""
    if file is not None:
        file.write_bytes(models.floats.numpy().data)
    return Parked(file or models.floats, models.integers, models.floats.shape, models.floats.dtype)
