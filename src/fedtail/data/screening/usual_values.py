"""Scaling numbers without their outliers.

Summed histograms show each column's body, which is the stretch of values that no wide gap
divides. The usual range is the part of the body that reaches at most three times the span of the
10th to the 90th percentile beyond those percentiles. Numbers are standardised by the mean and
standard deviation of the values in the usual range. For normal values that range is nine standard
deviations to each side, so a clean table gets ordinary standardisation.

- Outliers keep their order. An excess of e standard deviations beyond the usual range counts as
  ln(1 + ln(1 + e)).
- A likely missing-value code that five rows have also gets an indicator input. The indicator is set
  from halfway between the usual range and the code.
- The model stores ranges that are rounded outward, so that no range ends at a patient's value. Of a
  column with fewer than five values, the model sees only whether each cell is empty.
- An excluded site affects neither the scaling nor the categories.

Images are standardised by their plain mean and standard deviation. So are tables and signals if
some site withholds its histograms, as a site with a `min_count` does.
"""

import math
from dataclasses import dataclass

import numpy as np

from fedtail.data.dataset import Array
from fedtail.data.limits import FEWEST_PATIENTS
from fedtail.data.screening.value_bins import Histogram

#: The body ends at a gap of more than this many times its width so far.
_WIDE_GAP = 3.0
#: The range reaches this many times the span from the 10th to the 90th percentile beyond those.
#: For normal values, that is nine standard deviations from the mean.
_REACH = 3.0
#: A mark stands apart if its gap is this many times the gaps between the bins next to it, and
#: this share of the distance to the median. Telling that takes some bins.
_SPACINGS, _SHARE_OF_DISTANCE, _ENOUGH_BINS = 5.0, 0.3, 8
#: A mark other than 0 that is not beyond a wide gap may be chance, unless it is this common.
_REPEATS = 3
_LARGE_MARK, _FAR_FACTOR = 99, 100
#: More zeros than this share mean "none" rather than "not measured".
_MOST_ZEROS = 0.25
_SHORTEST_STEP = 1e-300


@dataclass(frozen=True)
class UsualValues:
    """A column's histogram in three parts, and the range that scaling goes by."""

    below: Histogram
    body: Histogram
    above: Histogram
    low: float
    high: float

    @property
    def median(self) -> float:
        return float(self.body.lows[self.body.bin_at(0.5)])

    @property
    def extent(self) -> tuple[float, float]:
        """The ends of the body."""
        return float(self.body.lows[0]), float(self.body.highs[-1])

    @property
    def marks(self) -> list[float]:
        """The stray values that often stand for "missing", and that five rows or more have."""
        return [
            float(mark)
            for strays in (self.below, self.above)
            for mark in strays.lows[_are_common_marks(strays)]
        ]

    @property
    def rounded_range(self) -> tuple[float, float]:
        """The range that scaling goes by, rounded outward so that it ends at no one's value."""
        return rounded_outward(self.low, self.high, steps=16)

    @property
    def rounded_extent(self) -> tuple[float, float]:
        """The ends of all the values but the `marks`, rounded outward in the same way."""
        low, high = self.extent
        for strays in (self.below, self.above):
            are_values = ~_are_common_marks(strays)
            low = strays.lows[are_values].min(initial=low)
            high = strays.highs[are_values].max(initial=high)
        return rounded_outward(float(low), float(high))

    @property
    def has_outliers(self) -> bool:
        """Whether any value is outside the range."""
        has_tail = self.body.lows[0] < self.low or self.body.highs[-1] > self.high
        return bool(len(self.below) or len(self.above) or has_tail)


def rounded_outward(low: float, high: float, steps: int = 2) -> tuple[float, float]:
    """Return the ends, moved outward to multiples of 1, 2 or 5 times a power of ten.

    That step is the largest that fits `steps` times between them.
    """
    longest = (high - low) / steps
    if longest < _SHORTEST_STEP:
        return low, high
    power = 10.0 ** math.floor(math.log10(longest))
    step = power * max(factor for factor in (1, 2, 5) if factor == 1 or factor * power <= longest)
    return step * math.floor(low / step), step * math.ceil(high / step)


