"""Growing a forest from summed counts, one level of every tree in each exchange.

The server knows each node's box of bins, draws candidate cuts inside it, and takes the one with the
largest fall in entropy, a row of class c weighing n_c^−0.7. These are extremely randomised trees
(Geurts, Ernst and Wehenkel, 2006) on bags of rows, with two departures. Columns are drawn in
proportion to the gain that they have shown so far. And a cut with no rows on one side shrinks the
box, as nobody sees its extent.

A node with n_lc of class c's n_c rows votes n_lc/n_c for it, divided by the weight of all its rows.
Shares among equally common classes would be too low, in their mean over trees, for a rare class
that most leaves lack.

The trees are in the model file, so a leaf stands for at least five patients. Even so, a hundred
boxes that each close in on one rare case would together give that patient's values. A split is
therefore called broad if it gathers five patients of a class on each side. The model keeps the
other, narrow splits only where held-out rows show that they help.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtail.data.limits import FEWEST_PATIENTS
from fedtail.direct.forest_counts import Bags, SplitCounts
from fedtail.direct.forest_pruning import without_small_leaves
from fedtail.direct.patient_counts import LeafPatients
from fedtail.direct.row_samples import CERTAIN, Population
from fedtail.models.fixed.blended_head import DEPTH, TREES
from fedtail.models.fixed.table_map import BINS, NO_EDGE
from fedtail.sums.statistic import Tensors
from fedtail.sums.steps import Steps, ask

_BAG_SHARE = 0.8
#: A tree's bag is drawn from about this many rows.
TREE_ROWS = 25_000
#: A node tries this many cuts times the root of the number of columns, up to the limit.
_CANDIDATES, _MOST_CANDIDATES = 10, 120
#: The share of the draws of columns that goes by their gains.
_GUIDED_SHARE = 0.85
_WEIGHT_POWER = 0.7
_LEAST_GAIN = 1e-9


@dataclass(frozen=True)
class Level:
    """The newest nodes of all trees."""

    #: Bagged rows, as (node, class).
    counts: Tensor
    #: The least and the greatest bin that a node's rows can have, as (node, column).
    low: Tensor
    high: Tensor

    def take(self, nodes: Tensor) -> "Level":
        return Level(self.counts[nodes], self.low[nodes], self.high[nodes])


def grow_forest(
    population: Population,
    edges: Tensor,
    budget: int,
    generator: torch.Generator,
    broad_only: bool = False,
) -> Steps[Tensors]:
    """Return the nodes of a forest on about `budget` rows, with the rates of its bags."""
    thinning = (population.rates(TREE_ROWS) / population.rates(budget)).clamp_max(1)
    bag_rates = (_BAG_SHARE * CERTAIN * thinning).ceil().long()
    bags = Bags(population.sample(budget), edges, bag_rates)
    nodes = _leaves(0, TREES)
    level = yield from _roots(bags, nodes)
    class_rows = level.counts.mean(dim=0).clamp_min(_BAG_SHARE)
    class_weights = class_rows**-_WEIGHT_POWER
    enough_rows = FEWEST_PATIENTS * population.patient_rows
    narrow_splits: list[int] = []
    counts = [level.counts]
    gains_seen, times_tried = torch.zeros(2, len(edges), dtype=torch.float64)
    for depth in range(DEPTH):
        mixed = (level.counts > 0).sum(dim=1) > 1
        is_open = mixed & (level.counts.sum(dim=1) >= 2 * FEWEST_PATIENTS)
        if not is_open.any():
            break
        slotted = (level.counts > 0) & is_open[:, None]
        level = level.take(is_open)
        columns, cuts = _draw_candidates(level, _column_chances(gains_seen, times_tried), generator)
        left = yield from _count_left(bags, nodes, depth, slotted, columns, cuts)
        gains, left_rows = _entropy_gains(level.counts, left, class_weights)
        right_rows = level.counts.sum(dim=1, keepdim=True) - left_rows
        gains *= torch.minimum(left_rows, right_rows) >= FEWEST_PATIENTS
        gains_seen.index_add_(0, columns.flatten(), gains.flatten())
        times_tried += torch.bincount(columns.flatten(), minlength=len(edges))
        _shrink_boxes(level, columns, cuts, left_rows == 0, right_rows == 0)

        are_broad = _are_broad(level.counts, left, enough_rows)
        if broad_only:
            gains *= are_broad
        best_gains, best = gains.max(dim=1, keepdim=True)
        column, cut = columns.gather(1, best)[:, 0], cuts.gather(1, best)[:, 0]
        node, label = level.counts.nonzero(as_tuple=True)
        left_counts = torch.zeros_like(level.counts)
        left_counts[node, label] = left.gather(1, best[node])[:, 0]
        splits = best_gains[:, 0] > _LEAST_GAIN
        parents = len(nodes["child"]) - len(is_open) + is_open.nonzero()[splits, 0]
        narrow_splits += parents[~are_broad.gather(1, best)[splits, 0]].tolist()
        nodes = _with_splits(nodes, parents, column[splits], cut[splits])
        level = _children(level.take(splits), column[splits], cut[splits], left_counts[splits])
        counts.append(level.counts)

    node_counts = torch.cat(counts)
    node_weights = (node_counts @ class_weights).clamp_min(1e-30)
    votes = (node_counts / class_rows / node_weights[:, None]).float()
    is_narrow = torch.zeros(len(votes), dtype=torch.bool)
    is_narrow[narrow_splits] = True
    forest = nodes | {"votes": votes, "is_narrow": is_narrow}
    if population.grouped:
        totals = yield from ask(LeafPatients(bags, nodes))
        forest = without_small_leaves(forest, totals["patient_counts"])
    return forest | {"bag_rates": bag_rates, "columns": torch.tensor([len(edges)])}


def _leaves(start: int, count: int) -> Tensors:
    return {
        "column": torch.zeros(count, dtype=torch.int32),
        "cut": torch.full((count,), BINS, dtype=torch.int32),
        "child": torch.arange(start, start + count, dtype=torch.int32),
    }


def _roots(bags: Bags, nodes: Tensors) -> Steps[Level]:
    """Count each bag, as the rows left of a cut that none passes."""
    slotted = torch.ones(TREES, len(bags.rates), dtype=torch.bool)
    columns = torch.zeros(TREES, 1, dtype=torch.int64)
    left = yield from _count_left(bags, nodes, 0, slotted, columns, columns + BINS)
    high = (bags.edges < NO_EDGE / 2).sum(dim=1).to(torch.uint8).repeat(TREES, 1)
    return Level(left.view(TREES, -1), torch.zeros_like(high), high)


def _count_left(
    bags: Bags, nodes: Tensors, depth: int, slotted: Tensor, columns: Tensor, cuts: Tensor
) -> Steps[Tensor]:
    """Return the rows left of each candidate, for each (newest node, class) that is `slotted`."""
    slots = torch.where(slotted, slotted.flatten().cumsum(0).view_as(slotted) - 1, -1)
    candidate_rows = (slotted.any(dim=1).cumsum(0) - 1).int()
    columns, cuts = columns.to(torch.int16), cuts.to(torch.uint8)
    totals = yield from ask(
        SplitCounts(bags, nodes, depth, slots.int(), candidate_rows, columns, cuts)
    )
    return totals["split_counts"]


def _column_chances(gains_seen: Tensor, times_tried: Tensor) -> Tensor:
    """Return each column's weight in a draw: part equal, and part by its mean gain so far."""
    mean_gains = gains_seen / times_tried.clamp_min(1)
    return 1 - _GUIDED_SHARE + _GUIDED_SHARE * mean_gains / mean_gains.mean().clamp_min(1e-30)


