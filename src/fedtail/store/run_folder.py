"""The files of a run folder, and who may write to it."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedtail import files
from fedtail.config.options import essential, is_part_option, short_name
from fedtail.config.schema import check_format
from fedtail.errors import FedtailError, RunStoppedError, listing

CONFIG, SUMMARY, MODEL, REPORT = "config.toml", "summary.json", "model.safetensors", "report.html"
METRICS, CLIENTS, SPLIT, PREDICTIONS = "metrics.csv", "clients.csv", "split.csv", "predictions.csv"
CHECKPOINT = Path("checkpoint/state.safetensors")
MANIFEST, RESULTS, CARD = "comparison.json", "results.csv", "model_card.md"
FIGURES, TABLES = "figures", "tables"

RUNNING, INTERRUPTED, FINISHED = "running", "interrupted", "finished"
DIVERGED, FAILED, PENDING = "diverged", "failed", "pending"

_SCRATCH = ".scratch"
_OURS = (
    CONFIG,
    SUMMARY,
    MODEL,
    REPORT,
    METRICS,
    CLIENTS,
    SPLIT,
    PREDICTIONS,
    RESULTS,
    CARD,
    _SCRATCH,
)


def read_record(path: Path, needed: Iterable[str]) -> dict[str, Any]:
    """A `summary.json` or `comparison.json` of a format that this release reads."""
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise FedtailError(f"{path} is damaged: {error}.") from None
    if not isinstance(record, dict) or "format" not in record:
        raise FedtailError(f"{path} was not written by fedtail. Choose another folder.")
    check_format(record["format"], path)
    if missing := [key for key in needed if key not in record]:
        raise FedtailError(f"{path} is damaged: it lacks {listing(missing)}.")
    return record


def read_summary(folder: Path) -> dict[str, Any]:
    if not (folder / SUMMARY).is_file():
        raise FedtailError(f"{folder} is not a run folder: it has no {SUMMARY}.")
    needed = ("status", "method", "seed", "classes", "config", "data", "code", "partition")
    return read_record(folder / SUMMARY, needed)


def check_unused(folder: Path) -> None:
    """Refuse a folder in which a new run or comparison would overwrite something."""
    if folder.exists() and not folder.is_dir():
        raise FedtailError(f"{folder} is a file. Give --out a folder.")
    for record, what in ((SUMMARY, "a single run"), (MANIFEST, "a comparison")):
        if (folder / record).exists():
            raise FedtailError(f"{folder} already holds {what}. Choose another --out.")
    if taken := [name for name in (*_OURS, CHECKPOINT.parent) if (folder / name).exists()]:
        raise FedtailError(
            f"{folder} is not a fedtail folder, and its {listing(taken)} would be overwritten. "
            "Choose another --out."
        )


def earlier_run(folder: Path, header: Mapping[str, Any]) -> dict[str, Any] | None:
    """The summary of this same run in the folder, or None if it is free. Writes nothing."""
    if not (folder / SUMMARY).is_file():
        check_unused(folder)
        return None
    stored = read_summary(folder)
    there, here = essential(stored["config"]), essential(header["config"])
    changes = [
        f"{short_name(key)} is {there.get(key)!r} there and {value!r} here"
        for key, value in here.items()
        if (there[key] != value if key in there else value and not is_part_option(key))
    ]
    if stored["data"]["fingerprint"] != header["data"]["fingerprint"]:
        changes.insert(0, "the data is not the same")
    elif not changes and stored["data"]["split"] != header["data"]["split"]:
        changes.append("the split is not the same")
    if not changes and stored["code"] != header["code"]:
        changes.append(f"the code of {listing(header['code'])} has changed")
    if changes:
        raise FedtailError(
            f"{folder} holds a run with another configuration: {'; '.join(changes[:4])}. "
            "Choose another --out, or delete that folder."
        )
    return stored


@contextmanager
def locked(folder: Path) -> Iterator[Path]:
    """Hold a folder against other processes, and give a scratch folder inside it.

    Scratch files can be large, and the system's temporary folder may be in memory. The lock goes
    with the process, however that ends.
    """
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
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
        for home in (folder, folder / CHECKPOINT.parent):
            files.remove_partials(home)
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
