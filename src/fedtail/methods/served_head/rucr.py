"""RUCR, representation unification and classifier rectification (Huang et al., 2024)."""

import math
from collections.abc import Mapping

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from fedtail.methods.geometry.class_features import class_means, class_sums
from fedtail.methods.losses import class_shares, cross_entropy
from fedtail.methods.part import Need, Part
from fedtail.methods.served_head.head_fit import as_matrix, as_tensors, with_ones
from fedtail.methods.views import Client, Server, Step, Tensors

#: The range of ρ.
_MIXING = (0.35, 0.95)
_BATCH = 256


class Rucr(Part):
    """Pull features toward shared class means, and serve a head tuned on balanced mixtures.

    Before training, the participants' class means give prototypes P_c and class shares π. The loss
    adds weight·CE(q), with q_c = cos(h, P_c)/T + [c = y]·ln π_y. The cosine is 0 for a class that
    the client lacks.

    In the last rounds, Q_c is the mean over all clients of their unit class means, by their counts.
    Each client makes equally many features ρ·Q_c + (1 − ρ)·ĥ for each class, from random samples of
    its own and ρ ~ U(0.35, 0.95), and tunes the head on them. Those heads are averaged and served.

    The defaults are those of the released launch script. Departures: every client tunes the
    averaged head whenever the model is scored, where the release has participants tune their own.
    An epoch is one full-batch step, as long as its minibatch steps together.
    """

    slot = "served head"

    weight: float = Field(0.15, ge=0, description="strength of the pull toward the prototypes")
    temperature: float = Field(0.9, gt=0, description="T")
    last_rounds: int = Field(20, ge=0, description="rounds before the last that serve a tuned head")
    features: int = Field(100, ge=1, description="features that a client makes for each class")
    epochs: int = Field(50, ge=1, description="epochs of tuning")
    lr: float = Field(0.01, gt=0, description="their rate")

    def needs(self) -> set[Need]:
        return {"linear head", "shared head"}

    def discloses(self) -> Mapping[str, str]:
        return {
            "counts": "its class counts",
            "sums": "each class's summed features; for a lone sample, that sample's features",
            "head": "a head that it has tuned on mixtures of its features",
        }

    def sample_counts(self) -> set[str]:
        return {"counts"}

    def announce(self, server: Server) -> Tensors:
        """Return the unit prototypes and ln π."""
        totals = server.query(clients=server.participants)
        shares = totals["counts"].clamp_min(0.5) / totals["counts"].sum()
        return {"prototypes": F.normalize(totals["sums"], dim=1), "log shares": shares.log()}

    def loss(self, step: Step, state: Tensors) -> tuple[Tensor, Tensors]:
        cosines = F.normalize(step.features, dim=1) @ step.announced["prototypes"].T
        margins = class_shares(step, cosines) * step.announced["log shares"]
        logits = cosines * (step.counts > 0) / self.temperature + margins
        return self.weight * cross_entropy(step, logits), state

    def serve(self, server: Server) -> Tensors:
        """Return the mean of the clients' tuned heads, in the last rounds."""
        if server.round < server.task.rounds - self.last_rounds:
            return {}
        totals = server.ask(unit=torch.ones(()))
        centres = totals["sums"] / totals["counts"].clamp_min(1)[:, None]
        totals = server.ask(centres=centres, seen=totals["counts"] > 0)
        head = totals["head"] / totals["counts"].sum()
        return as_tensors(head.to(as_matrix(server.model)))

    def answer(self, client: Client) -> Tensors:
        """Return the counts, with n_k times a tuned head or with each class's summed features."""
        features, counts = client.features(), client.counts
        if "centres" in client.announced:
            return {"counts": counts, "head": counts.sum() * self._tuned_head(client, features)}
        if "unit" in client.announced:
            sums = counts[:, None] * F.normalize(class_means(features, client), dim=1)
        else:
            sums = class_sums(features, client.labels, len(counts))
        return {"counts": counts, "sums": sums}

    def _tuned_head(self, client: Client, features: Tensor) -> Tensor:
        rng = client.rng()
        labels = client.announced["seen"].nonzero()[:, 0].repeat_interleave(self.features)
        samples = torch.from_numpy(rng.integers(len(features), size=len(labels)))
        mixing = torch.from_numpy(rng.uniform(*_MIXING, (len(labels), 1))).to(features)
        directions = F.normalize(features, dim=1)[samples.to(features.device)]
        inputs = with_ones(torch.lerp(directions, client.announced["centres"][labels], mixing))

        head = as_matrix(client.received)
        targets = F.one_hot(labels, len(head)).to(head).T
        rate = self.lr * math.ceil(len(labels) / _BATCH)
        for _ in range(self.epochs):
            errors = (head @ inputs.T).softmax(dim=0) - targets
            head -= rate / len(labels) * errors @ inputs
        return head
