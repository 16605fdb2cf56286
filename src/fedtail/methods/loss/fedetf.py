"""FedETF, a fixed simplex frame as the classifier (Li et al., 2023)."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from fedtail.methods.losses import cross_entropy
from fedtail.methods.part import Part
from fedtail.methods.views import Client, Step, Tensors
from fedtail.models.heads import FrameHead, frame_logits

#: Stands for a count of zero, whose logarithm would not be finite.
_NO_SAMPLES = 1e-30
#: The tensors that personalisation tunes in turn, with their rates.
_PERSONAL_STAGES = ((("frame_change",), 0.1), (("weight", "bias"), 0.05))


class FedEtf(Part):
    """Classify by fixed, evenly spread directions, so that no client can bias the classifier.

    An affine map takes the features to u, with an entry for each class. The logits are z = β·Mᵀû,
    where M = √(C/(C−1))·(I − 11ᵀ/C) never trains and the scalar β does. The loss is CE(z + ln n)
    with the client's own counts n, so a class that it lacks leaves its softmax. Prediction uses z.

    A client's personal model alternates between tuning M alone and the affine map alone, by plain
    cross-entropy on its training samples. `--client NAME` opens it.

    Departures: M is not rotated at random, since the affine map absorbs a rotation. Personalisation
    leaves the backbone as it is, and each of its epochs is one full-batch step.
    """

    slot = "loss"

    scale: float = Field(1.0, gt=0, description="the first value of β")
    alternations: int = Field(20, ge=0, description="turns that personalisation takes")
    epochs: int = Field(3, ge=1, description="epochs in each half of a turn")

    def head(self, features: int, classes: int) -> nn.Module:
        return FrameHead(features, classes, self.scale)

    def balances(self) -> bool:
        return True

    def loss(self, step: Step, state: Tensors) -> tuple[Tensor, Tensors]:
        return cross_entropy(step, step.logits + step.counts.clamp_min(_NO_SAMPLES).log()), state

    def personalise(self, client: Client) -> Tensors:
        """Return the head after tuning its frame and its affine map in turn."""
        features = client.features()
        head = {name: tensor.detach().clone() for name, tensor in client.head.named_parameters()}
        for names, rate in _PERSONAL_STAGES * self.alternations:
            tuned = [head[name].requires_grad_() for name in names]
            for _ in range(self.epochs):
                with torch.enable_grad():
                    loss = F.cross_entropy(frame_logits(features, head), client.labels)
                for tensor, gradient in zip(tuned, torch.autograd.grad(loss, tuned), strict=True):
                    tensor.detach().sub_(gradient, alpha=rate)
            head = {name: tensor.detach() for name, tensor in head.items()}
        return {f"head.{name}": tensor for name, tensor in head.items()}
