"""The linear head of `direct`. In some stored models of tables it also holds a forest."""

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
        roots = torch.arange(TREES, device=features.device).expand(features.shape[0], TREES)
        bins = features[:, -self.columns :]
        leaves = leaves_of(bins, roots, self.column, self.cut, self.child)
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


def leaves_of(bins: Tensor, roots: Tensor, column: Tensor, cut: Tensor, child: Tensor) -> Tensor:
    """Return the node that each row reaches from its roots, which are (row, tree).

    A row goes to a node's `child`, or to the node after that if its bin in `column` is above `cut`.
    A leaf is its own child, with a cut that no bin passes.
    """
    nodes, column = roots, column.long()
    for _ in range(DEPTH):
        right = bins.gather(1, _at(column, nodes)) > _at(cut, nodes)
        before, nodes = nodes, _at(child, nodes) + right.int()
        if not torch.compiler.is_exporting() and (nodes == before).all():
            break
    return nodes.long()


def is_leaf(child: Tensor) -> Tensor:
    """Return whether each of a forest's nodes is a leaf."""
    return child == torch.arange(len(child), device=child.device)


def _at(values: Tensor, nodes: Tensor) -> Tensor:
    return values.index_select(0, nodes.flatten()).view(-1, nodes.shape[1])
