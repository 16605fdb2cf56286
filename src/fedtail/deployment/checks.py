"""Whether a site's reply has the shapes, the counts and the finite values that it must have."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from fedtail.data.preprocessing import Preprocessing
from fedtail.deployment.roster import RejectedError
from fedtail.federation.client import ClientHost, Samples, initial_memory
from fedtail.federation.job import Job, float_type
from fedtail.federation.messages import Broadcast, ByPart, Report, finite
from fedtail.methods.views import Tensors

NOT_FINITE = "it sent NaN or infinity"


class Templates:
    """Replies of the right shape, from two blank samples. Only their shapes are ever used."""

    def __init__(self, job: Job, preprocessing: Preprocessing) -> None:
        table, self._name = preprocessing.kind == "table", job.order[0]
        inputs = torch.zeros(
            2,
            *(preprocessing.shape if table else preprocessing.raw_shape),
            dtype=float_type(job.training),
        )
        samples = Samples(preprocessing, inputs.numpy(), np.arange(2), {self._name: np.arange(2)})
        self._site = ClientHost(job, samples, torch.device("cpu"))
        self.memory: ByPart = initial_memory(job)

    def report(self, broadcast: Broadcast) -> Report:
        self._site.receive(broadcast)
        return self._site.report(self._name, 0, self._site.received, self.memory)

    def answer(self, broadcast: Broadcast) -> Tensors:
        self._site.receive(broadcast)
        return self._site.answer(self._name, self.memory)


def like(found: Any, template: Any, what: str, samples: int) -> Any:
    """`found`, if it has the template's keys, shapes and types and is finite.

    A tensor named `counts` must also be a count of at most the site's samples.
    """
    if isinstance(template, Mapping | list):
        keys = list(template) if isinstance(template, Mapping) else list(range(len(template)))
        same = type(found) is type(template) and len(found) == len(keys)
        if not same or (isinstance(template, Mapping) and found.keys() != template.keys()):
            raise RejectedError(f"its {what} does not have the entries that were asked for")
        for key in keys:
            like(found[key], template[key], key if isinstance(key, str) else what, samples)
    elif template is None:
        if found is not None:
            raise RejectedError(f"it sent a {what} that was not asked for")
    elif (found.shape, found.dtype) != (template.shape, template.dtype):
        raise RejectedError(
            f"its {what} has shape {tuple(found.shape)} of {found.dtype}, where "
            f"{tuple(template.shape)} of {template.dtype} is needed"
        )
    elif not finite([found]):
        raise RejectedError(NOT_FINITE)
    elif what == "counts" and (found.min() < 0 or found.sum() > samples):
        raise RejectedError(f"its counts cannot be those of its {samples:,} samples")
    return found


def counted(found: Any, low: int, high: int, what: str) -> int:
    if type(found) is not int or not low <= found <= high:
        expected = f"{low:,}" if low == high else f"from {low:,} to {high:,}"
        raise RejectedError(f"it counts {str(found)[:30]} {what}, where {expected} is possible")
    return found
