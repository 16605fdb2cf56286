"""The features of a private model. They depend on one sample alone, and are at most 1 long."""

from torch import Tensor

from fedtail.models.fixed.feature_map import FeatureMap


class UnitMap(FeatureMap):
    """Return each sample's inputs, scaled to length one."""

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.flatten(1)
        return inputs / inputs.square().sum(dim=1, keepdim=True).sqrt().clamp_min(1e-6)


class ClippedUnitMap(UnitMap):
    """For a table, whose declared ranges have been scaled to run from −1 to 1."""

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs.clamp(-1, 1))
