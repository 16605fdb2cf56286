"""The cache of an encoder's features, from which an interrupted run goes on where it stopped.

An entry is for a span of consecutive samples, under a hash of those samples, the encoder and the
precision. It holds the features of as many of them as have been computed so far.
"""

import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from fedtail import files
from fedtail.data import cache
from fedtail.data.dataset import Array

ENTRY_SAMPLES = 512
#: An unfinished entry is written this often, which is about the work that a killed process loses.
_SAVING_SECONDS = 10.0


class FeatureEntry:
    """The features of a span of the samples, as far as they are known."""

    def __init__(self, identity: list[object], span: slice, is_bfloat16: bool) -> None:
        precision = ["bfloat16"] if is_bfloat16 else []
        self._path = cache.entry(["features", *identity, *precision], ".npy")
        self._span = span
        self.blocks = _stored_blocks(self._path, span.stop - span.start)
        #: The time of the earliest block that is not on disk, if there is one.
        self._unsaved_since: float | None = None

    @property
    def done(self) -> int:
        """The number of its samples that have features."""
        return sum(map(len, self.blocks))

    @property
    def remaining(self) -> slice:
        """The samples that are still to be computed."""
        return slice(self._span.start + self.done, self._span.stop)

    def add(self, features: Array) -> None:
        """Add the next samples' features, and save the entry if that is due."""
        self.blocks.append(features)
        if self._unsaved_since is None:
            self._unsaved_since = time.monotonic()
        if time.monotonic() - self._unsaved_since >= _SAVING_SECONDS:
            self.save()

    def save(self) -> None:
        """Write the entry if it has grown. A failure to write is ignored."""
        if self._unsaved_since is not None:
            with suppress(OSError), files.replacing(self._path) as stream:
                np.save(stream, np.concatenate(self.blocks))
        self._unsaved_since = None


def _stored_blocks(path: Path, most: int) -> list[Array]:
    """Return an entry's features as one block, or no block if the entry is absent or damaged."""
    with suppress(Exception):  # A damaged file can raise nearly anything.
        features: Array = np.load(path)
        if features.ndim == 2 and len(features) <= most and np.isfinite(features).all():
            return [features]
    return []
