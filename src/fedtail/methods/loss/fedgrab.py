"""Fed-GraB, the self-adjusting gradient balancer (Xiao et al., 2023)."""

import math
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from fedtail.methods.losses import class_shares
from fedtail.methods.part import Need, Part
from fedtail.methods.views import Server, Step, Task, Tensors
from fedtail.models.classifier import HEAD_WEIGHT

#: With `bypass=rank`, the chance that the rarest class is bypassed. The commonest always is.
_RAREST_BYPASS = 0.3


class FedGrab(Part):
    """Balance each class's positive and negative gradients with a PID controller at each client.

    The loss is one-against-rest sigmoid cross-entropy, with logit gradient g = (σ(z) − y)/B. Each
    client keeps totals P_j and N_j of its positive and negative |g| across rounds. At each batch,
    e_j = N_j − P_j and u_j = kp·e_j + ki·Σe_j + kd·Δe_j. Positive entries of g are scaled by φ(u_j)
    and negative ones by φ(−u_j), with φ(x) = 10·σ(x/2 − ln 9). With probability π_j the class is
    bypassed: nothing is scaled and its totals stand still.

    The prior analyser sets π_j to row j's share of the global head's summed row norms. The
    released code goes by class rank instead, from 1 down to about 0.3; that is `bypass=rank`.

    Departures from the released code: the head is trained, and weights stay with their clients.
    Its kp is 10, at a rate of 0.01. At the ten times higher rates used here that gain makes the
    controller swing, so the default is 1. The papers' experiments set 10.
    """

    slot = "loss"

    bypass: Literal["prior", "rank"] = Field("prior", description="where π comes from")
    kp: float = Field(1.0, ge=0, description="proportional gain")
    ki: float = Field(0.01, ge=0, description="integral gain")
    kd: float = Field(0.1, ge=0, description="derivative gain")

    def needs(self) -> set[Need]:
        return {"shared head" if self.bypass == "prior" else "class counts"}

    def announce(self, server: Server) -> Tensors:
        norms = server.model[HEAD_WEIGHT].norm(dim=1)
        if self.bypass == "prior":
            return {"bypass": norms / norms.sum().clamp_min(1e-12)}
        assert server.task.counts is not None
        ranks = server.task.counts.argsort(descending=True, stable=True).argsort()
        return {"bypass": torch.linspace(1, _RAREST_BYPASS, len(ranks), dtype=norms.dtype)[ranks]}

    def client_state(self, task: Task) -> Tensors:
        # Only N − P is ever used, and keeping the difference itself loses no precision.
        return {name: torch.zeros(len(task.classes)) for name in ("error", "sum", "previous")}

    def draws(self, task: Task) -> int:
        return len(task.classes)

    def loss(self, step: Step, state: Tensors) -> tuple[Tensor, Tensors]:
        error = state["error"]
        integral = state["sum"] + error
        control = self.kp * error + self.ki * integral + self.kd * (error - state["previous"])
        bypassed = step.random[0] < step.announced["bypass"]

        positive = class_shares(step, step.logits)
        gain = 10 * torch.sigmoid((2 * positive - 1) * control / 2 - math.log(9))
        gradient = (
            (step.logits.detach().sigmoid() - positive) * step.mask[:, None] / step.mask.sum()
        )
        gradient = torch.where(bypassed, gradient, gain * gradient)

        # Negative samples have g > 0 and positive ones g < 0, so the sum of g is ΔN − ΔP.
        moved = error + gradient.sum(dim=0).masked_fill(bypassed, 0)
        # This scalar has exactly `gradient` as its derivative in the logits.
        return (gradient * step.logits).sum(), {"error": moved, "sum": integral, "previous": error}
