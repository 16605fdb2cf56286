"""The head of `direct` for a table: a linear map of the features, plus boosted trees."""

import torch
from torch import Tensor, nn

from fedtail.models.fixed.blended_head import forest_scores, is_leaf, leaves_of
from fedtail.models.fixed.feature_map import in_pieces

#: The leaves' values are gathered for about this many rows times classes at once.
_PIECE_VALUES = 4096


class BoostedHead(nn.Module):
    """Return features·weightᵀ + bias + Σ steps + vote_weight·ln(the shares of Σ votes + 0.02).

    The sums are over the leaves that a row reaches from the `roots`: see `leaves_of`. `steps` and
    `votes` have a row for each leaf, in the order of the nodes. With several labels there are no
    votes. Node 0 is a leaf of zeros, so padding the buffers with zeros changes nothing.
    """

    weight: Tensor
    bias: Tensor
    vote_weight: Tensor
    roots: Tensor
    column: Tensor
    cut: Tensor
    child: Tensor
    steps: Tensor
    votes: Tensor

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.empty(classes, 0))
        self.register_buffer("bias", torch.zeros(classes))
        self.register_buffer("vote_weight", torch.zeros(1))
        for name in ("roots", "column", "child"):
            self.register_buffer(name, torch.empty(0, dtype=torch.int32))
        self.register_buffer("cut", torch.empty(0, dtype=torch.uint8))
        for name in ("steps", "votes"):
            self.register_buffer(name, torch.empty(0, classes))

    def forward(self, features: Tensor) -> Tensor:
        logits = features @ self.weight.T + self.bias
        if self.roots.shape[0] == 0:
            return logits
        return logits + in_pieces(self._trees, features, max(1, _PIECE_VALUES // len(self.bias)))

    def _trees(self, features: Tensor) -> Tensor:
        roots = self.roots.expand(features.shape[0], -1)
        leaves = leaf_numbers(features, roots, self.column, self.cut, self.child)
        logits = self.steps[leaves].sum(dim=1)
        if self.votes.shape[0] == 0:
            return logits
        return logits + self.vote_weight * forest_scores(self.votes[leaves].sum(dim=1))


def leaf_numbers(
    features: Tensor, roots: Tensor, column: Tensor, cut: Tensor, child: Tensor
) -> Tensor:
    """Return which leaf each row reaches from its roots, which are (row, tree)."""
    nodes = leaves_of(features, roots, column, cut.to(features.dtype), child)
    return (is_leaf(child).long().cumsum(0) - 1)[nodes]
