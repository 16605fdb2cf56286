"""CFL, clustered federated learning (Sattler, Müller and Samek, 2020)."""

from collections.abc import Mapping, Sequence

import torch
from pydantic import Field
from torch import Tensor

from fedtail.methods.clusters.trained_clusters import by_direction, cosines, mean_model, update_of
from fedtail.methods.part import Need, Part
from fedtail.methods.views import Cluster, Server, Tensors


class Cfl(Part):
    """Begin with one cluster, and split one whose clients keep pulling its model apart.

    Each cluster's model is the mean of its clients' results. After `warmup` rounds, a cluster of
    more than two clients is cut in two by complete linkage on minus the cosine between their
    updates. The cut stands if the mean update is under `ratio` times as long as the longest, and
    the mean cosine within the halves is over `agreement`. The shared model, for a new client, is
    the mean of the round's results over all clusters.

    Departures: the released code waits 20 rounds, and then asks for a mean update under 0.4 and a
    longest one over 1.6, which suit only its own model and rate. `ratio` stands for their quotient,
    and `agreement` replaces the second bound as the guard against splitting alike clients. A
    client's update is a moving average since the last split, which calms the noise of SGD and
    covers the rounds that it sits out. Means follow the method's weights. The defaults were chosen
    on rotated training images of Fashion-MNIST.
    """

    slot = "personalisation"

    warmup: int = Field(3, ge=0, description="rounds before the first split")
    ratio: float = Field(0.33, gt=0, le=1, description="the mean update's length over the longest")
    agreement: float = Field(0.15, ge=-1, le=1, description="the mean cosine within the halves")
    smoothing: float = Field(0.7, ge=0, lt=1, description="decay of the updates' moving average")

    def needs(self) -> set[Need]:
        return {"uploads"}

    def before_rounds(self, server: Server) -> None:
        server.state["clients"] = [list(server.task.sizes)]
        server.state["models"] = [dict(server.model)]
        server.state["updates"] = {}

    def train_clusters(self, server: Server) -> Sequence[Cluster]:
        return [
            ([name for name in clients if name in server.participants], model)
            for clients, model in self.serve_clusters(server)
        ]

    def update(self, server: Server, average: Tensors) -> Tensors:
        """Return the average as it is, after splitting the clusters and moving their models."""
        state, clusters, models = server.state, [], []
        for clients, model in zip(state["clients"], state["models"], strict=True):
            for name in filter(server.uploads.__contains__, clients):
                update = update_of(server, name, model)
                before = state["updates"].get(name, update)
                state["updates"][name] = update.lerp(before, self.smoothing)
            for members in self._split(server, clients):
                clusters.append(members)
                models.append(mean_model(server, members) or model)
        state["clients"], state["models"] = clusters, models
        return average

    def serve_clusters(self, server: Server) -> Sequence[Cluster]:
        if len(server.state["clients"]) == 1:
            return []
        return list(zip(server.state["clients"], server.state["models"], strict=True))

    def _split(self, server: Server, clients: list[str]) -> list[list[str]]:
        """Return a cluster's two halves, or the cluster alone if it is not to be split."""
        latest = server.state["updates"]
        if server.round <= self.warmup or len(clients) <= 2 or not latest.keys() >= set(clients):
            return [clients]
        updates = {name: latest[name] for name in clients}
        if not _length_ratio(updates, server.task.sizes) < self.ratio:
            return [clients]
        halves = by_direction(updates, 2, "complete")
        if _agreement(updates, halves[0]) <= self.agreement:
            return [clients]
        for name in clients:
            del latest[name]
        return halves


def _length_ratio(updates: Mapping[str, Tensor], sizes: Mapping[str, int]) -> float:
    """Return the length of the updates' mean by size, over that of the longest."""
    stack = torch.stack(list(updates.values()))
    weights = stack.new_tensor([sizes[name] for name in updates])
    return float((weights @ stack / weights.sum()).norm() / stack.norm(dim=1).max())


def _agreement(updates: Mapping[str, Tensor], half: Sequence[str]) -> float:
    """Return the mean cosine between two clients that are both in a half, or both outside it."""
    is_in_half = torch.tensor([name in half for name in updates])
    are_together = (is_in_half[:, None] == is_in_half).fill_diagonal_(False)
    return float(cosines(list(updates.values()))[are_together].mean())
