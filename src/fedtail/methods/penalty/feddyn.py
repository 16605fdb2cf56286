"""FedDyn, dynamic regularisation (Acar et al., 2021)."""

import torch
from pydantic import Field
from torch import Tensor

from fedtail.methods.penalty.fedprox import FedProx
from fedtail.methods.views import Client, Server, Step, Task, Tensors


class FedDyn(FedProx):
    """Tilt each client's loss until its minimum is the federation's.

    Adds (μ/2)·‖θ − θ_received‖² − ⟨g_k, θ⟩, and after training g_k ← g_k − μ·(θ − θ_received). The
    server keeps d ← d + s·(average − θ_received), and the next model is average + d. Here s is the
    share of all samples that the averaged clients hold, and d is the source's −h/α.

    Departures: clients count by their sizes, where the source counts them equally, and BatchNorm's
    statistics take the plain average. A client that an intervention drops still moves its g_k.
    The usual μ of 0.01 suits long local training. With few steps a round it leaves d almost
    undamped, so the default is 0.1, which was chosen on Fashion-MNIST's validation data with one
    epoch a round. Each client keeps as much state as the model has parameters.
    """

    mu: float = Field(0.1, gt=0, description="μ, the source's α")

    def client_state(self, task: Task) -> Tensors:
        return {name: torch.zeros(shape) for name, shape in task.shapes.items()}

    def loss(self, step: Step, state: Tensors) -> tuple[Tensor, Tensors]:
        term, _ = super().loss(step, state)
        for name, parameter in step.parameters.items():
            term = term - (state[name] * parameter).sum()
        return term, state

    def after_training(self, client: Client) -> Tensors:
        return {
            name: tilt - self.mu * (client.trained[name] - client.received[name])
            for name, tilt in client.state.items()
        }

    def update(self, server: Server, average: Tensors) -> Tensors:
        """Return average + d."""
        sizes = server.task.sizes
        averaged = sum(sizes[name] for name, weight in server.weights.items() if weight > 0)
        share = averaged / sum(sizes.values())
        updated = dict(average)
        for name in server.parameters:
            change = average[name] - server.model[name]
            server.state[name] = server.state.get(name, 0) + share * change
            updated[name] = average[name] + server.state[name]
        return updated
