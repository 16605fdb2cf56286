"""The files for a paper that fedtail wrote, such as `figures/`, and so may replace."""

import hashlib
import json
from pathlib import Path

from fedtail import files
from fedtail.errors import FedtailError
from fedtail.store.run_folder import EXPORTS


class ExportedFiles:
    """Writes into folders that may also hold a user's own files, and leaves those alone."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._record = folder / EXPORTS
        #: For each file, the hashes of what fedtail last wrote there and of what that replaced.
        self._hashes: dict[str, list[str]] = {}
        #: The files that were in the way.
        self.kept: list[str] = []
        if self._record.exists():
            try:
                self._hashes = dict(json.loads(self._record.read_bytes()))
            except (ValueError, TypeError):
                raise FedtailError(f"{self._record} is damaged. Delete it.") from None

    def write(self, name: str, content: str | bytes) -> None:
        """Write a file, unless something that fedtail did not write has its name."""
        path = self._folder / name
        raw = content.encode() if isinstance(content, str) else content
        hashes = [hashlib.sha256(raw).hexdigest()]
        if path.exists():
            present = files.file_digest(path) if path.is_file() else ""
            if present not in (*hashes, *self._hashes.get(name, ())):
                self.kept.append(name)
                return
            hashes.append(present)
        # The record goes first, so that it fits the file whenever the command is killed.
        self._hashes[name] = hashes
        files.write_json(self._record, self._hashes)
        path.parent.mkdir(exist_ok=True)
        files.write(path, raw)
