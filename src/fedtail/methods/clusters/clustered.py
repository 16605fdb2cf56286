"""`clustered`: a shared model, and a correction of its head for each cluster of alike clients."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from fedtail.data.limits import FEWEST_PATIENTS
from fedtail.data.targets import shares_of
from fedtail.direct.feature_moments import folds_of
from fedtail.direct.held_out_loss import summed_losses
from fedtail.errors import listing
from fedtail.methods.clusters.class_moments import (
    ClassMoments,
    mean_distances,
    share_distances,
    shrunken_head,
)
from fedtail.methods.clusters.linkage import partitions
from fedtail.methods.clusters.projection import fit_projection, projected, projection_sums
from fedtail.methods.part import Need, Part
from fedtail.methods.views import Client, Cluster, Server, Tensors
from fedtail.models.classifier import HEAD_BIAS, HEAD_WEIGHT

_FOLDS = 3
_MOST_CLUSTERS = 8
#: The settings that are tried: the weight γ of all clients' rows, and the covariance's ridge.
_SETTINGS = tuple(product((0.003, 0.03, 0.3), (0.003, 0.03, 0.3)))
#: The multipliers that are tried for a head's logits.
_SCALES = (0.125, 0.18, 0.25, 0.35, 0.5, 0.7, 1.0, 1.4)
#: Each further cluster must lower the summed held-out loss by so many nats.
_NATS_A_CLUSTER = 3.0
#: Together they must lower it by this share, since on many rows a trivial gain has many nats.
_LEAST_GAIN = 0.02
#: A client scores about this many of its rows at most.
_MOST_SCORED = 2_000


@dataclass(frozen=True)
class _Choice:
    """The best setting and scale for a number of clusters, with their held-out loss."""

    clusters: int
    loss: float
    setting: tuple[float, float]
    scale: float

    def head(self, own: ClassMoments, whole: ClassMoments) -> Tensor:
        """Return a cluster's head, with the log of its class shares among the biases."""
        head = self.scale * shrunken_head(own, whole, *self.setting)
        head[:, -1] += _log_shares(own.counts)
        return head


