"""Each client's effect on the tail, computed to first order."""

from collections.abc import Mapping

import torch
from pydantic import Field

from fedtail.methods.balanced_gradient import (
    BALANCED_GRADIENT,
    balanced_gradient,
    class_weights,
    comparison_needs,
)
from fedtail.methods.gradients import head_gradients, remember_global_gradient, row_cosines
from fedtail.methods.intervention.dropping import Intervention
from fedtail.methods.part import Need
from fedtail.methods.views import Client, Server, Task, Tensors

#: Effects by class are on by default while a head for every class is at most this many values.
_SMALL = 50_000


class Influence(Intervention):
    """Compute each client's effect on the tail directly, and drop the lowest.

    Clients send shares of R, the head gradient at the received model of the cross-entropy on tail
    samples, with each tail class given equal weight. With normalised weights p and Ḡ = Σ p_j·G_j,

        τ_k = p_k/(1 − p_k)·⟨R, G_k − Ḡ⟩

    is the first-order change in the tail's mean log-likelihood from including client k in this
    round's average. A lone client has τ = 0. With `drop=0` it only estimates.

    An effect compares one round's average with the client and without it. It does not say what
    would happen if the client left for good, which `fedtail explain` shows for a run of `direct`.
    `--audit-every N` adds the exact effect on the test data, and exact Shapley values for up to ten
    clients. The audit never feeds training.

    It is fedtail's own, so it departs from no source. It sees the head only, and it judges by
    clients' training samples, so it trusts the labels of those that hold the tail.
    """

    per_class: bool | None = Field(
        None, description="also an effect on each tail class; unset means where that is small"
    )

    def needs(self) -> set[Need]:
        return comparison_needs("tail")

    def discloses(self) -> Mapping[str, str]:
        return {BALANCED_GRADIENT: "the head gradient of its tail samples, perhaps class by class"}

    def columns(self, task: Task) -> list[str]:
        columns = ["effect", "cosine"]
        if self._by_class(len(task.classes), task.features):
            columns += [f"effect_{name}" for name in task.classes]
        return columns

    def announce(self, server: Server) -> Tensors:
        return class_weights(server, server.tail)

    def tally(self, client: Client) -> Tensors:
        classes, features = client.head.get_parameter("weight").shape
        return balanced_gradient(client, self._by_class(classes, features))

    def weigh(self, server: Server) -> Mapping[str, float]:
        """Record each client's τ, and return the weights after any drop."""
        assert server.tail is not None
        names = list(server.weights)
        task = server.task
        tail = self.announce(server)["class weights"].nonzero()[:, 0].tolist()
        shares = torch.tensor(list(server.weights.values()), dtype=torch.float64)
        gradients = head_gradients(server).flatten(1)
        references = server.totals[BALANCED_GRADIENT].reshape(-1, gradients.shape[1])
        effects = leverages(shares)[:, None] * ((gradients - shares @ gradients) @ references.T)

        columns = {
            "effect": effects.sum(dim=1) / max(1, len(tail)),
            "cosine": row_cosines(server)[:, server.tail].mean(dim=1),
        }
        if self._by_class(len(task.classes), task.features):
            for position, label in enumerate(tail):
                columns[f"effect_{task.classes[label]}"] = effects[:, position]
        for column, values in columns.items():
            server.columns[column] = dict(zip(names, values.tolist(), strict=True))
        return self.without_lowest(server, server.columns["effect"])

    def update(self, server: Server, average: Tensors) -> Tensors:
        remember_global_gradient(server)
        return average

    def _by_class(self, classes: int, features: int) -> bool:
        """Return whether to give an effect on each tail class."""
        if self.per_class is not None:
            return self.per_class
        return classes**2 * features <= _SMALL


def leverages(shares: torch.Tensor) -> torch.Tensor:
    """Return p/(1 − p) for each share, and 0 for a lone client."""
    others = 1 - shares
    return torch.where(others > 1e-9, shares / others, 0)
