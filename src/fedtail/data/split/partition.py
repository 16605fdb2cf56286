"""Long-tail profiles, and the ways to spread classes over simulated clients.

With an imbalance factor IF, the C classes are ordered by falling count from n, and class c keeps
⌊n·IF^(−c/(C−1))⌋ training samples. A class that has fewer keeps them all.

- With `--alpha`, each class is dealt out by its own Dirichlet draw. Empty clients are skipped.
- With `partition.equal_sizes`, the classes are dealt out from the rarest up, and what a full client
  cannot take goes to the others.
- With `partition.classes_each`, a class is split evenly among its holders, so one with too few
  samples misses some of them.
- With `--local-imbalance`, every client has the same long tail, starting from its own first class.
"""

# Everything here works on counts. `assignment.py` picks the samples.

import numpy as np

from fedtail.data.dataset import Array
from fedtail.errors import FedtailError

#: The shares of the classes, from the commonest down, at which Many and Medium end.
GroupShares = tuple[float, float]
USUAL_GROUP_SHARES = (0.2, 0.6)


def by_falling_count(counts: Array) -> Array:
    """Return the classes from the commonest to the rarest, ties in label order."""
    return np.argsort(-counts, kind="stable")


def profile(largest: int, classes: int, imbalance: float, shape: str) -> Array:
    """Return the samples to keep at each rank c = 0 … C−1, from `largest` to `largest / imbalance`.

    Exponential: ⌊n·IF^(−c/(C−1))⌋. Pareto: ⌊n·(c+1)^(−ln IF/ln C)⌋, a power law of the rank.
    """
    ranks = np.arange(classes)
    if shape == "exponential":
        depth = ranks / (classes - 1)
    else:
        depth = np.log1p(ranks) / np.log(classes)
    # The small term stops 49.999… from being floored where the exact value is 50.
    counts: Array = np.floor(largest * float(imbalance) ** -depth + 1e-9).astype(np.int64)
    return counts


def long_tail(counts: Array, imbalance: float, shape: str) -> Array:
    """Return how many samples each class keeps. One with fewer than its profile keeps all."""
    wanted = np.empty_like(counts)
    wanted[by_falling_count(counts)] = profile(counts.max(), len(counts), imbalance, shape)
    kept: Array = np.minimum(wanted, counts)
    return kept


def spread_evenly(counts: Array, clients: int) -> Array:
    """Return counts by client and class, the same at every client.

    Type 1: deal the classes out in turn, so every client has the global mix.
    """
    ends = np.cumsum(np.append(0, counts))
    dealt = (ends[None, :] + clients - 1 - np.arange(clients)[:, None]) // clients
    table: Array = np.diff(dealt, axis=1)
    return table


def spread_dirichlet(counts: Array, clients: int, alpha: float, rng: np.random.Generator) -> Array:
    """Return counts by client and class, drawn at random.

    Type 2: each class follows its own Dirichlet draw. A client may end up with nothing.
    """
    table = np.zeros((clients, len(counts)), np.int64)
    for label, count in enumerate(counts):
        shares = rng.dirichlet(np.full(clients, alpha))
        # A random offset rounds each share up or down without favouring any client.
        offset = rng.random()
        cuts = np.floor(np.cumsum(shares) * count + offset)
        cuts[-1] = count
        table[:, label] = np.diff(np.minimum(cuts, count), prepend=0)
    return table


def spread_equal_sizes(
    counts: Array, clients: int, alpha: float, rng: np.random.Generator
) -> Array:
    """Return counts by client and class, drawn at random, for clients whose sizes are within one.

    From the rarest up, each class follows its own Dirichlet draw. What a full client cannot take
    is drawn again among the others, so the commonest class fills the room that is left.
    """
    table = np.zeros((clients, len(counts)), np.int64)
    room = spread_evenly(counts.sum(keepdims=True), clients)[:, 0]
    for label in by_falling_count(counts)[::-1]:
        # At a small α, all the clients with room may have drawn a share of exactly zero.
        shares = rng.dirichlet(np.full(clients, alpha)).clip(1e-100)
        while (left := counts[label] - table[:, label].sum()) > 0:
            open_shares = shares * (room > 0)
            taken = np.minimum(rng.multinomial(left, open_shares / open_shares.sum()), room)
            table[:, label] += taken
            room -= taken
    return table


def spread_few_classes(counts: Array, clients: int, each: int, rng: np.random.Generator) -> Array:
    """Return counts by client and class, where a client is given only `each` of the classes.

    Each client in turn takes those with the fewest holders so far, and chance breaks ties. A class
    is split evenly among its holders.
    """
    present = np.flatnonzero(counts)
    fewest = -(-len(present) // clients)
    if not fewest <= each <= len(present):
        raise FedtailError(
            f"With {len(present):,} classes and {clients:,} clients, partition.classes_each must "
            f"be from {fewest:,} to {len(present):,}, so that every class is at some client."
        )
    holds = np.zeros((clients, len(counts)), bool)
    holders = np.zeros(len(counts), np.int64)
    for client in range(clients):
        taken = present[np.argsort(holders[present] + rng.random(len(present)))[:each]]
        holds[client, taken] = True
        holders[taken] += 1
    table = np.zeros(holds.shape, np.int64)
    for label in present:
        table[holds[:, label], label] = spread_evenly(counts[[label]], holders[label])[:, 0]
    return table


def spread_rotated(counts: Array, clients: int, imbalance: float, shape: str) -> Array:
    """Return counts by client and class, with a different head class at each client.

    Type 3: every client has the same long tail, starting at its own head class ⌊kC/K⌋.
    """
    classes = len(counts)
    share = counts.min() // clients
    if share == 0:
        raise FedtailError(
            f"--local-imbalance splits a balanced set evenly, but the smallest class has "
            f"{counts.min()} training samples for {clients} clients. Use fewer clients."
        )
    tail = profile(share, classes, imbalance, shape)
    return np.stack([np.roll(tail, client * classes // clients) for client in range(clients)])


def imbalance_factor(counts: Array) -> float | None:
    """Return the largest count over the smallest, among the classes that are present."""
    present = counts[counts > 0]
    return float(present.max() / present.min()) if len(present) else None


def group_sizes(classes: int, shares: GroupShares | None = None) -> tuple[int, int]:
    """Return how many classes are in Many, and in Few. Each has at least one."""
    many_ends, medium_ends = shares or USUAL_GROUP_SHARES
    few = max(1, min(round((1 - medium_ends) * classes), classes - 1))
    many = max(1, min(round(many_ends * classes), classes - few))
    return many, few


def class_groups(counts: Array, shares: GroupShares | None = None) -> dict[str, list[int]]:
    """Return Many (by default the commonest 20% of classes), Few (the rarest 40%) and Medium."""
    order = by_falling_count(counts).tolist()
    many, few = group_sizes(len(order), shares)
    return {"many": order[:many], "medium": order[many:-few], "few": order[-few:]}
