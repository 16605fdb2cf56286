"""DisA, distribution alignment toward a simplex frame (Gao et al., 2024)."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from fedtail.methods.geometry.simplex import frame
from fedtail.methods.part import Part
from fedtail.methods.views import Server, Step, Tensors


class Disa(Part):
    """Pull a batch's features toward evenly spread directions, by optimal transport.

    Adds weight·Σ_ij T_ij·D_ij. D_ij = 1 − cos(h̃_i, m_j), where h̃ is the feature standardised over
    the batch and the m_j are a fixed simplex frame. T is the Sinkhorn plan for uniform marginals.
    A batch of one adds nothing.

    Departures: the server draws the frame and all clients share it; with fewer features than
    classes the m_j are spread by repulsion; the gradient flows through D and not through T; and
    the head is trained, which the released code omits.
    """

    slot = "penalty"

    weight: float = Field(0.1, ge=0, description="strength of the term")
    epsilon: float = Field(1.0, ge=0.05, description="ε, Sinkhorn's entropy weight")
    iterations: int = Field(10, ge=1, description="Sinkhorn iterations; raise it for a small ε")

    def supports_multi_label(self) -> bool:
        return True

    def announce(self, server: Server) -> Tensors:
        """Return the frame, which is drawn in the first round."""
        if "frame" not in server.state:
            start = server.rng.standard_normal((server.task.features, len(server.task.classes)))
            server.state["frame"] = frame(torch.from_numpy(start)).float()
        return {"frame": server.state["frame"]}

    def loss(self, step: Step, state: Tensors) -> tuple[Tensor, Tensors]:
        """Return the weighted cost of moving the batch's features to the frame."""
        samples = step.mask.sum()
        rows = step.mask / samples
        centred = step.features - rows @ step.features
        scaled = centred * (rows @ centred.square() + 1e-5).rsqrt()
        cost = 1 - F.normalize(scaled, dim=1) @ step.announced["frame"]

        kernel = (-cost.detach() / self.epsilon).exp()
        left = rows
        for _ in range(self.iterations):
            right = 1 / (kernel.shape[1] * (left @ kernel))
            left = rows / (kernel @ right)
        plan = left[:, None] * kernel * right
        # A tensor, not an `if`, so that many clients can take the step in one batched call.
        has_several = samples > 1
        return self.weight * (plan * cost).sum() * has_several, state
