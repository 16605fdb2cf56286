"""A model file, put together again and ready for new samples."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedtail.config.placeholders import is_placeholder
from fedtail.data.dataset import Array, Dataset, Form
from fedtail.data.feed import Feed, storable
from fedtail.errors import FedtailError
from fedtail.methods import registry
from fedtail.methods.views import Tensors
from fedtail.models.classifier import HEAD_WEIGHT, Classifier
from fedtail.models.frozen import as_features, encoded
from fedtail.models.network import Network, find_network
from fedtail.models.pretrained import Encoder, build_encoder
from fedtail.store.model_file import ModelMetadata

_PASS_VALUES = 1 << 20
_CHUNK_VALUES = 1 << 24
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class ServedModel:
    about: ModelMetadata
    #: A frozen backbone, which comes before the preprocessing.
    encoder: Encoder | None
    model: Classifier
    #: What retargeting adds to the logits.
    shift: Tensor

    @property
    def form(self) -> Form:
        return self.about.images or self.about.preprocessing.form

    def probabilities(self, dataset: Dataset) -> Array:
        preprocessing, dtype = self.about.preprocessing, self.shift.dtype
        logits = [torch.zeros(0, len(self.shift), dtype=dtype)]
        if self.encoder is not None and len(dataset.inputs):
            dataset = as_features(dataset, encoded(self.encoder, dataset.inputs, dataset.form))
        size = int(np.prod(preprocessing.shape))
        chunk, step = (max(1, values // size) for values in (_CHUNK_VALUES, _PASS_VALUES))
        for start in range(0, len(dataset.inputs), chunk):
            inputs = np.array(dataset.inputs[start : start + chunk])
            feed = Feed(
                preprocessing, storable(preprocessing, inputs, dataset.columns, dtype), _CPU, dtype
            )
            with torch.no_grad():
                logits += [
                    self.model(feed.batch(rows))[1]
                    for rows in torch.arange(len(inputs)).split(step)
                ]
        found = torch.cat(logits)
        if len(wild := (~found.isfinite()).nonzero()):
            raise FedtailError(
                f"Sample {int(wild[0, 0])} is so far out of range that the model overflows."
            )
        return (found + self.shift).softmax(dim=1).numpy()


def rebuild(about: ModelMetadata, state: Tensors, shift: Array, given: Any) -> ServedModel:
    """`given` is the network of a model that came from Python, or a moved backbone's folder."""
    options, pretrained = about.model, about.pretrained
    if pretrained is not None:
        moved = {} if given is None else {"name": str(Path(given).expanduser().resolve())}
        network = Network(options, pretrained=pretrained.model_copy(update=moved))
    elif given is not None:
        network = Network(options, given)
    elif is_placeholder(options.name):
        raise FedtailError(
            f"The network {options.name} was given from Python. Pass it again: "
            "fedtail.load(path, network=...)"
        )
    else:
        network = find_network(options, {})
    classes, dtype = len(about.classes), state[HEAD_WEIGHT].dtype
    with torch.random.fork_rng(devices=[]):
        backbone, features = network.backbone(about.preprocessing.shape, classes, trained=True)
        head: nn.Module | None = nn.Linear(features, classes)
        if (name := about.head_from) is not None:
            head = registry.find(name)[1].model_validate(about.parts[name]).head(features, classes)
    if head is None:
        raise FedtailError(f"{name} no longer defines the head that this model was trained with.")
    model = Classifier(backbone, head, features).placed(_CPU, dtype).eval()
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise FedtailError(f"The saved weights do not fit the model: {error}") from None
    encoder = (
        build_encoder(network.pretrained)[0] if network.pretrained and network.frozen else None
    )
    return ServedModel(about, encoder, model, torch.from_numpy(shift).to(dtype))
