"""A site's side of boosting: sums of gradients at candidate cuts and in finished leaves.

Five models grow side by side, each without one fold of the rows. The trees that they start in one
exchange are a *generation*. With a row's risks p under one model and its one-hot class y, the
gradient is g = y − p and the Hessian h = p(1 − p).

Each row's terms are rounded to whole numbers, so that their sums are exact in any order and no
split depends on how the rows are spread. They are rounded up or down by the row's hash, or a rare
class's small terms would all become zero (Shi et al., 2022).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from fedtail.data.targets import UNKNOWN, YES
from fedtail.direct import items
from fedtail.direct.feature_moments import folds_of
from fedtail.direct.patient_counts import BUCKETS, buckets_of
from fedtail.direct.row_samples import Sample, draws, sampled_rows, sign_cells
from fedtail.models.fixed.table_map import BINS, bin_numbers
from fedtail.sums.schema import Schema
from fedtail.sums.site import Site
from fedtail.sums.statistic import Entry, Item, Layout, Statistic, Tensors

Array = NDArray[Any]

#: The number of models, and of folds.
MODELS = 5
#: A gradient, Hessian or loss of 1 is sent as this.
UNIT = 1024
#: A weight of 1 in a projection of the gradients is sent as this.
PROJECTION_UNIT = 128
#: No row adds more than this to any sum but the loss.
LARGEST_TERM = 2 * UNIT
#: The cut of a leaf, which no bin passes.
NO_CUT = BINS - 1

SIDE_SUMS = items.GRADIENT_SUMS.key("cuts")
LEAF_SUMS = items.GRADIENT_SUMS.key("leaves")
LOSS = items.GRADIENT_SUMS.key("loss")

#: Single precision adds up this many of the largest terms exactly.
_CHUNK = (1 << 24) // LARGEST_TERM
#: A row's threshold for rounding has so many levels, and moves by the second number in each
#: exchange. Their ratio is the golden one, so that its errors soon cancel.
_ROUNDING_LEVELS, _ROUNDING_STRIDE = 4096, 2531
_ROUNDING_DRAW = 1
_LOWEST_LOGIT = -30.0


@dataclass(frozen=True)
class TreeRows:
    """The rows that the trees learn from."""

    sample: Sample
    #: The edges of each column's bins.
    edges: Tensor
    #: The logits before any tree.
    prior: Tensor
    #: Whether leaves count their rows by buckets of patients.
    grouped: bool
    #: Whether a site's sums could be too large for 32 bits.
    needs_64_bits: bool
    #: As in `Population`. Equal rows share a fold, so holding out a crowd of them would hide all of
    #: them from one model. Every model learns from these instead, and no single one sways it.
    crowded: Tensor | None = None


@dataclass(frozen=True)
class Growth:
    """What the server decided after one exchange. Nodes are numbered as they are added."""

    #: A hash of the rows and of all growth up to here, by which a site checks its cache.
    history: str
    #: What each leaf of the oldest generation adds to the logits, in the order of the nodes.
    steps: Tensor
    #: The node, the column and the cut of each new split, as three rows. Each adds two nodes.
    splits: Tensor
    #: How many generations start after that. Each adds a root for each model.
    new_generations: int


@dataclass(frozen=True)
class Candidates:
    """The cuts that the open nodes try."""

    nodes: Tensor
    #: As (node, candidate).
    columns: Tensor
    cuts: Tensor
    #: The directions onto which gradients are projected, as (direction, class).
    projection: Tensor


@dataclass(frozen=True)
class GradientSums(Statistic):
    """One exchange of boosting. It gives:

    - the projected gradients and the rows at or below each cut, as (node, term, candidate);
    - for the oldest generation's leaves, Σ g, Σ h and the held-out rows' Σ g, as (term, leaf,
      class), and their rows by class and by bucket;
    - the loss of every row under the model that does not learn from it.
    """

    name = "gradient sums"
    items = (items.GRADIENT_SUMS, items.SPLIT_COUNTS, items.PATIENT_COUNTS)

    rows: TreeRows
    #: All growth so far. A site needs only the last, unless its cache is behind.
    growth: tuple[Growth, ...]
    candidates: Candidates
    #: The number of the oldest generation's leaves.
    leaves: int

    @classmethod
    def disclosed(cls, schema: Schema) -> Sequence[Item]:
        return cls.items if schema.inputs.grouped else cls.items[:-1]

    def layout(self) -> Layout:
        dtype = torch.int64 if self.rows.needs_64_bits else torch.int32
        nodes, cuts = self.candidates.cuts.shape
        layout = {
            SIDE_SUMS: Entry((nodes, len(self.candidates.projection) + 1, cuts), dtype),
            LEAF_SUMS: Entry((3, self.leaves, len(self.rows.prior)), dtype),
            LOSS: Entry((1,), torch.int64),
            "split_counts": Entry((self.leaves, len(self.rows.sample.rates)), torch.int32),
        }
        if self.rows.grouped:
            layout["patient_counts"] = Entry((self.leaves, BUCKETS), torch.int32)
        return layout

    def compute(self, site: Site) -> Tensors:
        trees = self._caught_up(site)
        gradients, hessians, loss = trees.derivatives()
        sums = trees.leaf_sums(gradients, hessians)
        sums[SIDE_SUMS] = trees.side_sums(gradients, self.candidates)
        sums[LOSS] = np.array([loss])
        return {
            key: torch.from_numpy(sums[key]).to(entry.dtype) for key, entry in self.layout().items()
        }

    def _caught_up(self, site: Site) -> "_RowsInTrees":
        """Return the site's rows after all the growth, going on from its cache if it can."""
        cache: list[_RowsInTrees] = site.cached("rows in trees", list)
        history = [growth.history for growth in self.growth]
        # It leaves the cache while it changes, so that an interruption cannot leave it half done.
        trees = cache.pop() if cache else None
        if trees is None or trees.history != history[: len(trees.history)]:
            trees = _RowsInTrees(site, self.rows)
        for growth in self.growth[len(trees.history) :]:
            trees.grow(growth)
        cache.append(trees)
        return trees


