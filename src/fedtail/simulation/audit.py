"""Exact client effects, as a check on the estimates. They never feed training."""

import math
from collections.abc import Callable, Sequence
from itertools import combinations

import numpy as np
from torch import Tensor

from fedtail.data.dataset import Array
from fedtail.evaluation.predictions import SentModel
from fedtail.methods.views import Tensors
from fedtail.rounds.items import TRAINED_MODEL
from fedtail.rounds.job import Job
from fedtail.rounds.loop import RoundRecord
from fedtail.rounds.statistics import Upload
from fedtail.simulation.simulated_clients import SimulatedClients
from fedtail.sums.statistic import finite, under
from fedtail.sums.total import Total

#: Shapley values take 2^K evaluations, so they stop at this many participants.
SHAPLEY_CLIENTS = 10
#: Taking one model back out of a sum is exact enough, unless it has over this share of the weight.
_DOMINANT_SHARE = 0.999


def audit(
    job: Job,
    clients: SimulatedClients,
    record: RoundRecord,
    test_rows: Array,
    labels: Array,
    tail: Tensor,
) -> dict[str, dict[str, float]]:
    """Return columns for `clients.csv`, from the models that this round left parked.

    A set of clients is worth Y of its average under the weights from before any drop, where Y is
    the mean over tail classes of the mean log-likelihood of their test samples. The empty set is
    worth Y of the broadcast model.
    """
    rows = test_rows[tail.numpy()[labels[test_rows]]]
    if not len(rows):
        return {}
    counts = job.target.counts(labels[rows])
    shares = 1 / (counts[labels[rows]] * np.count_nonzero(counts))
    number, weights = record.broadcast.round, record.proposed

    def worth(model: Tensors) -> float:
        return float(clients.log_likelihoods(SentModel(model, number), rows) @ shares)

    def summed(members: Sequence[str]) -> Total:
        total = Total()
        for (reply,) in clients.exchange([Upload(number)], members, everyone=True):
            if finite(reply.tensors()):
                total.include(reply, weights[reply.site])
        return total

    def worth_of(members: Sequence[str]) -> float:
        if not members:
            return worth(record.broadcast.model)
        return worth(job.packing.unpack(summed(members).mean(TRAINED_MODEL)))

    total = summed([name for name, weight in weights.items() if weight])
    names = list(total.by_site)
    if len(names) <= SHAPLEY_CLIENTS:
        values = {
            members: worth_of(members)
            for size in range(len(names) + 1)
            for members in combinations(names, size)
        }
        everyone = values[tuple(names)]
        return {
            "exact_effect": {name: everyone - values[_without(names, name)] for name in names},
            "shapley": shapley(names, values.__getitem__),
        }

    everyone = worth(job.packing.unpack(total.mean(TRAINED_MODEL)))
    effects = {}
    for name in names:
        if weights[name] > _DOMINANT_SHARE * total.weight:
            effects[name] = everyone - worth_of(_without(names, name))
            continue
        alone = summed([name])
        taken = under(TRAINED_MODEL, alone.sums)
        rest = {
            vector: (sums - taken[vector]) / (total.weight - alone.weight)
            for vector, sums in under(TRAINED_MODEL, total.sums).items()
        }
        effects[name] = everyone - worth(job.packing.unpack(rest))
    return {"exact_effect": effects}


def shapley(names: Sequence[str], value: Callable[[tuple[str, ...]], float]) -> dict[str, float]:
    """Return each client's gain to those before it, averaged over every order of joining."""
    found = dict.fromkeys(names, 0.0)
    for size in range(1, len(names) + 1):
        chance = 1 / (size * math.comb(len(names), size))
        for members in combinations(names, size):
            for name in members:
                found[name] += chance * (value(members) - value(_without(members, name)))
    return found


def _without(names: Sequence[str], left_out: str) -> tuple[str, ...]:
    return tuple(name for name in names if name != left_out)
