"""A closed-form head from summed feature statistics: linear discriminant analysis."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from fedtail.data.targets import YES, MultiTarget
from fedtail.direct.labels.recorded_labels import partly_known_groups
from fedtail.errors import listing
from fedtail.methods.part import Need, Part
from fedtail.methods.served_head.label_discriminant import (
    group_moments,
    label_discriminant,
    label_sums,
    shrunk,
)
from fedtail.methods.views import Client, Server, Tensors
from fedtail.models.classifier import HEAD_BIAS, HEAD_WEIGHT

#: The logit of a class that no client described, below the lowest bias of the others.
_ABSENT_MARGIN = 1e4

#: The grid of `blend=fit`. The closed form's logits are often several times too large, so blends
#: are dense near 0. No scale is above 1, because training samples cannot justify more confidence.
BLENDS = (0.0, 0.03, 0.06, 0.12, 0.25, 0.4, 0.6, 0.8, 1.0)
SCALES = (0.18, 0.25, 0.35, 0.5, 0.7, 1.0)
_MOST_LOGITS = 1 << 23


class Calibrate(Part):
    """Serve the best linear head for equally common Gaussian classes that share a covariance.

    With class means μ_c and the pooled within-class covariance S, shrunk to
    Σ = (1 − shrinkage)·S + shrinkage·(tr S/d)·I, the head is w_c = Σ⁻¹μ_c and b_c = −½·μ_cᵀw_c. It
    is computed only when the model is scored or saved, and only from totals over clients.

    The mean of n_c samples is too long by tr(Σ⁻¹S)/n_c on average, which counts against small
    classes. So half of that is added back to b_c.

    With `blend` below 1, the served logits are blend·(these) + (1 − blend)·(the trained head's),
    which needs a loss that has corrected the trained head's prior. With `blend=fit`, a second query
    sums each client's class-balanced loss for a grid of blends and scales, and the best is served.
    That loss is on training samples, so validation data stays free for `--select`.

    With several labels, each has a head of this kind, for its cases against the other rows.

    A class with no training sample is never predicted. The closed form has no row for a class that
    `min_count` hides at every client, so the trained head is then served alone, with the class
    prior taken out of its bias. The part is fedtail's own, so it departs from no source.
    """

    slot = "served head"

    shrinkage: float = Field(0.1, gt=0, le=1, description="pull of the covariance toward a sphere")
    blend: Annotated[float, Field(gt=0, le=1)] | Literal["fit"] = Field(
        1.0, description="weight of this head against the trained one, or fit"
    )
    min_count: int = Field(1, ge=1, description="a client leaves out classes with fewer samples")

    def needs(self) -> set[Need]:
        blended: set[Need] = set() if self.blend == 1 else {"balanced loss"}
        return blended | {"linear head", "shared head"}

    def supports_multi_label(self) -> bool:
        return self.min_count == 1

    def balances(self) -> bool:
        return True

    def served_mix(self, mix: Tensor, training_mix: Tensor) -> Tensor:
        # A fitted blend is the one with the lowest loss on equally common classes.
        trained_share = 0.0 if self.blend == "fit" else 1 - self.blend
        return mix.pow(trained_share)

    def sample_counts(self) -> set[str]:
        return {"counts"}

    def discloses(self) -> Mapping[str, str]:
        fitting = {"losses": "its summed loss for each candidate head"}
        return {
            "counts": "its class counts",
            "sums": "each class's summed features; for a lone sample, that sample's features",
            "moments": "one second-moment matrix of its features",
        } | (fitting if self.blend == "fit" else {})

    def answer(self, client: Client) -> Tensors:
        multi_label = client.labels.ndim == 2
        shared = slice(None) if multi_label else client.counts[client.labels] >= self.min_count
        features, labels = client.features(shared), client.labels[shared]
        if "groups" in client.announced:
            return group_moments(features, labels, client.announced["groups"])
        if client.announced:
            return {"losses": _candidate_losses(client, features, labels)}
        if multi_label:
            return label_sums(features, labels)
        classes = len(client.counts)
        return {
            "counts": labels.bincount(minlength=classes).to(features),
            "sums": features.new_zeros(classes, features.shape[1]).index_add_(0, labels, features),
            "moments": features.T @ features,
        }

    def serve(self, server: Server) -> Tensors:
        totals = server.query()
        if server.task.multi_label:
            return self._serve_labels(server, totals)
        counts = totals["counts"]
        seen = counts > 0
        hidden = sum(server.task.sizes[name] for name in totals.contributors) - int(counts.sum())
        if hidden and not seen.all():
            return self._trained_head_alone(server, counts, hidden)
        if self.blend != 1 and not seen.all():
            return {}
        closed_form = discriminant(counts, totals["sums"], totals["moments"], self.shrinkage)
        weight, bias = (tensor.to(server.model[HEAD_BIAS]) for tensor in closed_form)
        bias[~seen] = bias[seen].min() - _ABSENT_MARGIN
        return self._blended(server, weight, bias, counts)

    def _serve_labels(self, server: Server, totals: Tensors) -> Tensors:
        """Serve a head for each of several labels. One with an empty side keeps its own."""
        counts = totals["sums"][..., -1]
        has_both = (counts > 0).all(dim=0)
        trained = server.model[HEAD_WEIGHT], server.model[HEAD_BIAS]
        solve = partial(label_discriminant, shrinkage=self.shrinkage)
        weight, bias = solve(totals["sums"], totals["moments"])
        groups = partly_known_groups(counts.sum(dim=0).round(), float(totals["moments"][-1, -1]))
        if len(groups):
            by_group = server.ask(groups=groups.long())["moments"]
            for labels, moments in zip(groups, by_group, strict=True):
                weight[labels], bias[labels] = solve(totals["sums"][:, labels], moments)
        weight = torch.where(has_both[:, None], weight.to(trained[0]), trained[0])
        bias = torch.where(has_both, bias.to(trained[1]), trained[1])
        return self._blended(server, weight, bias, counts.clamp_min(1))

    def _blended(self, server: Server, weight: Tensor, bias: Tensor, counts: Tensor) -> Tensors:
        """Return the closed form's head, blended with the trained one."""
        trained = server.model[HEAD_WEIGHT], server.model[HEAD_BIAS]
        if self.blend == "fit":
            losses = server.ask(weight=weight, bias=bias, counts=counts.to(bias))["losses"]
            row, column = divmod(int(losses.argmin()), len(SCALES))
            blend, scale = BLENDS[row], SCALES[column]
        else:
            blend, scale = self.blend, 1.0
        return {
            HEAD_WEIGHT: scale * trained[0].lerp(weight, blend),
            HEAD_BIAS: scale * trained[1].lerp(bias, blend),
        }

    def _trained_head_alone(self, server: Server, counts: Tensor, hidden: int) -> Tensors:
        """Serve the trained head, balanced by the counts that are known, and say so."""
        unseen = counts == 0
        names = [name for name, lost in zip(server.task.classes, unseen, strict=True) if lost]
        server.warn(
            f"No client has {self.min_count} samples of {listing(names)}, which is calibrate's "
            "min_count, so the trained head is served in place of the calibrated one."
        )
        if server.task.balanced_loss:
            return {}
        # Which classes the hidden samples belong to is not known, so all get an equal share.
        estimated = counts + hidden / len(counts)
        bias = server.model[HEAD_BIAS]
        return {HEAD_BIAS: bias - (estimated / estimated.sum()).log().to(bias)}


def _candidate_losses(client: Client, features: Tensor, labels: Tensor) -> Tensor:
    """Return Σ_i cross-entropy_i/n_y for each blend (rows) and scale (columns).

    Where samples and classes are both many, it is estimated from every few samples.
    """
    asked = client.announced
    stride = math.ceil(max(len(labels), 1) * len(client.counts) / _MOST_LOGITS)
    features, labels = features[::stride], labels[::stride]
    with torch.no_grad():
        trained = client.head(features).T
    closed_form = F.linear(features, asked["weight"], asked["bias"]).T
    scales, losses = trained.new_tensor(SCALES)[:, None, None], []
    for blend in BLENDS:
        logits = scales * trained.lerp(closed_form, blend)
        losses.append(_balanced_losses(logits, labels, asked["counts"]))
    return stride * torch.stack(losses)


def _balanced_losses(logits: Tensor, labels: Tensor, counts: Tensor) -> Tensor:
    """Return the loss of each set of logits, which are (set, class, sample)."""
    if labels.ndim == 1:
        each = F.cross_entropy(logits, labels.expand(len(logits), -1), reduction="none")
        return each @ (1 / counts[labels])
    side_counts = torch.where(labels == YES, counts[1], counts[0])
    return -(MultiTarget.mark_log_likelihoods(logits.mT, labels) / side_counts).sum(dim=(1, 2))


def discriminant(
    counts: Tensor, sums: Tensor, moments: Tensor, shrinkage: float
) -> tuple[Tensor, Tensor]:
    """Return the weights and biases of the closed-form head."""
    means = sums / counts.clamp_min(1)[:, None]
    within = (moments - sums.T @ means) / counts.sum()
    covariance = shrunk(within, moments.diagonal() / counts.sum(), shrinkage)
    weight = torch.linalg.solve(covariance, means.T).T
    lengths = (means * weight).sum(dim=1)
    lengths -= torch.linalg.solve(covariance, within).trace() / counts.clamp_min(1)
    return weight, -0.5 * lengths
