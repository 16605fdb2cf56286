"""The checkpoint: all of a run's state in one file."""

from pathlib import Path
from typing import Any

from fedtail import checksums, codec, files, migrate
from fedtail.errors import FedtailError

_CHECKSUM = "checksum"


def save(path: Path, state: dict[str, Any]) -> None:
    """Replace the file atomically."""
    content = checksums.sealed(codec.dumps({_CHECKSUM: checksums.BLANK, **state}))
    files.make_folder(path.parent)
    files.write(path, content)


def load(path: Path) -> dict[str, Any]:
    """Return what `save` was given."""
    content = Path(path).read_bytes()
    try:
        state = codec.loads(content, path)
        # A checkpoint may have no checksum, and damage may hit its key or its value.
        if state.pop(_CHECKSUM, None) is not None or checksums.is_stated(content):
            checksums.check(content)
        return dict(migrate.checkpoint(state))
    except ValueError as error:
        raise FedtailError(
            f"The checkpoint {path} is damaged ({error}). Delete it to start the run again."
        ) from None
