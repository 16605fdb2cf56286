"""A model at a site: the modules, the tensors that the server last sent, and passes over rows."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from fedtail.models.classifier import Classifier
from fedtail.sums.site import Holdings, Site
from fedtail.sums.statistic import Tensors

#: Input values in one forward pass outside training. Larger passes fall out of the CPU's cache.
_PASS_VALUES = 1 << 19
#: A narrow table can still have wide features, so a pass also has at most this many samples.
_PASS_SAMPLES = 8192


class LoadedModel:
    """The one model that all the sites in a process take turns to use, in evaluation mode."""

    def __init__(self, holdings: Holdings, network: Classifier) -> None:
        self.holdings = holdings
        self.device = holdings.device
        self.dtype = holdings.schema.dtype
        self.model = network.placed(self.device, self.dtype).eval()
        #: The model's tensors by name. Writing to them changes the model.
        self.received: Tensors = dict(self.model.state_dict())
        widest = max(holdings.input_values, len(holdings.schema.target))
        self.pass_size = min(max(8, _PASS_VALUES // widest), _PASS_SAMPLES)
        self._last_received: Mapping[str, Tensor] | None = None

    def receive(self, tensors: Mapping[str, Tensor]) -> None:
        """Take over the server's model, unless it is the present one."""
        if tensors is not self._last_received:
            self._load_whole(tensors)
            self._last_received = tensors

    def _load_whole(self, tensors: Mapping[str, Tensor]) -> None:
        self.load(tensors)

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Put some tensors into the model, such as those of one site's own model."""
        if any(tensor.shape != self.received[name].shape for name, tensor in tensors.items()):
            self.model.resize_buffers(tensors)
            self.received.update(self.model.state_dict())
        for name, tensor in tensors.items():
            self.received[name].copy_(tensor)

    def kept_by(self, site: Site, rounds: int) -> Tensors:
        """Return the model tensors that a site keeps to itself after so many rounds."""
        return {}

    def autocast(self) -> AbstractContextManager[object]:
        """Return the context in which a forward pass has the run's precision."""
        return nullcontext()

    def passes(self, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the features and logits for these rows, a few at a time."""
        for chunk in rows.split(self.pass_size):
            yield self.forward(self.holdings.feed.batch(chunk))

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features and logits for one pass of inputs."""
        with torch.no_grad(), self.autocast():
            features, logits = self.model(inputs)
        return features.to(self.dtype), logits.to(self.dtype)

    def logits(self, rows: Tensor) -> Tensor:
        """Return the logits for these rows."""
        return torch.cat([logits for _, logits in self.passes(rows)])

    def features(self, rows: Tensor) -> Tensor:
        """Return the backbone's features for these rows."""
        if not len(rows):
            return torch.zeros(0, self.model.features, dtype=self.dtype, device=self.device)
        return torch.cat([features for features, _ in self.passes(rows)])
