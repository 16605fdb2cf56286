"""The five trees of one generation: their nodes, the values in their leaves, and their pruning.

A node's Newton step is v = (Σg + λ·v_parent)/(Σh + λ). Deep splits mostly fit noise, so a leaf
takes only a share of each change v − v_parent on its path. For each depth, that share follows how
much such changes have lately gained on held-out rows, against what they gained on the others.

A leaf also has a vote, as in a random forest. With n_lc of class c's n_c rows it votes n_lc/n_c for
that class, divided by the weight of all its rows, of which each weighs n_c^−0.7.

The trees are in the model file, so a leaf stands for at least five patients. Even so, many boxes
that each close in on one rare case would together give that patient's values. A split is therefore
called broad if it gathers five patients of a class on each side, and otherwise narrow.

Narrow splits are kept only if they clearly help the held-out rows. With several labels, they are
never kept, and the leaves do not vote.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedtail.data.limits import FEWEST_PATIENTS
from fedtail.direct.feature_moments import folds_of
from fedtail.direct.patient_counts import least_patients
from fedtail.direct.trees.gradient_sums import MODELS, NO_CUT, Array
from fedtail.models.fixed.blended_head import DEPTH, forest_scores
from fedtail.models.fixed.boosted_head import leaf_numbers

#: λ, and the bound on v.
_PENALTY, _LONGEST_STEP = 2.0, 3.0
#: Added to each depth's share, since the mean of five models overfits less than one does.
_EXTRA_SHARE = 0.25
#: What is left of an earlier generation's gains after each exchange.
_MEMORY = 0.8
_WEIGHT_POWER = 0.7


@dataclass(frozen=True)
class _Level:
    """The splits at one depth. Their left children are `left`, and the right ones come next."""

    parents: Array
    left: Array

    @property
    def children(self) -> Array:
        return np.stack([self.left, self.left + 1], axis=1).ravel()


class DepthShares:
    """How much of a split's change in the logits is kept, at each depth."""

    def __init__(self) -> None:
        #: The faded gains on held-out rows and on the others.
        self._gains = np.zeros((2, DEPTH))

    def shares(self) -> Array:
        """Return the share for each depth."""
        held_out, fitted = self._gains + 1e-9
        shares: Array = (held_out / fitted + _EXTRA_SHARE).clip(0, 1)
        return shares

    def add(self, gains: Array) -> None:
        """Take in one more generation's gains."""
        self._gains = _MEMORY * self._gains + gains


class Generation:
    """A tree for each model. Its nodes start with the roots, and parents come before children."""

    def __init__(self, roots: Array) -> None:
        #: The nodes' numbers among those of all generations.
        self.numbers = roots
        self.column = np.zeros(MODELS, np.int64)
        self.cut = np.full(MODELS, NO_CUT, np.uint8)
        self.levels: list[_Level] = []
        #: Once it is finished: each node's step, and its rows by class.
        self.steps = self.counts = np.empty(0)
        #: Whether each node stands for enough patients, and whether it is below a narrow split.
        self.has_enough = self.is_narrow = np.empty(0, bool)

    @property
    def is_leaf(self) -> Array:
        is_leaf: Array = self.cut == NO_CUT
        return is_leaf

    def deepen(self, parents: Array, column: Array, cut: Array, children: Array) -> None:
        """Split the nodes with these numbers. Their children's numbers come in pairs."""
        places = self.numbers.searchsorted(parents)
        self.column[places], self.cut[places] = column, cut
        self.levels.append(_Level(places, len(self.numbers) + 2 * np.arange(len(parents))))
        self.numbers = np.concatenate([self.numbers, children])
        self.column = np.concatenate([self.column, np.zeros(len(children), np.int64)])
        self.cut = np.concatenate([self.cut, np.full(len(children), NO_CUT, np.uint8)])

    def judge_nodes(self, counts: Array, by_bucket: Array | None, enough_rows: Array) -> None:
        """Find the nodes with too few patients and the narrow splits, from the leaves' counts."""
        self.counts = self._by_node(counts)
        self.has_enough = np.ones(len(self.cut), bool)
        if by_bucket is not None:
            self.has_enough = least_patients(self._by_node(by_bucket)) >= FEWEST_PATIENTS
        self.is_narrow = np.zeros(len(self.cut), bool)
        for level in self.levels:
            is_broad = are_broad(self.counts[level.parents], self.counts[level.left], enough_rows)
            is_split = self.has_enough[level.left] & self.has_enough[level.left + 1]
            is_narrow = self.is_narrow[level.parents] | (is_split & ~is_broad)
            self.is_narrow[level.children] = is_narrow.repeat(2)

    def take_steps(
        self, leaf_sums: Array, rate: float, depth_shares: DepthShares, broad_only: bool
    ) -> None:
        """Give each node its step, from Σg, Σh and the held-out Σg as (leaf, term, class)."""
        gradients, hessians, held_out = self._by_node(leaf_sums).transpose(1, 0, 2)
        newton = (gradients / (hessians + _PENALTY)).clip(-_LONGEST_STEP, _LONGEST_STEP)
        steps, stays = newton.copy(), self._stays(broad_only)
        shares, gains = depth_shares.shares(), np.zeros((2, DEPTH))
        for depth, level in enumerate(self.levels):
            nodes, parents = level.children, level.parents.repeat(2)
            inherited, curvature = newton[parents], hessians[nodes]
            unclipped = (gradients[nodes] + _PENALTY * inherited) / (curvature + _PENALTY)
            change = unclipped.clip(-_LONGEST_STEP, _LONGEST_STEP) - inherited
            change *= (stays[level.left] & stays[level.left + 1]).repeat(2)[:, None]
            newton[nodes] = inherited + change
            steps[nodes] = steps[parents] + shares[depth] * change
            explained = inherited * curvature
            gains[0, depth] = (change * ((MODELS - 1) * held_out[nodes] - explained)).sum()
            gains[1, depth] = (change * (gradients[nodes] - explained)).sum()
        depth_shares.add(gains)
        self.steps = rate * steps

    def pruned(self, broad_only: bool) -> tuple[Array, Array, Array]:
        """Return the nodes that stay, whether each splits, and its `child` among them.

        A node of which only one child stays passes all its rows to that child.
        """
        stays = self._stays(broad_only)
        child, splits = np.arange(len(stays)), np.zeros(len(stays), bool)
        for level in self.levels:
            left_stays, right_stays = stays[level.left], stays[level.left + 1]
            child[level.parents[right_stays]] = level.left[right_stays] + 1
            child[level.parents[left_stays]] = level.left[left_stays]
            splits[level.parents] = left_stays & right_stays
        kept = np.flatnonzero(stays)
        return kept, splits[kept], (stays.cumsum() - 1)[child[kept]]

    def _stays(self, broad_only: bool) -> Array:
        """Return whether each node is in the model. No node is, whose parent is not."""
        stays: Array = self.has_enough & ~self.is_narrow if broad_only else self.has_enough.copy()
        stays[:MODELS] = True
        return stays

    def _by_node(self, by_leaf: Array) -> Array:
        """Return the sums in every node, given those in the leaves."""
        sums = np.empty((len(self.cut), *by_leaf.shape[1:]))
        sums[self.is_leaf] = by_leaf
        for level in reversed(self.levels):
            sums[level.parents] = sums[level.left] + sums[level.left + 1]
        return sums


