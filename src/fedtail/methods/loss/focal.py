"""Focal loss (Lin et al., 2017)."""

from pydantic import Field
from torch import Tensor

from fedtail.data.targets import MultiTarget
from fedtail.methods.losses import class_shares
from fedtail.methods.part import Part
from fedtail.methods.views import Step, Tensors


class Focal(Part):
    """Weigh down the samples that the model already gets right.

    The loss is −(1 − p_y)^γ·ln p_y. Departure: p is a softmax and there is no class weight α, as
    is usual in long-tailed classification. The source uses sigmoids, for detection. With several
    labels p is a sigmoid here too, and the loss sums over a sample's known labels.

    With several labels, each known label's term is weighted by (1 − p)^γ, where p is the
    probability given to that label's true value.
    """

    slot = "loss"

    gamma: float = Field(2.0, ge=0, description="γ; 0 gives cross-entropy")

    def supports_multi_label(self) -> bool:
        return True

    def loss(self, step: Step, state: Tensors) -> tuple[Tensor, Tensors]:
        if step.labels.ndim == step.logits.ndim:
            terms = self._focused(MultiTarget.mark_log_likelihoods(step.logits, step.labels))
        else:
            terms = class_shares(step, step.logits) * self._focused(step.logits.log_softmax(dim=-1))
        return -step.mean(terms.sum(dim=-1)), state

    def _focused(self, log_likelihoods: Tensor) -> Tensor:
        """Return (1 − p)^γ·ln p, given ln p."""
        # The floor keeps the gradient finite at p = 1 when γ < 1.
        miss = (-log_likelihoods.expm1()).clamp_min(1e-12)
        return miss.pow(self.gamma) * log_likelihoods
