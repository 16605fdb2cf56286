"""The features of a regression: a table's inputs, made linear in its cells again."""

from typing import Self

import torch
from torch import Tensor

from fedtail.data.preprocessing import Preprocessing
from fedtail.models.fixed.feature_map import FeatureMap

#: The end of the range of an input that has none.
_NO_BOUND = 1e30
#: A squeezed excess of this size stands for 10¹⁴ standard deviations. Larger ones would overflow.
_LARGEST_EXCESS = 3.5


class LinearInputs(FeatureMap):
    """Undo `squeezed`, by which an excess e beyond a column's range became ln(1 + ln(1 + e))."""

    #: The range of each input, in the inputs' own scale.
    lows: Tensor
    highs: Tensor

    @staticmethod
    def unfitted() -> dict[str, Tensor]:
        return {"lows": torch.zeros(0), "highs": torch.zeros(0)}

    @classmethod
    def of(cls, fitted: Preprocessing) -> Self:
        """Return the map for a table that is encoded in this way."""
        ends = torch.tensor([-_NO_BOUND, _NO_BOUND], dtype=torch.float64).repeat(*fitted.shape, 1)
        position = 0
        for index, column in enumerate(fitted.columns):
            bounds = fitted.ranges[index] if fitted.ranges else None
            if bounds is not None and column.categories is None:
                ends[position] = (ends.new_tensor(bounds) - fitted.mean[index]) / fitted.scale[
                    index
                ]
            position += column.width
        return cls(lows=ends[:, 0].clone(), highs=ends[:, 1].clone())

    def forward(self, inputs: Tensor) -> Tensor:
        inside = inputs.clamp(min=self.lows).clamp(max=self.highs)
        excess = inputs - inside
        return inside + excess.sign() * excess.abs().clamp(max=_LARGEST_EXCESS).expm1().expm1()
