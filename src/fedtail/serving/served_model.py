"""A model file, put together again and ready for new samples."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedtail.config.options import is_placeholder
from fedtail.data.dataset import Dataset, Form
from fedtail.data.feed import Feed, storable
from fedtail.data.targets import Target
from fedtail.errors import FedtailError
from fedtail.events import Monitor, Working, silent
from fedtail.hardware import seeded
from fedtail.models.classifier import HEAD_WEIGHT, Classifier, Tensors
from fedtail.models.feature_cache import ENTRY_SAMPLES
from fedtail.models.frozen import as_features, encoded, frozen_encoder, images_in_a_pass
from fedtail.models.model_folders import weights_digest
from fedtail.models.network import Network, find_network
from fedtail.models.pretrained import Encoder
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

    def in_float32(self) -> "ServedModel":
        """Return the same model, with frozen encoders that compute in float32."""
        if self.metadata.feature_precision == "float32":
            return self
        metadata = self.metadata.model_copy(update={"feature_precision": "float32"})
        return replace(self, metadata=metadata, encoder=_frozen_backbone(metadata))

    def outputs(self, dataset: Dataset, monitor: Monitor = silent) -> Outputs:
        """Return the probabilities and the decisions for these samples."""
        return self.rule(self.logits(dataset, monitor))

    def logits(self, dataset: Dataset, monitor: Monitor = silent) -> Tensor:
        """Return the trained model's logits for these samples."""
        no_rows = torch.zeros(0, len(self.target), dtype=self.dtype)
        logits = torch.cat([no_rows, *map(self.logits_of, self.input_batches(dataset, monitor))])
        overflows = (~logits.isfinite()).nonzero()
        if len(overflows):
            raise FedtailError(
                f"Sample {int(overflows[0, 0])} is so far out of range that the model overflows."
            )
        return logits

    def input_batches(self, dataset: Dataset, monitor: Monitor = silent) -> Iterator[Tensor]:
        """Yield the samples as the model takes them, with only a chunk of them in memory."""
        preprocessing = self.metadata.preprocessing
        sample_values = int(np.prod(preprocessing.shape))
        chunk_size = max(1, _CHUNK_VALUES // sample_values)
        batch_size = max(1, _PASS_VALUES // sample_values)
        is_slow = self.metadata.joined is not None or self.metadata.pretrained is not None
        if is_slow:
            chunk_size = min(chunk_size, ENTRY_SAMPLES)
        for start in range(0, len(dataset.inputs), chunk_size):
            if is_slow:
                monitor(Working("Predicting", start, len(dataset.inputs)))
            chunk = self._encoded(dataset.with_inputs_of(slice(start, start + chunk_size)))
            inputs = np.array(chunk.inputs)
            stored = storable(preprocessing, inputs, chunk.columns, self.dtype)
            feed = Feed(preprocessing, stored, _CPU, self.dtype)
            for rows in torch.arange(len(inputs)).split(batch_size):
                yield feed.batch(rows)

    def logits_of(self, inputs: Tensor) -> Tensor:
        """Return the model's logits for one of its `input_batches`."""
        with torch.no_grad():
            logits: Tensor = self.model(inputs)[1]
        return logits

    def _encoded(self, dataset: Dataset) -> Dataset:
        """Return the samples after any frozen encoders."""
        precision, pretrained = self.metadata.feature_precision, self.metadata.pretrained
        if self.metadata.joined is not None:
            return self.metadata.joined.encoders.joined(dataset, _CPU, None, precision)
        if self.encoder is None or pretrained is None:
            return dataset
        pass_size = images_in_a_pass(pretrained)
        features = encoded(self.encoder, dataset.inputs, dataset.form, precision, pass_size)
        return as_features(dataset, features)


def rebuild(metadata: ModelMetadata, state: Tensors, rule: OutputRule, given: Any) -> ServedModel:
    """Return the model that a file's metadata and weights describe.

    `given` is the network of a model that came from Python, or a moved backbone's folder.
    """
    if metadata.joined is not None and isinstance(given, str | os.PathLike):
        metadata = _with_moved_encoder(metadata, str(Path(given).expanduser().resolve()))
        given = None
    if metadata.pretrained is not None and given is not None:
        folder = str(Path(given).expanduser().resolve())
        moved = metadata.pretrained.model_copy(update={"name": folder})
        metadata = metadata.model_copy(update={"pretrained": moved})
    dtype = next(tensor.dtype for tensor in state.values() if tensor.is_floating_point())
    if HEAD_WEIGHT in state:
        dtype = state[HEAD_WEIGHT].dtype
    with seeded(0, "loading"):
        model = _unfitted(metadata, given).placed(_CPU, dtype).eval()
    if not metadata.has_network_backbone or model.companion is not None:
        model.resize_buffers(state)
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise FedtailError(f"The saved weights do not fit the model: {error}") from None
    return ServedModel(metadata, _frozen_backbone(metadata), model, dtype, rule)


def _frozen_backbone(metadata: ModelMetadata) -> Encoder | None:
    """Return the backbone that gives a model's features, if it has one, in their precision."""
    if metadata.pretrained is None or metadata.images is None:
        return None
    return frozen_encoder(metadata.pretrained, _CPU, metadata.feature_precision)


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


def _unfitted(metadata: ModelMetadata, given: Any) -> Classifier:
    """Return the classifier into which the saved weights go."""
    described, classes = metadata.architecture, len(metadata.classes)
    form = metadata.input_form
    if metadata.model_from is not None:
        backbone, head = _from_users_part(metadata, metadata.model_from, "whole_model", form)
        model = Classifier(backbone, head, features=0)
    else:
        if described.backbone is not None:
            backbone, features = described.backbone.build(), 0
        else:
            network, shape = _network(metadata, given), metadata.preprocessing.shape
            backbone, features = network.backbone(shape, classes, trained=True)
        if metadata.head_from is not None:
            head = _from_users_part(metadata, metadata.head_from, "head", features)
        else:
            assert described.head is not None
            head = described.head.build()
        model = Classifier(backbone, head, features)
    if metadata.companion_from is not None:
        model.companion = _from_users_part(metadata, metadata.companion_from, "companion", form)
    elif described.companion is not None:
        model.companion = described.companion.build()
    return model


def _network(metadata: ModelMetadata, given: Any) -> Network:
    """Return the network that the model was trained with."""
    options = metadata.model
    assert options is not None
    if metadata.pretrained is not None:
        return Network(options, pretrained=metadata.pretrained)
    if given is None and is_placeholder(options.name):
        raise FedtailError(
            f"The network {options.name} was given from Python. Pass it again: "
            "fedtail.load(path, network=...)"
        )
    network = find_network(options, {}) if given is None else Network(options, given)
    return replace(network, keeps_squashed_head=metadata.keeps_squashed_head)


def _from_users_part(metadata: ModelMetadata, name: str, hook: str, inputs: object) -> Any:
    """Return what a hook of a user's own part builds for these inputs and the model's classes."""
    # Only such a model needs the methods, so no other imports them.
    from fedtail.methods import registry

    part = registry.find(name)[1].model_validate(metadata.parts[name])
    built = getattr(part, hook)(inputs, len(metadata.classes))
    if built is None:
        what = "head" if hook == "head" else "model"
        raise FedtailError(f"{name} no longer defines the {what} that was saved here.")
    return built
