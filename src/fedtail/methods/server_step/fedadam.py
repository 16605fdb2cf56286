"""FedAdam, an adaptive step at the server (Reddi et al., 2021)."""

from pydantic import Field

from fedtail.methods.part import Part
from fedtail.methods.server_step.server_momentum import smooth, smoothed
from fedtail.methods.views import Server, Tensors


class FedAdam(Part):
    """Take each round's change as a gradient for Adam, without its bias correction.

    With Δ = average − θ: m ← β₁·m + (1 − β₁)·Δ, v ← β₂·v + (1 − β₂)·Δ², and θ ← θ + η·m/(√v + τ).

    Departures: v starts at zero, and BatchNorm's statistics take the plain average. `smoothing` is
    that of `server-momentum`, and is off by default.
    """

    slot = "server step"

    lr: float = Field(0.01, gt=0, description="η, the server's rate")
    momentum: float = Field(0.9, ge=0, lt=1, description="β₁")
    beta2: float = Field(0.99, ge=0, lt=1, description="β₂")
    tau: float = Field(1e-3, gt=0, description="τ; a larger one makes the step less adaptive")
    smoothing: float = Field(0.0, ge=0, lt=1, description="decay of the served moving average")

    def supports_multi_label(self) -> bool:
        return True

    def update(self, server: Server, average: Tensors) -> Tensors:
        means = server.state.setdefault("means", {})
        squares = server.state.setdefault("squares", {})
        updated = dict(average)
        for name in server.parameters:
            change = average[name] - server.model[name]
            means[name] = self.momentum * means.get(name, 0) + (1 - self.momentum) * change
            squares[name] = self.beta2 * squares.get(name, 0) + (1 - self.beta2) * change.square()
            step = means[name] / (squares[name].sqrt() + self.tau)
            updated[name] = server.model[name] + self.lr * step
        smooth(server, updated, self.smoothing)
        return updated

    def serve(self, server: Server) -> Tensors:
        return smoothed(server)
