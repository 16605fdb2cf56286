"""The checkpoint: all of a run's state in one file."""

from pathlib import Path
from typing import Any

from fedtail import files
from fedtail.errors import FedtailError
from fedtail.store import codec


def save(path: Path, state: dict[str, Any]) -> None:
    """Replace the file atomically."""
    content = codec.dumps(state)
    files.make_folder(path.parent)
    files.write(path, content)


def load(path: Path) -> dict[str, Any]:
    """Return what `save` was given."""
    try:
        return codec.loads(Path(path).read_bytes(), path)
    except ValueError as error:
        raise FedtailError(
            f"The checkpoint {path} is damaged ({error}). Delete it to start the run again."
        ) from None
