"""The parts that compare clients, as they run under secure sums.

Each needs one number from a site's head gradient G_k. The server announces a direction, and the
site reports the inner product. R is summed before training, and G_g with the models.
"""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from fedtail.methods.balanced_gradient import BALANCED_GRADIENT, balanced_gradient, class_weights
from fedtail.methods.gradients import GLOBAL_GRADIENT, unit_rows
from fedtail.methods.intervention.ci import TAIL_SCORE, CausalIntervention
from fedtail.methods.intervention.influence import Influence, leverages
from fedtail.methods.intervention.random_drop import RandomDrop
from fedtail.methods.part import Need, Part
from fedtail.methods.views import Client, Server, Task, Tensors
from fedtail.methods.weights.crepa import Crepa
from fedtail.models.classifier import HEAD_WEIGHT
from fedtail.privacy.key_roster import FEWEST_SITES

_DIRECTION, _SCORE = "direction", "score"


class ComparedAtSite(Part):
    """Takes the place of the head gradient in a part that would have the server compare it."""

    #: What the one number is, for a site's file.
    meaning: ClassVar[str]
    #: Whether the rows of G_k are scaled to length one, which makes cosines of the products.
    by_cosine: ClassVar[bool] = True

    def needs(self) -> set[Need]:
        return super().needs() - {"head gradient"}

    def discloses(self) -> Mapping[str, str]:
        clear = f"unmasked in every round, {self.meaning}; weights that change show more over time"
        return {**super().discloses(), _SCORE: clear}

    def answer(self, client: Client) -> Tensors:
        return balanced_gradient(client)

    def tally(self, client: Client) -> Tensors:
        return {}

    def report(self, client: Client) -> Tensors:
        gradient = (client.received[HEAD_WEIGHT] - client.trained[HEAD_WEIGHT]).cpu().double()
        if self.by_cosine:
            gradient = unit_rows(gradient)
        return {_SCORE: (gradient * client.announced[_DIRECTION].cpu().view(torch.float64)).sum()}


class SecureCrepa(ComparedAtSite, Crepa):
    meaning = "one number for how its update agrees with the others'"

    def announce(self, server: Server) -> Tensors:
        assert server.tail is not None
        reference = _balanced(server, None) if self.reference == "tail" else _global(server)
        shares = torch.where(
            server.tail, torch.tensor(self.beta, dtype=torch.float64), 1 - self.beta
        )
        return _announced(shares[:, None] * unit_rows(reference))

    def _scores(self, server: Server) -> Tensor:
        return _reported(server)


class SecureCi(ComparedAtSite, CausalIntervention):
    meaning = "one number for how its update agrees with the others' on the tail"
    fewest_left = FEWEST_SITES

    def announce(self, server: Server) -> Tensors:
        assert server.tail is not None
        reference = _balanced(server, server.tail) if self.reference == "tail" else _global(server)
        return _announced(server.tail[:, None] * unit_rows(reference) / server.tail.sum())

    def tally(self, client: Client) -> Tensors:
        return CausalIntervention.report(self, client)

    def _cosines(self, server: Server) -> Tensor:
        return _reported(server)

    def _tail_scores(self, server: Server) -> dict[str, list[float]]:
        # Every site is in every round, so the change in the total is the total of the changes.
        return {"": server.totals[TAIL_SCORE].tolist()}


class SecureInfluence(ComparedAtSite, Influence):
    meaning = "one number for how its update helps the tail"
    by_cosine = False
    fewest_left = FEWEST_SITES

    def columns(self, task: Task) -> list[str]:
        return ["effect"]

    def announce(self, server: Server) -> Tensors:
        classes = class_weights(server, server.tail)["class weights"].count_nonzero()
        return _announced(_balanced(server, server.tail) / classes.clamp_min(1))

    def weigh(self, server: Server) -> Mapping[str, float]:
        """Record τ_k = p_k/(1 − p_k)·(s_k − Σ p_j·s_j), and return the weights after any drop."""
        shares = torch.tensor(list(server.weights.values()), dtype=torch.float64)
        products = _reported(server)
        effects = leverages(shares) * (products - shares @ products)
        server.columns["effect"] = dict(zip(server.weights, effects.tolist(), strict=True))
        return self.without_lowest(server, server.columns["effect"])


class SecureRandomDrop(RandomDrop):
    fewest_left = FEWEST_SITES


def is_sent_unmasked(part: Part, name: str) -> bool:
    """Return whether a tensor is the one number that a part takes from each site under masks."""
    return isinstance(part, ComparedAtSite) and name == _SCORE


def _announced(direction: Tensor) -> Tensors:
    """Return a direction as its bits, since clients would round floats to the model's precision."""
    return {_DIRECTION: direction.view(torch.int64)}


def _reported(server: Server) -> Tensor:
    return torch.stack([server.reports[name][_SCORE] for name in server.weights]).double()


def _balanced(server: Server, classes: Tensor | None) -> Tensor:
    return server.ask(**class_weights(server, classes))[BALANCED_GRADIENT]


def _global(server: Server) -> Tensor:
    nothing_yet = torch.zeros_like(server.model[HEAD_WEIGHT], dtype=torch.float64)
    gradient: Tensor = server.state.get(GLOBAL_GRADIENT, nothing_yet)
    return gradient
