"""CReFF, classifier re-training with federated features (Shang et al., 2022)."""

from collections.abc import Mapping

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from fedtail.methods.part import Need, Part
from fedtail.methods.served_head.head_fit import as_matrix, as_tensors, fit_head, with_ones
from fedtail.methods.views import Client, Server, Tensors

_DRAWS = 10
_DRAW_SIZE = 32
_BATCH = 32


class Creff(Part):
    """Serve a head retrained on balanced synthetic features that mimic clients' gradients.

    With the received backbone and the retrained head v, a client computes, for each class that it
    holds, G_c = mean_i (p_i − e_c)·h_iᵀ and the bias term, over 10 draws of up to 32 samples. The
    server averages each G_c over its senders. It moves the synthetic features by SGD to minimise
    Σ (1 − cosine) between each row of G_c and of the same gradient on them, plus that term for the
    bias, and trains a fresh v on them. Training goes on from the averaged head.

    Departures: v comes from a full-batch solver that follows the path of the source's minibatch
    SGD, and the server keeps only the sum of the clients' gradients.
    """

    slot = "served head"

    features: int = Field(100, ge=1, description="synthetic features for each class")
    match_steps: int = Field(100, ge=0, description="SGD steps on the features, each round")
    match_lr: float = Field(0.1, gt=0, description="their rate")
    epochs: int = Field(300, ge=1, description="epochs that retrain the head")
    lr: float = Field(0.01, gt=0, description="their rate")

    def needs(self) -> set[Need]:
        return {"linear head", "shared head"}

    def balances(self) -> bool:
        return True

    def discloses(self) -> Mapping[str, str]:
        return {
            "held": "which classes it holds",
            "gradients": "a head gradient for each class; a lone sample's features can be read off",
        }

    def announce(self, server: Server) -> Tensors:
        """Return the retrained head v. The first round also draws the synthetic features."""
        if "head" not in server.state:
            head = as_matrix(server.model)
            shape = len(head), self.features, server.task.features
            server.state.update(head=head, features=torch.randn(shape, dtype=head.dtype))
        return {"head": server.state["head"]}

    def tally(self, client: Client) -> Tensors:
        """Return which classes the client holds, and G_c for each of them."""
        head = client.announced["head"]
        rng = client.rng()
        held = client.counts > 0
        chosen = {}
        for label in held.nonzero()[:, 0].tolist():
            rows = (client.labels == label).nonzero()[:, 0]
            draws = 1 if len(rows) <= _DRAW_SIZE else _DRAWS
            picks = [
                torch.from_numpy(rng.permutation(len(rows))[:_DRAW_SIZE]) for _ in range(draws)
            ]
            chosen[label] = rows[torch.cat(picks)]
        # A sample that is drawn several times passes through the backbone once.
        distinct, where = torch.cat(list(chosen.values())).unique(return_inverse=True)
        sizes = [len(rows) for rows in chosen.values()]
        by_class = client.features(distinct)[where].split(sizes)
        gradients = head.new_zeros(len(head), *head.shape)
        for label, features in zip(chosen, by_class, strict=True):
            gradients[label] = class_gradients(head, features[None], torch.tensor([label]))[0]
        return {"held": held.to(head.dtype), "gradients": gradients}

    def update(self, server: Server, average: Tensors) -> Tensors:
        """Match the synthetic features to the clients' gradients, and retrain v on them."""
        head = server.state["head"]
        synthetic = server.state["features"]
        features = synthetic.detach().requires_grad_()
        labels = server.totals["held"].nonzero()[:, 0]
        real = server.totals["gradients"][labels] / server.totals["held"][labels, None, None]
        real = real.to(head.dtype)
        for _ in range(self.match_steps):
            loss = mismatch(class_gradients(head, features[labels], labels), real)
            loss = loss + self._added_loss(server, features)
            (gradient,) = torch.autograd.grad(loss, features)
            synthetic.sub_(gradient, alpha=self.match_lr)  # `features` shares its memory.
        fresh = torch.empty_like(head).uniform_(-1, 1) / server.task.features**0.5
        server.state["head"] = fit_head(fresh, synthetic, self.epochs, _BATCH, self.lr)
        return average

    def _added_loss(self, server: Server, synthetic: Tensor) -> Tensor:
        """Return what a subclass adds to the matching loss, given every class's features."""
        return synthetic.new_zeros(())

    def serve(self, server: Server) -> Tensors:
        return as_tensors(server.state["head"])


def class_gradients(head: Tensor, features: Tensor, labels: Tensor) -> Tensor:
    """Return mean_i (p_i − e_c)·[h_i, 1]ᵀ for features of shape (label, sample, feature)."""
    inputs = with_ones(features)
    targets = torch.eye(len(head), dtype=head.dtype)[labels, :, None].to(head.device)
    errors = (inputs @ head.T).mT.softmax(dim=1) - targets
    return errors @ inputs / features.shape[1]


def mismatch(synthetic: Tensor, real: Tensor) -> Tensor:
    """Return Σ (1 − cosine) over each class's weight rows, and its bias gradient as a whole."""
    rows = F.cosine_similarity(synthetic[..., :-1], real[..., :-1], dim=-1, eps=1e-12)
    biases = F.cosine_similarity(synthetic[..., -1], real[..., -1], dim=-1, eps=1e-12)
    return (1 - rows).sum() + (1 - biases).sum()
