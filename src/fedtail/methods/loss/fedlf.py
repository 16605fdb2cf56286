"""FedLF, adaptive logits and feature optimisation (Lu et al., 2024)."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from fedtail.methods.geometry.class_features import class_means
from fedtail.methods.losses import class_shares, cross_entropy
from fedtail.methods.part import Need, Part
from fedtail.methods.views import Client, Step, Task, Tensors
from fedtail.models.classifier import HEAD_WEIGHT

_WIDEST_MARGIN = 100.0


class FedLf(Part):
    """Damp the logits of a client's rare classes, and keep features clustered and uncorrelated.

    The loss is CE(a ⊙ Wh) + centre·L_centre + decorrelation·L_decor, where
    a_c = ρ + (1 − ρ)·n_c/max n over the client's own counts. The head's bias does not train.

    L_centre is cross-entropy on −‖h − μ_c‖ − Δ·[c = y]. The μ_c are the client's class means under
    the received model, and zero for a class that it lacks. Δ is the largest distance between two of
    them, and at most 100. L_decor is the mean square of the off-diagonal entries of XᵀX, over the
    batch size, where X is the batch's features with standardised columns.

    Departure: the released code has ρ = 0.25. With a perceptron on Fashion-MNIST's validation data
    that lost much recall of the commonest classes, so the default is 0.6. To rerun the paper's
    ResNet, set `rho=0.25`.
    """

    slot = "loss"

    rho: float = Field(0.6, ge=0, le=1, description="ρ, the factor of an absent class's logit")
    centre: float = Field(0.01, ge=0, description="the weight of L_centre")
    decorrelation: float = Field(0.01, ge=0, description="the weight of L_decor")

    def needs(self) -> set[Need]:
        return {"linear head"}

    def client_state(self, task: Task) -> Tensors:
        return {
            "means": torch.zeros(len(task.classes), task.features),
            "margin": torch.zeros(()),
            "round": torch.zeros((), dtype=torch.int64),
        }

    def resample(self, client: Client, order: Tensor) -> Tensor:
        """Put the μ_c and Δ in the state before a round's first epoch, and keep the order."""
        if client.state["round"] != client.round:
            means = class_means(client.features(), client)
            client.state["means"].copy_(means)
            client.state["margin"].copy_(_distances(means, means).max().clamp_max(_WIDEST_MARGIN))
            client.state["round"].fill_(client.round)
        return order

    def loss(self, step: Step, state: Tensors) -> tuple[Tensor, Tensors]:
        factors = self.rho + (1 - self.rho) * step.counts / step.counts.max()
        damped = factors * F.linear(step.features, step.parameters[HEAD_WEIGHT])
        nearness = -_distances(step.features, state["means"])
        with_margin = nearness - state["margin"] * class_shares(step, nearness)
        total = cross_entropy(step, damped) + self.centre * cross_entropy(step, with_margin)
        return total + self.decorrelation * _correlation(step), state


def _distances(points: Tensor, means: Tensor) -> Tensor:
    """Return each point's distance to each mean, with a finite gradient where they coincide."""
    squares = points.square().sum(dim=1, keepdim=True) + means.square().sum(dim=1)
    return ((squares - 2 * points @ means.T).clamp_min(0) + 1e-8).sqrt()


def _correlation(step: Step) -> Tensor:
    """Return L_decor, which is 0 for a lone sample."""
    samples = step.mask.sum()
    width = step.features.shape[1]
    centred = (step.features - step.mask @ step.features / samples) * step.mask[:, None]
    variances = centred.square().sum(dim=0) / (samples - 1).clamp_min(1)
    standard = centred * (variances + 1e-8).rsqrt()
    # XᵀX has the same sum of squares as XXᵀ, which is far smaller.
    squares = (standard @ standard.T).square().sum()
    diagonal = standard.square().sum(dim=0).square().sum()
    return (squares - diagonal) / max(width * (width - 1), 1) / samples
