"""MOON, model-contrastive learning (Li, He and Song, 2021)."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from fedtail.methods.part import Part
from fedtail.methods.views import Client, Step, Task, Tensors

_HAS_TRAINED = "has trained"


class Moon(Part):
    """Keep a sample's features nearer to the received model's than to the client's last model's.

    Adds μ·mean[−ln(e^(s_g/τ)/(e^(s_g/τ) + e^(s_p/τ)))]. s_g is the cosine of the features with
    those under the received parameters, and s_p with those under the parameters that ended the
    client's last round. Neither of those takes a gradient. A client's first round adds nothing.
    Each client keeps its last model.

    Departures: there is no projection between the features and the cosines, and in the two other
    passes BatchNorm uses the batch's statistics.
    """

    slot = "penalty"

    mu: float = Field(1.0, ge=0, description="μ, the strength of the term")
    temperature: float = Field(0.5, gt=0, description="τ")

    def supports_multi_label(self) -> bool:
        return True

    def client_state(self, task: Task) -> Tensors:
        backbone = [name for name in task.shapes if name.startswith("backbone.")]
        previous = {name: torch.zeros(task.shapes[name]) for name in backbone}
        return previous | {_HAS_TRAINED: torch.zeros(())}

    def loss(self, step: Step, state: Tensors) -> tuple[Tensor, Tensors]:
        previous = {name: tensor for name, tensor in state.items() if name != _HAS_TRAINED}
        with torch.no_grad():
            as_received, _ = step.forward(parameters=step.received)
            as_before, _ = step.forward(parameters=previous)
        toward = F.normalize(as_received, dim=1) - F.normalize(as_before, dim=1)
        lead = (F.normalize(step.features, dim=1) * toward).sum(dim=1)
        contrast = -step.mean(F.logsigmoid(lead / self.temperature))
        return self.mu * state[_HAS_TRAINED] * contrast, state

    def after_training(self, client: Client) -> Tensors:
        """Return the trained backbone, as the next round's last model."""
        names = [name for name in client.state if name != _HAS_TRAINED]
        previous = {name: client.trained[name].clone() for name in names}
        return previous | {_HAS_TRAINED: torch.ones_like(client.state[_HAS_TRAINED])}
