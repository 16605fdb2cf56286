"""The samples in one process as they were read, which sites describe before a schema is agreed."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fedtail.config.schema import Data
from fedtail.data.dataset import Array, Dataset
from fedtail.data.join import united
from fedtail.data.patients.rare_text import nameable_categories
from fedtail.data.preprocessing import Moments, moments_of
from fedtail.data.read.reading import unlisted_mark
from fedtail.data.split.assignment import Split
from fedtail.data.targets import Target

#: For each column, the categories that may be named.
Nameable = Sequence[Sequence[str]]

_NO_ROWS = np.zeros(0, np.int64)


class RawData:
    """A real site's unscaled samples, or in a simulation every site's."""

    def __init__(self, split: Split, options: Data, nameable: Nameable | None = None) -> None:
        """`nameable` is for sites that were dealt their rows, and was judged on all the rows."""
        self._split = split
        self.options = options
        self._nameable = nameable
        self._moments: dict[str, Moments] = {}

    @cached_property
    def split(self) -> Split:
        return self._split

    @property
    def dataset(self) -> Dataset:
        return self.split.dataset

    def rows(self, site: str, side: str = "training") -> Array:
        """Return a site's rows on one side of the split. There may be none."""
        if side == "training":
            return self.split.shards.get(site, _NO_ROWS)
        return self.split.held_out.get(site, {}).get(side, _NO_ROWS)

    def tally(self, site: str, side: str, agreed: Target) -> Array:
        """Return the tally of a site's rows on one side, by the agreed classes."""
        dataset = self.dataset
        tally = dataset.target.tally(dataset.labels[self.rows(site, side)])
        if list(dataset.classes) == list(agreed.classes):
            return tally
        return agreed.placed(tally, self._positions_in(agreed), unlisted_mark(self.options))

    def labels_by(self, agreed: Target, rows: Array) -> Array:
        """Return the labels of some rows, by the agreed classes."""
        labels = self.dataset.labels[rows]
        return agreed.renumbered(labels, self._positions_in(agreed), unlisted_mark(self.options))

    def _positions_in(self, agreed: Target) -> Array:
        """Return the position of each of its own classes among the agreed ones."""
        exact = bool(self.options.exact_names)
        _, (_, positions) = united([agreed.classes, self.dataset.classes], exact)
        return positions

    def moments(self, site: str) -> Moments:
        """Return the moments of a site's training rows, of which it must have some."""
        if site not in self._moments:
            self._moments[site] = moments_of(self.dataset, self.rows(site))
        return self._moments[site]

    def nameable(self, site: str) -> Nameable:
        """Return the categories that a site may name: those that enough of its patients have."""
        return self._nameable or nameable_categories(self.dataset, self.rows(site))
