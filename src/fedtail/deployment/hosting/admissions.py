"""The keys that a server has admitted: files in a folder, which the SuperLink is kept in step with.

The SuperLink has no database, since that would also store every message on the server's disk.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from fedtail import files
from fedtail.deployment.hosting.credentials import PublicKey, read_public_key
from fedtail.deployment.hosting.grid_link import NAME_PREFIX
from fedtail.deployment.hosting.processes import CONNECTION, Programs
from fedtail.deployment.hosting.scaffold import KEYS, new_stem
from fedtail.errors import FedtailError, RunStoppedError
from fedtail.events import Monitor, Notice, NoticeKind
from fedtail.hardware import cores


def admitted(folder: Path) -> dict[PublicKey, Path]:
    """Return a deployment's admitted keys, with their files."""
    keys = {}
    for path in sorted((folder / KEYS).glob("*.pub")):
        # It may be revoked at this very moment.
        with suppress(FileNotFoundError):
            keys[read_public_key(path)] = path
    return keys


def admit(folder: Path, key: PublicKey) -> None:
    """Store a site's key, in place of any that it had."""
    keys = admitted(folder)
    for other in keys:
        if other.key == key.key and other.site != key.site:
            raise FedtailError(f"That key is already {other.site}'s. Each site needs its own.")
    earlier_files = [path for other, path in keys.items() if other.site == key.site]
    if earlier_files:
        target = earlier_files[0]
    else:
        stem = new_stem(key.site, [path.stem for path in keys.values()])
        target = folder / KEYS / f"{stem}.pub"
    target.parent.mkdir(exist_ok=True)
    files.write(target, key.line, shared=True)


def revoke(folder: Path, site: str) -> None:
    """Delete a site's key, if it has one."""
    for key, path in admitted(folder).items():
        if key.site == site:
            path.unlink()


class Registrations:
    """The keys that a running SuperLink knows."""

    def __init__(self, folder: Path, programs: Programs, monitor: Monitor) -> None:
        self._folder = folder
        self._programs = programs
        self._monitor = monitor
        #: Each key's node. None for a key that the SuperLink refused.
        self._nodes: dict[PublicKey, str | None] = {}

    def update(self) -> None:
        """Register the keys that have been admitted, and unregister the revoked ones."""
        keys = admitted(self._folder)
        for key in self._nodes.keys() - keys.keys():
            node = self._nodes.pop(key)
            if node is not None and not self._flower("unregister", node).get("success"):
                raise RunStoppedError(f"Flower did not revoke {key.site}, so the server stopped.")
            self._monitor(Notice(f"Revoked {key.site}'s key {key.fingerprint}."))
        new = {key: path for key, path in keys.items() if key not in self._nodes}
        with ThreadPoolExecutor(cores()) as threads:
            self._nodes |= zip(new, threads.map(self._register, new, new.values()), strict=True)

    def _register(self, key: PublicKey, path: Path) -> str | None:
        answer = self._flower("register", str(path.resolve()), f"--name={NAME_PREFIX}{key.site}")
        if not answer.get("success"):
            text = f"Flower refused {key.site}'s key. A revoked key needs a restart of the server."
            self._monitor(Notice(text))
            return None
        self._monitor(Notice(f"Admitted {key.site}'s key {key.fingerprint}.", NoticeKind.ROUTINE))
        return str(answer["node-id"])

    def _flower(self, action: str, subject: str, *flags: str) -> dict[str, object]:
        command = ["flwr", "supernode", action, subject, CONNECTION, "--format=json", *flags]
        answer: dict[str, object] = json.loads(self._programs.output_of(*command) or "{}")
        return answer
