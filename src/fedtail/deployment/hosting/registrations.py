"""Keeping a running SuperLink in step with the admitted keys.

The SuperLink has no database, since that would also store every message on the server's disk.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fedtail.deployment.hosting.admissions import admitted
from fedtail.deployment.hosting.credentials import PublicKey
from fedtail.deployment.hosting.grid_link import NAME_PREFIX
from fedtail.deployment.hosting.processes import CONNECTION, Programs
from fedtail.errors import RunStoppedError
from fedtail.events import Monitor, Notice, NoticeKind
from fedtail.hardware import cores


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
