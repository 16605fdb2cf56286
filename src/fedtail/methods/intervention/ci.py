"""FedLT-CI, the causal intervention (section 4 and Algorithm 2 of its paper)."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F
from torch.optim.adam import adam

from fedtail.data.targets import UNKNOWN, YES, MultiTarget
from fedtail.methods.balanced_gradient import (
    BALANCED_GRADIENT,
    balanced_gradient,
    class_weights,
    comparison_needs,
)
from fedtail.methods.gradients import remember_global_gradient, row_cosines, standardised
from fedtail.methods.intervention.causal_model import CausalModel, Rounds
from fedtail.methods.intervention.dropping import Intervention
from fedtail.methods.part import Need
from fedtail.methods.views import Client, Server, Task, Tensors

TAIL_SCORE = "tail score"
#: Draws from q when estimating τ. Training needs far fewer.
_EFFECT_DRAWS = 64


class CausalIntervention(Intervention):
    """Learn each client's effect on the tail with a variational model, and drop the lowest.

    It is FedLT-CI, from the same paper as `crepa`, whose "X+" is `X+ci` here. Every `period`
    rounds, the `drop` clients with the lowest effect τ_k do not upload. Y′_k is the mean over tail
    classes of the row cosine between the client's head gradient G_k and last round's mean G_g
    (Equation 7). The model trains on recent rounds, by Equation 11 plus
    penalty·mean_k (τ_k − Y′_k)². It gives τ_k = E[Y | do(k in)] − E[Y | do(k out)] by sampling the
    client's latent variable from q(c_k | Y′).

    The penalty ties τ_k to Y′_k, so in practice it drops the clients with the lowest cosines.
    Dropping makes the tail's score rise and fall, so compare `settled` scores. `random-drop` is the
    control.

    Departures. The paper does not say how the server observes the tail performance Y. Here each
    client scores the received model on its own tail samples, and a round's Y is the change in the
    mean log-likelihood, over the clients present both then and in the next round. The networks are
    shared by all clients, the outcome is a sum over them, and no gradient flows through the
    importance weights q(Y | c)/q(Y). The paper gives no sizes, rates or penalty weight.
    `reference=tail` goes past the paper: it replaces G_g with R, the gradient of the class-balanced
    tail loss.
    """

    penalty: float = Field(10.0, ge=0, description="weight of the pull of τ toward Y′")
    steps: int = Field(10, ge=1, description="Adam steps a round")
    lr: float = Field(3e-3, gt=0, le=0.1, description="Adam's rate")
    history: int = Field(32, ge=1, description="rounds that the model trains on")
    samples: int = Field(2, ge=1, description="draws from q in each training step")
    latent: int = Field(4, ge=2, description="size of each c_k")
    components: int = Field(3, ge=1, description="Gaussians in the prior's mixture")
    couplings: int = Field(2, ge=1, description="coupling layers over the mixture")
    reference: Literal["global", "tail"] = Field("global", description="what G_k is compared with")

    def supports_multi_label(self) -> bool:
        return self.reference == "global"

    def needs(self) -> set[Need]:
        return comparison_needs(self.reference)

    def columns(self, task: Task) -> list[str]:
        return ["effect", "cosine"]

    def announce(self, server: Server) -> Tensors:
        return class_weights(server, server.tail) if self.reference == "tail" else {}

    def tally(self, client: Client) -> Tensors:
        return balanced_gradient(client) if self.reference == "tail" else {}

    def discloses(self) -> Mapping[str, str]:
        sent = {TAIL_SCORE: "how many tail samples it has, and their summed log-likelihood"}
        if self.reference == "tail":
            sent[BALANCED_GRADIENT] = "the head gradient of its tail samples"
        return sent

    def report(self, client: Client) -> Tensors:
        """Return the summed log-likelihood of the client's tail samples, and their number.

        With several labels, each case of a tail label counts as one.
        """
        assert client.tail is not None
        if client.labels.ndim == 2:
            tail_marks = torch.where(client.tail & (client.labels == YES), YES, UNKNOWN)
            in_tail = (tail_marks == YES).any(dim=1)
            logits = client.head(client.features(in_tail))
            likelihood = MultiTarget.log_likelihoods(logits, tail_marks[in_tail]).sum()
            return {TAIL_SCORE: torch.stack([likelihood, (tail_marks == YES).sum().to(likelihood)])}
        in_tail = client.tail[client.labels]
        logits = client.head(client.features(in_tail))
        likelihood = -F.cross_entropy(logits, client.labels[in_tail], reduction="sum")
        return {TAIL_SCORE: torch.stack([likelihood, in_tail.sum().to(likelihood)])}

    def weigh(self, server: Server) -> Mapping[str, float]:
        """Record this round, estimate each client's τ, and return the weights after any drop."""
        names = list(server.weights)
        history = server.state.setdefault("history", [])
        change = _tail_score_change(server, self._tail_scores(server))
        if history:
            history[-1]["outcome"] = change
        cosines = self._cosines(server).float()
        history.append({"cosine": cosines, "took_part": torch.ones(len(names)), "outcome": None})
        del history[: -self.history]

        estimates = self._effects(server, _rounds(history))
        effects = dict(zip(names, estimates.tolist(), strict=True))
        server.columns["effect"] = effects
        server.columns["cosine"] = dict(zip(names, cosines.tolist(), strict=True))
        return self.without_lowest(server, effects)

    def update(self, server: Server, average: Tensors) -> Tensors:
        """Record whose models entered the average, and G_g. The average is left as it is."""
        took_part = [float(weight > 0) for weight in server.weights.values()]
        server.state["history"][-1]["took_part"] = torch.tensor(took_part)
        remember_global_gradient(server)
        return average

    def _cosines(self, server: Server) -> Tensor:
        """Return Y′ for each participant."""
        by_class = row_cosines(server, server.totals.get(BALANCED_GRADIENT))
        return by_class[:, server.tail].mean(dim=1)

    def _tail_scores(self, server: Server) -> dict[str, list[float]]:
        """Return each participant's summed log-likelihood of tail samples, and their number."""
        return {name: report[TAIL_SCORE].tolist() for name, report in server.reports.items()}

    def _effects(self, server: Server, rounds: Rounds) -> Tensor:
        """Train the model a little more, and return τ for the latest round's participants."""
        state = server.state
        # The round loop has seeded torch's generator for this part and round.
        model = CausalModel(self.latent, self.components, self.couplings)
        parameters = list(model.parameters())
        if "parameters" not in state:
            flat = torch.nn.utils.parameters_to_vector(parameters).detach()
            state.update(parameters=flat, adam=torch.zeros(2, len(flat)), steps=torch.zeros(()))
        # The networks become views of the saved vector, so Adam updates them all in one go.
        torch.nn.utils.vector_to_parameters(state["parameters"], parameters)
        for _ in range(self.steps):
            noise = torch.randn(self.samples, len(rounds.cosine), self.latent)
            gradients = torch.autograd.grad(model.loss(rounds, noise, self.penalty), parameters)
            flat_gradient = torch.cat([gradient.flatten() for gradient in gradients])
            adam(
                [state["parameters"]],
                [flat_gradient.nan_to_num(0, 0, 0)],
                [state["adam"][0]],
                [state["adam"][1]],
                [],
                [state["steps"]],
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=self.lr,
                weight_decay=0.0,
                eps=1e-8,
                maximize=False,
            )
        latest = rounds.context[-len(server.weights) :]
        with torch.no_grad():
            # All clients share the draws, so that sampling noise does not reorder them.
            return model.effects(latest, torch.randn(_EFFECT_DRAWS, 1, self.latent))


