"""FedProx (Li et al., 2020)."""

from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from fedtail.methods.part import Part
from fedtail.methods.views import Step, Tensors


class FedProx(Part):
    """Keep each client near the model that it received.

    Adds (μ/2)·‖θ − θ_received‖² over all trainable parameters. Departure: every client runs all
    its epochs, so the source's stragglers are not simulated.
    """

    slot = "penalty"

    mu: float = Field(0.01, ge=0, description="μ, the strength of the pull")

    def supports_multi_label(self) -> bool:
        return True

    def loss(self, step: Step, state: Tensors) -> tuple[Tensor, Tensors]:
        distance = step.logits.new_zeros(())
        for name, value in step.parameters.items():
            distance = distance + F.mse_loss(value, step.received[name], reduction="sum")
        return self.mu / 2 * distance, state
