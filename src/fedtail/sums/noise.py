"""Differential privacy: the noise that a site adds to the items that declare a sensitivity.

A private run makes three releases. The class counts and the learner's sums share the budget of the
training units. The scores are of other units, so they have the whole budget again.
"""

import numpy as np
import torch

from fedtail.config.schema import Privacy
from fedtail.errors import RefusalError
from fedtail.privacy.accounting import Budget
from fedtail.privacy.keystream import with_noise
from fedtail.sums.statistic import Reply, Statistic, item_of

#: The share of the training units' budget that the class counts take, before the learner asks.
COUNT_SHARE = 0.05


def budget_of(privacy: Privacy, sites: int) -> Budget:
    """Return a private run's budget."""
    assert privacy.epsilon is not None
    return Budget(privacy.epsilon, privacy.delta_in_force, sites, bool(privacy.secure))


def is_bounded(statistic: Statistic | type[Statistic]) -> bool:
    """Return whether every item of a statistic declares a sensitivity."""
    return bool(statistic.items) and all(item.budget_share for item in statistic.items)


def check_bounded(statistic: Statistic) -> None:
    """Refuse a statistic that a private run cannot release."""
    if not is_bounded(statistic):
        raise RefusalError(f"a private run has no bound for {statistic.name}")


def share_of(statistic: Statistic) -> float:
    """Return the share of its side's budget that a bounded statistic takes."""
    return sum(item.budget_share or 0.0 for item in statistic.items)


def noised(statistic: Statistic, reply: Reply, budget: Budget, key: bytes) -> Reply:
    """Return a new reply that holds a bounded statistic's sums with noise, and nothing else."""
    items = {item.name: item for item in statistic.items}
    shares = [found and found.budget_share for found in (item_of(k, items) for k in reply.summed)]
    exact = [tensor.double() for tensor in reply.summed.values()]
    sizes = [tensor.numel() for tensor in exact]
    deviations = np.repeat(budget.at_site / np.sqrt(np.array(shares, float)), sizes)
    vector = torch.cat([tensor.flatten() for tensor in exact]).numpy()
    pieces = torch.from_numpy(with_noise(vector, deviations, key)).split(sizes)
    released = (piece.view(tensor.shape) for piece, tensor in zip(pieces, exact, strict=True))
    return Reply(reply.site, dict(zip(reply.summed, released, strict=True)))
