"""FedLC, logit calibration (Zhang et al., 2022)."""

from pydantic import Field
from torch import Tensor

from fedtail.methods.losses import cross_entropy
from fedtail.methods.part import Part
from fedtail.methods.views import Step, Tensors


class FedLc(Part):
    """Lower each logit by a margin that grows as the class gets rarer at the client.

    Cross-entropy on z_j − τ·n_j^(−¼), with the client's own counts floored at 1e-8, so a class
    that it lacks drops out of its softmax. Departure: the softmax keeps the true class in its
    denominator, which bounds the loss below.
    """

    slot = "loss"

    tau: float = Field(1.0, ge=0, description="τ, the size of the margins")
    floor: float = Field(1e-8, gt=0, description="the count used for an absent class")

    def loss(self, step: Step, state: Tensors) -> tuple[Tensor, Tensors]:
        margins = self.tau * step.counts.clamp_min(self.floor) ** -0.25
        return cross_entropy(step, step.logits - margins), state
