"""A frozen backbone's or text encoder's features, computed once and kept in the cache."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache as computed_once
from typing import Any

import numpy as np
import torch
from torch import nn

from fedtail.config.schema import FeaturePrecision
from fedtail.data.dataset import Array, Column, Dataset, Form, hash_arrays
from fedtail.errors import FedtailError
from fedtail.events import Monitor, Notice, NoticeKind, Working
from fedtail.models.feature_cache import ENTRY_SAMPLES, FeatureEntry
from fedtail.models.feature_precision import computing_in, uses_bfloat16
from fedtail.models.pretrained import Encoder, Pretrained, build_encoder
from fedtail.models.text_encoder import TextModel, embedded

#: Pixels in one pass of a backbone. It takes many small images to cover the cost of reading its
#: weights, but passes above this size are slower on a CPU.
_PASS_PIXELS = 8 * 224**2
_MOST_PASS_IMAGES = 32
#: Texts with about this many letters are encoded between two reports of progress. Fewer would
#: leave too few texts of equal length to share a pass.
_STEP_LETTERS = 200_000


def check_encodable(dataset: Dataset, name: str) -> None:
    """Refuse data that a pretrained image backbone cannot take."""
    if dataset.kind != "image" or dataset.inputs.shape[-1] not in (1, 3):
        raise FedtailError(f"{name} takes grey or colour images, and this data holds others.")
    if not dataset.form.pixels and not 0 <= dataset.inputs.min() <= dataset.inputs.max() <= 1:
        raise FedtailError(f"{name} scales images itself. Give bytes, or floats from 0 to 1.")


def brightest(form: Form) -> float:
    """Return the value that stands for white."""
    return 255.0 if form.pixels else 1.0


def images_in_a_pass(pretrained: Pretrained) -> int:
    """Return how many images a backbone should take at once."""
    return min(max(1, _PASS_PIXELS // pretrained.resolution**2), _MOST_PASS_IMAGES)


def frozen_encoder(
    pretrained: Pretrained, device: torch.device, precision: FeaturePrecision
) -> Encoder:
    """Return a backbone on a device, for `encoded` to run in this precision.

    For bfloat16, the weights of its matrix products are rounded here, once. Left to autocast, they
    would be rounded in every pass, and an attention pool's weights would be copied for every patch.
    """
    encoder = build_encoder(pretrained)[0].to(device)
    if uses_bfloat16(precision, device):
        for layer in encoder.modules():
            if isinstance(layer, nn.Linear | nn.MultiheadAttention):
                layer.bfloat16()
    return encoder


def encoded(
    encoder: nn.Module,
    images: Array,
    form: Form,
    precision: FeaturePrecision = "float32",
    pass_size: int = 16,
) -> Array:
    """Return the encoder's features for each image, in float32."""
    device = next(encoder.buffers()).device
    found = []
    with torch.no_grad(), computing_in(precision, device):
        for start in range(0, len(images), pass_size):
            batch = torch.tensor(np.asarray(images[start : start + pass_size]), device=device)
            scaled = batch.float() / brightest(form)
            found.append(encoder(scaled.permute(0, 3, 1, 2)).float().cpu().numpy())
    return np.concatenate(found)


def feature_columns(count: int) -> list[Column]:
    return [Column(f"feature {index}") for index in range(count)]


def as_features(dataset: Dataset, features: Array) -> Dataset:
    """Return the data set as a table, with these features in place of its images."""
    columns = feature_columns(features.shape[1])
    return replace(dataset, kind="table", inputs=features, columns=columns)


def identity_of(model: Pretrained | TextModel) -> dict[str, Any]:
    """Return all that a model's features depend on, but for rounding. Its place does not matter."""
    return model.model_dump(exclude={"name", "revision"}, exclude_defaults=True)


def in_entries(
    model: Pretrained | TextModel,
    total: int,
    content_of: Callable[[slice], object],
    compute: Callable[[slice], Array],
    monitor: Monitor | None,
    step: int = 32,
    is_bfloat16: bool = False,
) -> Array:
    """Return so many samples' features. With a `monitor`, they are cached and progress is shown.

    `content_of` gives plain values that identify a span of the samples, and `compute` gives the
    features of a span of at most `step` samples.
    """
    spans = _cut(slice(0, total), ENTRY_SAMPLES)
    if monitor is None:
        return np.concatenate([compute(part) for span in spans for part in _cut(span, step)])

    identity = identity_of(model)
    entries = [FeatureEntry([identity, content_of(span)], span, is_bfloat16) for span in spans]
    reused = sum(entry.done for entry in entries)
    computed = 0
    if reused < total:
        monitor(Working("Computing features", computed, total - reused))
    for entry in entries:
        try:
            for part in _cut(entry.remaining, step):
                entry.add(compute(part))
                computed += part.stop - part.start
                monitor(Working("Computing features", computed, total - reused))
        finally:
            entry.save()
    in_precision = " in bfloat16" if is_bfloat16 else ""
    text = f"Features of {model.name}{in_precision}: computed {computed:,}, reused {reused:,}."
    monitor(Notice(text, NoticeKind.ROUTINE))
    return np.concatenate([block for entry in entries for block in entry.blocks])


def _cut(span: slice, size: int) -> list[slice]:
    """Return a span of samples as consecutive spans of at most this size."""
    return [slice(at, min(at + size, span.stop)) for at in range(span.start, span.stop, size)]


def backbone_features(
    images: Array,
    form: Form,
    pretrained: Pretrained,
    device: torch.device,
    monitor: Monitor | None,
    precision: FeaturePrecision = "float32",
) -> Array:
    """Return a frozen backbone's features. It is only built if the cache lacks some."""
    encoder = computed_once(lambda: frozen_encoder(pretrained, device, precision))
    pass_size = images_in_a_pass(pretrained)
    return in_entries(
        pretrained,
        len(images),
        lambda span: hash_arrays(images[span].shape, images[span]),
        lambda span: encoded(encoder(), images[span], form, precision, pass_size),
        monitor,
        step=pass_size,
        is_bfloat16=uses_bfloat16(precision, device),
    )


def text_features(
    texts: list[str],
    model: TextModel,
    device: torch.device,
    monitor: Monitor | None,
    precision: FeaturePrecision,
) -> Array:
    """Return a text encoder's features."""
    letters = max(1, sum(map(len, texts)))
    return in_entries(
        model,
        len(texts),
        lambda span: texts[span],
        lambda span: embedded(model, texts[span], device, precision),
        monitor,
        step=max(1, _STEP_LETTERS * len(texts) // letters),
        is_bfloat16=uses_bfloat16(precision, device),
    )


def with_features(
    dataset: Dataset,
    pretrained: Pretrained,
    device: torch.device,
    monitor: Monitor,
    precision: FeaturePrecision = "float32",
) -> Dataset:
    """Return the same samples as a table of features."""
    images, form = dataset.inputs, dataset.form
    features = backbone_features(images, form, pretrained, device, monitor, precision)
    # Rounding differs between machines, so the features are identified by what they come from.
    return replace(
        as_features(dataset, features),
        identity=hash_arrays([dataset.fingerprint, identity_of(pretrained)]),
        hashes_as_read=dataset.sample_hashes,
        feature_precision=precision,
    )
