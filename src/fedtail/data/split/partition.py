"""Long-tail profiles, and the three ways to spread classes over simulated clients.

Everything here works on counts. `assignment.py` picks the samples.
"""

import numpy as np

from fedtail.data.dataset import Array
from fedtail.errors import FedtailError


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


def group_sizes(classes: int) -> tuple[int, int]:
    """Return how many classes are in Many, and in Few."""
    return max(1, round(0.2 * classes)), max(1, round(0.4 * classes))


def class_groups(counts: Array) -> dict[str, list[int]]:
    """Return Many (the commonest 20% of classes), Few (the rarest 40%) and Medium (the rest)."""
    order = by_falling_count(counts).tolist()
    many, few = group_sizes(len(order))
    return {"many": order[:many], "medium": order[many:-few], "few": order[-few:]}
