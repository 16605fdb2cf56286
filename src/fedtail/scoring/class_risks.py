"""One class's held-out risks, in the form that a shared report may show.

Bars and thresholds are joined until each range of risk has five patients, and the axes end before
the most extreme risks. The figure `risk-distribution` shows the risks of cases and of non-cases.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedtail.data.dataset import Array
from fedtail.data.limits import FEWEST_PATIENTS
from fedtail.scoring.bundles import group_size
from fedtail.scoring.histograms import ClassHistogram

#: The rows of a histogram's `counts`.
OTHERS, CASES = range(2)
#: The scores of a patient with more samples than this are taken to be spread over several bins.
_MOST_ALIKE_SAMPLES = 10


@dataclass(frozen=True)
class ClassRisks:
    """How the risks of one class are spread over its cases and over the other samples."""

    histogram: ClassHistogram
    #: Where patients repeat: the same histogram in coarser bins, for each bundle of patients.
    bundled: Array | None = None

    @cached_property
    def fewest(self) -> int:
        """About how many samples five patients have."""
        if self.bundled is None:
            return FEWEST_PATIENTS
        alike = max(map(group_size, self.bundled.sum(axis=2).T))
        return FEWEST_PATIENTS * min(alike, _MOST_ALIKE_SAMPLES)

    @property
    def sizes(self) -> Array:
        """Return the number of other samples, and the number of cases."""
        sizes: Array = self.histogram.counts.sum(axis=1)
        return sizes

    @property
    def prevalence(self) -> float:
        return float(self.sizes[CASES] / self.sizes.sum())

    @property
    def has_enough(self) -> bool:
        """Return whether at least five patients are cases, and five are not."""
        return bool(self.sizes.min() >= self.fewest)

    def reaching(self, thresholds: Array) -> Array:
        """Return the samples with a risk at or above each threshold, as (is a case, threshold)."""
        bins_above = np.searchsorted(-self.histogram.middles, -thresholds, side="right")
        from_the_top: Array = np.pad(self.histogram.counts, ((0, 0), (1, 0))).cumsum(axis=1)
        return from_the_top[:, bins_above]

    def reached_by(self, share: float, outcome: int) -> float:
        """Return the risk that this share of the `CASES` or of the `OTHERS` reach.

        At least five patients reach it, and five do not exceed it, so it is nobody's extreme.
        """
        from_the_top = self.histogram.counts[outcome].cumsum()
        samples = from_the_top[-1]
        rank = max(min(math.ceil(share * samples), samples + 1 - self.fewest), self.fewest)
        return float(self.histogram.middles[np.searchsorted(from_the_top, rank)])

    def shown_range(self) -> tuple[float, float]:
        """Return a range of risk that leaves out, at each end, 5% of cases or 1% of others."""
        lowest = min(self.reached_by(0.99, OTHERS), self.reached_by(0.95, CASES))
        highest = max(self.reached_by(0.01, OTHERS), self.reached_by(0.05, CASES))
        return lowest, highest

    def distribution(self, edges: Array, outcome: int) -> tuple[Array, Array]:
        """Return the edges of ranges of risk, and the `CASES` or `OTHERS` in each range.

        Ranges are joined until each has five patients. The last one also has all higher risks.
        """
        reached = self.reaching(edges[:-1])[outcome]
        kept = [0, *self._spaced(reached, samples=reached[0])]
        return np.append(edges[kept], edges[-1]), -np.diff(reached[kept], append=0)

    def safe_thresholds(self, thresholds: Array) -> Array:
        """Return those of some rising thresholds that have five patients between any two."""
        reached = self.reaching(thresholds).sum(axis=0)
        safe: Array = thresholds[self._spaced(reached, samples=self.sizes.sum())]
        return safe

    def _spaced(self, reached: Array, samples: float) -> list[int]:
        """Return the cuts that leave `fewest` samples in each piece, given those above each."""
        kept = []
        above_last_cut = 0.0
        for cut in reversed(range(len(reached))):
            if min(reached[cut] - above_last_cut, samples - reached[cut]) >= self.fewest:
                kept.append(cut)
                above_last_cut = reached[cut]
        return kept[::-1]
