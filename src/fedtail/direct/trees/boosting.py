"""Staggered boosting: up to 43 generations of trees in 44 exchanges.

Ordinary boosting needs an exchange for each level of each tree. Here each exchange finishes the
oldest trees, deepens all the others by one level, and starts new ones. So a tree's upper splits
were chosen on slightly old gradients, and its leaves get their values from fresh ones.

Five boosted models grow together, each without a fifth of the patients, and the final model is
their mean. The trees' depth grows with the number of rows, up to 11. Their width grows with the
log-likelihood that the held-out rows have gained so far, and boosting stops once that gain stalls.
On a noisy table the trees therefore stay small, and the linear heads keep most of the weight.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedtail.data.limits import FEWEST_PATIENTS
from fedtail.direct.row_samples import Population
from fedtail.direct.trees.generation import DepthShares, Generation, Trees
from fedtail.direct.trees.gradient_sums import (
    LARGEST_TERM,
    LEAF_SUMS,
    LOSS,
    MODELS,
    PROJECTION_UNIT,
    SIDE_SUMS,
    UNIT,
    Array,
    Candidates,
    GradientSums,
    Growth,
    TreeRows,
)
from fedtail.direct.trees.splitting import OpenNodes, Splits, Splitter
from fedtail.models.fixed.table_map import NO_EDGE
from fedtail.sums.arguments import digest_of
from fedtail.sums.schema import Schema
from fedtail.sums.statistic import Tensors
from fedtail.sums.steps import Steps, ask

#: The trees learn from about this many rows, or fewer if those would have more logits than this.
_ROWS, _LOGITS = 80_000, 2_000_000
#: With several labels the other steps of the fit take more exchanges, so boosting gets fewer.
_MOST_GENERATIONS, _MOST_LABEL_GENERATIONS = 43, 41
#: A level of a tree has one open node for so much log-likelihood that held-out rows have gained,
#: and the second number more if they have gained all that they could.
_NATS_FOR_A_NODE, _WIDTH_BY_SHARE = 100, 6
_LEAST_WIDTH, _MOST_WIDTH = 2, 64
_LEAST_DEPTH, _MOST_DEPTH = 2, 11
_LEAST_CANDIDATES, _MOST_CANDIDATES = 24, 64
#: The learning rate, and what the widest trees add to it. Data that supports those is far from
#: fitted when the exchanges run out.
_RATE, _RATE_BY_WIDTH = 0.28, 0.15
#: Leaves send sums for each class, so the width times the classes is at most about this.
_MOST_WIDTH_BY_CLASSES = 2048
#: Boosting stops once so many generations have lowered the held-out loss by less than this share
#: of what is left of it, and also of its whole fall.
_PATIENCE, _LEAST_PROGRESS = 7, 0.01
#: The model keeps the generations up to the last whose loss is within this factor of the least.
_TOLERANCE = 1.005
#: With groups, a side needs more rows than patients. How many more depends on how alike a patient's
#: rows are, so the number moves by this factor until about this share of the nodes lack patients.
_ROWS_FACTOR, _LACKING_SHARE = 1.15, 0.05
#: A class's gradient is scaled by (Σh + 1) to minus this power, which favours rare classes.
_RARITY_POWER = 0.25


@dataclass(frozen=True)
class Plan:
    """The sizes of one fit's trees."""

    generations: int
    depth: int
    #: The number of cuts that a node tries, and of directions that gradients are projected onto.
    candidates: int
    directions: int
    most_width: int

    @classmethod
    def of(cls, rows: float, columns: int, classes: int, multi_label: bool) -> "Plan":
        """Return the plan for a table of this size."""
        most = _MOST_LABEL_GENERATIONS if multi_label else _MOST_GENERATIONS
        # The gradients of classes add up to zero, and so span one dimension fewer.
        dimensions = classes if multi_label else max(1, classes - 1)
        return cls(
            generations=min(most, math.ceil(2.2 * math.sqrt(rows))),
            depth=int(np.clip(round(math.log2(rows) - 1.5), _LEAST_DEPTH, _MOST_DEPTH)),
            candidates=int(np.clip(4 * math.sqrt(columns), _LEAST_CANDIDATES, _MOST_CANDIDATES)),
            directions=min(dimensions, 2 if classes <= 8 else 3),
            most_width=int(np.clip(_MOST_WIDTH_BY_CLASSES // classes, _LEAST_WIDTH, _MOST_WIDTH)),
        )


def boost(
    population: Population, schema: Schema, edges: Tensor, rng: np.random.Generator
) -> Steps[list[Trees]]:
    """Return the versions of the trees to choose from, for a `RowMap` with these edges.

    The first has only broad splits, and the second, if any, has narrow ones too. With several
    labels there is no second. There is none at all if the trees do not help held-out rows.
    """
    several = schema.target.multi_label
    budget = min(_ROWS, _LOGITS // len(schema.target))
    class_rows = population.counts * population.rates(budget)
    if several:
        prior = ((schema.counts + 0.5) / (schema.others + 0.5)).double().log()
    else:
        prior = (class_rows / class_rows.sum()).log()
    needs_64_bits = _could_overflow(schema.sizes)
    rows = TreeRows(
        population.sample(budget),
        edges,
        prior,
        population.grouped,
        needs_64_bits,
        population.crowded,
    )
    plan = Plan.of(float(class_rows.sum()), len(edges), len(prior), several)
    booster = _Booster(rows, plan, population.patient_rows.numpy(), several, rng)
    while not booster.is_done:
        booster.advance((yield from ask(booster.question())))

    kept, first_bin = booster.helpful_generations(), schema.inputs.shape[0]
    if not kept:
        return []
    if several:
        return [Trees.of(kept, first_bin, None, broad_only=True)]
    return [Trees.of(kept, first_bin, class_rows.numpy(), broad) for broad in (True, False)]


def _could_overflow(sizes: Mapping[str, int]) -> bool:
    """Return whether some site's sums could pass what masks allow it in 32 bits."""
    return max(sizes.values()) * LARGEST_TERM * len(sizes) >= 1 << 30


class _Booster:
    """The server's state between the exchanges of boosting."""

    def __init__(
        self,
        rows: TreeRows,
        plan: Plan,
        patient_rows: Array,
        multi_label: bool,
        rng: np.random.Generator,
    ) -> None:
        self._rows, self._plan, self._multi_label, self._rng = rows, plan, multi_label, rng
        self._enough_rows = FEWEST_PATIENTS * patient_rows
        #: The rows that each side of a split needs.
        self._least_rows = float(FEWEST_PATIENTS)
        self._last_bins = (rows.edges < NO_EDGE / 2).sum(dim=1).numpy()
        self._splitter = Splitter(self._last_bins, plan.candidates, rng)
        self._depth_shares = DepthShares()
        self._class_scales = np.ones(len(rows.prior))

        self._generations: list[Generation] = []
        self._finished = self._nodes = 0
        #: The held-out loss with no generation, with one, and so on.
        self._losses: list[float] = []
        # Starting so many at once lets one generation finish in every exchange but the first.
        started = min(plan.depth, plan.generations)
        self._open = self._start(started)
        self._growth: list[Growth] = []
        self._announce(np.empty((0, 0)), np.empty((3, 0)), started)
        self._columns = self._cuts = np.empty(0)

    @property
    def is_done(self) -> bool:
        """Whether all generations are finished, or the held-out loss has stopped falling."""
        if self._finished == self._plan.generations:
            return True
        if len(self._losses) <= _PATIENCE:
            return False
        least = min(self._losses)
        progress = min(self._losses[:-_PATIENCE]) - least
        return progress <= _LEAST_PROGRESS * min(least, self._losses[0] - least)

    def question(self) -> GradientSums:
        """Return the next exchange's statistic."""
        self._columns, self._cuts = self._splitter.draw(self._open)
        column_type = torch.uint8 if len(self._last_bins) <= 256 else torch.int16
        candidates = Candidates(
            torch.from_numpy(self._open.nodes).int(),
            torch.from_numpy(self._columns).to(column_type),
            torch.from_numpy(self._cuts),
            torch.from_numpy(self._projection()),
        )
        leaves = int(self._generations[self._finished].is_leaf.sum())
        return GradientSums(self._rows, tuple(self._growth), candidates, leaves)

    def advance(self, totals: Tensors) -> None:
        """Take in an exchange's totals: finish the oldest trees, and deepen the others."""
        is_first = len(self._growth) == 1
        steps = np.empty((0, 0))
        if not is_first:
            self._losses.append(float(totals[LOSS]) / UNIT)
            steps = self._finish_oldest(totals)

        sums = totals[SIDE_SUMS].numpy()
        splits = self._splitter.choose(
            self._open, self._columns, self._cuts, sums, self._least_rows
        )
        children = self._deepen(splits)
        started = int(not is_first and len(self._generations) < self._plan.generations)
        self._open = children.take(self._most_promising(children, splits)) + self._start(started)
        self._announce(steps, np.stack([splits.parents.nodes, splits.column, splits.cut]), started)

    def helpful_generations(self) -> list[Generation]:
        """Return the generations up to the last one that held-out rows speak for."""
        losses = np.array(self._losses)
        if len(losses) > 1 and losses.argmin() == 0:
            return []
        count = int(np.flatnonzero(losses <= _TOLERANCE * losses.min())[-1])
        # The last generation's loss is never seen, so it goes with the one before it.
        return self._generations[: self._finished if count == len(losses) - 1 else count]

    def _finish_oldest(self, totals: Tensors) -> Array:
        """Give the oldest unfinished generation its values, and return its leaves' steps."""
        generation = self._generations[self._finished]
        self._finished += 1
        by_bucket = totals["patient_counts"].numpy() if self._rows.grouped else None
        counts = totals["split_counts"].numpy()
        generation.judge_nodes(counts, by_bucket, self._enough_rows)
        if np.mean(~generation.has_enough) > _LACKING_SHARE:
            self._least_rows *= _ROWS_FACTOR
        else:
            self._least_rows = max(self._least_rows / _ROWS_FACTOR, FEWEST_PATIENTS)
        leaf_sums = totals[LEAF_SUMS].numpy().transpose(1, 0, 2) / UNIT
        rate = _RATE + _RATE_BY_WIDTH * self._width() / _MOST_WIDTH
        generation.take_steps(leaf_sums, rate, self._depth_shares, broad_only=self._multi_label)
        self._class_scales = (leaf_sums[:, 1].sum(axis=0) / MODELS + 1) ** -_RARITY_POWER
        steps: Array = generation.steps[generation.is_leaf]
        return steps

    def _deepen(self, splits: Splits) -> OpenNodes:
        """Add the splits to their generations, and return their children."""
        parents, children = splits.parents, splits.children(self._nodes)
        self._nodes += len(children.nodes)
        for number in np.unique(parents.generations):
            its = parents.generations == number
            self._generations[number].deepen(
                parents.nodes[its],
                splits.column[its],
                splits.cut[its],
                children.nodes[its.repeat(2)],
            )
        return children

    def _most_promising(self, children: OpenNodes, splits: Splits) -> Array:
        """Return which children stay open: in each generation, those with the most left to fit."""
        has_rows = splits.child_rows >= 2 * self._least_rows
        eligible = np.flatnonzero(has_rows & (children.generations > self._finished))
        order = eligible[
            np.lexsort((-splits.child_errors[eligible], children.generations[eligible]))
        ]
        generations = children.generations[order]
        ranks = np.arange(len(order)) - generations.searchsorted(generations)
        return np.sort(order[ranks < self._width() * MODELS])

    def _width(self) -> float:
        """Return how many nodes of a level stay open in a tree, on average over the models."""
        first = self._losses[0] if self._losses else 0
        gained = first - min(self._losses, default=0)
        earned = gained / _NATS_FOR_A_NODE + _WIDTH_BY_SHARE * gained / max(first, 1)
        return min(_LEAST_WIDTH + earned, self._plan.most_width)

    def _start(self, count: int) -> OpenNodes:
        """Start so many generations, and return their roots."""
        numbers = len(self._generations) + np.arange(count)
        roots = OpenNodes.roots(self._nodes, numbers, self._last_bins)
        self._nodes += len(roots.nodes)
        self._generations += [Generation(nodes) for nodes in roots.nodes.reshape(-1, MODELS)]
        return roots

    def _announce(self, steps: Array, splits: Array, started: int) -> None:
        """Add what was just decided to the growth that sites are sent."""
        decided = torch.from_numpy(steps).float(), torch.from_numpy(splits).int(), started
        before = self._growth[-1].history if self._growth else digest_of(self._rows)
        self._growth.append(Growth(digest_of((before, *decided))[:16], *decided))

    def _projection(self) -> Array:
        """Return random directions among the classes, in whole numbers as (direction, class)."""
        normal = self._rng.normal(size=(len(self._class_scales), self._plan.directions))
        if not self._multi_label:
            normal -= normal.mean(axis=0)
        directions = np.linalg.qr(normal)[0].T * self._class_scales
        scaled: Array = directions * (PROJECTION_UNIT / np.abs(directions).max())
        return scaled.round().astype(np.int16)
