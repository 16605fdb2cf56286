"""For one class, how many held-out cases and other samples reach each threshold on its score."""

from bisect import bisect
from typing import Self

import numpy as np
from pydantic import BaseModel

from fedtail.data.dataset import Array
from fedtail.scoring.histograms import ClassHistogram, probability_at

#: Runtimes round a probability next to 1 differently, so no threshold lies there.
_HIGHEST_THRESHOLD = 1 - 1e-6


class ThresholdCurve(BaseModel, frozen=True):
    """Thresholds from the highest down, and the samples at or above each. All reach the last."""

    thresholds: tuple[float, ...]
    found: tuple[int, ...]
    false_alarms: tuple[int, ...]

    @classmethod
    def of(cls, histogram: ClassHistogram) -> Self:
        """Return the curve with a threshold at the lower edge of every bin that holds samples."""
        return cls._at(histogram.floors, histogram.counts.cumsum(axis=1))

    @classmethod
    def hiding_single_samples(cls, histogram: ClassHistogram, bin_width: int, fewest: int) -> Self:
        """Return a curve that has at least `fewest` samples between any two thresholds.

        Thresholds lie in the middle of the widest gaps between scores, whatever the samples'
        classes. So none is a sample's score, and none shows that a case lies next to it.
        """
        reached = histogram.counts.cumsum(axis=1)
        above, below = histogram.places[:-1], histogram.places[1:] + bin_width
        kept = _widest_gaps(above - below, reached.sum(axis=0), fewest)
        thresholds = probability_at((above[kept] + below[kept]) / 2, histogram.bins)
        everyone = histogram.counts.sum(axis=1)
        return cls._at(np.append(thresholds, 0.0), np.column_stack([reached[:, kept], everyone]))

    @classmethod
    def _at(cls, thresholds: Array, reached: Array) -> Self:
        false_alarms, found = reached.astype(int).tolist()
        rounded = np.minimum(thresholds, _HIGHEST_THRESHOLD).astype(np.float32)
        return cls(thresholds=rounded.tolist(), found=found, false_alarms=false_alarms)

    @property
    def cases(self) -> int:
        return self.found[-1] if self.found else 0

    @property
    def others(self) -> int:
        return self.false_alarms[-1] if self.false_alarms else 0

    def lowest_with(self, false_alarms: int) -> int | None:
        """Return the place of the lowest threshold with no more false alarms, if there is one."""
        place = bisect(self.false_alarms, false_alarms) - 1
        # A threshold that was lowered to the highest allowed has more than were counted for it.
        if place < 0 or self.thresholds[place] >= np.float32(_HIGHEST_THRESHOLD):
            return None
        return place


def _widest_gaps(widths: Array, samples_above: Array, fewest: int) -> list[int]:
    """Return gaps, taken from the widest on, that leave `fewest` samples between any two.

    `samples_above` has the samples above each gap, and then the number of all samples.
    """
    kept = []
    cuts = [0, *samples_above[-1:].tolist()]
    for gap in np.argsort(-widths, kind="stable").tolist():
        above = samples_above[gap]
        place = bisect(cuts, above)
        if above - cuts[place - 1] >= fewest and cuts[place] - above >= fewest:
            cuts.insert(place, above)
            kept.append(gap)
    return sorted(kept)
