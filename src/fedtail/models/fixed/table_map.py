"""Fixed features of a table's rows."""

import torch
from torch import Tensor

from fedtail.models.fixed.feature_map import FeatureMap

#: The most quantile bins in a column. It is a power of two, for the search in `bin_numbers`.
BINS = 256
#: The edge above a column's last bin, which no value passes.
NO_EDGE = 1e30


class TableMap(FeatureMap):
    """Return a row's smooth encoding x, random units of x, linear features of x, and its bins.

        x = level of the value's bin + slope·z/√(1 + z²/9)
        features = [x, ReLU(x·directions + offsets), x·linear, bins]

    `edges` and `levels` have a row for each column and an entry for each bin.
    """

    edges: Tensor
    levels: Tensor
    slopes: Tensor
    directions: Tensor
    offsets: Tensor
    linear: Tensor

    @staticmethod
    def unfitted() -> dict[str, Tensor]:
        matrices = {name: torch.empty(0, 0) for name in ("edges", "levels", "directions", "linear")}
        return matrices | {"slopes": torch.empty(0), "offsets": torch.empty(0)}

    def encode(self, inputs: Tensor, bins: Tensor) -> Tensor:
        """Return x for rows whose bins are known."""
        bounded = inputs.clamp(-1e6, 1e6)
        clipped = bounded / torch.sqrt(1 + bounded.square() / 9)
        return _look_up(self.levels, bins) + self.slopes * clipped

    def forward(self, inputs: Tensor) -> Tensor:
        bins = bin_numbers(inputs, self.edges)
        encoded = self.encode(inputs, bins)
        units = torch.relu(encoded @ self.directions + self.offsets)
        return torch.cat([encoded, units, encoded @ self.linear, bins.to(inputs.dtype)], dim=1)


def bin_numbers(inputs: Tensor, edges: Tensor) -> Tensor:
    """Count the edges below each value. ONNX has no such operator, so it gets a binary search."""
    if not torch.compiler.is_exporting():
        # The last edge is left out, as it is by the search below.
        return torch.searchsorted(edges[:, :-1].contiguous(), inputs.T.contiguous()).T
    bins = torch.zeros_like(inputs, dtype=torch.int64)
    step = edges.shape[1] // 2
    while step:
        passed = inputs > _look_up(edges, bins + (step - 1))
        bins = bins + step * passed.long()
        step //= 2
    return bins


def _look_up(table: Tensor, bins: Tensor) -> Tensor:
    return table.T.gather(0, bins)
