"""The head of `direct`: a linear map of the features, plus a forest's vote for tables."""

import torch
from torch import Tensor, nn

#: The most splits between a root and a leaf.
DEPTH = 16
TREES = 100
#: Added to a forest's shares before the logarithm, since a share of zero is only a small one.
_SHARE_FLOOR = 0.02


class BlendedHead(nn.Module):
    """Return features·weightᵀ + bias + forest_weight·ln(the forest's shares + 0.02).

    The forest reads the last `columns` features, which are bins. Its nodes are in one list that
    starts with the roots: see `leaves_of`. With no nodes, the head is linear.
    """

    weight: Tensor
    bias: Tensor
    forest_weight: Tensor
    column: Tensor
    cut: Tensor
    child: Tensor
    votes: Tensor

    def __init__(self, classes: int, columns: int = 0) -> None:
        super().__init__()
        self.columns = columns
        self.register_buffer("weight", torch.empty(classes, 0))
        self.register_buffer("bias", torch.zeros(classes))
        self.register_buffer("forest_weight", torch.zeros(1))
        self.register_buffer("votes", torch.empty(0, classes))
        for name in ("column", "cut", "child"):
            self.register_buffer(name, torch.empty(0, dtype=torch.int32))

    def forward(self, features: Tensor) -> Tensor:
        logits = features @ self.weight.T + self.bias
        if self.child.shape[0] == 0:
            return logits
        leaves = leaves_of(features[:, -self.columns :], self.column, self.cut, self.child)
        return logits + self.forest_weight * self._forest_scores(self.votes[leaves].sum(dim=1))

    def _forest_scores(self, votes: Tensor) -> Tensor:
        return forest_scores(votes)


class MultiLabelHead(BlendedHead):
    """For several labels: the forest adds its mean vote, times a weight for each label."""

    def _forest_scores(self, votes: Tensor) -> Tensor:
        return votes / TREES


def forest_scores(votes: Tensor) -> Tensor:
    """Return the logits for the trees' summed votes."""
    shares = votes / votes.sum(dim=1, keepdim=True).clamp_min(1e-12)
    return torch.log(shares + _SHARE_FLOOR)


def leaves_of(
    bins: Tensor, column: Tensor, cut: Tensor, child: Tensor, depth: int = DEPTH
) -> Tensor:
    """Return the node that each row reaches in each tree, as (row, tree).

    A row goes to a node's `child`, or to the node after that if its bin in `column` is above `cut`.
    A leaf is its own child, with a cut that no bin passes.
    """
    nodes = torch.arange(TREES, device=bins.device).expand(bins.shape[0], TREES)
    for _ in range(depth):
        right = bins.gather(1, _at(column, nodes).long()) > _at(cut, nodes)
        nodes = _at(child, nodes) + right.int()
    return nodes.long()


def is_leaf(child: Tensor) -> Tensor:
    """Return whether each of a forest's nodes is a leaf."""
    return child == torch.arange(len(child), device=child.device)


def parents_by_depth(child: Tensor) -> list[Tensor]:
    """Return the nodes that split, in a tensor for each depth from the roots down."""
    splits = ~is_leaf(child)
    by_depth = []
    level = torch.arange(TREES)
    while len(level):
        by_depth.append(level[splits[level]])
        left = child[by_depth[-1]].long()
        level = torch.cat([left, left + 1])
    return by_depth


def _at(values: Tensor, nodes: Tensor) -> Tensor:
    return values.index_select(0, nodes.flatten()).view(-1, TREES)