def _are_common_marks(strays: Histogram) -> Array:
    common: Array = (strays.lows == strays.highs) & (strays.counts >= FEWEST_PATIENTS)
    return common


def usual_values(histogram: Histogram) -> UsualValues | None:
    """Return what is usual in a column, or None if it has no numbers."""
    if not len(histogram):
        return None
    start, stop = _undivided(histogram)
    if _starts_with_mark(histogram[start:stop]):
        start += 1
    if _starts_with_mark(_mirrored(histogram[start:stop])):
        stop -= 1
    body = histogram[start:stop]

    first, last = body.bin_at(0.1), body.bin_at(0.9)
    middle = body[first : last + 1] if first < last else body
    low = middle.lows[0] - _REACH * middle.width
    high = middle.highs[-1] + _REACH * middle.width
    if start > 0:
        low = max(low, body.lows[0])
    if stop < len(histogram):
        high = min(high, body.highs[-1])
    return UsualValues(histogram[:start], body, histogram[stop:], float(low), float(high))


def _undivided(histogram: Histogram) -> tuple[int, int]:
    """Return the bounds of the bins that hang together with the densest ones."""
    start, stop = _densest_half(histogram)
    if stop - start == 2:
        start, stop = _without_far_partner(histogram, start)
    lows, highs = histogram.lows, histogram.highs
    while True:
        reach = _WIDE_GAP * (highs[stop - 1] - lows[start])
        wider_start = int(np.searchsorted(highs, lows[start] - reach))
        wider_stop = int(np.searchsorted(lows, highs[stop - 1] + reach, side="right"))
        if (wider_start, wider_stop) == (start, stop):
            return start, stop
        start, stop = wider_start, wider_stop


def _densest_half(histogram: Histogram) -> tuple[int, int]:
    """Return the bounds of the narrowest run of two bins or more that has half of the weight.

    A bin weighs the root of its count, so that one repeated value cannot outweigh a real spread.
    """
    size = len(histogram)
    if size <= 2:
        return 0, size
    running = np.concatenate([[0], np.sqrt(histogram.counts).cumsum()])
    starts = np.arange(size - 1)
    stops = np.maximum(np.searchsorted(running, running[starts] + running[-1] / 2), starts + 2)
    starts, stops = starts[stops <= size], stops[stops <= size]
    best = np.argmin(histogram.highs[stops - 1] - histogram.lows[starts])
    return int(starts[best]), int(stops[best])


def _without_far_partner(histogram: Histogram, start: int) -> tuple[int, int]:
    """Return the bounds of two bins, or of the fuller if the other is a large mark or far off.

    A year's dates fit into one bin, so two bins need not be two values.
    """
    fuller = start + int(histogram.counts[start + 1] > histogram.counts[start])
    other = 2 * start + 1 - fuller
    is_large_mark = abs(histogram.mark(other) or 0) >= _LARGE_MARK
    is_far = abs(histogram.lows[other]) > _FAR_FACTOR * abs(histogram.lows[fuller])
    if histogram.mark(fuller) is None and (is_large_mark or is_far):
        return fuller, fuller + 1
    return start, start + 2


def _starts_with_mark(histogram: Histogram) -> bool:
    """Return whether the lowest value is a usual mark for "missing" that stands apart."""
    mark = histogram.mark(0)
    rest = histogram[1:]
    if mark is None or len(rest) < _ENOUGH_BINS:
        return False
    if mark == 0 and histogram.counts[0] > _MOST_ZEROS * histogram.counts.sum():
        return False
    if mark != 0 and histogram.counts[0] < _REPEATS:
        return False
    if mark < 0 and rest.lows[0] >= 0:
        return True
    gap = rest.lows[0] - mark
    spacing = np.median(np.diff(rest.lows[:_ENOUGH_BINS]))
    distance = rest.lows[rest.bin_at(0.5)] - mark
    return bool(gap > _SPACINGS * spacing and gap > _SHARE_OF_DISTANCE * distance)


def _mirrored(histogram: Histogram) -> Histogram:
    """Return the histogram of the values' negatives."""
    return Histogram(-histogram.highs[::-1], -histogram.lows[::-1], histogram.counts[::-1])
