"""Choosing splits for the unfinished trees, one level in each exchange.

The server knows each open node's box of bins, and draws candidate cuts inside it, as extremely
randomised trees do (Geurts, Ernst and Wehenkel, 2006). Columns are drawn by the gain that they have
shown, and some candidates are earlier splits again. A cut with no rows on one side shrinks the box.

A side with n rows and the summed gradients G scores ‖G‖²/(n + 5). The gradients are projected onto
a few random directions first, so that the traffic does not grow with the classes (Iosipoi and
Vakhrushev, 2022). Each model learns only from its own gains, so its held-out rows stay unseen.
"""

from dataclasses import dataclass

import numpy as np

from fedtail.direct.trees.gradient_sums import MODELS, NO_CUT, Array

_PRIOR_ROWS = 5
#: The share of the draws of columns that goes by their gains.
_GUIDED_SHARE = 0.8
#: The share of the candidates that repeat an earlier split, and the deviation in bins from it.
_REPEATED_SHARE, _REPEAT_DEVIATION = 0.3, 0.8
#: What is left of an earlier gain's weight after each exchange.
_MEMORY = 0.93


@dataclass(frozen=True)
class OpenNodes:
    """Nodes that may split, in the order of their numbers."""

    nodes: Array
    models: Array
    generations: Array
    #: The least and the greatest bin that a node's rows can have, as (node, column).
    low: Array
    high: Array

    @classmethod
    def roots(cls, first_node: int, generations: Array, last_bins: Array) -> "OpenNodes":
        """Return the roots of these generations, numbered from `first_node`."""
        places = np.arange(len(generations) * MODELS)
        high = np.tile(last_bins.astype(np.uint8), (len(places), 1))
        low = np.zeros_like(high)
        return cls(first_node + places, places % MODELS, generations.repeat(MODELS), low, high)

    def __add__(self, other: "OpenNodes") -> "OpenNodes":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return OpenNodes(*(np.concatenate(pair) for pair in pairs))

    def take(self, which: Array) -> "OpenNodes":
        """Return some of the nodes."""
        return OpenNodes(*(values[which] for values in vars(self).values()))


@dataclass(frozen=True)
class Splits:
    """The splits of one exchange. Each has a left child and then a right one."""

    parents: OpenNodes
    column: Array
    cut: Array
    #: Each child's rows, and the squared length of its summed gradients.
    child_rows: Array
    child_errors: Array

    def children(self, first_node: int) -> OpenNodes:
        """Return the children, numbered from `first_node`."""
        lefts = 2 * np.arange(len(self.cut))
        children = self.parents.take(np.arange(len(self.cut)).repeat(2))
        children.nodes[:] = first_node + np.arange(2 * len(self.cut))
        children.high[lefts, self.column] = self.cut
        children.low[lefts + 1, self.column] = self.cut + 1
        return children


