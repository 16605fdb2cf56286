"""FedYoYo, self-distillation with an estimated class prior (Yan et al., 2025)."""

import math
from collections.abc import Mapping
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from fedtail.data.strong_views import STRONG_DRAWS, strong_view
from fedtail.methods.geometry.class_features import class_means, class_sums
from fedtail.methods.losses import cross_entropy, divergences
from fedtail.methods.part import Need, Part
from fedtail.methods.views import Client, Server, Step, Task, Tensors

_EFFECTIVE = "effective counts"
_COUNTING_BATCH = 32
#: The share of the server's counts that each round renews.
_RENEWAL = 0.1


class FedYoYo(Part):
    """Teach a strongly altered view of each sample from its weak one, with the prior taken out.

    With a = z + τ·ln π, the loss is CE(a) over both views, plus λ·min(t/warm_up, 1) times the mean
    of KL(softmax(a_weak/T) ‖ softmax(a_strong/T)) over the samples whose weak view is right. The
    weak side of that term takes no gradient. Prediction uses z.

    Before training, each participant counts its classes in batches of 32: a class earns 1/r, where
    r is the mean cosine among its centred features. The server keeps e ← 0.9·e + 0.1·(1 + the sum),
    and π starts each round as e/Σe. Before every step, π ← (1 − γ)·π + γ·(the client's shares).

    Departures from the released code: the weak view is the run's own `training.augment`; the strong
    one draws AutoAugment's operations independently; the views pass through the network one after
    the other; and a class earns at most its samples in the batch, which replaces the server's
    guards against huge counts. `strong=noise` is ours, for inputs that are not pixels. Set
    `training.augment=crop-flip` to come near the source's weak view.
    """

    slot = "loss"

    weight: float = Field(4.0, ge=0, description="λ, the strength of the distillation")
    temperature: float = Field(1.5, gt=0, description="T")
    warm_up: int = Field(50, ge=1, description="rounds until λ has its full strength")
    tau: float = Field(1.5, ge=0, description="τ, the strength of the correction")
    fusion: float = Field(0.1, ge=0, le=1, description="γ, the pull of π to the client's shares")
    strong: Literal["image", "noise"] = Field(
        "image", description="the strong view: an altered image, or any input with noise added"
    )
    noise: float = Field(0.5, ge=0, description="with strong=noise, its deviation")

    def needs(self) -> set[Need]:
        return {"pixels"} if self.strong == "image" else set()

    def discloses(self) -> Mapping[str, str]:
        return {_EFFECTIVE: "an estimate of its class counts, which shows the classes that it has"}

    def balances(self) -> bool:
        return self.tau > 0

    def served_mix(self, mix: Tensor, training_mix: Tensor) -> Tensor:
        return mix / training_mix.pow(self.tau)

    def draws(self, task: Task) -> int:
        if self.strong == "image":
            return STRONG_DRAWS
        return math.prod(task.form.shape)

    def answer(self, client: Client) -> Tensors:
        """Return what each class earns over one shuffled pass."""
        features = client.features()
        means = class_means(features, client)
        directions = F.normalize(features - means[client.labels], dim=1, eps=1e-6)
        order = torch.from_numpy(client.rng().permutation(len(features))).to(features.device)
        earned = torch.zeros_like(client.counts)
        for batch in order.split(_COUNTING_BATCH):
            labels = client.labels[batch]
            sizes = labels.bincount(minlength=len(earned)).to(earned)
            # The mean of all cosines among m directions is the squared length of their sum over m².
            lengths = class_sums(directions[batch], labels, len(earned)).square().sum(dim=1)
            earned += torch.minimum(sizes.square() / lengths.clamp_min(1e-12), sizes)
        return {_EFFECTIVE: earned}

    def announce(self, server: Server) -> Tensors:
        """Renew e from the participants' counts, and return the prior."""
        counts = 1 + server.query(clients=server.participants)[_EFFECTIVE]
        counts = torch.lerp(server.state.get("counts", counts), counts, _RENEWAL)
        server.state["counts"] = counts
        return {"prior": counts / counts.sum()}

    def loss(self, step: Step, state: Tensors) -> tuple[Tensor, Tensors]:
        kept = (1 - self.fusion) ** (step.steps_taken + 1)
        prior = kept * step.announced["prior"] + (1 - kept) * step.counts / step.counts.sum()
        shift = (prior.pow(self.tau) + 1e-9).log()
        weak = step.logits + shift
        strong = step.forward(self._strong_inputs(step))[1] + shift

        disagreement = divergences(weak.detach(), strong, self.temperature)
        is_right = (weak.argmax(dim=1) == step.labels) * step.mask
        distillation = (is_right * disagreement).sum() / is_right.sum().clamp_min(1)

        both_views = (cross_entropy(step, weak) + cross_entropy(step, strong)) / 2
        return both_views + self.weight * min(step.round / self.warm_up, 1) * distillation, state

    def _strong_inputs(self, step: Step) -> Tensor:
        if self.strong == "noise":
            # A uniform draw from (0, 1) has a variance of 1/12.
            centred = step.random.reshape(step.inputs.shape) - 0.5
            return step.inputs + self.noise * math.sqrt(12) * centred
        assert step.pixels is not None
        return step.scaled(strong_view(step.pixels, step.random))
