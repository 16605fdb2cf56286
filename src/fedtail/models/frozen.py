"""A frozen backbone's features, computed once and kept in the cache."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fedtail import files
from fedtail.data import cache
from fedtail.data.dataset import Array, Column, Dataset, Form, hash_arrays
from fedtail.errors import FedtailError
from fedtail.events import Monitor, Notice, NoticeKind, Working
from fedtail.models.pretrained import Encoder, Pretrained, build_encoder

#: Images in one cache entry, so that an interrupted pass loses little.
_ENTRY_IMAGES = 512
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


def encoded(encoder: Encoder, images: Array, form: Form) -> Array:
    """Return the encoder's features for each image."""
    device = encoder.mean.device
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


def with_features(
    dataset: Dataset, pretrained: Pretrained, device: torch.device, monitor: Monitor
) -> Dataset:
    """Return the same samples as a table of features."""
    backbone = pretrained.model_dump(exclude={"name", "revision"}, exclude_defaults=True)
    total = len(dataset.labels)
    encoder = None
    found = []
    computed = 0
    for start in range(0, total, _ENTRY_IMAGES):
        images = dataset.inputs[start : start + _ENTRY_IMAGES]
        path = cache.entry(["features", backbone, hash_arrays(images.shape, images)], ".npy")
        known = _cached_features(path, len(images))
        if known is not None:
            found.append(known)
            continue
        monitor(Working("Computing features", start, total))
        if encoder is None:
            encoder = build_encoder(pretrained)[0].to(device)
        found.append(encoded(encoder, images, dataset.form))
        computed += len(images)
        with suppress(OSError), files.replacing(path) as stream:
            np.save(stream, found[-1])
    if computed:
        monitor(Working("Computing features", total, total))
    text = f"Features of {pretrained.name}: computed {computed:,}, reused {total - computed:,}."
    monitor(Notice(text, NoticeKind.ROUTINE))
    # Rounding differs between machines, so the features are identified by what they come from.
    return as_features(dataset, np.concatenate(found), hash_arrays([dataset.fingerprint, backbone]))
