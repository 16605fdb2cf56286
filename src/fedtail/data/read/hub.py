"""Data sets by name, from Hugging Face.

`--data` takes `cifar10`, `cifar100` and `fashion-mnist`, or any image data set as `owner/name` or
`hf:owner/name/subset`. It also takes a folder of such a data set's Parquet files. The splits `dev`
and `eval` are used for validation. Splits with unknown names are left out, with a notice. These
downloads are tested only against a local stand-in for Hugging Face.
"""

import json
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

from fedtail import files
from fedtail.data.cache import entry
from fedtail.data.dataset import SIDE_NAMES
from fedtail.data.read.user_files import UserFile
from fedtail.downloads import download_data_file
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
    """Return whether a source names a data set on the hub.

    `hf:owner/name` always does, and `owner/name` unless it looks like a mistyped path.
    """
    if source in HUB_SETS or source.startswith(_PREFIX):
        return True
    if not _NAME.fullmatch(source):
        return False
    path = Path(source)
    return not path.parent.exists() and not path.suffix[1:].isalpha()


def download(name: str) -> list[UserFile]:
    """Return a data set's Parquet files, which are downloaded the first time."""
    repository, subset = _place(name)
    try:
        if name in HUB_SETS:
            revision = None
            names = [f"{subset}/{side}-00000-of-00001.parquet" for side in ("train", "test")]
        else:
            revision, names = _listed(repository, subset)
        paths = {file: download_data_file(repository, revision, file) for file in names}
    except FedtailError:
        raise
    except Exception as error:  # The client raises its HTTP library's own errors.
        raise FedtailError(
            f"Could not download {name} from Hugging Face ({repository}): {first_line(error)}\n"
            "Pass a local copy instead, with --data FOLDER. It can hold Parquet files in "
            "the Hugging Face layout, image folders, IDX files, or an official CIFAR archive."
        ) from None
    return [UserFile(PurePosixPath(file), path) for file, path in paths.items()]


def _place(name: str) -> tuple[str, str | None]:
    """Return the repository that a name stands for, and the subset in it if it gives one."""
    if name in HUB_SETS:
        return HUB_SETS[name]
    owner, _, rest = name.removeprefix(_PREFIX).partition("/")
    title, _, subset = rest.partition("/")
    return f"{owner}/{title}", subset or None


def _listed(repository: str, subset: str | None) -> tuple[str | None, list[str]]:
    """Return the files' revision and names. They are remembered, so later runs work offline."""
    from huggingface_hub import constants, list_repo_files

    note = entry(["hub", constants.ENDPOINT, repository, subset], ".json")
    with suppress(OSError, ValueError):
        revision, names = json.loads(note.read_text(encoding="utf-8"))
        return revision, names
    for revision in (None, _CONVERTED):
        every = list_repo_files(repository, repo_type="dataset", revision=revision)
        names = [name for name in sorted(every) if name.endswith(".parquet")]
        if names:
            break
    subsets = sorted({name.partition("/")[0] for name in names if "/" in name} - {*SIDE_NAMES})
    if any(name.partition("/")[0] in SIDE_NAMES for name in names):
        subsets = []  # The folders are splits.
    if subset is not None:
        if subset not in subsets:
            raise unknown(f"subset of {repository}", subset, subsets)
        names = [name for name in names if name.startswith(f"{subset}/")]
    elif len(subsets) > 1:
        raise FedtailError(
            f"{repository} has several subsets: {listing(subsets)}. Choose one, as in "
            f"--data {_PREFIX}{repository}/{subsets[0]}"
        )
    if not names:
        raise FedtailError(f"{repository} has no Parquet files. Download it, and pass the folder.")
    with suppress(OSError):
        files.write_json(note, [revision, names])
    return revision, names
