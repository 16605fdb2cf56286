"""CLIP2FL, CReFF guided by an image-text model (Shi et al., 2024)."""

import torch
from pydantic import Field
from torch import Tensor

from fedtail.methods.losses import divergences
from fedtail.methods.served_head.creff import Creff
from fedtail.methods.taught import Taught
from fedtail.methods.views import Server, Step, Tensors


class Clip2Fl(Taught, Creff):
    """Add a frozen image-text teacher to `creff`, for its clients and its synthetic features.

    Let t_c be the teacher's unit vector for a caption of class c, v its unit vector for an image,
    and κ its own logit scale. Clients add β·T²·KL(softmax(κ·vᵀt/T) ‖ softmax(z/T)) to their loss.
    With m synthetic features s for each class c, the server adds to CReFF's matching loss η times
    the mean of −ln[exp(sᵀt_c/τ) / Σ_j (m − [j = c])·exp(sᵀt_j/τ)]. The rest is `creff`.

    It takes images. A caption is made of the class's name, or of its description in
    `--class-names`. The teacher sees each image once, unaugmented and at the size at which it was
    read, and its logits are cached. They never leave a site, which needs its own copy of the
    teacher. The saved model needs none. Compare it with `creff`, and with the teacher alone.

    Source: Shi et al., AAAI 2024, as in the released code. Departures, besides those of `creff`:
    the default teacher is SigLIP, where the source has CLIP ViT-B/32 and κ = 100. The source widens
    its network's feature to the teacher's 512 values. Here any network keeps its width, and the t_c
    are turned at random into its feature space, with their lengths and angles as they were. With
    fewer features than classes, only their leading principal directions are kept.
    """

    weight: float = Field(1.0, ge=0, description="β, the weight of the clients' distillation")
    temperature: float = Field(3.0, gt=0, description="T, which softens both sets of logits")
    contrast_weight: float = Field(1e-3, ge=0, description="η, the weight of the server's term")
    contrast_temperature: float = Field(0.1, gt=0, description="τ, that term's temperature")

    def before_rounds(self, server: Server) -> None:
        """Place the t_c in the network's feature space."""
        vectors = self.teacher_of(server.task).class_vectors()
        server.state["class vectors"] = turned_into(vectors.double(), server.task.features)

    def loss(self, step: Step, state: Tensors) -> tuple[Tensor, Tensors]:
        assert step.teacher_logits is not None
        distillation = step.mean(divergences(step.teacher_logits, step.logits, self.temperature))
        return self.weight * self.temperature**2 * distillation, state

    def _added_loss(self, server: Server, synthetic: Tensor) -> Tensor:
        vectors = server.state["class vectors"].to(synthetic.dtype)
        return self.contrast_weight * contrast(synthetic, vectors, self.contrast_temperature)


def contrast(synthetic: Tensor, vectors: Tensor, temperature: float) -> Tensor:
    """Return the server's contrastive term, for features of shape (class, sample, feature)."""
    classes, per_class, _ = synthetic.shape
    # As (class c, class j, sample), since a softmax over a short last axis is slow.
    similarities = vectors @ synthetic.mT / temperature
    repeats = per_class - torch.eye(classes, dtype=synthetic.dtype)
    denominators = (similarities + repeats.log()[..., None]).logsumexp(dim=1)
    return denominators.mean() - similarities.diagonal().mean()


def turned_into(vectors: Tensor, width: int) -> Tensor:
    """Return rows of this width with the same inner products, as far as the width allows."""
    left, lengths, _ = torch.linalg.svd(vectors, full_matrices=False)
    coordinates = (left * lengths)[:, :width]
    axes, _ = torch.linalg.qr(torch.randn(width, coordinates.shape[1], dtype=vectors.dtype))
    turned: Tensor = coordinates @ axes.T
    return turned
