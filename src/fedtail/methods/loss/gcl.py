"""GCL, Gaussian clouded logits (Li, Cheung and Lu, 2022)."""

import math

from pydantic import Field
from torch import Tensor, nn

from fedtail.methods.losses import cross_entropy
from fedtail.methods.part import Part
from fedtail.methods.views import Step, Task, Tensors
from fedtail.models.heads import CosineHead


class Gcl(Part):
    """Lower each cosine logit by noise that is larger for rarer classes.

    Cross-entropy on s·(cos_j − noise·δ_j·|ε|), with ε ~ N(0, 1/9) clipped to [−1, 1] for each
    sample and class, and δ_j = (ln n_max − ln n_j)/(ln n_max − ln n_min). Prediction uses the
    cosines without noise; they keep the factor s, which changes probabilities but not decisions.

    Departures: the counts are the client's own, floored at 1, and δ = 0 when all are equal, where
    the released code divides by zero. The source's mixup and second stage are left out.
    """

    slot = "loss"

    noise: float = Field(0.5, ge=0, description="the size of the cloud")
    scale: float = Field(30.0, gt=0, description="s, the scale of the cosines")

    def head(self, features: int, classes: int) -> nn.Module:
        return CosineHead(features, classes, self.scale)

    def draws(self, task: Task) -> int:
        return len(task.classes)

    def loss(self, step: Step, state: Tensors) -> tuple[Tensor, Tensors]:
        logs = step.counts.clamp_min(1).log()
        cloud = (logs.max() - logs) / (logs.max() - logs.min()).clamp_min(1e-12)
        # √2·erfinv of a uniform draw is the absolute value of a standard normal one.
        size = (math.sqrt(2) / 3 * step.random.erfinv()).clamp_max(1)
        return cross_entropy(step, step.logits - self.scale * self.noise * cloud * size), state
