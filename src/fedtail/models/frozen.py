"""A frozen backbone's or text encoder's features, computed once and kept in the cache."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache as computed_once
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fedtail import files
from fedtail.data import cache
from fedtail.data.dataset import Array, Column, Dataset, Form, hash_arrays
from fedtail.errors import FedtailError
from fedtail.events import Monitor, Notice, NoticeKind, Working
from fedtail.models.pretrained import Pretrained, build_encoder
from fedtail.models.text_encoder import TextModel

#: Samples in one cache entry, so that an interrupted pass loses little.
_ENTRY_SAMPLES = 512
_PASS_IMAGES = 16


def check_encodable(dataset: Dataset, name: str) -> None:
    """Refuse data that a pretrained image backbone cannot take."""
    if dataset.kind != "image" or dataset.inputs.shape[-1] not in (1, 3):
        raise FedtailError(f"{name} takes grey or colour images, and this data holds others.")
    if not dataset.form.pixels and not 0 <= dataset.inputs.min() <= dataset.inputs.max() <= 1:
        raise FedtailError(f"{name} scales images itself. Give bytes, or floats from 0 to 1.")


def brightest(form: Form) -> float:
    """Return the value that stands for white."""
    return 255.0 if form.pixels else 1.0


def encoded(encoder: nn.Module, images: Array, form: Form) -> Array:
    """Return the encoder's features for each image."""
    device = next(encoder.buffers()).device
    found = []
    for start in range(0, len(images), _PASS_IMAGES):
        batch = torch.tensor(np.asarray(images[start : start + _PASS_IMAGES]), device=device)
        with torch.no_grad():
            scaled = batch.float() / brightest(form)
            found.append(encoder(scaled.permute(0, 3, 1, 2)).cpu().numpy())
    return np.concatenate(found)


def feature_columns(count: int) -> list[Column]:
    return [Column(f"feature {index}") for index in range(count)]


def as_features(dataset: Dataset, features: Array, identity: str | None = None) -> Dataset:
    """Return the data set as a table, with these features in place of its images."""
    columns = feature_columns(features.shape[1])
    return replace(dataset, kind="table", inputs=features, columns=columns, identity=identity)


def _cached_features(path: Path, images: int) -> Array | None:
    """Return an entry's features, or None unless it has finite ones for so many images."""
    with suppress(Exception):  # A damaged file can raise nearly anything.
        features: Array = np.load(path)
        if features.ndim == 2 and len(features) == images and np.isfinite(features).all():
            return features
    return None


def identity_of(model: Pretrained | TextModel) -> dict[str, Any]:
    """Return all that a model's features depend on. Where its files are does not matter."""
    return model.model_dump(exclude={"name", "revision"}, exclude_defaults=True)


def in_entries(
    model: Pretrained | TextModel,
    total: int,
    content_of: Callable[[slice], object],
    compute: Callable[[slice], Array],
    monitor: Monitor | None,
) -> Array:
    """Return so many samples' features, a span at a time. With a `monitor`, they are cached."""
    spans = [slice(at, min(at + _ENTRY_SAMPLES, total)) for at in range(0, total, _ENTRY_SAMPLES)]
    if monitor is None:
        return np.concatenate([compute(span) for span in spans])
    found = []
    computed = 0
    for span in spans:
        path = cache.entry(["features", identity_of(model), content_of(span)], ".npy")
        features = _cached_features(path, span.stop - span.start)
        if features is None:
            monitor(Working("Computing features", span.start, total))
            features = compute(span)
            computed += len(features)
            with suppress(OSError), files.replacing(path) as stream:
                np.save(stream, features)
        found.append(features)
    if computed:
        monitor(Working("Computing features", total, total))
    text = f"Features of {model.name}: computed {computed:,}, reused {total - computed:,}."
    monitor(Notice(text, NoticeKind.ROUTINE))
    return np.concatenate(found)


def backbone_features(
    images: Array, form: Form, pretrained: Pretrained, device: torch.device, monitor: Monitor | None
) -> Array:
    """Return a frozen backbone's features. It is only built if the cache lacks some."""
    encoder = computed_once(lambda: build_encoder(pretrained)[0].to(device))
    return in_entries(
        pretrained,
        len(images),
        lambda span: hash_arrays(images[span].shape, images[span]),
        lambda span: encoded(encoder(), images[span], form),
        monitor,
    )


def with_features(
    dataset: Dataset, pretrained: Pretrained, device: torch.device, monitor: Monitor
) -> Dataset:
    """Return the same samples as a table of features."""
    features = backbone_features(dataset.inputs, dataset.form, pretrained, device, monitor)
    # Rounding differs between machines, so the features are identified by what they come from.
    return as_features(
        dataset, features, hash_arrays([dataset.fingerprint, identity_of(pretrained)])
    )
