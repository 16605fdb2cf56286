"""The head of `direct` where some classes may have a description and no training sample."""

import torch
from torch import Tensor

from fedtail.models.fixed.blended_head import BlendedHead


class DescribedHead(BlendedHead):
    """Give a class with no samples the probability that the classes' names alone give it.

    The other classes share the rest as the blend of all heads says. The result is log
    probabilities. Where every class has samples, it is the blend's logits.
    """

    #: The head that is made from the names, over all classes. Empty if every class has samples.
    name_weight: Tensor
    name_bias: Tensor
    #: 1 for each class that has a description and no samples, and 0 for the others.
    by_name_alone: Tensor

    def __init__(self, classes: int, columns: int = 0) -> None:
        super().__init__(classes, columns)
        self.register_buffer("name_weight", torch.empty(0, 0))
        self.register_buffer("name_bias", torch.empty(0))
        self.register_buffer("by_name_alone", torch.empty(0))

    def forward(self, features: Tensor) -> Tensor:
        blended = super().forward(features)
        if self.by_name_alone.shape[0] == 0:
            return blended
        by_names = (features @ self.name_weight.T + self.name_bias).log_softmax(dim=1)
        is_described_only = self.by_name_alone > 0
        left = by_names.masked_fill(is_described_only, -torch.inf).logsumexp(dim=1, keepdim=True)
        return torch.where(is_described_only, by_names, left + blended.log_softmax(dim=1))
