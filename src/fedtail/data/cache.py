"""Decoded data, kept on disk under a hash of the files that it came from."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from platformdirs import user_cache_path

from fedtail import files
from fedtail.data.dataset import Column, Dataset

#: Raise this when any reader's output changes, so that older entries are not used.
_READERS_VERSION = 1
_ARRAYS = ("inputs", "labels", "sides", "owners")


def cache_folder() -> Path:
    return Path(os.environ.get("FEDTAIL_CACHE") or user_cache_path("fedtail"))


def cached(sources: Iterable[Path], options: object, read: Callable[[], Dataset]) -> Dataset:
    """The result of `read`, from the cache if these bytes were read with these options before.

    The cache only saves time. A damaged entry is rebuilt, and a failure to write one is ignored.
    """
    state = hashlib.sha256(json.dumps([_READERS_VERSION, options]).encode())
    for source in sources:
        with source.open("rb") as stream:
            state.update(hashlib.file_digest(stream, "sha256").digest())
    path = cache_folder() / f"{state.hexdigest()[:40]}.npz"
    with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile):
        return _load(path)
    dataset = read()
    with suppress(OSError):
        _store(path, dataset)
    return dataset


def _store(path: Path, dataset: Dataset) -> None:
    about = {name: getattr(dataset, name) for name in ("kind", "classes", "sites", "notices")}
    about["columns"] = [asdict(column) for column in dataset.columns]
    arrays = {name: array for name in _ARRAYS if (array := getattr(dataset, name)) is not None}
    # Entries can hold patients' rows, so only their owner may list the folder.
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with files.replacing(path) as stream:
        np.savez(stream, about=np.frombuffer(json.dumps(about).encode(), np.uint8), **arrays)


def _load(path: Path) -> Dataset:
    with path.open("rb") as stream, np.load(stream, allow_pickle=False) as stored:
        about = json.loads(stored["about"].tobytes())
        about["columns"] = [Column(**column) for column in about["columns"]]
        return Dataset(**about, **{name: stored[name] for name in _ARRAYS if name in stored})
