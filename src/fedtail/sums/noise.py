"""Differential privacy: the noise that a site adds to the items that declare a sensitivity.

The protected unit is one record, even where a patient id that was found keeps a patient's rows
together. With `--group-column`, it is all of one patient's rows at one site. `deploy pin` warns if
the unit is a record and the site's rows repeat a patient.

A site takes the columns, classes, scaling and split from the plan that it approved, whatever a
request says. A unit goes to the test set by its own hash. Inputs are scaled by the schema, each row
is scaled to length one, and a patient's rows share a weight of 1. Each release then has
sensitivity 1.

A run makes three releases: the class counts, the classes' summed features with one second-moment
matrix, and each class's hits, misses and false alarms on the test units. Counts, class sums and
moments get 5%, 80% and 15% of 1/σ², where σ comes from the `dp-accounting` package. The test units
are other units, so the scores have the whole budget again. Besides these, a site sends only its
name, version and keys. Its exact size, its categories and its notices stay with it.

Each of K sites adds the variance σ², or σ²/(K − 1) under secure aggregation. The noise comes from
ChaCha20 with a key from the operating system, and noisy values are rounded to 2⁻³². In a simulation
the noise comes from the seed, and the counts, scores and per-sample files are exact.

The report shows each class's noise beside its size. A comparison draws each class's recall against
ε, and `--epsilon none` adds the usual `direct` to it, on the same split if there is a schema.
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