class _RowsInTrees:
    """A site's sampled rows: their bins, their logits, and their nodes in the unfinished trees."""

    def __init__(self, site: Site, asked: TreeRows) -> None:
        training = site.rows()
        self.is_multi_label = training.labels.ndim == 2
        self.strata = len(asked.sample.rates)
        self.grouped = asked.grouped
        # The empty chunks give the shapes, also where none of the site's rows is in the sample.
        bins = [torch.zeros(0, len(asked.edges), dtype=torch.uint8, device=site.device)]
        labels, keys, marks = [training.hashes[:0]], [training.hashes[:0]], [training.labels[:0]]
        for rows in sampled_rows(site, asked.sample):
            bins.append(bin_numbers(rows.inputs, asked.edges).to(torch.uint8))
            labels.append(rows.labels)
            keys.append(rows.keys)
            marks.append(rows.labels if rows.marks is None else rows.marks)
        self.bins = torch.cat(bins).cpu().contiguous()
        self.labels = _array(torch.cat(labels))
        self.keys = torch.cat(keys).cpu()
        self.folds = _array(folds_of(self.keys, MODELS))
        self.thresholds = _array(draws(self.keys, _ROUNDING_DRAW))
        #: As (model, row).
        self.is_scored = self.folds == np.arange(MODELS)[:, None]
        self.learns = ~self.is_scored
        if asked.crowded is not None:
            self.learns |= _array(asked.crowded.cpu()[sign_cells(self.keys)])

        prior = _array(asked.prior).astype(np.float32)
        if self.is_multi_label:
            by_label = _array(torch.cat(marks)).T
            self.is_case, self.is_known = by_label == YES, by_label != UNKNOWN
        else:
            self.is_case = self.labels == np.arange(len(prior))[:, None]
        #: As (class, model, row).
        self.logits = np.tile(prior[:, None, None], (1, *self.learns.shape))
        #: The node that each row has reached, as (generation, model, row).
        self.places = np.empty((0, *self.learns.shape), np.intp)
        #: The nodes, as `leaves_of` reads them, with the number of the generation of each.
        self.column, self.child, self.generation = np.empty((3, 0), np.intp)
        self.cut = np.empty(0, np.uint8)
        self.oldest = 0
        self.history: list[str] = []

    def grow(self, growth: Growth) -> None:
        """Finish the oldest generation, move rows through the new splits, and start new trees."""
        if len(growth.steps):
            steps = np.ascontiguousarray(_array(growth.steps).T, np.float32)
            self.logits += steps.take(self._oldest_leaves()[0], axis=1)
            self.places = self.places[1:]
            self.oldest += 1

        parents, column, cut = _array(growth.splits)
        self.child[parents] = self._add_leaves(self.generation[parents].repeat(2))[::2]
        self.column[parents], self.cut[parents] = column, cut
        row_starts = self.bins.shape[1] * np.arange(len(self.bins))
        found = self.bins.numpy().take(self.column.take(self.places) + row_starts)
        moved = self.child.take(self.places) + (found > self.cut.take(self.places))

        started = self.oldest + len(moved) + np.arange(growth.new_generations)
        roots = self._add_leaves(started.repeat(MODELS)).reshape(-1, MODELS, 1)
        self.places = np.concatenate([moved, roots.repeat(len(self.bins), axis=2)])
        self.history.append(growth.history)

    def derivatives(self) -> tuple[Array, Array, int]:
        """Return g and h in whole units as (class, model, row), and the held-out loss."""
        if self.is_multi_label:
            risks = 1 / (1 + np.exp(-self.logits.clip(_LOWEST_LOGIT, -_LOWEST_LOGIT)))
            risks *= self.is_known[:, None]
        else:
            risks = self.logits - self.logits.max(axis=0)
            np.exp(np.maximum(risks, _LOWEST_LOGIT, out=risks), out=risks)
            risks /= risks.sum(axis=0)
        loss = self._held_out_loss(risks)

        noise = self._rounding_noise()
        hessians = 1 - risks
        risks *= UNIT
        hessians *= risks
        for terms in (risks, hessians):
            terms += noise
            np.floor(terms, out=terms)
        return np.float32(UNIT) * self.is_case[:, None] - risks, hessians, loss

    def leaf_sums(self, gradients: Array, hessians: Array) -> dict[str, Array]:
        """Return the sums and counts in the leaves of the oldest generation."""
        leaf, leaves = self._oldest_leaves()
        # The leaves have a copy for rows that are learned from, that are scored, and that are both.
        cells = (leaf + leaves * self.is_scored * (1 + self.learns)).ravel()
        by_copy = np.empty((2, len(gradients), 3 * leaves))
        for index, (gradient, hessian) in enumerate(zip(gradients, hessians, strict=True)):
            by_copy[0, index] = np.bincount(cells, gradient.ravel(), 3 * leaves)
            by_copy[1, index] = np.bincount(cells, hessian.ravel(), 3 * leaves)
        learned, scored, both = np.split(by_copy.transpose(0, 2, 1), 3, axis=1)
        sums = np.ascontiguousarray(np.concatenate([learned + both, (scored + both)[:1]]))

        def rows_by(kinds: Array, count: int) -> Array:
            places = (leaf * count + kinds)[self.learns]
            return np.bincount(places, minlength=leaves * count).reshape(leaves, count)

        found = {LEAF_SUMS: sums, "split_counts": rows_by(self.labels, self.strata)}
        if self.grouped:
            found["patient_counts"] = rows_by(_array(buckets_of(self.keys, self.oldest)), BUCKETS)
        return found

    def side_sums(self, gradients: Array, candidates: Candidates) -> Array:
        """Return the projected gradients and the rows at or below each candidate cut."""
        terms = self._projected(gradients, _array(candidates.projection))
        slots, model_rows = self._open_pairs(_array(candidates.nodes))
        row_starts = np.tile(np.arange(len(self.bins), dtype=np.int32), MODELS) * self.bins.shape[1]
        columns, cuts = candidates.columns.cpu().int(), _array(candidates.cuts)
        bins = self.bins.view(-1)
        sums = np.zeros((len(cuts), len(terms), cuts.shape[1]))
        for start in range(0, len(slots), _CHUNK):
            slot, model_row = slots[start : start + _CHUNK], model_rows[start : start + _CHUNK]
            places = columns.index_select(0, torch.from_numpy(slot))
            places += torch.from_numpy(row_starts.take(model_row))[:, None]
            found = bins.index_select(0, places.view(-1)).view_as(places).numpy()
            is_left = torch.from_numpy((found <= cuts.take(slot, axis=0)).astype(np.float32))
            first, stop = slot[0], slot[-1] + 1
            starts = torch.from_numpy(slot.searchsorted(np.arange(first, stop)))
            everyone = torch.arange(len(slot))
            for index, weights in enumerate(torch.from_numpy(terms.take(model_row, axis=1))):
                # This is torch's fastest weighted sum over runs of a matrix's rows.
                by_node = F.embedding_bag(
                    everyone, is_left, starts, mode="sum", per_sample_weights=weights
                )
                sums[first:stop, index] += by_node.numpy()
        return sums

    def _projected(self, gradients: Array, projection: Array) -> Array:
        """Return the projected gradients in whole units and then a 1, as (term, model and row)."""
        # The products and their sums are whole numbers, so their order cannot matter.
        projected = np.tensordot(projection.astype(np.float32), gradients, axes=1)
        projected = np.floor(projected / PROJECTION_UNIT + self._rounding_noise())
        terms = np.ones((len(projection) + 1, self.learns.size), np.float32)
        terms[:-1] = projected.clip(-LARGEST_TERM, LARGEST_TERM).reshape(terms[:-1].shape)
        return terms

    def _open_pairs(self, nodes: Array) -> tuple[Array, Array]:
        """Return, for each row that a model learns from in each of these nodes, two positions.

        The first is among the nodes, in rising order. The second is in a flat (model, row).
        """
        slot_of = np.full(len(self.child), -1, np.int16)
        slot_of[nodes] = np.arange(len(nodes))
        slots = slot_of.take(self.places)
        pairs = np.flatnonzero((slots >= 0) & self.learns)
        # A stable sort of 16-bit numbers is a radix sort.
        pairs = pairs.take(slots.take(pairs).argsort(kind="stable"))
        size = max(1, self.learns.size)
        return slots.take(pairs).astype(np.intp), pairs - pairs // size * size

    def _held_out_loss(self, risks: Array) -> int:
        """Return the rows' summed log loss, each under the model that does not learn from it."""
        rows = np.arange(len(self.bins))
        if self.is_multi_label:
            held_out = risks[:, self.folds, rows]
            chances = np.where(self.is_case, held_out, 1 - held_out)
        else:
            chances = risks[self.labels, self.folds, rows]
        losses = np.floor(self._rounding_noise() - UNIT * np.log(np.maximum(chances, 1e-7)))
        return int(losses.sum(dtype=np.float64))

    def _rounding_noise(self) -> Array:
        """Return for each row what to add before rounding down, which is from 0 to below 1."""
        levels = (self.thresholds + len(self.history) * _ROUNDING_STRIDE) & (_ROUNDING_LEVELS - 1)
        noise: Array = levels.astype(np.float32) / _ROUNDING_LEVELS
        return noise

    def _oldest_leaves(self) -> tuple[Array, int]:
        """Return each row's leaf in the oldest generation as (model, row), and their number."""
        is_leaf = (self.generation == self.oldest) & (self.cut == NO_CUT)
        numbers = is_leaf.cumsum()
        return numbers.take(self.places[0]) - 1, int(numbers[-1])

    def _add_leaves(self, generations: Array) -> Array:
        """Add a leaf for each of these generations, and return the new nodes."""
        nodes = len(self.child) + np.arange(len(generations))
        self.child = np.concatenate([self.child, nodes])
        self.column = np.concatenate([self.column, np.zeros_like(nodes)])
        self.cut = np.concatenate([self.cut, np.full(len(nodes), NO_CUT, np.uint8)])
        self.generation = np.concatenate([self.generation, generations])
        return nodes


def _array(tensor: Tensor) -> Array:
    return tensor.cpu().numpy()
