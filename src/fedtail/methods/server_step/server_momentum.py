"""Momentum at the server (FedAvgM; Hsu, Qi and Brown, 2019)."""

import math

import torch
from pydantic import Field

from fedtail.methods.part import Part
from fedtail.methods.views import Server, Tensors

#: However high the rate, a round takes no more than this share of the parameters.
_MOST_SHRINKAGE = 0.2
_PLENTY_FOR_AN_INPUT = 40


class ServerMomentum(Part):
    """Keep moving the global model in the direction that recent rounds agree on.

    v ← momentum·v + (average − θ), then θ ← θ + v. It applies to parameters only: BatchNorm's
    statistics take the plain average, so variances stay positive.

    Departure, off by default: with `smoothing` above 0, the served model is a moving average
    θ̄ ← d·θ̄ + (1 − d)·θ of the global ones, which calms the swings that momentum adds. In round t,
    d = min(smoothing, (t − 1)/(t + 3)), so that a short run does not lag. Clients never see it.

    Another, also off by default: `decay` takes δ·θ from each round's change, with
    δ = rate·decay·Σ_k w_k·n_k/N over the clients' weights w_k and sizes n_k. It acts as a Gaussian
    prior on the parameters, which keeps a small data set from being learned by heart. Where samples
    are plentiful it would only blur the rare classes, so past 40 of them for each of the model's d
    inputs, δ is multiplied by (40·d/N)².
    """

    slot = "server step"

    momentum: float = Field(0.8, ge=0, lt=1, description="the share of v that is kept")
    smoothing: float = Field(0.0, ge=0, lt=1, description="decay of the served moving average")
    decay: float = Field(0.0, ge=0, description="the pull of the parameters toward zero")

    def supports_multi_label(self) -> bool:
        return True

    def update(self, server: Server, average: Tensors) -> Tensors:
        """Return θ + v, and move the served average toward it."""
        velocity = server.state.setdefault("velocity", {})
        updated = dict(average)
        shrinkage = self._shrinkage(server)
        for name in server.parameters:
            change = average[name] - server.model[name]
            if shrinkage:
                change -= shrinkage * server.model[name]
            if name in velocity:
                velocity[name] = self.momentum * velocity[name] + change
            else:
                velocity[name] = change
            updated[name] = server.model[name] + velocity[name]
        smooth(server, updated, self.smoothing)
        return updated

    def _shrinkage(self, server: Server) -> float:
        """Return δ."""
        if not self.decay:
            return 0.0
        sizes = server.task.sizes
        typical = sum(weight * sizes[name] for name, weight in server.weights.items())
        samples = sum(sizes.values())
        scarcity = min(_PLENTY_FOR_AN_INPUT * math.prod(server.task.form.shape) / samples, 1)
        return min(server.rate * self.decay * typical / samples, _MOST_SHRINKAGE) * scarcity**2

    def serve(self, server: Server) -> Tensors:
        return smoothed(server)


def smooth(server: Server, updated: Tensors, smoothing: float) -> None:
    """Move the moving average of the global models toward the newest, unless `smoothing` is 0."""
    if not smoothing:
        return
    decay = min(smoothing, (server.round - 1) / (server.round + 3))
    before = server.state.get("smoothed", updated)
    server.state["smoothed"] = {
        name: torch.lerp(tensor, before[name], decay)
        for name, tensor in updated.items()
        if tensor.is_floating_point()
    }


def smoothed(server: Server) -> Tensors:
    """Return the moving average that `smooth` keeps, if it keeps one."""
    return dict(server.state.get("smoothed", {}))
