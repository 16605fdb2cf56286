"""From ε and δ to the noise that sites add, and back.

Every release is Gaussian, of a sum that one unit moves by at most 1. Releases with deviations σ_i
then compose exactly into one with 1/σ² = Σ 1/σ_i², so a share s of the budget gets σ/√s.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedtail.errors import missing_extra

#: What a wrong answer adds to each of the two counts that it is in, so that their length is 1.
ERROR_SCALE = math.sqrt(0.5)


@dataclass(frozen=True)
class Budget:
    """One run's ε and δ, and how its sites share the noise."""

    epsilon: float
    delta: float
    sites: int
    secure: bool

    @property
    def sigma(self) -> float:
        """The deviation that gives the guarantee, for a release that has the whole budget."""
        return _sigma(self.epsilon, self.delta)

    @property
    def at_site(self) -> float:
        """The deviation that one site adds. Under masks, any site's view still has all of σ."""
        return self.sigma / math.sqrt(self.sites - 1) if self.secure else self.sigma

    @property
    def in_total(self) -> float:
        return self.at_site * math.sqrt(self.sites)

    @property
    def epsilon_if_all_collude(self) -> float:
        """The ε that is left for a site when the server and all other sites pool what they know."""
        return spent([self.at_site], self.delta) if self.secure else self.epsilon


def unit_weights(groups: NDArray[Any] | None, rows: int) -> NDArray[Any]:
    """Return each row's weight. A record has 1, and the rows of a group share 1."""
    if groups is None:
        return np.ones(rows)
    _, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    weights: NDArray[Any] = 1 / sizes[members]
    return weights


def spent(sigmas: Iterable[float], delta: float) -> float:
    """Return the ε of several releases together."""
    precision = sum(sigma**-2 for sigma in sigmas)
    if not precision:
        return 0.0
    return float(_accountant().get_epsilon_gaussian(precision**-0.5, delta))


@cache
def _sigma(epsilon: float, delta: float) -> float:
    return float(_accountant().get_sigma_gaussian(epsilon, delta))


def _accountant() -> Any:
    try:
        import dp_accounting
    except ImportError:
        raise missing_extra("--epsilon", "privacy", "dp-accounting") from None
    return dp_accounting
