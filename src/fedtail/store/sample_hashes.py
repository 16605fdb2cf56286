"""Short hashes of a run's training and test samples, by which `evaluate` knows them.

A row has so few likely values that a plain hash of it can be searched back. So the hashes are
keyed, and the key stays in the user's cache, where it does not travel with a run's folder.
"""

import hashlib
import secrets
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from fedtail import files
from fedtail.data import names
from fedtail.data.cache import cache_folder
from fedtail.data.dataset import Array, Dataset
from fedtail.store.run_folder import ADAPTATION_HASHES, TEST_HASHES, TRAINING_HASHES

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)
_KEY = "sample-hashes.key"


def write_hashes(folder: Path, hashes: Array, trained: Array, tested: Array) -> None:
    """Replace the folder's two files with the hashes of these rows."""
    for name, rows in ((TRAINING_HASHES, trained), (TEST_HASHES, tested)):
        with files.replacing(folder / name) as stream:
            np.save(stream, np.sort(hashes[rows]))


def write_adapted_hashes(folder: Path, old_folder: Path | None, dataset: Dataset) -> None:
    """Write an adapted model's hashes: those of the model it came from, and of these samples."""
    by_file = {TRAINING_HASHES: [], ADAPTATION_HASHES: [keyed_hashes(dataset)]}
    for name, hashes in by_file.items():
        if old_folder is not None:
            with suppress(OSError, ValueError, EOFError):
                hashes.append(np.load(old_folder / name))
        if hashes:
            with files.replacing(folder / name) as stream:
                np.save(stream, np.unique(np.concatenate(hashes)))


def count_known(path: Path, dataset: Dataset) -> int:
    """Return how many samples equal one in a file of hashes. It is 0 if the file cannot tell."""
    with suppress(OSError, ValueError, EOFError):
        stored, plain = np.load(path), _plain_hashes(dataset)
        # A file does not say whether its hashes are keyed, so both kinds are looked for.
        return int((np.isin(_keyed(plain), stored) | np.isin(plain, stored)).sum())
    return 0


def known_rows(path: Path, dataset: Dataset) -> Array:
    """Return which samples are those in a file of hashes. None are, if the file cannot tell.

    New patients can equal old ones by chance. So of equal samples it marks only as many as the
    file has, and draws those at random, since a table may be sorted by its label.
    """
    is_known = np.zeros(len(dataset.inputs), bool)
    with suppress(OSError, ValueError, EOFError):
        stored, plain = np.sort(np.load(path)), _plain_hashes(dataset)
        order = np.lexsort([np.random.default_rng(0).permutation(len(plain)), plain])
        earlier_copies = np.arange(len(order)) - np.searchsorted(plain[order], plain[order])
        # A file does not say whether its hashes are keyed, so both kinds are looked for.
        for hashes in (_keyed(plain[order]), plain[order]):
            copies = np.searchsorted(stored, hashes, "right") - np.searchsorted(stored, hashes)
            is_known[order] |= earlier_copies < copies
    return is_known


def keyed_hashes(dataset: Dataset) -> Array:
    """Return a hash of each sample that only this user can make again."""
    return _keyed(_plain_hashes(dataset))


def _keyed(hashes: Array) -> Array:
    key, raw = _key(), hashes.astype("<u8").tobytes()
    pieces = (raw[start : start + 8] for start in range(0, len(raw), 8))
    digests = (hashlib.blake2b(piece, digest_size=8, key=key).digest() for piece in pieces)
    return np.frombuffer(b"".join(digests), "<u8")


def _key() -> bytes:
    """Return this user's key. Where the cache cannot keep one, it is one that nobody keeps."""
    path = cache_folder() / _KEY
    with suppress(OSError):
        files.make_folder(path.parent)
        with FileLock(path.with_suffix(".lock"), mode=0o600):
            if not path.exists():
                files.write(path, secrets.token_bytes(32))
            return hashlib.sha256(path.read_bytes()).digest()
    return secrets.token_bytes(32)


def _plain_hashes(dataset: Dataset) -> Array:
    """Return a hash of each sample that does not depend on the others in its file."""
    if dataset.kind != "table":
        return dataset.sample_hashes
    hashes = np.zeros(len(dataset.inputs), np.uint64)
    if dataset.attachment_hashes is not None:
        hashes ^= dataset.attachment_hashes
    for index, column in enumerate(dataset.columns):
        cells = dataset.inputs[:, index].astype(np.float64)
        if column.categories is None:
            hashes ^= np.nan_to_num(cells + 0.0, nan=np.finfo(float).max).view(np.uint64)
        else:
            hashes ^= names.hashes(column.categories)[cells.astype(np.int64)]
        hashes ^= hashes >> _HALF
        hashes *= _MULTIPLIER
    return hashes
