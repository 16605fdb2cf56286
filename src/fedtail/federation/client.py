"""The clients' side of the protocol, around their training: samples, reports and answers."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedtail.data.dataset import Array
from fedtail.data.feed import Feed
from fedtail.data.preprocessing import Preprocessing
from fedtail.errors import FedtailError
from fedtail.federation.job import Job, float_type, seeded
from fedtail.federation.messages import Broadcast, ByPart, Report
from fedtail.methods.views import Client, Tensors
from fedtail.models.classifier import HEAD_WEIGHT, Classifier
from fedtail.seeds import generator

#: A client's memory holds each part's state under the part's name, and under this name the
#: model tensors that it keeps to itself.
KEPT = ""

#: Input values in one forward pass outside training. Larger passes fall out of the CPU's cache.
_PASS_VALUES = 1 << 19


@dataclass(frozen=True)
class Samples:
    """The data at one place: a real site's own, or in a simulation every client's."""

    preprocessing: Preprocessing
    inputs: Array
    labels: Array
    #: Each client's training rows.
    shards: Mapping[str, Array]


def initial_memory(job: Job) -> ByPart:
    """What every client remembers before its first round."""
    dtype = float_type(job.training)
    with seeded(job.seed, "client state"):
        memory = {name: part.client_state(job.task) for name, part in job.method.parts.items()}
    memory[KEPT] = job.initial_state()[1]
    return {
        name: cast(state, torch.device("cpu"), dtype) for name, state in memory.items() if state
    }


def cast(tensors: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype) -> Tensors:
    """Move tensors to a device, with the floating-point ones in `dtype`."""
    return {
        name: tensor.to(device, dtype if tensor.is_floating_point() else None)
        for name, tensor in tensors.items()
    }


class ClientHost:
    """Acts for the clients whose samples it holds. One model is reused for them all."""

    def __init__(self, job: Job, samples: Samples, device: torch.device) -> None:
        self.job, self.shards, self.device = job, samples.shards, device
        self.dtype = float_type(job.training)
        self.feed = Feed(
            samples.preprocessing, samples.inputs, device, self.dtype, job.training.augment
        )
        self.labels = torch.from_numpy(samples.labels).to(device)
        #: The model as the server sent it, in evaluation mode.
        self.model = job.new_model().placed(device, self.dtype).eval()
        self.received: Tensors = dict(self.model.state_dict())
        self.announced: ByPart = {}
        self.round = 0
        self._broadcast: Broadcast | None = None
        self._tail: Tensor | None = None
        self._labels = samples.labels
        self._pass_size = max(8, _PASS_VALUES // samples.inputs[0].size)
        self._sends_gradient = bool(job.method.needing("head gradient"))
        self._senders = {hook: job.method.using(hook) for hook in ("report", "tally")}
        #: Whether a report holds anything besides the number of samples trained.
        self.reports_anything = self._sends_gradient or any(self._senders.values())

    def receive(self, broadcast: Broadcast) -> None:
        if broadcast is self._broadcast:
            return
        self.load(self.job.packing.unpack(broadcast.model))
        self.announced = {
            n: cast(t, self.device, self.dtype) for n, t in broadcast.announced.items()
        }
        self._tail = None if broadcast.tail is None else broadcast.tail.to(self.device)
        self._broadcast, self.round = broadcast, broadcast.round

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Put tensors into the received model, such as those that one client keeps."""
        for name, tensor in tensors.items():
            self.received[name].copy_(tensor)

    def working_model(self) -> Classifier:
        """A second model, for training."""
        return copy.deepcopy(self.model).train()

    def autocast(self) -> AbstractContextManager[object]:
        mixed = self.job.training.precision == "mixed"
        return torch.autocast(self.device.type, torch.bfloat16, enabled=mixed)

    def counts(self, client: str) -> Array:
        labels = self._labels[self.shards[client]]
        return np.bincount(labels, minlength=len(self.job.task.classes))

    def passes(self, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The received model's features and logits for these rows, a few at a time."""
        for chunk in rows.split(self._pass_size):
            with torch.no_grad(), self.autocast():
                features, logits = self.model(self.feed.batch(chunk))
            yield features.to(self.dtype), logits.to(self.dtype)

    def view(self, client: str, part: str, memory: ByPart, *purpose: str | int) -> Client:
        """What one part's client-side hooks are shown."""
        rows = torch.from_numpy(self.shards[client]).to(self.device)

        def features(which: Tensor | slice = slice(None)) -> Tensor:
            chosen = rows[which]
            if not len(chosen):
                return torch.zeros(0, self.model.features, dtype=self.dtype, device=self.device)
            return torch.cat([features for features, _ in self.passes(chosen)])

        return Client(
            labels=self.labels[rows],
            counts=torch.from_numpy(self.counts(client)).to(self.device, self.dtype),
            tail=self._tail,
            announced=self.announced.get(part, {}),
            head=self.model.head,
            features=features,
            state=memory.get(part, {}),
            trained={},
            _rng=partial(generator, self.job.seed, part, *purpose, self.round, client),
        )

    def report(self, client: str, samples: int, trained: Tensors, memory: ByPart) -> Report:
        """A client's report. The received model must hold the tensors that it kept before."""
        sent = {
            hook: {part: self._send(hook, client, part, memory, trained) for part in parts}
            for hook, parts in self._senders.items()
        }
        gradient = None
        if self._sends_gradient:
            gradient = (self.received[HEAD_WEIGHT] - trained[HEAD_WEIGHT]).cpu()
        return Report(client, samples, gradient, sent["report"], sent["tally"])

    def answer(self, client: str, memory: ByPart) -> Tensors:
        """A client's answer to the query that was last received."""
        self.load(memory.get(KEPT, {}))
        (part,) = self.announced
        return self._send("answer", client, part, memory, {})

    def _send(self, hook: str, client: str, name: str, memory: ByPart, trained: Tensors) -> Tensors:
        part = self.job.method.parts[name]
        view = replace(self.view(client, name, memory, hook), trained=trained)
        with seeded(self.job.seed, hook, name, self.round, client):
            tensors: Tensors = getattr(part, hook)(view)
        for key in tensors.keys() - part.discloses().keys():
            raise FedtailError(
                f"{name} sends {key!r} in its {hook}, but does not list it in discloses()."
            )
        return {key: tensor.detach().to("cpu", copy=True) for key, tensor in tensors.items()}
