"""Fixed features of a table's rows that also hold the features of texts or images."""

import torch
from torch import Tensor

from fedtail.models.fixed.table_map import TableMap

#: Each block of features is narrowed to this many columns, if it has more.
COMPONENTS = 12


class JoinedMap(TableMap):
    """Return a `TableMap`'s features of the `narrowed` row, with the whole row before the bins."""

    kept: Tensor
    wide: Tensor
    projection: Tensor
    shift: Tensor

    @staticmethod
    def unfitted() -> dict[str, Tensor]:
        positions = {name: torch.empty(0, dtype=torch.int64) for name in ("kept", "wide")}
        narrowing = {"projection": torch.empty(0, 0), "shift": torch.empty(0)}
        return TableMap.unfitted() | positions | narrowing

    def forward(self, inputs: Tensor) -> Tensor:
        narrow = narrowed(inputs, self.kept, self.wide, self.projection, self.shift)
        features, columns = super().forward(narrow), narrow.shape[1]
        return torch.cat([features[:, :-columns], inputs, features[:, -columns:]], dim=1)


def narrowed(
    inputs: Tensor, kept: Tensor, wide: Tensor, projection: Tensor, shift: Tensor
) -> Tensor:
    """Return the `kept` inputs, and then a projection of the `wide` ones."""
    if wide.shape[0] == 0:
        return inputs.index_select(1, kept)
    components = inputs.index_select(1, wide) @ projection + shift
    return torch.cat([inputs.index_select(1, kept), components], dim=1)
