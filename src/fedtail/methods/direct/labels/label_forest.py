"""Each label's votes in a forest that was grown to tell the rows' rarest labels apart.

A node's rate of a label is taken among its bagged rows where that is known, with a few rows at its
parent's rate added. So a node where nobody records the label has its parent's rate. The vote is the
root of that rate over the label's rate in the whole bag.
"""

import torch
from torch import Tensor

from fedtail.methods.direct.feature_moments import sides_of
from fedtail.methods.direct.forest_counts import bins_of, in_bag, out_of_bag_votes
from fedtail.methods.direct.questions import Named, Steps, ask
from fedtail.methods.direct.row_samples import Rows, sampled_rows
from fedtail.methods.views import Client, Tensors
from fedtail.models.fixed.blended_head import TREES, is_leaf, leaves_of, parents_by_depth

_PARENT_ROWS = 20.0
#: One exchange carries about this many counts at most.
_MOST_COUNTS = 1 << 23


def with_label_votes(forest: Tensors, sample: Named, edges: Tensor, labels: int) -> Steps[Tensors]:
    """Return the forest with a vote for each label. `sample` announces the rows that grew it."""
    child = forest["child"].long()
    leaves = is_leaf(child)
    nodes = {name: forest[name] for name in ("column", "cut", "child", "bag_rates")}
    step = max(1, _MOST_COUNTS // (2 * int(leaves.sum())))
    votes = []
    for start in range(0, labels, step):
        span = torch.tensor([start, min(start + step, labels)])
        totals = yield from ask("leaves", {**sample, **nodes, "edges": edges, "span": span})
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


def answer_leaves(client: Client, asked: Named) -> Tensors:
    """Count the bagged rows in each leaf, as (leaf, side, label)."""
    start, stop = asked["span"].tolist()
    counts = asked["child"].new_zeros(len(asked["child"]), 2, stop - start, dtype=torch.int32)
    for rows in sampled_rows(client, asked):
        bins = bins_of(rows, asked["edges"])
        nodes = leaves_of(bins, asked["column"], asked["cut"], asked["child"])
        sides = sides_of(rows, counts)[..., start:stop].transpose(0, 1)
        for reached, is_bagged in zip(nodes.T, in_bag(rows, asked["bag_rates"]).T, strict=True):
            counts.index_add_(0, reached[is_bagged], sides[is_bagged])
    return {"split_counts": counts[is_leaf(asked["child"])]}


def out_of_bag_label_scores(forest: Named, rows: Rows, features: Tensor, grouped: bool) -> Tensor:
    """Return each row's mean votes in the trees that learned from neither it nor its group."""
    votes, trees = out_of_bag_votes(forest, rows, features, grouped)
    return votes / trees.clamp_min(1)
