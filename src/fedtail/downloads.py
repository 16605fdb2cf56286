"""Files from Hugging Face, for data sets and pretrained backbones alike."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal


def download_repository(
    repository: str,
    kind: Literal["model", "dataset"],
    revision: str | None,
    needed: Sequence[str],
    optional: Sequence[str] = (),
) -> Path:
    """Return a folder with the repository's files that match these glob patterns.

    The hub's client draws the progress bar and caches the files. An earlier download that has a
    match for every needed pattern is used without asking the network.
    """
    from huggingface_hub import snapshot_download

    request: dict[str, Any] = {
        "repo_type": kind,
        "revision": revision,
        "allow_patterns": [*needed, *optional],
    }
    with suppress(OSError, ValueError):
        folder = Path(snapshot_download(repository, local_files_only=True, **request))
        if all(any(folder.glob(pattern)) for pattern in needed):
            return folder
    return Path(snapshot_download(repository, **request))
