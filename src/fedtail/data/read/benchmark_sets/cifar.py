"""The official CIFAR-10 and CIFAR-100 archives: Python or binary, packed or unpacked.

The Python archives are pickles, and are read without running any code in them.
"""

import io
import pickle
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from fedtail.data.cache import cached
from fedtail.data.dataset import TEST, TRAIN, Array, Dataset, image_set
from fedtail.errors import FedtailError, first_line, listing

_PIXELS = 3 * 32 * 32
_TEN = [f"data_batch_{number}" for number in range(1, 6)]

#: For each archive: its training files, its test file, and the file with the class names.
_LAYOUTS = (
    (_TEN, "test_batch", "batches.meta"),
    ([f"{name}.bin" for name in _TEN], "test_batch.bin", "batches.meta.txt"),
    (["train"], "test", "meta"),
    (["train.bin"], "test.bin", "fine_label_names.txt"),
)
_NAMES = {name for train, test, meta in _LAYOUTS for name in (*train, test, meta)}
_ARCHIVES = (".tar.gz", ".tgz", ".tar")


def find_cifar(path: Path) -> list[Path]:
    """Return an archive, or the files unpacked from one, at `path` or directly inside it."""
    if path.is_file():
        return [path] if path.name.endswith(_ARCHIVES) else []
    for folders in ([path], sorted(path.glob("cifar-*/"))):
        found = [_known_files(folder) for folder in folders]
        found = [paths for paths in found if len(paths) > 1]
        if len(found) > 1:
            homes = listing(paths[0].parent for paths in found)
            raise FedtailError(f"{path} holds several CIFAR sets: {homes}. Pass one.")
        if found:
            return found[0]
    archives = [file for file in sorted(path.glob("cifar-*")) if file.name.endswith(_ARCHIVES)]
    if len(archives) > 1:
        raise FedtailError(f"{path} holds several CIFAR sets: {listing(archives)}. Pass one.")
    return archives


def read_cifar(paths: list[Path]) -> Dataset:
    """Return what `find_cifar` found. Nothing is unpacked to disk and no pickled code runs."""
    return cached(paths, "cifar", lambda: _read(paths))


def _read(paths: list[Path]) -> Dataset:
    """Return the data set in one archive, or in the files unpacked from one."""
    packed = len(paths) == 1
    home = paths[0] if packed else paths[0].parent
    contents = _members(home) if packed else {path.name: path.read_bytes() for path in paths}
    train, test, meta = max(
        _LAYOUTS, key=lambda layout: len({*layout[0], *layout[1:]} & set(contents))
    )
    missing = [name for name in (*train, test, meta) if name not in contents]
    if missing:
        raise FedtailError(f"{home} is not a complete CIFAR set. It lacks {listing(missing)}.")
    name = meta
    try:
        classes = _class_names(contents[meta], binary=meta.endswith(".txt"))
        batches = []
        for name in (*train, test):
            if name.endswith(".bin"):
                # CIFAR-100 stores a coarse label before the fine one.
                batches.append(_binary(contents[name], label_bytes=1 if len(train) > 1 else 2))
            else:
                batches.append(_python(contents[name]))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise FedtailError(f"Cannot read {name} in {home}: {error}") from None
    images, labels = zip(*batches[:-1], strict=True)
    parts = {TRAIN: (np.concatenate(images), np.concatenate(labels)), TEST: batches[-1]}
    return image_set(parts, classes)


def _members(archive: Path) -> dict[str, bytes]:
    """Return the content of each of CIFAR's files in an archive."""
    contents = {}
    try:
        with tarfile.open(archive) as members:
            for member in members:
                name = PurePosixPath(member.name).name
                if not member.isfile() or name not in _NAMES:
                    continue
                stream = members.extractfile(member)
                if stream is not None:
                    contents[name] = stream.read()
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        raise FedtailError(f"{archive} is damaged: {first_line(error)}") from None
    return contents


def _class_names(raw: bytes, binary: bool) -> list[str]:
    """Return the class names in a text file or a pickle."""
    if binary:
        return raw.decode().split()
    meta = _unpickle(raw)
    names = meta.get("fine_label_names") or meta["label_names"]
    return [_text(name) for name in names]


def _binary(raw: bytes, label_bytes: int) -> tuple[Array, Array]:
    """Return the images and labels of a batch in the binary version."""
    if len(raw) % (label_bytes + _PIXELS):
        raise ValueError("it ends in the middle of an image")
    records = np.frombuffer(raw, np.uint8).reshape(-1, label_bytes + _PIXELS)
    return _images(records[:, label_bytes:]), records[:, label_bytes - 1]


def _python(raw: bytes) -> tuple[Array, Array]:
    """Return the images and labels of a batch in the Python version."""
    batch = _unpickle(raw)
    labels = batch.get("fine_labels") or batch["labels"]
    return _images(np.frombuffer(batch["data"].raw, np.uint8)), np.array(labels, np.int64)


def _images(planes: Array) -> Array:
    """Return (image, height, width, channel) from one colour plane after another."""
    return planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)


def _known_files(folder: Path) -> list[Path]:
    """Return the files in a folder that are named as CIFAR's are."""
    return [folder / name for name in sorted(_NAMES) if (folder / name).is_file()]


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _unpickle(raw: bytes) -> dict[str, Any]:
    """Return a pickled dict, with text for its keys."""
    loaded = _DataOnly(io.BytesIO(raw), encoding="bytes").load()
    return {_text(key): value for key, value in loaded.items()}


class _Inert:
    """Stands in for a pickled NumPy array or dtype, and only keeps the array's bytes."""

    def __init__(self, *arguments: object) -> None:
        self.raw = arguments[0] if arguments else b""

    def __setstate__(self, state: tuple[object, ...]) -> None:
        self.raw = state[-1]


class _DataOnly(pickle.Unpickler):
    """Reads plain values and array bytes. It never imports or calls what the file names."""

    def find_class(self, module: str, name: str) -> Any:
        arrays = ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        if module.partition(".")[0] == "numpy" and name in arrays:
            return _Inert
        if (module, name) == ("_codecs", "encode"):  # How Python 3 writes bytes in protocol 2.
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which CIFAR files never do")
