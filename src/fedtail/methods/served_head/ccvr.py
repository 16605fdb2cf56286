"""CCVR, classifier calibration with virtual representations (Luo et al., 2021)."""

from collections.abc import Mapping

import torch
from pydantic import Field
from torch import Tensor

from fedtail.direct.eigenvectors import eigendecomposition
from fedtail.methods.part import Need, Part
from fedtail.methods.served_head.head_fit import as_matrix, as_tensors, fit_head
from fedtail.methods.views import Client, Server, Tensors

_BATCH = 32


class Ccvr(Part):
    """Serve a head fine-tuned on features drawn from a Gaussian for each class.

    Summed counts, feature sums and second moments give each class's mean μ_c and covariance S_c.
    The server draws equally many features from each N(μ_c, S_c + ridge·v·I), with v the mean
    variance within classes, and fine-tunes the averaged head on them.

    Departures: it runs whenever the model is scored, not only after the last round; the source's
    power transform of the features is left out, so the served model keeps its form; and the
    fine-tuning uses a full-batch solver that follows the path of minibatch SGD.
    """

    slot = "served head"

    features: int = Field(200, ge=1, description="features drawn for each class")
    ridge: float = Field(0.01, gt=0, description="added to each covariance, relative to v")
    epochs: int = Field(30, ge=1, description="epochs of fine-tuning")
    lr: float = Field(0.01, gt=0, description="their rate")

    def needs(self) -> set[Need]:
        return {"linear head", "shared head"}

    def balances(self) -> bool:
        return True

    def discloses(self) -> Mapping[str, str]:
        return {
            "counts": "its class counts",
            "sums": "each class's summed features; for a lone sample, that sample's features",
            "moments": "each class's second-moment matrix of features",
        }

    def answer(self, client: Client) -> Tensors:
        """Return each class's count, summed features and second moments."""
        features = client.features()
        by_class = [features[client.labels == label] for label in range(len(client.counts))]
        return {
            "counts": client.counts,
            "sums": torch.stack([rows.sum(dim=0) for rows in by_class]),
            "moments": torch.stack([rows.T @ rows for rows in by_class]),
        }

    def serve(self, server: Server) -> Tensors:
        """Return the head after fine-tuning on features drawn from the classes' Gaussians."""
        totals = server.ask()
        seen = totals["counts"] > 0
        means, covariances = class_gaussians(
            totals["counts"][seen], totals["sums"][seen], totals["moments"][seen]
        )
        variance = covariances.diagonal(dim1=1, dim2=2).mean().clamp_min(1e-12)
        by_class = [eigendecomposition(covariance) for covariance in covariances]
        spectra = torch.stack([values for values, _ in by_class])
        axes = torch.stack([vectors for _, vectors in by_class])
        deviations = (spectra.clamp_min(0) + self.ridge * variance).sqrt()
        # The symmetric root does not depend on the signs that eigh happens to give the axes.
        roots = axes * deviations[:, None] @ axes.mT
        noise = torch.randn(len(means), self.features, means.shape[1], dtype=means.dtype)
        head = as_matrix(server.model)
        drawn = (means[:, None] + noise @ roots).to(head.dtype)
        head[seen] = fit_head(head[seen], drawn, self.epochs, _BATCH, self.lr)
        return as_tensors(head)


def class_gaussians(counts: Tensor, sums: Tensor, moments: Tensor) -> tuple[Tensor, Tensor]:
    """Return each class's mean and unbiased covariance, which is zero for a lone sample."""
    means = sums / counts[:, None]
    scatter = moments - sums[:, :, None] * means[:, None, :]
    return means, scatter / (counts - 1).clamp_min(1)[:, None, None]
