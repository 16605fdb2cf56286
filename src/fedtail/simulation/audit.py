"""Exact client effects, as a check on the estimates. They never feed training."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations

import numpy as np
import torch

from fedtail.data.dataset import Array
from fedtail.federation.messages import Broadcast, Packed, finite
from fedtail.federation.packing import Average
from fedtail.simulation.simulated_clients import HeldOut, SimulatedClients

#: Shapley values take 2^K evaluations, so they stop at this many participants.
SHAPLEY_CLIENTS = 10


def audit(
    clients: SimulatedClients,
    broadcast: Broadcast,
    weights: Mapping[str, float],
    test: HeldOut,
    labels: Array,
    tail: torch.Tensor,
) -> dict[str, dict[str, float]]:
    """Columns for `clients.csv`, from the models that this round left parked.

    A set of clients is worth Y of its weighted average, where Y is the mean over tail classes of
    the mean log-likelihood of their test samples. The empty set is worth Y of the broadcast model.
    `weights` are those from before any drop.
    """
    rows = test.rows[tail.numpy()[labels[test.rows]]]
    names = [
        name for name, model in clients.collect(list(weights)) if weights[name] and finite(model)
    ]
    if not len(rows):
        return {}
    counts = np.bincount(labels[rows])
    shares = 1 / (counts[labels[rows]] * np.count_nonzero(counts))

    def worth(model: Packed) -> float:
        return float(clients.log_likelihoods(Broadcast(broadcast.round, model), rows) @ shares)

    def averaged(members: Sequence[str]) -> Average:
        average = Average(broadcast.model)
        for name, model in clients.collect(members):
            average.add(model, weights[name])
        return average

    if len(names) <= SHAPLEY_CLIENTS:
        values = {
            members: worth(averaged(members).mean() if members else broadcast.model)
            for size in range(len(names) + 1)
            for members in combinations(names, size)
        }
        everyone = values[tuple(names)]
        return {
            "exact_effect": {name: everyone - values[_without(names, name)] for name in names},
            "shapley": shapley(names, values.__getitem__),
        }
    total = averaged(names)
    everyone, effects = worth(total.mean()), {}
    for name, model in clients.collect(names):
        # Taking one model back out of the sum is exact enough, unless it is nearly all of it.
        dominant = weights[name] > 0.999 * total.weight
        rest = averaged(_without(names, name)) if dominant else total.without(model, weights[name])
        effects[name] = everyone - worth(rest.mean())
    return {"exact_effect": effects}


def shapley(names: Sequence[str], value: Callable[[tuple[str, ...]], float]) -> dict[str, float]:
    """Each client's gain to those before it, averaged over every order of joining."""
    found = dict.fromkeys(names, 0.0)
    for size in range(1, len(names) + 1):
        chance = 1 / (size * math.comb(len(names), size))
        for members in combinations(names, size):
            for name in members:
                found[name] += chance * (value(members) - value(_without(members, name)))
    return found


def _without(names: Sequence[str], left_out: str) -> tuple[str, ...]:
    return tuple(name for name in names if name != left_out)
