"""Files from Hugging Face, for data sets and pretrained backbones alike."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any


def download_data_file(repository: str, revision: str | None, name: str) -> Path:
    """Return one file of a data set. An earlier download is used without asking the network."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    place: dict[str, Any] = {"repo_type": "dataset", "revision": revision}
    known = try_to_load_from_cache(repository, name, **place)
    return Path(known if isinstance(known, str) else hf_hub_download(repository, name, **place))


def earlier_download(repository: str, revision: str | None) -> Path | None:
    """Return a model's folder in the hub's cache, if it has one. It may lack some of the files."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(repository, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def download_model(
    repository: str, revision: str | None, patterns: Sequence[str]
) -> tuple[Path, list[str]]:
    """Return a folder with the model's files that match these glob patterns, and their names.

    The hub's client draws the progress bar and caches the files.
    """
    from huggingface_hub import list_repo_files, snapshot_download

    # This fails if the hub is out of reach, where a download would return whatever is cached.
    listed = list_repo_files(repository, revision=revision)
    names = [name for name in listed if any(fnmatchcase(name, pattern) for pattern in patterns)]
    return Path(snapshot_download(repository, revision=revision, allow_patterns=names)), names
