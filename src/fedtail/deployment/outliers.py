"""Finding the site whose size or update is far from the others'.

A run does not start if one site has over `--size-ratio` times the samples of all the others
together. An update is rejected if it is longer than the model and 50 times the others' median,
allowing for a larger site's extra steps. For a part's sums the limit is 1,000 times. Updates can be
compared only without secure aggregation.

The limits catch faults, such as wrong units or a damaged number. They are too wide to stop an
attacker, so that honest sites with very different data are never turned away.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from fedtail.models.classifier import HEAD_WEIGHT
from fedtail.rounds.items import HEAD_GRADIENT, TRAINED_MODEL
from fedtail.rounds.packing import Packing
from fedtail.sums.cluster_models import ClusterModels
from fedtail.sums.statistic import Reply, Request, Statistic, Tensors, listed_values, under

#: How many times the others' an update may be, and a sum that a part sends.
_UPDATE_RATIO = 50
_SUM_RATIO = 1000
_UPDATE = "update"
#: A sum passes whatever the others' are, while its length is under this for each sample.
_HARMLESS_PER_SAMPLE = 1000


def oversized_site(sizes: Mapping[str, int], ratio: float) -> str | None:
    """Return the site, if any, that has more than `ratio` times the samples of all the others."""
    largest = max(sizes, key=sizes.__getitem__)
    others = sum(sizes.values()) - sizes[largest]
    if others and sizes[largest] > ratio * others:
        return largest
    return None


def oversized_replies(
    sizes: Mapping[str, int],
    start: Tensors,
    replies: Iterable[tuple[Request, Reply]],
    clusters: ClusterModels | None = None,
) -> dict[str, str]:
    """Return the sites that sent something far too large, with the reason.

    `start` is the model that they were given to train, apart from the tensors of their `clusters`.
    An update that is shorter than it passes.
    """
    lengths: dict[str, dict[str, float]] = defaultdict(dict)
    for request, reply in replies:
        if reply.site in sizes and isinstance(request, Statistic) and request.rejects_outliers:
            own_start = start
            if clusters is not None and reply.site in clusters.cluster_of:
                own_start = start | clusters.of_site(reply.site)
            for what, length in _lengths_in(reply, own_start):
                lengths[what][reply.site] = length
    rejected: dict[str, str] = {}
    for what, by_site in lengths.items():
        for site, length in by_site.items():
            usual = _usual_length(site, by_site, sizes)
            if what in (_UPDATE, HEAD_GRADIENT.name):
                before = start.values() if what == _UPDATE else [start[HEAD_WEIGHT]]
                is_far = length > _UPDATE_RATIO * usual and length > _length(before)
            else:
                is_far = length > max(_SUM_RATIO * usual, _HARMLESS_PER_SAMPLE * sizes[site])
            if usual and is_far:
                reason = f"its {what} is {length / usual:.2g} times as large as the others'"
                rejected.setdefault(site, reason)
    return rejected


def _lengths_in(reply: Reply, start: Tensors) -> Iterator[tuple[str, float]]:
    """Yield the length of each of a reply's tensors by its key, and of a trained model's change."""
    tensors = reply.summed | reply.shown
    trained = under(TRAINED_MODEL, tensors)
    if trained:
        packed = Packing(start).pack(start)
        yield _UPDATE, _length(trained[vector] - packed[vector] for vector in packed)
        return
    for key, tensor in tensors.items():
        yield key, _length([tensor])


def _usual_length(site: str, lengths: Mapping[str, float], sizes: Mapping[str, int]) -> float:
    """Return the others' median length, or 0. A larger site takes more steps and sums more."""
    scaled = [
        length * max(1.0, sizes[site] / sizes[other])
        for other, length in lengths.items()
        if other != site
    ]
    return statistics.median_low(scaled) if scaled else 0.0


def _length(tensors: Iterable[Tensor]) -> float:
    """Return the Euclidean length of all the floats."""
    floats = (listed_values(tensor) for tensor in tensors if tensor.is_floating_point())
    lengths = [torch.linalg.vector_norm(values, dtype=torch.float64) for values in floats]
    return float(torch.linalg.vector_norm(torch.tensor(lengths, dtype=torch.float64)))
