"""Finding the site whose size or update is far from the others'.

The limits catch faults, such as wrong units or a damaged number. They are too wide to stop an
attacker, so that honest sites with very different data are never turned away.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from fedtail.federation.job import Job
from fedtail.federation.messages import HEAD_GRADIENT, TRAINED_MODEL, Reply, listed_values
from fedtail.methods.views import Tensors
from fedtail.models.classifier import HEAD_WEIGHT

#: How many times the others' an update may be, and a sum that a part sends.
_UPDATE_RATIO = 50
_SUM_RATIO = 1000
#: A sum passes whatever the others' are, while its length is under this for each sample.
_HARMLESS_PER_SAMPLE = 1000


def oversized_site(sizes: Mapping[str, int], ratio: float) -> str | None:
    """Return the site, if any, that has more than `ratio` times the samples of all the others."""
    largest = max(sizes, key=sizes.__getitem__)
    others = sum(sizes.values()) - sizes[largest]
    if others and sizes[largest] > ratio * others:
        return largest
    return None


def oversized_replies(job: Job, model: Tensors, replies: Iterable[Reply]) -> dict[str, str]:
    """Return the sites that sent something far too large, with the reason.

    `model` is the one that they were given to train. An update that is shorter than it passes.
    """
    lengths: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for reply in replies:
        if reply.client in job.task.sizes and not job.method.secure:
            for item, length in _lengths_in(reply, job, model):
                lengths[item][reply.client] = length

    rejected: dict[str, str] = {}
    for (group, key), by_site in lengths.items():
        for site, length in by_site.items():
            usual = _usual_length(site, by_site, job.task.sizes)
            if group in job.method.parts:
                harmless = _HARMLESS_PER_SAMPLE * job.task.sizes[site]
                is_far = length > max(_SUM_RATIO * usual, harmless)
            else:
                start = [model[HEAD_WEIGHT]] if group == HEAD_GRADIENT else model.values()
                is_far = length > _UPDATE_RATIO * usual and length > _length(start)
            if usual and is_far:
                reason = f"its {key} is {length / usual:.2g} times as large as the others'"
                rejected.setdefault(site, reason)
    return rejected


def _lengths_in(reply: Reply, job: Job, model: Tensors) -> Iterator[tuple[tuple[str, str], float]]:
    """Yield the length of each item that can move the model, with its group and its name."""
    for group, tensors in (*reply.summed.items(), *reply.shown.items()):
        if group == TRAINED_MODEL:
            start = job.packing.pack(model)
            changes = (tensors[key] - start[key] for key in start)
            yield (group, "update"), _length(changes)
        elif group == HEAD_GRADIENT:
            yield (group, HEAD_GRADIENT), _length(tensors.values())
        elif group in job.method.parts:
            for key, tensor in tensors.items():
                yield (group, f"{group} ({key})"), _length([tensor])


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
