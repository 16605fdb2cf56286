"""A model file, put together again and ready for new samples."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedtail.config.options import is_placeholder
from fedtail.data.dataset import Dataset, Form
from fedtail.data.feed import Feed, storable
from fedtail.data.targets import Target
from fedtail.errors import FedtailError
from fedtail.hardware import seeded
from fedtail.methods import registry
from fedtail.methods.part import Part
from fedtail.methods.views import Tensors
from fedtail.models.classifier import HEAD_WEIGHT, Classifier
from fedtail.models.frozen import as_features, encoded
from fedtail.models.model_folders import weights_digest
from fedtail.models.network import Network, find_network
from fedtail.models.pretrained import Encoder, build_encoder
from fedtail.serving.output_rule import OutputRule, Outputs
from fedtail.store.model_file import ModelMetadata

_PASS_VALUES = 1 << 20
_CHUNK_VALUES = 1 << 24
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class ServedModel:
    """All that turns raw samples into risks and decisions."""

    metadata: ModelMetadata
    #: A frozen backbone, which comes before the preprocessing.
    encoder: Encoder | None
    model: Classifier
    dtype: torch.dtype
    rule: OutputRule

    @property
    def form(self) -> Form:
        form = self.metadata.images or self.metadata.preprocessing.form
        joined = self.metadata.joined
        if joined is not None:
            columns = form.columns[: form.own_columns]
            form = replace(form, shape=(len(columns),), columns=columns, texts=joined.texts)
            form = replace(form, image=joined.image, image_column=joined.image_column)
        return replace(form, multi_label=self.metadata.multi_label)

    @property
    def target(self) -> Target:
        return self.metadata.target

    def outputs(self, dataset: Dataset) -> Outputs:
        """Return the probabilities and the decisions for these samples."""
        logits = self._logits(dataset)
        overflows = (~logits.isfinite()).nonzero()
        if len(overflows):
            raise FedtailError(
                f"Sample {int(overflows[0, 0])} is so far out of range that the model overflows."
            )
        return self.rule(logits)

    def _logits(self, dataset: Dataset) -> Tensor:
        """Return the model's logits, with only a chunk of the samples in memory."""
        preprocessing = self.metadata.preprocessing
        dtype = self.dtype
        sample_values = int(np.prod(preprocessing.shape))
        chunk_size = max(1, _CHUNK_VALUES // sample_values)
        batch_size = max(1, _PASS_VALUES // sample_values)
        logits = [torch.zeros(0, len(self.target), dtype=dtype)]
        for start in range(0, len(dataset.inputs), chunk_size):
            chunk = self._encoded(dataset.with_inputs_of(slice(start, start + chunk_size)))
            inputs = np.array(chunk.inputs)
            stored = storable(preprocessing, inputs, chunk.columns, dtype)
            feed = Feed(preprocessing, stored, _CPU, dtype)
            with torch.no_grad():
                for rows in torch.arange(len(inputs)).split(batch_size):
                    _, batch_logits = self.model(feed.batch(rows))
                    logits.append(batch_logits)
        return torch.cat(logits)

    def _encoded(self, dataset: Dataset) -> Dataset:
        """Return the samples after any frozen encoders."""
        if self.metadata.joined is not None:
            return self.metadata.joined.encoders.joined(dataset, _CPU, monitor=None)
        if self.encoder is not None:
            return as_features(dataset, encoded(self.encoder, dataset.inputs, dataset.form))
        return dataset


def rebuild(metadata: ModelMetadata, state: Tensors, rule: OutputRule, given: Any) -> ServedModel:
    """Return the model that a file's metadata and weights describe.

    `given` is the network of a model that came from Python, or a moved backbone's folder.
    """
    if metadata.joined is not None and isinstance(given, str | os.PathLike):
        metadata = _with_moved_encoder(metadata, str(Path(given).expanduser().resolve()))
        given = None
    network = _network(metadata, given)
    dtype = next(tensor.dtype for tensor in state.values() if tensor.is_floating_point())
    if HEAD_WEIGHT in state:
        dtype = state[HEAD_WEIGHT].dtype
    with seeded(0, "loading"):
        model = _untrained(metadata, network).placed(_CPU, dtype).eval()
    if metadata.model_from or metadata.companion_from:
        model.resize_buffers(state)
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise FedtailError(f"The saved weights do not fit the model: {error}") from None
    encoder = None
    if network.pretrained and network.frozen and metadata.joined is None:
        encoder = build_encoder(network.pretrained)[0]
    return ServedModel(metadata, encoder, model, dtype, rule)


def _with_moved_encoder(metadata: ModelMetadata, folder: str) -> ModelMetadata:
    """Return the metadata with this folder for the text encoder or backbone that it holds."""
    assert metadata.joined is not None
    encoders, digest = metadata.joined.encoders, weights_digest(Path(folder))
    if encoders.text is not None and encoders.text.digest == digest:
        encoders = replace(encoders, text=encoders.text.model_copy(update={"name": folder}))
    elif encoders.backbone is not None and encoders.backbone.digest == digest:
        encoders = replace(encoders, backbone=encoders.backbone.model_copy(update={"name": folder}))
    else:
        raise FedtailError(f"{folder} does not hold the weights that the model was trained with.")
    joined = metadata.joined.model_copy(update={"encoders": encoders})
    return metadata.model_copy(update={"joined": joined})


def _network(metadata: ModelMetadata, given: Any) -> Network:
    """Return the network that the model was trained with."""
    options = metadata.model
    if metadata.pretrained is not None:
        moved = {} if given is None else {"name": str(Path(given).expanduser().resolve())}
        return Network(options, pretrained=metadata.pretrained.model_copy(update=moved))
    if given is not None or metadata.model_from is not None:
        return Network(options, given)
    if is_placeholder(options.name):
        raise FedtailError(
            f"The network {options.name} was given from Python. Pass it again: "
            "fedtail.load(path, network=...)"
        )
    return find_network(options, {})


def _untrained(metadata: ModelMetadata, network: Network) -> Classifier:
    """Return the classifier into which the saved weights go."""
    classes = len(metadata.classes)
    name = metadata.model_from
    if name is None or metadata.input_form is None:
        backbone, features = network.backbone(metadata.preprocessing.shape, classes, trained=True)
        model = Classifier(backbone, _head(metadata, features), features)
        if metadata.companion_from is not None and metadata.input_form is not None:
            part = _part(metadata, metadata.companion_from)
            model.companion = part.companion(metadata.input_form, classes)
        return model
    modules = _part(metadata, name).whole_model(metadata.input_form, classes)
    if modules is None:
        raise FedtailError(f"{name} no longer defines the model that was saved here.")
    return Classifier(*modules, features=0)


def _part(metadata: ModelMetadata, name: str) -> Part:
    """Return one of the method's parts, with the options that it had."""
    return registry.find(name)[1].model_validate(metadata.parts[name])


def _head(metadata: ModelMetadata, features: int) -> nn.Module:
    """Return an untrained head: a linear one, or the one that a part defines."""
    classes = len(metadata.classes)
    name = metadata.head_from
    if name is None:
        return nn.Linear(features, classes)
    head = _part(metadata, name).head(features, classes)
    if head is None:
        raise FedtailError(f"{name} no longer defines the head that this model was trained with.")
    return head
