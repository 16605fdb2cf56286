"""Momentum at the server (FedAvgM; Hsu, Qi and Brown, 2019)."""

import torch
from pydantic import Field

from fedtail.methods.part import Part
from fedtail.methods.views import Server, Tensors


class ServerMomentum(Part):
    """Keep moving the global model in the direction that recent rounds agree on.

    v ← momentum·v + (average − θ), then θ ← θ + v. It applies to parameters only: BatchNorm's
    statistics take the plain average, so variances stay positive.

    Departure, off by default: with `smoothing` above 0, the served model is a moving average
    θ̄ ← d·θ̄ + (1 − d)·θ of the global ones, which calms the swings that momentum adds. In round t,
    d = min(smoothing, (t − 1)/(t + 3)), so that a short run does not lag. Clients never see it.
    """

    slot = "server step"

    momentum: float = Field(0.8, ge=0, lt=1, description="the share of v that is kept")
    smoothing: float = Field(0.0, ge=0, lt=1, description="decay of the served moving average")

    def update(self, server: Server, average: Tensors) -> Tensors:
        """Return θ + v, and move the served average toward it."""
        velocity = server.state.setdefault("velocity", {})
        updated = dict(average)
        for name in server.parameters:
            change = average[name] - server.model[name]
            if name in velocity:
                velocity[name] = self.momentum * velocity[name] + change
            else:
                velocity[name] = change
            updated[name] = server.model[name] + velocity[name]
        if self.smoothing:
            decay = min(self.smoothing, (server.round - 1) / (server.round + 3))
            before = server.state.get("smoothed", updated)
            server.state["smoothed"] = {
                name: torch.lerp(tensor, before[name], decay)
                for name, tensor in updated.items()
                if tensor.is_floating_point()
            }
        return updated

    def serve(self, server: Server) -> Tensors:
        return dict(server.state.get("smoothed", {}))
