"""The large arguments that a site has been sent in a run, so that none need be sent twice."""

import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from fedtail import codec, files
from fedtail.deployment.wire import argument_name
from fedtail.errors import RefusalError

_FOLDER = "arguments"


class StoredArguments:
    """Keeps them in memory and in the run's folder, since a message may come to a new process."""

    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / _FOLDER
        self._in_memory: dict[str, Tensor] = {}

    def add(self, arguments: Iterable[Tensor], on_disk: bool) -> None:
        """Keep the arguments that came with a message."""
        for tensor in arguments:
            name = argument_name(tensor)
            self._in_memory[name] = tensor
            if on_disk:
                files.make_folder(self._folder)
                # A file that a kill cuts short is noticed on reading, so none is forced to disk.
                with files.appending(self._folder / name) as stream:
                    stream.truncate(0)
                    stream.write(codec.dumps({"tensor": tensor}))

    def __call__(self, name: str) -> Tensor:
        """Return an argument by its name. If it is lost, the server's next try brings it again."""
        if name not in self._in_memory and re.fullmatch("[0-9a-f]+", name):
            with suppress(OSError, ValueError):
                stored = codec.loads((self._folder / name).read_bytes(), name)
                self.add([stored["tensor"]], on_disk=False)
        if name not in self._in_memory:
            raise RefusalError("it no longer has an argument that it was sent before")
        return self._in_memory[name]


def drop_arguments(run_folder: Path) -> None:
    """Delete a run's arguments from the disk."""
    shutil.rmtree(run_folder / _FOLDER, ignore_errors=True)
