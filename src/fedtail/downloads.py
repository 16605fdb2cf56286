"""Files from Hugging Face, for data sets and pretrained backbones alike."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any


def download_data_file(repository: str, revision: str | None, name: str) -> Path:
    """Return one file of a data set. An earlier download is used without asking the network."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    place: dict[str, Any] = {"repo_type": "dataset", "revision": revision}
    known = try_to_load_from_cache(repository, name, **place)
    return Path(known if isinstance(known, str) else hf_hub_download(repository, name, **place))


def download_model(
    repository: str,
    revision: str | None,
    needed: Sequence[str],
    optional: Sequence[str] = (),
) -> Path:
    """Return a folder with the model's files that match these glob patterns.

    The hub's client draws the progress bar and caches the files. An earlier download that has a
    match for every needed pattern is used without asking the network.
    """
    from huggingface_hub import snapshot_download

    request: dict[str, Any] = {
        "revision": revision,
        "allow_patterns": [*needed, *optional],
    }
    with suppress(OSError, ValueError):
        folder = Path(snapshot_download(repository, local_files_only=True, **request))
        if all(any(folder.glob(pattern)) for pattern in needed):
            return folder
    return Path(snapshot_download(repository, **request))
