"""Hierarchical clustering of clients, from the distances between them."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor


def partitions(
    distances: Tensor, numbers: Sequence[int], linkage: Literal["average", "complete"]
) -> list[list[list[int]]]:
    """Return the clients' positions by cluster, for each of these numbers of clusters.

    `distances` is (client, client). Both linkages ignore a constant, so distances may be negative.
    """
    from scipy.cluster import hierarchy

    if len(distances) == 1:
        return [[[0]] for _ in numbers]
    above_diagonal = distances[distances.new_ones(distances.shape).triu(1).bool()]
    merges = hierarchy.linkage((above_diagonal - above_diagonal.min()).numpy(), linkage)
    clusters = {position: [position] for position in range(len(distances))}
    by_number = {len(clusters): sorted(clusters.values())}
    for merged, (one, other) in enumerate(merges[:, :2].astype(int).tolist(), len(distances)):
        clusters[merged] = sorted(clusters.pop(one) + clusters.pop(other))
        by_number[len(clusters)] = sorted(clusters.values())
    return [by_number[min(number, len(distances))] for number in numbers]
