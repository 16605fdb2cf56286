"""Decoded data, kept on disk under a hash of the files that it came from.

The cache is your user cache folder, or `FEDTAIL_CACHE`. It holds samples and their features, so it
is closed to other accounts. It also holds the key of the hashes by which `evaluate` recognises a
run's training rows.
"""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from platformdirs import user_cache_path

from fedtail import files
from fedtail.data.dataset import Array, Column, Dataset
from fedtail.errors import FedtailError
from fedtail.events import Notice, NoticeKind

#: Raise this when any reader's output changes, so that older entries are not used.
_READERS_VERSION = 12
_ARRAYS = ("inputs", "labels", "sides", "owners", "groups", "patients", "images", "hashes_as_read")
_PLAIN = ("kind", "carried", "classes", "sites", "white", "group_column", "left_out")
#: The fields that have an array for each of some columns.
_BY_COLUMN = ("subgroups", "identifiers")
#: Inputs past this size stay on disk, and training reads them a few batches at a time.
IN_MEMORY_BYTES = min(2 << 30, psutil.virtual_memory().total // 8)


def cache_folder() -> Path:
    """Return the folder that holds the cache."""
    return Path(os.environ.get("FEDTAIL_CACHE") or user_cache_path("fedtail"))


def entry(identity: object, suffix: str) -> Path:
    """Return where the cache keeps what these plain values identify."""
    # Entries can hold patients' rows, and those in an existing folder may be readable by all.
    with suppress(OSError):
        files.make_folder(cache_folder())
        files.close_to_others(cache_folder())
    return cache_folder() / (files.digest([_READERS_VERSION, identity])[:40] + suffix)


def allocate(shape: tuple[int, ...], dtype: Any) -> Array:
    """Return an empty array. A large one is in a file that goes when the array does."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size <= IN_MEMORY_BYTES:
        return np.empty(shape, dtype)
    folder = entry(None, "").parent
    # Writing to a mapped file on a full disk would kill the process.
    free = shutil.disk_usage(folder).free
    if free < 2 * size:
        raise FedtailError(
            f"The decoded data needs {2 * size / 1e9:,.1f} GB in {folder}, which has "
            f"{free / 1e9:,.1f} GB free. Point FEDTAIL_CACHE elsewhere, or lower data.image_size."
        )
    with tempfile.TemporaryFile(dir=folder) as stream:
        return np.memmap(stream, dtype, "w+", shape=shape)


def cached(sources: Iterable[Path], options: object, read: Callable[[], Dataset]) -> Dataset:
    """Return the result of `read`, from the cache if it has these bytes and options."""
    return remembered([options, [files.file_digest(source) for source in sources]], read)


def recalled(identity: object) -> Dataset | None:
    """Return the data set that is stored under `identity`, or None if none is whole."""
    with suppress(Exception):  # A damaged file can raise nearly anything.
        return _load(entry(identity, ".npz"))
    return None


def forget(identity: object) -> None:
    """Delete the data set that is stored under `identity`, if there is one."""
    for suffix in (".npz", ".npy"):
        entry(identity, suffix).unlink(missing_ok=True)


def remembered(identity: object, read: Callable[[], Dataset]) -> Dataset:
    """Return the data set that is stored under `identity`, or read and store it.

    A damaged entry is rebuilt, and a failure to write one is ignored.
    """
    known = recalled(identity)
    if known is not None:
        return known
    path = entry(identity, ".npz")
    dataset = read()
    with suppress(OSError):
        _store(path, dataset)
        if dataset.inputs.nbytes > IN_MEMORY_BYTES:
            return _load(path)
    return dataset


def _store(path: Path, dataset: Dataset) -> None:
    """Write an entry. Large inputs get a file of their own, so that they can be mapped."""
    header = {name: getattr(dataset, name) for name in _PLAIN}
    header["columns"] = [asdict(column) for column in dataset.columns]
    header["notices"] = [astuple(notice) for notice in dataset.notices]
    arrays = {name: getattr(dataset, name) for name in _ARRAYS}
    arrays = {name: array for name, array in arrays.items() if array is not None}
    header["texts"] = {name: texts.tolist() for name, texts in dataset.texts.items()}
    for name in _BY_COLUMN:
        by_column = getattr(dataset, name)
        header[name] = list(by_column)
        arrays |= {f"{name}_{at}": values for at, values in enumerate(by_column.values())}
    if dataset.inputs.nbytes > IN_MEMORY_BYTES:
        with files.replacing(path.with_suffix(".npy")) as stream:
            np.save(stream, arrays.pop("inputs"))
    with files.replacing(path) as stream:
        np.savez(stream, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)


def _load(path: Path) -> Dataset:
    """Return the data set that `_store` wrote."""
    with path.open("rb") as stream, np.load(stream, allow_pickle=False) as stored:
        header = json.loads(stored["header"].tobytes())
        arrays = {name: stored[name] for name in _ARRAYS if name in stored}
        for name in _BY_COLUMN:
            header[name] = {key: stored[f"{name}_{at}"] for at, key in enumerate(header[name])}
    header["texts"] = {name: np.array(texts, object) for name, texts in header["texts"].items()}
    header["columns"] = [Column(**column) for column in header["columns"]]
    header["notices"] = [
        Notice(text, NoticeKind(kind), with_cells) for text, kind, with_cells in header["notices"]
    ]
    if "inputs" not in arrays:
        arrays["inputs"] = np.load(path.with_suffix(".npy"), mmap_mode="r")
    if len(arrays["inputs"]) != len(arrays["labels"]):
        raise ValueError("The inputs are not those of these labels.")
    return Dataset(**header, **arrays)
