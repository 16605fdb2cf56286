"""The samples at one place, and the one model that all the clients there take turns to use."""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from fedtail.data.dataset import Array
from fedtail.data.feed import Feed
from fedtail.data.preprocessing import Preprocessing
from fedtail.federation.job import Job, float_type
from fedtail.federation.memory import Memory, cast
from fedtail.federation.messages import Broadcast, Grouped
from fedtail.methods.views import Client, Rows, Tensors
from fedtail.models.classifier import Classifier
from fedtail.seeds import generator

#: Input values in one forward pass outside training. Larger passes fall out of the CPU's cache.
_PASS_VALUES = 1 << 19
#: A narrow table can still have wide features, so a pass also has at most this many samples.
_PASS_SAMPLES = 8192


@dataclass(frozen=True)
class Samples:
    """The data at one place: a real site's own, or in a simulation every client's."""

    preprocessing: Preprocessing
    inputs: Array
    labels: Array
    #: Each client's training rows.
    shards: Mapping[str, Array]
    #: The rows of each holder of held-out samples, by split.
    held_out: Mapping[str, Mapping[str, Array]] = field(default_factory=dict)
    #: The holders that stand in for a benchmark's held-out samples, which are no client's.
    stand_ins: frozenset[str] = frozenset()
    #: A hash of each sample's group.
    groups: Array | None = None
    #: As in `Dataset`.
    subgroups: Mapping[str, Array] = field(default_factory=dict)

    @property
    def input_values(self) -> int:
        """The number of values that the model gets for one sample."""
        return math.prod(self.preprocessing.shape)

    def rows_of(self, client: str, rows: Rows) -> Array:
        """Return a client's training or validation rows."""
        return self.shards[client] if rows == "training" else self.held_out[client][rows]


class Workspace:
    """Holds the samples on a device, and the model that the server last sent."""

    def __init__(self, job: Job, samples: Samples, device: torch.device) -> None:
        self.job = job
        self.samples = samples
        self.device = device
        self.dtype = float_type(job.training)
        self.feed = Feed(
            samples.preprocessing, samples.inputs, device, self.dtype, job.training.augment
        )
        self.labels = torch.from_numpy(samples.labels).to(device)
        #: The model as the server sent it, in evaluation mode, and its tensors.
        self.model = job.new_model().placed(device, self.dtype).eval()
        self.received: Tensors = dict(self.model.state_dict())
        self.announced: Grouped = {}
        self.round = 0
        self.rate = 0.0
        self._broadcast: Broadcast | None = None
        self._tail: Tensor | None = None
        widest = max(samples.input_values, len(job.target))
        self.pass_size = min(max(8, _PASS_VALUES // widest), _PASS_SAMPLES)
        self._extras = {part: job.extras_of(part) for part in job.method.parts}

    def receive(self, broadcast: Broadcast) -> None:
        """Take over a broadcast's model and announcements, unless they are the present ones."""
        if broadcast is self._broadcast:
            return
        self._receive_model(broadcast.model)
        self.announced = {
            part: {key: cast(tensor, self.device, self.dtype) for key, tensor in tensors.items()}
            for part, tensors in broadcast.announced.items()
        }
        self._tail = None if broadcast.tail is None else broadcast.tail.to(self.device)
        self.round = broadcast.round
        self.rate = self.job.rate(broadcast.round)
        self._broadcast = broadcast

    def _receive_model(self, tensors: Mapping[str, Tensor]) -> None:
        """Load a model, which has a companion only if it is a served one."""
        beside = {name: tensors[name] for name in self.job.companion_tensors if name in tensors}
        self.model.companion = None
        self.load({name: tensor for name, tensor in tensors.items() if name not in beside})
        if beside:
            self.model.companion = self.job.new_companion()
            self.model.resize_buffers(beside)
            self.model.load_state_dict(beside, strict=False)
            self.model.to(self.device).eval()

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Put tensors into the received model, such as those that one client keeps."""
        if any(tensor.shape != self.received[name].shape for name, tensor in tensors.items()):
            self.model.resize_buffers(tensors)
            self.received.update(self.model.state_dict())
        for name, tensor in tensors.items():
            self.received[name].copy_(tensor)

    def working_model(self) -> Classifier:
        """Return a second model, for training."""
        model = copy.deepcopy(self.model).train()
        model.companion = None
        return model

    def autocast(self) -> AbstractContextManager[object]:
        """Return the context in which a forward pass has the run's precision."""
        mixed = self.job.training.precision == "mixed"
        return torch.autocast(self.device.type, torch.bfloat16, enabled=mixed)

    def counts(self, rows: Array) -> Array:
        """Return the class counts of these rows."""
        return self.job.target.counts(self.samples.labels[rows])

    def passes(self, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the received model's features and logits for these rows, a few at a time."""
        for chunk in rows.split(self.pass_size):
            yield self.forward(self.feed.batch(chunk))

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the received model's features and logits for one pass of inputs."""
        with torch.no_grad(), self.autocast():
            features, logits = self.model(inputs)
        return features.to(self.dtype), logits.to(self.dtype)

    def logits(self, rows: Tensor) -> Tensor:
        """Return the received model's logits for these rows."""
        return torch.cat([logits for _, logits in self.passes(rows)])

    def features(self, rows: Tensor) -> Tensor:
        """Return the received backbone's features for these rows."""
        if not len(rows):
            return torch.zeros(0, self.model.features, dtype=self.dtype, device=self.device)
        return torch.cat([features for features, _ in self.passes(rows)])

    def pixels(self, rows: Array) -> Tensor:
        """Return these images as `Batch.pixels` has them. `rows` may have any shape."""
        images = torch.from_numpy(np.asarray(self.samples.inputs)[rows]).to(self.device)
        return images.movedim(-1, -3).to(self.dtype) / self._white

    def scaled(self, pixels: Tensor) -> Tensor:
        """Return the model's inputs for images in the form that `pixels` gives."""
        mean, scale = self._channel_scaling.unbind()
        return (pixels * self._white - mean) / scale

    @property
    def _white(self) -> float:
        return 255.0 if self.samples.preprocessing.pixels else 1.0

    @cached_property
    def _channel_scaling(self) -> Tensor:
        fitted = self.samples.preprocessing
        scaling = torch.tensor([fitted.mean, fitted.scale], dtype=self.dtype, device=self.device)
        return scaling[..., None, None]

    def view(
        self,
        client: str,
        part: str,
        memory: Memory,
        purpose: tuple[str | int, ...],
        rows: Rows = "training",
    ) -> Client:
        """Return what one of a part's client-side hooks is shown. `purpose` seeds its `rng`."""
        held = self.samples.rows_of(client, rows)
        on_device = torch.from_numpy(held).to(self.device)
        groups = None
        if self.samples.groups is not None:
            groups = torch.from_numpy(self.samples.groups[held].view(np.int64)).to(self.device)
        return Client(
            labels=self.labels[on_device],
            counts=torch.from_numpy(self.counts(held)).to(self.device, self.dtype),
            tail=self._tail,
            announced=self.announced.get(part, {}),
            head=self.model.head,
            features=lambda which=slice(None): self.features(on_device[which]),
            state=memory.states.get(part, {}),
            trained={},
            _rng=partial(generator, self.job.seed, part, *purpose, self.round, client),
            received=self.received,
            extras={key: self.received[name] for key, name in self._extras[part].items()},
            groups=groups,
            round=self.round,
            rate=self.rate,
            momentum=self.job.training.momentum,
            _inputs=lambda which: self.feed.batch(on_device[which]),
        )
