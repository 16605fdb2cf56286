"""The files of a run folder, and who may write to it."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final

from filelock import FileLock, Timeout

from fedtail import files, migrate
from fedtail.errors import FedtailError, RunStoppedError, listing

CONFIG = "config.toml"
SUMMARY = "summary.json"
MODEL = "model.safetensors"
REPORT = "report.html"
METRICS = "metrics.csv"
CLIENTS = "clients.csv"
SPLIT = "split.csv"
PREDICTIONS = "predictions.csv"
COEFFICIENTS = "coefficients.csv"
CHECKPOINT = Path("checkpoint/state.safetensors")
JOURNAL = Path("checkpoint/journal")
MANIFEST = "comparison.json"
RESULTS = "results.csv"
CARD = "model_card.md"
PRIVACY = "privacy.txt"
HISTOGRAMS = "score_histograms.npz"
REFITS = "refits.json"
IMPORTANCE = "importance.json"
TEST_HASHES = "test_hashes.npy"
FOLDS = "folds"
TRAINING_HASHES = "training_hashes.npy"
ADAPTATION_HASHES = "adaptation_hashes.npy"
SITE_OFFSETS = "site_offsets.json"
EXPORTS = ".exports.json"
FIGURES = "figures"
TABLES = "tables"
METHODS = "methods.md"
CHECKLIST = "checklist.md"
#: The sites of `deploy local`, with their rows.
REHEARSAL = "rehearsal"

RUNNING: Final = "running"
INTERRUPTED: Final = "interrupted"
FINISHED: Final = "finished"
DIVERGED: Final = "diverged"
FAILED: Final = "failed"
#: A run of a comparison that has no folder yet.
PENDING: Final = "pending"

_SCRATCH = ".scratch"
_LOCK = ".lock"
_OURS = (
    CONFIG,
    SUMMARY,
    MODEL,
    REPORT,
    METRICS,
    CLIENTS,
    SPLIT,
    PREDICTIONS,
    COEFFICIENTS,
    HISTOGRAMS,
    REFITS,
    IMPORTANCE,
    TRAINING_HASHES,
    TEST_HASHES,
    SITE_OFFSETS,
    MANIFEST,
    EXPORTS,
    RESULTS,
    CARD,
    PRIVACY,
    _SCRATCH,
)


def read_record(path: Path, needed: Iterable[str]) -> dict[str, Any]:
    """Return one of a folder's JSON files, which must have the `needed` keys."""
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise FedtailError(f"{path} is damaged: {error}.") from None
    if not isinstance(record, dict) or "format" not in record:
        raise FedtailError(f"{path} was not written by fedtail. Choose another folder.")
    migrate.readable(record, path)
    missing = [key for key in needed if key not in record]
    if missing:
        raise FedtailError(f"{path} is damaged: it lacks {listing(missing)}.")
    return record


def check_unused(folder: Path) -> None:
    """Refuse a folder in which a new run or comparison would overwrite something."""
    if folder.exists() and not folder.is_dir():
        raise FedtailError(f"{folder} is a file. Give --out a folder.")
    for record, what in ((SUMMARY, "a single run"), (MANIFEST, "a comparison")):
        if (folder / record).exists():
            raise FedtailError(f"{folder} already holds {what}. Choose another --out.")
    taken = [name for name in (*_OURS, CHECKPOINT.parent) if (folder / name).exists()]
    if (folder / _LOCK).exists() and (folder / _LOCK).stat().st_size:
        taken.append(_LOCK)
    if taken:
        raise FedtailError(
            f"{folder} is not a fedtail folder, and its {listing(taken)} would be overwritten. "
            "Choose another --out."
        )


def check_outside(out: Path, sources: Iterable[object]) -> None:
    """Refuse to write into a folder of data, where the next run would read what was written."""
    if (out / SUMMARY).exists() or (out / MANIFEST).exists():
        return
    for source in sources:
        folder = Path(str(source)).expanduser()
        if source and folder.is_dir() and out.resolve().is_relative_to(folder.resolve()):
            raise FedtailError(
                f"{out} lies in the data's folder, so what is written there would be taken for "
                "data. Choose another --out."
            )


def fold_folders(folder: Path, numbers: Iterable[int]) -> dict[int, Path]:
    """Return the folder of each fold's own run."""
    return {number: folder / FOLDS / f"fold-{number}" for number in numbers}


def model_digest(folder: Path) -> str:
    """Return what tells a folder's model from an earlier one, of which other files may speak."""
    return files.file_digest(folder / MODEL)[:32]


def tidy(folder: Path) -> None:
    """Delete the half-written files that a killed command left in a folder."""
    files.remove_partials(folder, _OURS)
    files.remove_partials(folder / CHECKPOINT.parent, [CHECKPOINT.name])


def lacks_report(folder: Path, finished: bool) -> bool:
    """Return whether a run's report is yet to be written. Only a finished run has a model card."""
    return not (folder / REPORT).exists() or (finished and not (folder / CARD).exists())


def is_locked(folder: Path) -> bool:
    """Return whether some process holds the folder."""
    if not (folder / _LOCK).exists():
        return False
    try:
        with FileLock(folder / _LOCK, timeout=0, mode=0o600):
            return False
    except Timeout:
        return True


@contextmanager
def locked(folder: Path) -> Iterator[Path]:
    """Hold a folder against other processes, and give a scratch folder inside it.

    Scratch files can be large, and the system's temporary folder may be in memory. The lock goes
    with the process, however that ends.
    """
    lock = FileLock(folder / _LOCK, timeout=0, mode=0o600)
    try:
        files.make_folder(folder)
        if (folder / SUMMARY).exists() or (folder / MANIFEST).exists():
            files.close_to_others(folder)
        lock.acquire()
    except Timeout:
        raise FedtailError(
            f"Another process is using {folder}. Wait for it, or choose another --out."
        ) from None
    except OSError as error:
        raise FedtailError(
            f"Cannot write to {folder}: {error.strerror}. Choose another --out."
        ) from None
    try:
        tidy(folder)
        yield folder / _SCRATCH
    except OSError as error:
        if error.errno is None or isinstance(error, FileNotFoundError):
            raise
        raise RunStoppedError(
            f"Could not write to {folder}: {error.strerror}. Once that is put right, the same "
            "command resumes from the last checkpoint."
        ) from None
    finally:
        if (folder / SUMMARY).exists() or (folder / MANIFEST).exists():
            shutil.rmtree(folder / _SCRATCH, ignore_errors=True)
        lock.release()
