"""τ-normalisation of the head (Kang et al., 2020)."""

import torch
from pydantic import Field

from fedtail.methods.part import Need, Part
from fedtail.methods.views import Server, Tensors
from fedtail.models.classifier import HEAD_BIAS, HEAD_WEIGHT


class TauNorm(Part):
    """Serve the head with its rows evened out, since common classes grow longer ones.

    Serves w_j/‖w_j‖^τ with no bias. Departure: τ is fixed, where the source picks it on validation
    data. `--select` over `tau-norm.tau` does that.
    """

    slot = "served head"

    tau: float = Field(1.0, ge=0, description="τ; 1 gives every row the same length")

    def needs(self) -> set[Need]:
        return {"linear head", "shared head"}

    def balances(self) -> bool:
        return True

    def serve(self, server: Server) -> Tensors:
        weight = server.model[HEAD_WEIGHT]
        divisors = (weight.norm(dim=1, keepdim=True) ** self.tau).clamp_min(1e-12)
        return {
            HEAD_WEIGHT: weight / divisors,
            HEAD_BIAS: torch.zeros_like(server.model[HEAD_BIAS]),
        }
