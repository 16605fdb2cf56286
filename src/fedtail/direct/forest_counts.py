"""A site's side of the forest: class counts at candidate splits, and out-of-bag votes."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fedtail.direct import items
from fedtail.direct.row_samples import Rows, Sample, draws, sampled_rows
from fedtail.models.fixed.blended_head import TREES, leaves_of
from fedtail.sums.site import Site
from fedtail.sums.statistic import Entry, Layout, Statistic, Tensors

_CHUNK_VALUES = 1 << 19


@dataclass(frozen=True)
class Bags:
    """The rows that the trees learn from, and the edges of their bins."""

    sample: Sample
    edges: Tensor
    #: A row is in a tree's bag if its draw is below its class's rate.
    rates: Tensor


@dataclass(frozen=True)
class SplitCounts(Statistic):
    """The bagged rows at or below each candidate cut, for each open node and class."""

    name = "splits"
    items = (items.SPLIT_COUNTS,)

    bags: Bags
    #: The arguments of `leaves_of`. The newest nodes are the last ones.
    nodes: Tensors
    depth: int
    #: The row of the answer for each newest node and class, or −1 if the node is closed or lacks
    #: the class.
    slots: Tensor
    #: For each newest node, its row in `columns` and `cuts`.
    candidate_rows: Tensor
    columns: Tensor
    cuts: Tensor

    def layout(self) -> Layout:
        shape = int((self.slots >= 0).sum()), self.columns.shape[1]
        return {"split_counts": Entry(shape, torch.int32)}

    def compute(self, site: Site) -> Tensors:
        slots, columns, cuts = self.slots, self.columns, self.cuts
        counts = slots.new_zeros(self.layout()["split_counts"].shape, dtype=torch.int32)
        first_newest = len(self.nodes["child"]) - len(slots)
        size = max(1, _CHUNK_VALUES // columns.shape[1])
        for rows in sampled_rows(site, self.bags.sample):
            bins = bins_of(rows, self.bags.edges)
            nodes = leaves_of(bins, **self.nodes, depth=self.depth) - first_newest
            row_slots = slots[nodes.clamp_min(0), rows.labels[:, None]]
            counted = (nodes >= 0) & (row_slots >= 0) & in_bag(rows, self.bags.rates)
            # Going tree by tree keeps the candidates and counts in use close together.
            tree, row = counted.T.nonzero(as_tuple=True)
            slot = row_slots[row, tree].long()
            node = self.candidate_rows[nodes[row, tree]]
            for start in range(0, len(row), size):
                at = slice(start, start + size)
                places = (
                    columns.index_select(0, node[at]).int() + (row[at, None] * bins.shape[1]).int()
                )
                found = bins.flatten().index_select(0, places.flatten()).view_as(places)
                left = found <= cuts.index_select(0, node[at])
                counts.index_add_(0, slot[at], left.int())
        return {"split_counts": counts}


def bins_of(rows: Rows, edges: Tensor) -> Tensor:
    """Return the bin of each of the rows' inputs."""
    return torch.searchsorted(edges, rows.inputs.T.contiguous()).T.to(torch.uint8).contiguous()


def in_bag(rows: Rows, rates: Tensor) -> Tensor:
    """Return whether each tree learns from each row, as (row, tree)."""
    purposes = torch.arange(1, TREES + 1, device=rates.device)
    return draws(rows.keys[:, None], purposes) < rates[rows.labels, None]


def out_of_bag_votes(
    forest: Tensors, rows: Rows, features: Tensor, grouped: bool
) -> tuple[Tensor, Tensor]:
    """Return the summed votes and the number of the trees that saw neither a row nor its group."""
    bins = features[:, -int(forest["columns"]) :]
    rates = forest["bag_rates"]
    if grouped:
        # A group's rows share their draws, and its rarest class is the last to leave a bag.
        rates = rates.max().expand_as(rates)
    leaves = leaves_of(bins, forest["column"], forest["cut"], forest["child"])
    unseen = (~in_bag(rows, rates)).to(forest["votes"].dtype)
    votes = F.embedding_bag(leaves, forest["votes"], per_sample_weights=unseen, mode="sum")
    return votes, unseen.sum(dim=1, keepdim=True)