class Clustered(Part):
    """Find clusters of clients whose classes look alike, and correct the shared head for each.

    The method's model is fitted as usual. It stays the shared model, which a new client gets.
    Clients are clustered by average linkage on the distance between their class means of its
    features, less the sampling noise. Each cluster gets a linear discriminant D_k from its own sums
    plus γ times all clients', and is served the shared logits + D_k − D, where D is the
    discriminant of all clients. So one cluster gives exactly the shared model.

    The number of clusters (at most 8), γ, the ridge and the scale are chosen by the log loss of
    three folds of the training rows, with patients kept whole. The clusters are found again without
    each fold. The loss is taken at each client's own class mix, so a difference in mix alone makes
    no cluster. Each further cluster must lower it by 3 nats, and all together by 2%.

    The long-tail paper proposes clusters of similar class shares, and gives no algorithm. That is
    `by=shares`: the distance is Hellinger's, and the loss is taken at the cluster's class mix.

    A cluster's head does not describe a class of which the cluster has fewer than five patients, so
    it may never predict that class, and the run warns. Sites fit no intercepts of their own, and
    `fedtail explain` describes the shared model.

    These points also hold for `ifca` and `cfl`. `summary["clusters"]` lists the clusters, and a
    site's test rows are scored by its cluster's model. Every site receives all clusters' models.
    Real sites need `--no-secure`, because totals with and without a site would reveal that site's
    sums. Several labels and `--epsilon` are refused.

    Unlike `clustered`, `ifca` and `cfl` do not check that clusters help, and their shared model can
    be poor. A new site should compare their clusters with `fedtail evaluate --client NAME`.
    """

    slot = "personalisation"

    clusters: int | None = Field(
        None, ge=1, le=100, description="the number of clusters; none chooses it on held-out loss"
    )
    by: Literal["inputs", "shares"] = Field("inputs", description="what makes clients alike")

    def needs(self) -> set[Need]:
        return {"additive head"}

    def discloses(self) -> Mapping[str, str]:
        return {
            "spread": "the sums of its features and of their squares",
            "sketch": "its features' second moments along 256 random directions",
            "counts": "its class counts in three folds",
            "patients": "its patients of each class in three folds",
            "sums": "each class's summed features in three folds, which can be one sample's",
            "products": "a second-moment matrix for each of three folds, which can reveal samples",
            "losses": "its summed held-out loss under each candidate cluster's head",
        }

    def by_site_disclosures(self) -> set[str]:
        return {"counts", "patients", "sums", "products", "losses"}

    def sample_counts(self) -> set[str]:
        return {"counts", "patients"}

    def answer(self, client: Client) -> Tensors:
        announced = dict(client.announced)
        if "basis" not in announced:
            return projection_sums(client.features(), announced)
        rows = torch.arange(len(client.labels), device=client.labels.device)
        patients = rows if client.groups is None else client.groups
        if "heads" in announced:
            return {"losses": _held_out_losses(client, folds_of(patients, _FOLDS))}
        return _sums_by_fold(client, patients)

    def serve_clusters(self, server: Server) -> Sequence[Cluster]:
        weight, bias = server.model[HEAD_WEIGHT], server.model[HEAD_BIAS]
        projection = fit_projection(server, weight.shape[1])
        by_site = server.query(projection).by_site
        names = list(by_site)
        by_fold = {key: torch.stack([by_site[n][key] for n in names]) for key in by_site[names[0]]}
        single, best = self._choose(server, projection, names, by_fold)
        if best.clusters == 1:
            return []

        clients = _without_fold(by_fold, None)
        whole = clients.summed()
        shared_head = single.head(whole, whole)
        clusters = []
        for members in self._partitions(clients, [best.clusters])[0]:
            own, sites = clients.summed(members), [names[position] for position in members]
            _warn_of_small_classes(server, sites, own, whole)
            change = best.head(own, whole) - shared_head
            weight_change = change[:, :-1] @ projection["basis"].T
            bias_change = change[:, -1] - weight_change @ projection["centre"]
            head = {
                HEAD_WEIGHT: weight + weight_change.to(weight),
                HEAD_BIAS: bias + bias_change.to(bias),
            }
            clusters.append((sites, head))
        return clusters

    def _choose(
        self, server: Server, projection: Tensors, names: list[str], by_fold: Tensors
    ) -> tuple[_Choice, _Choice]:
        """Return the choice for one cluster, and that for the best number of them."""
        numbers = list(range(1, min(_MOST_CLUSTERS, len(names)) + 1))
        if self.clusters is not None:
            numbers = [1, min(self.clusters, len(names))]
        losses = self._losses(server, projection, names, by_fold, numbers)
        choices = []
        for number, grid in zip(numbers, losses, strict=True):
            setting, scale = divmod(int(grid.argmin()), len(_SCALES))
            choices.append(_Choice(number, float(grid.min()), _SETTINGS[setting], _SCALES[scale]))
        single = choices[0]
        if self.clusters is not None:
            return single, choices[-1]
        best = min(choices, key=lambda choice: choice.loss + _NATS_A_CLUSTER * choice.clusters)
        return single, best if best.loss < (1 - _LEAST_GAIN) * single.loss else single

    def _losses(
        self,
        server: Server,
        projection: Tensors,
        names: list[str],
        by_fold: Tensors,
        numbers: list[int],
    ) -> Tensor:
        """Return the summed held-out loss as (number of clusters, setting, scale)."""
        outside = [_without_fold(by_fold, fold) for fold in range(_FOLDS)]
        # A candidate is a fold, and a cluster that was found without it.
        by_number: list[list[tuple[int, tuple[int, ...]]]] = [[] for _ in numbers]
        for fold, clients in enumerate(outside):
            for found, partition in zip(by_number, self._partitions(clients, numbers), strict=True):
                found += [(fold, tuple(members)) for members in partition]
        candidates = sorted({candidate for found in by_number for candidate in found})

        wholes = [clients.summed() for clients in outside]
        heads, log_shares = [], []
        for fold, members in candidates:
            cluster = outside[fold].summed(list(members))
            heads.append(torch.stack([shrunken_head(cluster, wholes[fold], *s) for s in _SETTINGS]))
            log_shares.append(_log_shares(cluster.counts))
        folds = torch.tensor([fold for fold, _ in candidates])
        announced = {"heads": torch.stack(heads).float(), "folds": folds}
        if self.by == "shares":
            announced["log shares"] = torch.stack(log_shares)
        answers = server.query(projection | announced, clients=names).by_site

        losses = torch.zeros(len(candidates), len(_SETTINGS), len(_SCALES), dtype=torch.float64)
        for index, (_, members) in enumerate(candidates):
            for name in filter(answers.__contains__, (names[member] for member in members)):
                losses[index] += answers[name]["losses"][index]
        used = ([candidates.index(candidate) for candidate in found] for found in by_number)
        return torch.stack([losses[indices].sum(dim=0) for indices in used])

    def _partitions(self, clients: ClassMoments, numbers: list[int]) -> list[list[list[int]]]:
        distances = mean_distances(clients) if self.by == "inputs" else share_distances(clients)
        return partitions(distances, numbers, "average")


