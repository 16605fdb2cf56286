"""SCAFFOLD, control variates against client drift (Karimireddy et al., 2020)."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedtail.methods.part import Part
from fedtail.methods.views import Client, Server, Step, Task, Tensors

_CHANGE = "control change"


class Scaffold(Part):
    """Correct each step by how the client's gradients have differed from everyone's.

    A step follows g − c_k + c. After T steps at rate η, c_k ← c_k − c + (θ_received − θ)/(T·η),
    which is the source's option II. The server keeps c as the mean of all clients' c_k. They start
    at zero. Clients receive and send twice as much as under plain averaging.

    Departures: that mean is weighted by the clients' sizes, as their models are. With local
    momentum m, T becomes Σ_t (1 − m^t)/(1 − m), the distance that a steady gradient covers.
    """

    slot = "penalty"

    def supports_multi_label(self) -> bool:
        return True

    def discloses(self) -> Mapping[str, str]:
        return {_CHANGE: "the change in its control, which follows from its trained model"}

    def client_state(self, task: Task) -> Tensors:
        return {name: torch.zeros(shape) for name, shape in task.shapes.items()}

    def announce(self, server: Server) -> Tensors:
        """Return c for each shared parameter."""
        if not server.state:
            names = [name for name in server.parameters if name in server.task.shapes]
            server.state.update({name: torch.zeros_like(server.model[name]) for name in names})
        return dict(server.state)

    def loss(self, step: Step, state: Tensors) -> tuple[Tensor, Tensors]:
        """Return ⟨θ, c − c_k⟩, whose gradient is the correction."""
        product = step.logits.new_zeros(())
        for name in sorted(step.announced):
            product = product + (step.parameters[name] * (step.announced[name] - state[name])).sum()
        return product, state

    def after_training(self, client: Client) -> Tensors:
        changes = _control_changes(client)
        return {name: control + changes.get(name, 0) for name, control in client.state.items()}

    def tally(self, client: Client) -> Tensors:
        """Return n_k times the change in c_k, as one vector."""
        changes = [change.flatten() for change in _control_changes(client).values()]
        return {_CHANGE: len(client.labels) * torch.cat([client.counts[:0], *changes])}

    def update(self, server: Server, average: Tensors) -> Tensors:
        """Move c by the participants' changes. The average is left as it is."""
        controls = dict(sorted(server.state.items()))
        mean_change = server.totals[_CHANGE] / sum(server.task.sizes.values())
        changes = mean_change.split([control.numel() for control in controls.values()])
        for (name, control), change in zip(controls.items(), changes, strict=True):
            server.state[name] = control + change.view_as(control).to(control)
        return average


def _control_changes(client: Client) -> Tensors:
    """Return the change in c_k for each shared parameter, in the order of their names."""
    momentum = client.momentum
    steps = range(1, max(client.steps_taken, 1) + 1)
    distance = client.rate * sum((1 - momentum**step) / (1 - momentum) for step in steps)
    return {
        name: (client.received[name] - client.trained[name]) / distance - client.announced[name]
        for name in sorted(client.announced)
    }
