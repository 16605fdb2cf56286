"""Each label's votes in a forest that was grown to tell the rows' rarest labels apart.

A node's rate of a label is taken among its bagged rows where that is known, with a few rows at its
parent's rate added. So a node where nobody records the label has its parent's rate. The vote is the
root of that rate over the label's rate in the whole bag.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtail.direct import items
from fedtail.direct.feature_moments import sides_of
from fedtail.direct.forest_counts import Bags, bins_of, in_bag, out_of_bag_votes
from fedtail.direct.row_samples import Rows, Sample, sampled_rows
from fedtail.models.fixed.blended_head import TREES, is_leaf, leaves_of, parents_by_depth
from fedtail.sums.site import Site
from fedtail.sums.statistic import Entry, Layout, Statistic, Tensors
from fedtail.sums.steps import Steps, ask

_PARENT_ROWS = 20.0
#: One exchange carries about this many counts at most.
_MOST_COUNTS = 1 << 23


def with_label_votes(forest: Tensors, sample: Sample, edges: Tensor, labels: int) -> Steps[Tensors]:
    """Return the forest with a vote for each label. `sample` has the rows that grew it."""
    child = forest["child"].long()
    leaves = is_leaf(child)
    nodes = {name: forest[name] for name in ("column", "cut", "child")}
    bags = Bags(sample, edges, forest["bag_rates"])
    step = max(1, _MOST_COUNTS // (2 * int(leaves.sum())))
    votes = []
    for start in range(0, labels, step):
        totals = yield from ask(LeafLabels(bags, nodes, start, min(start + step, labels)))
        counts = torch.zeros(len(child), *totals["split_counts"].shape[1:])
        counts[leaves] = totals["split_counts"].float()
        votes.append(_votes(counts, child))
    return forest | {"votes": torch.cat(votes, dim=1)}


def _votes(counts: Tensor, child: Tensor) -> Tensor:
    """Return every node's votes, given the leaves' counts as (node, side, label)."""
    by_depth = parents_by_depth(child)
    for parents in reversed(by_depth):
        counts[parents] = counts[child[parents]] + counts[child[parents] + 1]

    cases, known = counts[:, 1], counts.sum(dim=1)
    overall = (cases[:TREES].mean(dim=0) + 0.5) / (known[:TREES].mean(dim=0) + 1)
    # A root has the rate of all bags, or a tree whose bag lacks a case would vote against it.
    rates = overall.repeat(len(child), 1)
    for parents in by_depth:
        for children in (child[parents], child[parents] + 1):
            smoothed = cases[children] + _PARENT_ROWS * rates[parents]
            rates[children] = smoothed / (known[children] + _PARENT_ROWS)
    return (rates / overall).sqrt()


@dataclass(frozen=True)
class LeafLabels(Statistic):
    """The bagged rows in each leaf, as (leaf, side, label), for labels `start` to `stop`."""

    name = "leaves"
    items = (items.SPLIT_COUNTS,)

    bags: Bags
    #: The arguments of `leaves_of`.
    nodes: Tensors
    start: int
    stop: int

    def layout(self) -> Layout:
        leaves = int(is_leaf(self.nodes["child"]).sum())
        return {"split_counts": Entry((leaves, 2, self.stop - self.start), torch.int32)}

    def compute(self, site: Site) -> Tensors:
        column, cut, child = (self.nodes[name] for name in ("column", "cut", "child"))
        counts = child.new_zeros(len(child), 2, self.stop - self.start, dtype=torch.int32)
        for rows in sampled_rows(site, self.bags.sample):
            nodes = leaves_of(bins_of(rows, self.bags.edges), column, cut, child)
            sides = sides_of(rows, counts)[..., self.start : self.stop].transpose(0, 1)
            for reached, is_bagged in zip(nodes.T, in_bag(rows, self.bags.rates).T, strict=True):
                counts.index_add_(0, reached[is_bagged], sides[is_bagged])
        return {"split_counts": counts[is_leaf(child)]}


def out_of_bag_label_scores(forest: Tensors, rows: Rows, features: Tensor, grouped: bool) -> Tensor:
    """Return each row's mean votes in the trees that learned from neither it nor its group."""
    votes, trees = out_of_bag_votes(forest, rows, features, grouped)
    return votes / trees.clamp_min(1)
