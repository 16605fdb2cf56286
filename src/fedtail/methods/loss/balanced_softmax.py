"""Balanced softmax (Ren et al., 2020)."""

from pydantic import Field
from torch import Tensor

from fedtail.methods.losses import cross_entropy
from fedtail.methods.part import Part
from fedtail.methods.views import Step, Tensors


class BalancedSoftmax(Part):
    """Let the client's own class counts explain its class mix, so that the model need not.

    Trains on z_j + ln(n_j + 0.5) and predicts with z. Departures: the counts are the client's own
    and never leave it, and 0.5 is added so that an absent class stays finite.
    """

    slot = "loss"

    smoothing: float = Field(0.5, gt=0, description="added to every count")

    def balances(self) -> bool:
        return True

    def loss(self, step: Step, state: Tensors) -> tuple[Tensor, Tensors]:
        return cross_entropy(step, step.logits + (step.counts + self.smoothing).log()), state
