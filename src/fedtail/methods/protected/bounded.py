"""What a part must promise to run under `--epsilon`."""

from abc import abstractmethod
from collections.abc import Mapping

from fedtail.methods.part import Part

#: The share of the training units' budget that the class counts take, before any part asks.
COUNT_SHARE = 0.05


class Bounded(Part):
    """A part that asks once, for sums that one record or patient moves by a length of at most 1."""

    @abstractmethod
    def budget_shares(self) -> Mapping[str, float]:
        """Return each of those sums with its share. With `COUNT_SHARE`, they add up to 1."""

    @abstractmethod
    def class_sum_share(self) -> float:
        """Return the share of the sums by class, whose noise decides which classes it can learn."""
