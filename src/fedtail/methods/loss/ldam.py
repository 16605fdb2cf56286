"""LDAM, the label-distribution-aware margin loss (Cao et al., 2019)."""

import torch
from pydantic import Field
from torch import Tensor, nn

from fedtail.methods.losses import class_shares, cross_entropy
from fedtail.methods.part import Part
from fedtail.methods.views import Step, Tensors
from fedtail.models.heads import CosineHead


class Ldam(Part):
    """Demand a wider margin for rarer classes, on a cosine head.

    Cross-entropy on s·(cos_j − Δ_j·[j = y]), with Δ_j = margin·(n_min/n_j)^¼. Departures: the
    counts are the client's own, n_min is over the classes that it has, and the source's deferred
    re-weighting is not applied.
    """

    slot = "loss"

    margin: float = Field(0.5, ge=0, description="the rarest class's margin")
    scale: float = Field(30.0, gt=0, description="s, the scale of the cosines")

    def head(self, features: int, classes: int) -> nn.Module:
        return CosineHead(features, classes, self.scale)

    def loss(self, step: Step, state: Tensors) -> tuple[Tensor, Tensors]:
        counts = step.counts.masked_fill(step.counts == 0, torch.inf)
        margins = self.scale * self.margin * (counts.min() / counts) ** 0.25
        return cross_entropy(step, step.logits - margins * class_shares(step, step.logits)), state
