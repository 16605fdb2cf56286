"""Writing files so that a crash or a full disk leaves the old version whole."""

import glob
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import psutil

_PARTIAL = ".partial"


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is complete and on disk."""
    remove_partials(path.parent, [path.name])
    partial = path.with_name(f".{path.name}.{os.getpid()}{_PARTIAL}")
    try:
        with partial.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    except OSError as error:
        if error.filename is None or os.fspath(error.filename) == str(partial):
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write(path: Path, content: str | bytes) -> None:
    """Replace a file atomically."""
    with replacing(path) as stream:
        stream.write(content.encode() if isinstance(content, str) else content)


def write_secret(path: Path, content: bytes) -> None:
    """Replace a file atomically by one that only its owner can read."""
    with replacing(path) as stream:
        Path(stream.name).chmod(0o600)
        stream.write(content)


def sync_folder(folder: Path) -> None:
    """Make a folder's present entries outlast a power cut. Windows has no call for that."""
    if os.name == "posix":
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def write_json(path: Path, content: object) -> None:
    """Replace a JSON file atomically. Lists of numbers stay on one line."""
    text = json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False)
    flat = re.sub(r"\[\n[-+\d.e,\s]+\]", lambda match: json.dumps(json.loads(match[0])), text)
    write(path, flat + "\n")


def remove_partials(folder: Path, names: Collection[str]) -> None:
    """Delete what killed writers of these files left behind."""
    for name in names:
        for partial in folder.glob(f".{glob.escape(name)}.*{_PARTIAL}"):
            writer = partial.name.removeprefix(f".{name}.").removesuffix(_PARTIAL)
            if writer.isdecimal() and not psutil.pid_exists(int(writer)):
                with suppress(OSError):
                    partial.unlink()


def digest(content: Any) -> str:
    """Return a stable hash of plain values."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    """Return a hash of a file's content."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def slug(text: str, most: int = 48) -> str:
    """Return a short folder name made from any text, safe on every system."""
    return re.sub(r"[^A-Za-z0-9+_]+", "-", text).strip("-+")[:most] or "run"
