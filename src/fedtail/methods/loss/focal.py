"""Focal loss (Lin et al., 2017)."""

from pydantic import Field
from torch import Tensor

from fedtail.methods.losses import class_shares
from fedtail.methods.part import Part
from fedtail.methods.views import Step, Tensors


class Focal(Part):
    """Weigh down the samples that the model already gets right.

    The loss is −(1 − p_y)^γ·ln p_y. Departure: p is a softmax and there is no class weight α, as
    is usual in long-tailed classification. The source uses sigmoids, for detection.
    """

    slot = "loss"

    gamma: float = Field(2.0, ge=0, description="γ; 0 gives cross-entropy")

    def loss(self, step: Step, state: Tensors) -> tuple[Tensor, Tensors]:
        likelihoods = step.logits.log_softmax(dim=-1)
        # The floor keeps the gradient finite at p_y = 1 when γ < 1.
        miss = (-likelihoods.expm1()).clamp_min(1e-12)
        terms = class_shares(step, step.logits) * miss**self.gamma * likelihoods
        return -step.mean(terms.sum(dim=-1)), state
