"""Data sets by name, from Hugging Face."""

import json
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from fedtail import files
from fedtail.data.cache import entry
from fedtail.data.dataset import SIDE_NAMES
from fedtail.data.read.user_files import UserFile
from fedtail.errors import FedtailError, first_line, listing, unknown

#: Each name's repository, and the folder in it that holds the Parquet files.
HUB_SETS = {
    "cifar10": ("uoft-cs/cifar10", "plain_text"),
    "cifar100": ("uoft-cs/cifar100", "cifar100"),
    "fashion-mnist": ("zalando-datasets/fashion_mnist", "fashion_mnist"),
}


_PREFIX = "hf:"
_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
#: The branch on which Hugging Face keeps a Parquet copy of every public data set.
_CONVERTED = "refs/convert/parquet"


def is_hub_name(source: str) -> bool:
    """`owner/name` counts unless it looks like a mistyped path. `hf:owner/name` always does."""
    path = Path(source)
    bare = _NAME.fullmatch(source) and not path.parent.exists() and not path.suffix[1:].isalpha()
    return source in HUB_SETS or source.startswith(_PREFIX) or bool(bare)


def download(name: str) -> list[UserFile]:
    """A data set's Parquet files. The hub's client draws the progress bar and caches them.

    A complete earlier download is used without asking the network.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    owner, _, rest = name.removeprefix(_PREFIX).partition("/")
    title, _, folder = rest.partition("/")
    repository, folder = HUB_SETS.get(name, (f"{owner}/{title}", folder))
    try:
        revision, names = None, [f"{folder}/{s}-00000-of-00001.parquet" for s in ("train", "test")]
        if name not in HUB_SETS:
            revision, names = _listed(repository, folder)
        place: dict[str, Any] = {"repo_type": "dataset", "revision": revision}
        found = []
        for file in names:
            path = try_to_load_from_cache(repository, file, **place)
            path = path if isinstance(path, str) else hf_hub_download(repository, file, **place)
            found.append(UserFile(PurePosixPath(file), Path(path)))
    except FedtailError:
        raise
    except Exception as error:  # The client raises its HTTP library's own errors.
        raise FedtailError(
            f"Could not download {name} from Hugging Face ({repository}): {first_line(error)}\n"
            "Pass a local copy instead, with --data FOLDER. It can hold Parquet files in "
            "the Hugging Face layout, image folders, IDX files, or an official CIFAR archive."
        ) from None
    return found


def _listed(repository: str, folder: str) -> tuple[str | None, list[str]]:
    """The revision and names of the files. They are remembered, so later runs work offline."""
    from huggingface_hub import constants, list_repo_files

    note = entry(["hub", constants.ENDPOINT, repository, folder], ".json")
    with suppress(OSError, ValueError):
        revision, names = json.loads(note.read_text(encoding="utf-8"))
        return revision, names
    for revision in (None, _CONVERTED):
        every = list_repo_files(repository, repo_type="dataset", revision=revision)
        if names := [name for name in sorted(every) if name.endswith(".parquet")]:
            break
    subsets = sorted({name.partition("/")[0] for name in names if "/" in name} - {*SIDE_NAMES})
    if folder and folder not in subsets:
        raise unknown(f"subset of {repository}", folder, subsets)
    if not folder and len(subsets) > 1:
        raise FedtailError(
            f"{repository} has several subsets: {listing(subsets)}. Choose one, as in "
            f"--data {_PREFIX}{repository}/{subsets[0]}"
        )
    if not (names := [name for name in names if name.startswith(folder and f"{folder}/")]):
        raise FedtailError(f"{repository} has no Parquet files. Download it, and pass the folder.")
    with suppress(OSError):
        files.write_json(note, [revision, names])
    return revision, names