def _draw_candidates(
    level: Level, chances: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return columns and cuts as (node, candidate), preferring columns that a box leaves open."""
    count = min(_MOST_CANDIDATES, round(_CANDIDATES * len(chances) ** 0.5))
    nodes = len(level.counts)
    drawn = torch.multinomial(chances, nodes * 2 * count, replacement=True, generator=generator)
    drawn = drawn.view(nodes, 2 * count)
    shut = level.low.gather(1, drawn) >= level.high.gather(1, drawn)
    columns = drawn.gather(1, shut.argsort(dim=1, stable=True)[:, :count])
    low, high = level.low.gather(1, columns), level.high.gather(1, columns)
    places = torch.rand(columns.shape, generator=generator, dtype=torch.float32)
    return columns, low + (places * (high - low)).to(torch.uint8)


def _entropy_gains(counts: Tensor, left: Tensor, class_weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return each candidate's gain and its rows on the left.

    With class masses m_c, a side's purity is Σ m_c·ln(m_c/Σ m_c). The gain is their sum's rise.
    """
    node, label = counts.nonzero(as_tuple=True)
    weights, whole = class_weights[label, None], counts[node, label, None]

    def by_node(values: Tensor) -> Tensor:
        return values.new_zeros(len(counts), values.shape[1]).index_add_(0, node, values)

    def purity(rows: Tensor) -> Tensor:
        masses = weights * rows
        total = by_node(masses)
        return by_node(masses.xlogy(masses)) - total.xlogy(total)

    gains = purity(left) + purity(whole - left) - purity(whole)
    return gains.clamp_min(0), by_node(left)


def _are_broad(counts: Tensor, left: Tensor, enough_rows: Tensor) -> Tensor:
    """Return whether each candidate gathers enough rows of a class on both of its sides.

    The class that a side gathers is the one of which it takes the largest share, among those that
    have enough rows in the node.
    """
    node, label = counts.nonzero(as_tuple=True)
    whole, enough = counts[node, label, None], enough_rows[label, None]
    places = node[:, None].expand_as(left)

    def largest_by_node(values: Tensor) -> Tensor:
        largest = values.new_zeros(len(counts), values.shape[1])
        return largest.scatter_reduce_(0, places, values, "amax")

    def gathers_enough(rows: Tensor) -> Tensor:
        shares = rows / whole * (whole >= enough)
        largest = largest_by_node(shares)
        return (largest > 0) & (largest_by_node(shares * (rows >= enough)) == largest)

    has_rivals = (counts >= enough_rows).sum(dim=1, keepdim=True) > 1
    return has_rivals & gathers_enough(left) & gathers_enough(whole - left)


def _shrink_boxes(
    level: Level, columns: Tensor, cuts: Tensor, none_left: Tensor, none_right: Tensor
) -> None:
    """Move a box's wall past every candidate cut that has no rows on one side."""
    level.low.scatter_reduce_(1, columns, torch.where(none_left, cuts + 1, 0), "amax")
    level.high.scatter_reduce_(1, columns, torch.where(none_right, cuts, BINS), "amin")


def _with_splits(nodes: Tensors, parents: Tensor, column: Tensor, cut: Tensor) -> Tensors:
    """Return the nodes with two new leaves under each parent."""
    start = len(nodes["child"])
    leaves = _leaves(start, 2 * len(parents))
    nodes = {name: torch.cat([nodes[name], leaves[name]]) for name in nodes}
    nodes["column"][parents] = column.int()
    nodes["cut"][parents] = cut.int()
    nodes["child"][parents] = leaves["child"][::2]
    return nodes


def _children(parents: Level, column: Tensor, cut: Tensor, left_counts: Tensor) -> Level:
    """Return each parent's left child and then its right."""
    counts = torch.stack([left_counts, parents.counts - left_counts], dim=1).flatten(0, 1)
    low, high = parents.low.repeat_interleave(2, dim=0), parents.high.repeat_interleave(2, dim=0)
    lefts = 2 * torch.arange(len(column))
    high[lefts, column] = cut
    low[lefts + 1, column] = cut + 1
    return Level(counts, low, high)