def _warn_of_small_classes(
    server: Server, sites: list[str], own: ClassMoments, whole: ClassMoments
) -> None:
    """Warn of the classes that the shared model describes, and a cluster's saved model does not."""
    is_small = (own.patients < FEWEST_PATIENTS) & (whole.patients >= FEWEST_PATIENTS)
    classes = [name for name, small in zip(server.task.classes, is_small, strict=True) if small]
    if classes and server.round == server.task.rounds:
        server.warn(
            f"The cluster of {listing(sorted(sites), 5)} has under five training patients of "
            f"{listing(classes)}. Its model does not describe so few, and may never predict them."
        )


def _without_fold(by_fold: Tensors, fold: int | None) -> ClassMoments:
    """Return each client's sums outside a fold, given them as (client, fold, ...)."""
    kept = [index for index in range(_FOLDS) if index != fold]
    return ClassMoments(**{key: tensor[:, kept].sum(dim=1) for key, tensor in by_fold.items()})


def _log_shares(counts: Tensor) -> Tensor:
    return torch.from_numpy(shares_of(counts.cpu().numpy())).log().to(counts)


def _sums_by_fold(client: Client, patients: Tensor) -> Tensors:
    """Return the fields of a client's `ClassMoments`, each with a first dimension for the fold."""
    coordinates, classes = projected(client.features(), dict(client.announced)), len(client.counts)
    folds = folds_of(patients, _FOLDS)
    by_fold = []
    for fold in range(_FOLDS):
        inside, labels = coordinates[folds == fold], client.labels[folds == fold]
        _, patients_labels = torch.stack([patients[folds == fold], labels]).unique(dim=1)
        moments = ClassMoments(
            counts=labels.bincount(minlength=classes).to(inside),
            patients=patients_labels.bincount(minlength=classes).to(inside),
            sums=inside.new_zeros(classes, inside.shape[1]).index_add_(0, labels, inside),
            products=inside.T @ inside,
        )
        by_fold.append(vars(moments))
    return {key: torch.stack([sums[key] for sums in by_fold]) for key in by_fold[0]}


def _held_out_losses(client: Client, folds: Tensor) -> Tensor:
    """Return each candidate's loss on its fold, as (candidate, setting, scale)."""
    announced = dict(client.announced)
    stride = math.ceil(len(folds) / _MOST_SCORED)
    scored = slice(None, None, stride)
    coordinates = F.pad(projected(client.features(scored), announced), (0, 1), value=1.0)
    labels, heads = client.labels[scored], announced["heads"]
    own_log_shares = _log_shares(client.counts).expand(len(heads), -1)
    log_shares = announced.get("log shares", own_log_shares)
    # A row of coefficients scales one setting's logits, and adds the log of the class shares.
    scales = coordinates.new_tensor(_SCALES)[:, None]
    coefficients = F.pad(torch.block_diag(*[scales] * len(_SETTINGS)), (0, 1), value=1.0)
    weights = torch.full_like(client.counts, stride)
    losses = []
    for by_setting, fold, offsets in zip(heads, announced["folds"], log_shares, strict=True):
        inside = folds[scored] == fold
        scores = list(coordinates[inside] @ by_setting.mT)
        losses.append(summed_losses(scores, offsets, coefficients, labels[inside], weights))
    return torch.stack(losses).view(len(heads), -1, len(_SCALES))
