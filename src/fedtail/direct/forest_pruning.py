"""Taking the splits that describe too few patients out of a forest."""

import torch
from torch import Tensor

from fedtail.data.limits import FEWEST_PATIENTS
from fedtail.direct.patient_counts import least_patients
from fedtail.models.fixed.blended_head import TREES, is_leaf, parents_by_depth
from fedtail.models.fixed.table_map import BINS
from fedtail.sums.statistic import Tensors


def without_narrow_splits(forest: Tensors) -> Tensors:
    """Return the forest with each branch ending in a leaf where its first narrow split was."""
    splits = ~is_leaf(forest["child"]) & ~forest["is_narrow"].bool()
    return _relisted(forest, splits, replacement=torch.arange(len(splits)))


def without_small_leaves(forest: Tensors, by_bucket: Tensor) -> Tensors:
    """Return the forest with five patients or more in every leaf, given their rows by bucket.

    A tree is grown to leaves of five rows, which may all be one patient's. A split with too few
    patients on one side gives way to its other side, and one with too few on both becomes a leaf.
    """
    child = forest["child"].long()
    by_bucket = by_bucket.clone()
    # For each node, the node that takes its place, and whether that one still splits.
    replacement = torch.arange(len(child))
    splits = ~is_leaf(child)
    for parents in reversed(parents_by_depth(child)):
        left, right = child[parents], child[parents] + 1
        by_bucket[parents] = by_bucket[left] + by_bucket[right]
        keeps_left = least_patients(by_bucket[left]) >= FEWEST_PATIENTS
        keeps_right = least_patients(by_bucket[right]) >= FEWEST_PATIENTS
        splits[parents] = keeps_left & keeps_right
        keeps_one = keeps_left != keeps_right
        kept = torch.where(keeps_left, left, right)
        replacement[parents[keeps_one]] = replacement[kept[keeps_one]]
    return _relisted(forest, splits, replacement)


def _relisted(forest: Tensors, splits: Tensor, replacement: Tensor) -> Tensors:
    """Return the forest in which only these nodes split, and each gives way to its replacement."""
    levels = [replacement[:TREES]]
    while len(levels[-1]):
        left = forest["child"][levels[-1][splits[levels[-1]]]].long()
        levels.append(replacement[torch.stack([left, left + 1], dim=1).flatten()])
    nodes = torch.cat(levels)
    still_splits = splits[nodes]
    first_children = TREES + 2 * (still_splits.cumsum(0) - 1)
    return forest | {
        "column": torch.where(still_splits, forest["column"][nodes], 0),
        "cut": torch.where(still_splits, forest["cut"][nodes], BINS),
        "child": torch.where(still_splits, first_children, torch.arange(len(nodes))).int(),
        "votes": forest["votes"][nodes],
        "is_narrow": forest["is_narrow"][nodes],
    }
