"""IFCA, the iterative federated clustering algorithm (Ghosh et al., 2020)."""

from collections.abc import Mapping, Sequence

import torch
from pydantic import Field
from torch.nn import functional as F

from fedtail.methods.clusters.trained_clusters import by_direction, mean_model, update_of
from fedtail.methods.part import Need, Part
from fedtail.methods.views import Client, Cluster, Server, Tensors


class Ifca(Part):
    """Keep several models. In each round a client trains the one with its lowest training loss.

    Each model becomes the mean of its clients' results, and one that nobody chose stays as it is.
    A client is served the model that it would choose next. The shared model, for a new client, is
    the mean of the round's results. Models that began apart cannot be averaged, so after a random
    start it is that of the cluster with the most samples.

    Departures: the paper starts from independent random models, of which one can win two groups of
    clients for good. That start is `warmup=0`. Otherwise all clients train one model for `warmup`
    rounds, and the first clusters come from the cosines between their last updates. Means follow
    the method's weights, and `uniform+ifca` gives the paper's. A client's choice takes an exchange
    of its own, so it receives the models twice. The default start was chosen on rotated training
    images of Fashion-MNIST.
    """

    slot = "personalisation"

    clusters: int = Field(4, ge=1, le=100, description="the number of models")
    warmup: int = Field(1, ge=0, description="rounds of one shared model; 0 starts at random")

    def needs(self) -> set[Need]:
        return {"uploads"}

    def discloses(self) -> Mapping[str, str]:
        return {"choice": "which of the clusters' models has the lowest loss on its samples"}

    def by_site_disclosures(self) -> set[str]:
        return {"choice"}

    def before_rounds(self, server: Server) -> None:
        number = 0 if self.warmup else self.clusters
        server.state["models"] = [_shuffled(server) for _ in range(number)]

    def answer(self, client: Client) -> Tensors:
        losses = []
        for index in range(len(next(iter(client.announced.values())))):
            model = {name: stack[index] for name, stack in client.announced.items()}
            losses.append(F.cross_entropy(client.logits(model), client.labels))
        return {"choice": torch.stack(losses).nan_to_num(torch.inf).argmin()}

    def train_clusters(self, server: Server) -> Sequence[Cluster]:
        clusters = self._choices(server, server.participants)
        server.state["clients"] = [clients for clients, _ in clusters]
        return clusters

    def update(self, server: Server, average: Tensors) -> Tensors:
        """Return the shared model, after moving each cluster's model to its clients' mean."""
        state = server.state
        if server.round < self.warmup:
            return average
        if server.round == self.warmup:
            updates = {name: update_of(server, name, server.model) for name in server.uploads}
            state["clients"] = by_direction(updates, self.clusters, "average")
            state["models"] = [average] * len(state["clients"])
        pairs = zip(state["clients"], state["models"], strict=True)
        state["models"] = [mean_model(server, clients) or model for clients, model in pairs]
        if self.warmup:
            return average
        sizes = [sum(map(server.task.sizes.__getitem__, clients)) for clients in state["clients"]]
        return dict(state["models"][sizes.index(max(sizes))])

    def serve_clusters(self, server: Server) -> Sequence[Cluster]:
        return self._choices(server, list(server.task.sizes))

    def _choices(self, server: Server, asked: Sequence[str]) -> list[Cluster]:
        """Return each model with those of these clients that choose it."""
        models = server.state["models"]
        if not models:
            return []
        stacks = {name: torch.stack([model[name] for model in models]) for name in server.model}
        answers = server.query(stacks, clients=asked).by_site
        return [
            ([name for name, answer in answers.items() if answer["choice"] == index], model)
            for index, model in enumerate(models)
        ]


def _shuffled(server: Server) -> Tensors:
    """Return another random start: the initial model with each parameter's values reordered."""
    model = dict(server.model)
    for name in server.parameters:
        order = torch.from_numpy(server.rng.permutation(model[name].numel()))
        model[name] = model[name].flatten()[order].view(model[name].shape)
    return model
