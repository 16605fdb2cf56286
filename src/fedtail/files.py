"""Writing files so that a crash or a full disk leaves the old version whole.

Most of what fedtail writes holds rows, labels or keys. So each file and folder is created for its
owner alone, unless it is written to be `shared`.
"""

import hashlib
import json
import os
import re
import stat
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import psutil

_PARTIAL = ".partial"
_OWN_FILE, _OWN_FOLDER = 0o600, 0o700


def make_folder(folder: Path) -> None:
    """Create a folder for its owner alone, unless it exists. Any new parents are ordinary."""
    folder.mkdir(mode=_OWN_FOLDER, parents=True, exist_ok=True)


def close_to_others(path: Path) -> None:
    """Take away other accounts' access to a file or folder, unless it is everyone's, as /tmp is."""
    mode = path.stat().st_mode
    if mode & (stat.S_IRWXG | stat.S_IRWXO) and not mode & stat.S_ISVTX:
        with suppress(PermissionError):  # It is another account's, or the disk has no modes.
            path.chmod(mode & stat.S_IRWXU)


def appending(path: Path) -> BinaryIO:
    """Open a log at its end. Only its owner can read it, even if others could before."""
    stream = open(path, "ab", opener=_for_owner)  # noqa: SIM115
    close_to_others(path)
    return stream


def _for_owner(path: str, flags: int) -> int:
    return os.open(path, flags, _OWN_FILE)


@contextmanager
def replacing(path: Path, shared: bool = False) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is complete and on disk."""
    remove_partials(path.parent, [path.name])
    partial = path.with_name(f".{path.name}.{os.getpid()}{_PARTIAL}")
    try:
        # A file that is already there would keep its mode.
        partial.unlink(missing_ok=True)
        with open(partial, "xb", opener=None if shared else _for_owner) as stream:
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


def write(path: Path, content: str | bytes, shared: bool = False) -> None:
    """Replace a file atomically."""
    with replacing(path, shared) as stream:
        stream.write(content.encode() if isinstance(content, str) else content)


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
    for partial in folder.glob(f".*{_PARTIAL}"):
        name, _, writer = partial.name[1:].removesuffix(_PARTIAL).rpartition(".")
        if name in names and writer.isdecimal() and not psutil.pid_exists(int(writer)):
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