class Splitter:
    """Draws candidate cuts and picks the best, and remembers what each model gained by."""

    def __init__(self, last_bins: Array, candidates: int, rng: np.random.Generator) -> None:
        self._has_cuts = last_bins > 0
        self._candidates = candidates
        self._rng = rng
        #: As (model, column).
        self._gains, self._tries = np.zeros((2, MODELS, len(last_bins)))
        #: The model, the column and the cut of each earlier split, and its faded gain.
        self._earlier = np.empty((3, 0), np.int64)
        self._earlier_gains = np.empty(0)

    def draw(self, open_nodes: OpenNodes) -> tuple[Array, Array]:
        """Return columns and cuts as (node, candidate). No row passes the last cut."""
        rng, count = self._rng, self._candidates
        nodes = np.arange(len(open_nodes.nodes))[:, None]
        # Twice as many are drawn, since a box may leave a column no cut.
        columns = _weighted_draws(self._column_chances(), open_nodes.models, 2 * count, rng)
        low, high = open_nodes.low[nodes, columns], open_nodes.high[nodes, columns]
        cuts = low + (rng.random(columns.shape) * (high.astype(int) - low)).astype(int)
        if len(self._earlier_gains):
            repeats = round(_REPEATED_SHARE * count)
            models, earlier_columns, earlier_cuts = self._earlier
            chances = self._earlier_gains * (models == np.arange(MODELS)[:, None])
            has_own = chances.any(axis=1)[open_nodes.models]
            drawn = _weighted_draws(chances, open_nodes.models[has_own], repeats, rng)
            shifts = rng.normal(0, _REPEAT_DEVIATION, drawn.shape).round().astype(int)
            columns[has_own, :repeats] = earlier_columns[drawn]
            cuts[has_own, :repeats] = earlier_cuts[drawn] + shifts
            low, high = open_nodes.low[nodes, columns], open_nodes.high[nodes, columns]
        is_outside = (cuts < low) | (cuts >= high)
        chosen = is_outside.argsort(axis=1, kind="stable")[:, : count + 1]
        columns, cuts = columns[nodes, chosen], cuts[nodes, chosen].clip(0, NO_CUT - 1)
        cuts[:, -1] = NO_CUT
        return columns, cuts.astype(np.uint8)

    def choose(
        self, open_nodes: OpenNodes, columns: Array, cuts: Array, sums: Array, least_rows: float
    ) -> Splits:
        """Return the best split of each node that has one, given the sums left of each cut."""
        columns, cuts, whole, left = columns[:, :-1], cuts[:, :-1], sums[..., -1:], sums[..., :-1]
        right = whole - left
        gains = split_gains(left, whole, least_rows)
        _shrink_boxes(open_nodes, columns, cuts, left[:, -1] == 0, right[:, -1] == 0)

        nodes = np.flatnonzero(gains.any(axis=1))
        best = gains[nodes].argmax(axis=1)
        sides = np.stack([left[nodes, :, best], right[nodes, :, best]], axis=1)
        errors = np.square(sides[..., :-1]).sum(axis=-1)
        splits = Splits(
            open_nodes.take(nodes),
            columns[nodes, best],
            cuts[nodes, best],
            sides[..., -1].ravel(),
            errors.ravel(),
        )
        self._remember(open_nodes.models, columns, gains, splits, gains[nodes, best])
        return splits

    def _column_chances(self) -> Array:
        """Return each column's weight in each model's draws: part equal, and part by its gain."""
        means = self._gains / np.maximum(self._tries, 1)
        relative = means / np.maximum(means.mean(axis=1, keepdims=True), 1e-30)
        chances: Array = (1 - _GUIDED_SHARE + _GUIDED_SHARE * relative) * self._has_cuts
        return chances

    def _remember(
        self, models: Array, columns: Array, gains: Array, splits: Splits, best_gains: Array
    ) -> None:
        cells = (models[:, None] * len(self._has_cuts) + columns).ravel()
        for total, weights in ((self._gains, gains.ravel()), (self._tries, None)):
            total *= _MEMORY
            total += np.bincount(cells, weights, total.size).reshape(total.shape)
        newest = np.stack([splits.parents.models, splits.column, splits.cut])
        self._earlier = np.concatenate([self._earlier, newest], axis=1)
        self._earlier_gains = np.concatenate([_MEMORY * self._earlier_gains, best_gains])


def split_gains(left: Array, whole: Array, least_rows: float) -> Array:
    """Return each candidate's gain, from sums as (node, term, candidate) with the rows last."""

    def score(sums: Array) -> Array:
        scores: Array = np.square(sums[:, :-1]).sum(axis=1) / (sums[:, -1] + _PRIOR_ROWS)
        return scores

    right = whole - left
    gains = np.maximum(score(left) + score(right) - score(whole), 0)
    allowed: Array = gains * (np.minimum(left[:, -1], right[:, -1]) >= least_rows)
    return allowed


def _weighted_draws(weights: Array, models: Array, count: int, rng: np.random.Generator) -> Array:
    """Return so many positions for each of `models`, drawn by that model's row of weights."""
    drawn = np.empty((len(models), count), np.intp)
    for model, running in enumerate(weights.cumsum(axis=1)):
        is_its = models == model
        places = running[-1] * rng.random((is_its.sum(), count))
        drawn[is_its] = running[:-1].searchsorted(places, side="right")
    return drawn


def _shrink_boxes(
    open_nodes: OpenNodes, columns: Array, cuts: Array, none_left: Array, none_right: Array
) -> None:
    """Move a box's wall past every candidate cut that has no rows on one side."""
    cells = columns + open_nodes.low.shape[1] * np.arange(len(columns))[:, None]
    np.maximum.at(open_nodes.low.reshape(-1), cells[none_left], cuts[none_left] + 1)
    np.minimum.at(open_nodes.high.reshape(-1), cells[none_right], cuts[none_right])
