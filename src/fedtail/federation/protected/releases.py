"""The three releases of a private run, and the noise that a site adds to each.

The class counts and the method's sums share the budget of the training units. The scores are of
other units, so they have the whole budget again.
"""

import numpy as np
import torch

from fedtail.config.schema import Privacy
from fedtail.errors import RefusalError
from fedtail.federation.messages import (
    CLASS_COUNTS,
    OUTCOME_COUNTS,
    Headcount,
    NoisyScore,
    Query,
    Reply,
    Request,
)
from fedtail.methods.method import Method
from fedtail.methods.protected.bounded import COUNT_SHARE, Bounded
from fedtail.privacy.accounting import Budget
from fedtail.privacy.fixed_point import Place
from fedtail.privacy.keystream import with_noise


def budget_of(privacy: Privacy, sites: int) -> Budget:
    """Return a private run's budget."""
    assert privacy.epsilon is not None
    return Budget(privacy.epsilon, privacy.delta_in_force, sites, bool(privacy.secure))


def shares_in(request: Request, method: Method) -> dict[Place, float]:
    """Return each sum of a release with its share of the budget. Anything else is refused."""
    if isinstance(request, Headcount):
        return {(CLASS_COUNTS, "training"): COUNT_SHARE}
    if isinstance(request, NoisyScore):
        return {(OUTCOME_COUNTS, "test"): 1.0}
    if isinstance(request, Query) and request.rows == "training":
        part = method.parts.get(request.part)
        if isinstance(part, Bounded):
            return {(request.part, key): share for key, share in part.budget_shares().items()}
    raise RefusalError(f"a private run has no bound for {request.name}")


def noised(request: Request, reply: Reply, method: Method, budget: Budget, key: bytes) -> Reply:
    """Return a new reply that holds a release's sums with noise, and nothing else."""
    shares = shares_in(request, method)
    exact = [reply.summed[group][name].double() for group, name in shares]
    sizes = [tensor.numel() for tensor in exact]
    deviations = np.repeat(budget.at_site / np.sqrt(list(shares.values())), sizes)
    vector = torch.cat([tensor.flatten() for tensor in exact]).numpy()
    pieces = torch.from_numpy(with_noise(vector, deviations, key)).split(sizes)
    released = Reply(reply.client)
    for (group, name), piece, tensor in zip(shares, pieces, exact, strict=True):
        released.summed.setdefault(group, {})[name] = piece.view(tensor.shape)
    return released
