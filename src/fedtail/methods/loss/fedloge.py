"""FedLoGe, joint local and generic learning (Xiao et al., 2024)."""

import math

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from fedtail.methods.geometry.simplex import frame, spread_out
from fedtail.methods.losses import cross_entropy
from fedtail.methods.part import Need, Part
from fedtail.methods.views import Client, Server, Step, Task, Tensors
from fedtail.models.classifier import EXTRAS, HEAD_BIAS, HEAD_WEIGHT

#: The bias with which a personal model rules a class out.
_RULED_OUT = -1e4
_LOCAL_WEIGHT, _LOCAL_BIAS = "fedloge_weight", "fedloge_bias"


class FedLoGe(Part):
    """Train the backbone against a fixed sparse frame, and fit a global and a local head beside it.

    The loss is CE(Sᵀh) + CE(ψ(h̄)) + CE(φ_k(h̄)), where h̄ is the feature h without a gradient. S is
    a frozen frame in which a random share of the entries is zero. The linear head ψ is averaged,
    and φ_k stays at client k. The global model serves ψ with every row scaled to one length.

    Client k's personal model multiplies row c of the served ψ by the length of row c of φ_k, and
    adds φ_k's logits. It rules out the classes that the client lacks. `--client NAME` opens it.

    Departures from the released code: S's columns are spread by repulsion and not by Adam, and it
    has no random bias. Their length there is 0.1, which is far too short for a perceptron on
    Fashion's validation data, so the default is 1. φ_k starts at zero. The classes to rule out come
    from a client's training samples, where the release reads its test samples. To rerun the paper's
    ResNet, set `frame_length=0.1`.
    """

    slot = "loss"

    sparsity: float = Field(0.6, ge=0, lt=1, description="the share of S that is zero")
    frame_length: float = Field(1.0, gt=0, description="the length of S's columns")
    row_length: float = Field(1.7, gt=0, description="the length of the served head's rows")

    def needs(self) -> set[Need]:
        return {"linear head", "shared head"}

    def balances(self) -> bool:
        return True

    def extras(self, task: Task) -> Tensors:
        classes = len(task.classes)
        return {
            _LOCAL_WEIGHT: torch.zeros(classes, task.features),
            _LOCAL_BIAS: torch.zeros(classes),
        }

    def keeps(self, name: str) -> bool:
        return name.startswith(EXTRAS) and name.endswith((_LOCAL_WEIGHT, _LOCAL_BIAS))

    def announce(self, server: Server) -> Tensors:
        """Return S, which is drawn in the first round."""
        if "frame" not in server.state:
            shape = server.task.features, len(server.task.classes)
            dense = frame(torch.from_numpy(server.rng.standard_normal(shape)))
            # Every column loses equally many entries, so that none is left empty.
            ranks = torch.from_numpy(server.rng.random(shape)).argsort(dim=0)
            is_free = ranks >= math.floor(self.sparsity * len(ranks))
            server.state["frame"] = (self.frame_length * spread_out(dense, is_free)).float()
        return {"frame": server.state["frame"]}

    def loss(self, step: Step, state: Tensors) -> tuple[Tensor, Tensors]:
        fixed = step.features.detach()
        by_frame = step.features @ step.announced["frame"]
        by_global = F.linear(fixed, step.parameters[HEAD_WEIGHT], step.parameters[HEAD_BIAS])
        by_local = F.linear(fixed, step.extras[_LOCAL_WEIGHT], step.extras[_LOCAL_BIAS])
        terms = [cross_entropy(step, logits) for logits in (by_frame, by_global, by_local)]
        return torch.stack(terms).sum(), state

    def serve(self, server: Server) -> Tensors:
        return {HEAD_WEIGHT: self.row_length * F.normalize(server.model[HEAD_WEIGHT], dim=1)}

    def personalise(self, client: Client) -> Tensors:
        """Return the served head, scaled by the local one and added to it."""
        weight, bias = client.extras[_LOCAL_WEIGHT], client.extras[_LOCAL_BIAS]
        if not weight.any():
            # The client has not taken part yet, so its local head says nothing.
            return {name: client.received[name] for name in (HEAD_WEIGHT, HEAD_BIAS)}
        lengths = weight.norm(dim=1, keepdim=True)
        bias = client.received[HEAD_BIAS] + bias
        return {
            HEAD_WEIGHT: lengths * client.received[HEAD_WEIGHT] + weight,
            HEAD_BIAS: bias.masked_fill(client.counts == 0, _RULED_OUT),
        }
