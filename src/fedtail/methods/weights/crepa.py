"""CRePA, the client re-weighted prior analyser (section 3.2 and Algorithm 1 of its paper)."""

import math
from collections.abc import Mapping
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from fedtail.methods.balanced_gradient import (
    BALANCED_GRADIENT,
    balanced_gradient,
    class_weights,
    comparison_needs,
)
from fedtail.methods.gradients import remember_global_gradient, row_cosines, standardised
from fedtail.methods.part import Need, Part
from fedtail.methods.views import Client, Server, Task, Tensors

#: Under the printed objective, the least that a weight (which starts at 1) can fall to.
_FLOOR = 1e-3
_MIN_DEVIATION = 1e-3
_COLUMNS = ("crepa_score", "crepa_mean", "crepa_deviation")


class Crepa(Part):
    """Learn a Gaussian over each client's weight from how its head gradient agrees with the rest.

    It is from "A General Aggregation Federated Learning Intervention Algorithm based on
    do-Calculus". A client's score is B_k = β·S_tail + (1 − β)·S_rest. Each S sums, over the tail
    classes or the others, the cosine between that class's row of the client's head gradient G_k and
    of last round's weighted mean G_g. One SGD step a round trains each participant's mean μ_k and
    deviation σ_k, through M reparameterised draws x = μ + σ·ε.

    `printed` is the paper's Equation 5: Σ_i (E_i·B_i − E_{i+1}·B_{i+1}) over clients by falling
    score, with E_k the mean draw and weights max(E_k, 0.001).

    Departures. That sum telescopes, so only two clients get a gradient, and it lowers the weight
    of the best. The default, `aligned`, does what the paper's text and Figure 8 describe. With
    p = softmax(x) and B̃ the standardised scores, it minimises

        K·E[Σ_k p_k·(pull·ln(K·p_k) − B̃_k)] − entropy·Σ_k ln σ_k

    and weighs by the mean of p. G_k is the received head minus the trained head, which equals the
    paper's rate-scaled gradient sum under plain SGD. The paper gives no β, M, rate or start.
    `reference=tail` goes past the paper: it replaces G_g with R, the gradient of the class-balanced
    loss over all classes.

    Part of its gain over `fedavg` comes from starting at equal weights, so compare it with
    `uniform`.
    """

    slot = "weights"

    objective: Literal["aligned", "printed"] = Field("aligned", description="the loss")
    beta: float = Field(0.7, ge=0, le=1, description="β, the share of the score from the tail")
    lr: float = Field(0.02, ge=0, le=1, description="rate of the step on μ and σ")
    samples: int = Field(64, ge=1, description="M, the Monte Carlo draws")
    deviation: float = Field(0.3, gt=0, le=10, description="σ at the start")
    pull: float = Field(1.5, gt=0, description="pull toward equal weights (aligned)")
    entropy: float = Field(0.1, ge=0, description="reward for a wide σ (aligned)")
    start: Literal["equal", "sizes"] = Field("equal", description="the first weights")
    reference: Literal["global", "tail"] = Field("global", description="what G_k is compared with")

    def supports_multi_label(self) -> bool:
        return self.reference == "global"

    def needs(self) -> set[Need]:
        return comparison_needs(self.reference)

    def discloses(self) -> Mapping[str, str]:
        if self.reference == "tail":
            return {BALANCED_GRADIENT: "the head gradient of its samples, weighted by class"}
        return {}

    def columns(self, task: Task) -> list[str]:
        return list(_COLUMNS)

    def announce(self, server: Server) -> Tensors:
        return class_weights(server, None) if self.reference == "tail" else {}

    def tally(self, client: Client) -> Tensors:
        return balanced_gradient(client) if self.reference == "tail" else {}

    def weigh(self, server: Server) -> Mapping[str, float]:
        """Take one step on the participants' Gaussians, and return the weights that they give."""
        names = list(server.weights)
        state = server.state
        scores = self._scores(server)

        known = state.setdefault("gaussians", {})
        if any(name not in known for name in names):
            state["gaussians"] = self._first_gaussians(server.task.sizes) | known
        gaussians = torch.tensor([state["gaussians"][name] for name in names], dtype=torch.float64)
        noise = torch.from_numpy(server.rng.standard_normal((self.samples, len(names))))
        mean, deviation = gaussians.requires_grad_().unbind(1)
        loss = self.prior_loss(mean, deviation, noise, scores)
        (gradient,) = torch.autograd.grad(loss, gaussians)
        gaussians = (gaussians - self.lr * gradient).detach()
        mean, deviation = gaussians.unbind(1)
        deviation.clamp_(min=_MIN_DEVIATION)
        if self.objective == "printed":
            mean.clamp_(min=_FLOOR)
        state["gaussians"].update(zip(names, gaussians.tolist(), strict=True))

        for column, values in zip(_COLUMNS, (scores, mean, deviation), strict=True):
            server.columns[column] = dict(zip(names, values.tolist(), strict=True))
        draws = mean + deviation * noise
        if self.objective == "printed":
            weights = draws.mean(dim=0).clamp_min(_FLOOR)
        else:
            weights = draws.softmax(dim=1).mean(dim=0).clamp_min(1e-30)
        return dict(zip(names, weights.tolist(), strict=True))

    def prior_loss(self, mean: Tensor, deviation: Tensor, noise: Tensor, scores: Tensor) -> Tensor:
        """Return the chosen objective, for standard normal `noise` of shape (draw, client)."""
        draws = mean + deviation * noise
        clients = len(scores)
        if self.objective == "printed":
            best_first = scores.argsort(descending=True, stable=True)
            ranked = (draws.mean(dim=0) * scores)[best_first]
            return (ranked[:-1] - ranked[1:]).sum()
        log_shares = draws.log_softmax(dim=1)
        cost = self.pull * (math.log(clients) + log_shares) - standardised(scores)
        expected = (log_shares.exp() * cost).sum(dim=1).mean()
        return clients * expected - self.entropy * deviation.log().sum()

    def update(self, server: Server, average: Tensors) -> Tensors:
        remember_global_gradient(server)
        return average

    def _scores(self, server: Server) -> Tensor:
        """Return B_k for each participant."""
        assert server.tail is not None
        cosines = row_cosines(server, server.totals.get(BALANCED_GRADIENT))
        tail = cosines[:, server.tail].sum(dim=1)
        rest = cosines[:, ~server.tail].sum(dim=1)
        return self.beta * tail + (1 - self.beta) * rest

    def _first_gaussians(self, sizes: Mapping[str, int]) -> dict[str, list[float]]:
        """Return each client's μ and σ at the start."""
        typical = sum(sizes.values()) / len(sizes)
        gaussians = {}
        for name, size in sizes.items():
            weight = size / typical if self.start == "sizes" else 1.0
            mean = weight if self.objective == "printed" else math.log(weight)
            gaussians[name] = [mean, self.deviation]
        return gaussians