def _tail_score_change(server: Server, now: dict[str, list[float]]) -> float | None:
    """Return last round's Y, and remember this round's scores for the next.

    It is None if no tail sample was scored in both rounds under the same tail.
    """
    assert server.tail is not None
    before = server.state.get("scores", {})
    same_tail = server.state.get("tail") == server.tail.tolist()
    server.state.update(scores=now, tail=server.tail.tolist())
    changes = []
    samples = 0.0
    for name, (likelihood, count) in now.items():
        if name not in before:
            continue
        earlier_likelihood, earlier_count = before[name]
        if count == earlier_count:
            changes.append(likelihood - earlier_likelihood)
            samples += count
    if not (same_tail and samples):
        return None
    return float(sum(changes) / samples)


def _rounds(history: list[dict[str, Any]]) -> Rounds:
    """Return the history as the tensors that the model trains on."""
    cosines = [entry["cosine"] for entry in history]
    sizes = torch.tensor([len(values) for values in cosines])
    position = torch.repeat_interleave(sizes)
    scaled = standardised(torch.cat(cosines))
    round_moments = torch.tensor(
        [(part.mean(), part.std(correction=0)) for part in scaled.split(sizes.tolist())]
    )
    observed = torch.tensor([entry["outcome"] is not None for entry in history])
    outcome = torch.tensor([entry["outcome"] or 0.0 for entry in history], dtype=torch.float64)
    if observed.any():
        outcome[observed] = standardised(outcome[observed])
    return Rounds(
        cosine=torch.cat(cosines),
        context=torch.cat([scaled[:, None], round_moments[position]], dim=1),
        took_part=torch.cat([entry["took_part"] for entry in history]),
        share=1 / sizes[position],
        round=position,
        outcome=outcome.float(),
        observed=observed.float(),
    )
