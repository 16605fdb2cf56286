"""The features of a table's rows that `direct` fits its heads on."""

import torch
from torch import Tensor

from fedtail.models.fixed.joined_map import JoinedMap, narrowed
from fedtail.models.fixed.table_map import bin_numbers


class RowMap(JoinedMap):
    """Return the whole row, and then a `TableMap`'s features of the `narrowed` row:

        features = [inputs, bins, x, x·linear, ReLU(x·directions + offsets)]

    The units come last, so that no feature's position depends on their number.
    """

    def forward(self, inputs: Tensor) -> Tensor:
        narrow = narrowed(inputs, self.kept, self.wide, self.projection, self.shift)
        bins = bin_numbers(narrow, self.edges)
        encoded = self.encode(narrow, bins)
        units = torch.relu(encoded @ self.directions + self.offsets)
        features = [inputs, bins.to(inputs.dtype), encoded, encoded @ self.linear, units]
        return torch.cat(features, dim=1)