def are_broad(whole: Array, left: Array, enough_rows: Array) -> Array:
    """Return whether each split gathers enough rows of a class on both sides.

    The class that a side gathers is the one of which it takes the largest share, among those that
    have enough rows in the node. The counts are (split, class).
    """
    is_common = whole >= enough_rows

    def gathers_enough(side: Array) -> Array:
        shares = side / np.maximum(whole, 1) * is_common
        largest = shares.max(axis=1)
        gathers: Array = (largest > 0) & ((shares * (side >= enough_rows)).max(axis=1) == largest)
        return gathers

    broad: Array = (is_common.sum(axis=1) > 1) & gathers_enough(left) & gathers_enough(whole - left)
    return broad


@dataclass(frozen=True)
class Trees:
    """The trees of all five models, as a `BoostedHead` holds them. Roots go by model in turn."""

    roots: Tensor
    column: Tensor
    cut: Tensor
    child: Tensor
    steps: Tensor
    #: With several labels it has no rows.
    votes: Tensor

    @classmethod
    def of(
        cls,
        generations: Sequence[Generation],
        first_bin: int,
        class_rows: Array | None,
        broad_only: bool,
    ) -> "Trees":
        """Return these trees, for features whose bins start at `first_bin`.

        They vote if the rows of each class are given.
        """
        first = generations[0]
        roots = []
        # Node 0 reads a bin like any other node, so that no row passes its cut.
        column: list[Array] = [np.array([first_bin])]
        cut: list[Array] = [np.array([NO_CUT])]
        child: list[Array] = [np.array([0])]
        steps, counts = [np.zeros_like(first.steps[:1])], [np.zeros_like(first.counts[:1])]
        start = 1
        for generation in generations:
            kept, splits, own_child = generation.pruned(broad_only)
            roots.append(start + np.arange(MODELS))
            column.append(first_bin + generation.column[kept] * splits)
            cut.append(np.where(splits, generation.cut[kept], NO_CUT))
            child.append(start + own_child)
            leaves = kept[own_child == np.arange(len(kept))]
            steps.append(generation.steps[leaves])
            counts.append(generation.counts[leaves])
            start += len(kept)

        def joined(pieces: list[Array], dtype: torch.dtype = torch.float64) -> Tensor:
            return torch.from_numpy(np.concatenate(pieces)).to(dtype)

        votes = joined(steps)[:0]
        if class_rows is not None:
            rows, sizes = joined(counts), torch.from_numpy(class_rows)
            votes = rows / sizes / (rows @ sizes**-_WEIGHT_POWER).clamp_min(1e-30)[:, None]
        nodes = joined(column, torch.int32), joined(cut, torch.uint8), joined(child, torch.int32)
        return cls(joined(roots, torch.int32), *nodes, joined(steps), votes)

    def held_out_scores(self, keys: Tensor, features: Tensor) -> list[Tensor]:
        """Return the summed steps, and any votes' logits, from the model that lacks each row."""
        roots = self.roots.view(-1, MODELS).T[folds_of(keys, MODELS)]
        leaves = leaf_numbers(features, roots, self.column, self.cut, self.child)
        scores = [F.embedding_bag(leaves, self.steps, mode="sum")]
        if len(self.votes):
            votes = F.embedding_bag(leaves, self.votes, mode="sum")
            scores.append(forest_scores(votes))
        return scores
