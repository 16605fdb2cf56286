"""The model that all the clients in one process take turns to train, and what hooks see of it."""

import copy
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from fedtail.data.dataset import Array
from fedtail.methods.views import Client, Rows, Tensors
from fedtail.models.classifier import Classifier
from fedtail.rounds.job import Job
from fedtail.rounds.memory import Grouped, Memory, cast
from fedtail.seeds import generator
from fedtail.sums.cluster_models import ClusterModels
from fedtail.sums.loaded_model import LoadedModel
from fedtail.sums.site import Holdings


@dataclass(frozen=True)
class Broadcast:
    """The model of a round, with whatever goes with it."""

    round: int
    model: Tensors
    tail: Tensor | None = None
    announced: Grouped = field(default_factory=dict)
    #: The models that the participants train in place of the global one, if they have clusters.
    clusters: ClusterModels | None = None


def workspace_of(holdings: Holdings) -> "Workspace":
    """Return the workspace of the clients in this process."""
    assert isinstance(holdings.model, Workspace)
    return holdings.model


class Workspace(LoadedModel):
    """Holds the model that the server last sent, and the round's announcements."""

    def __init__(self, holdings: Holdings, job: Job) -> None:
        super().__init__(holdings, job.new_model())
        self.job = job
        self.samples = holdings.samples
        self.feed = holdings.feed
        self.labels = holdings.labels
        self.needs_pixels = bool(job.method.needing("pixels"))
        self.announced: Grouped = {}
        self.round = 0
        self.rate = 0.0
        self._broadcast: Broadcast | None = None
        self._tail: Tensor | None = None
        self._extras = {part: job.extras_of(part) for part in job.method.parts}

    def take(self, broadcast: Broadcast) -> None:
        """Take over a broadcast's model and announcements, unless they are the present ones."""
        self.receive(broadcast.model)
        if broadcast is self._broadcast:
            return
        self.announced = {
            part: {key: cast(tensor, self.device, self.dtype) for key, tensor in tensors.items()}
            for part, tensors in broadcast.announced.items()
        }
        self._tail = None if broadcast.tail is None else broadcast.tail.to(self.device)
        self.round = broadcast.round
        self.rate = self.job.rate(broadcast.round)
        self._broadcast = broadcast

    def _load_whole(self, tensors: Mapping[str, Tensor]) -> None:
        """Load a model, which has a companion only if it is a served one."""
        beside = {name: tensors[name] for name in self.job.companion_tensors if name in tensors}
        self.model.companion = None
        self.load({name: tensor for name, tensor in tensors.items() if name not in beside})
        if beside:
            self.model.companion = self.job.new_companion()
            self.model.resize_buffers(beside)
            self.model.load_state_dict(beside, strict=False)
            self.model.to(self.device).eval()

    def logits_under(self, rows: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        """Return these rows' logits with some tensors replaced, and leave the model as it is."""
        before = {name: self.received[name].clone() for name in tensors}
        self.load(tensors)
        logits = self.logits(rows)
        self.load(before)
        return logits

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

    def optional_fields(self, rows: Array) -> Tensors:
        """Return the fields of `Batch` that only some methods have. `rows` may have any shape."""
        fields = {}
        if self.needs_pixels:
            fields["pixels"] = self._pixels(rows)
        if self.samples.teacher_logits is not None:
            logits = torch.from_numpy(self.samples.teacher_logits[rows])
            fields["teacher_logits"] = logits.to(self.device, self.dtype)
        return fields

    def _pixels(self, rows: Array) -> Tensor:
        """Return these images as `Batch.pixels` has them."""
        images = torch.from_numpy(np.asarray(self.samples.inputs)[rows]).to(self.device)
        return images.movedim(-1, -3).to(self.dtype) / self._white

    def scaled(self, pixels: Tensor) -> Tensor:
        """Return the model's inputs for images in the form of `Batch.pixels`."""
        mean, scale = self._channel_scaling.unbind()
        return (pixels * self._white - mean) / scale

    @property
    def _white(self) -> float:
        return 255.0 if self.job.schema.preprocessing.pixels else 1.0

    @cached_property
    def _channel_scaling(self) -> Tensor:
        fitted = self.job.schema.preprocessing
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
        held = self.samples.by_side(client)[rows]
        on_device = torch.from_numpy(held).to(self.device)
        groups = None
        if self.samples.groups is not None and not self.holdings.schema.groups_only_in_test:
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
            _logits=partial(self.logits_under, on_device),
        )
