"""Where a pretrained model's files are: in a folder that the user names, or in a download."""

import hashlib
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedtail import files
from fedtail.data import cache
from fedtail.downloads import download_model, earlier_download
from fedtail.errors import FedtailError, first_line, listing

_CONFIG, _WEIGHTS = "config.json", "model*.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"
TOKENIZER_FILES = ("tokenizer*", "*tokens*.json", "vocab.*", "merges.txt", "*.model")
_FILE_ENDINGS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".onnx", ".h5", ".pkl", ".py")
#: Weights that many checkpoints lack, and that no feature depends on.
_UNUSED_WEIGHTS = {"pooler", "mask_token", "num_batches_tracked"}


@dataclass(frozen=True)
class ModelFiles:
    """The files that one kind of model has, besides its configuration and its weights."""

    #: The option that names such a model.
    flag: str
    #: Glob patterns of those to download.
    patterns: tuple[str, ...] = ()
    #: Gives the names of those that the model in a folder may be expected to have.
    expected: Callable[[Path], Iterable[str]] = lambda _: ()

    def located(self, name: str) -> str:
        """Return a folder's absolute path, or a name on Hugging Face as it is."""
        path = Path(name).expanduser()
        if path.is_dir():
            return str(path.resolve())
        if path.is_file():
            raise FedtailError(
                f"{name} is a file, and {self.flag} takes a folder that holds {_CONFIG} and "
                "model.safetensors, as save_pretrained writes it."
            )
        is_path = path.is_absolute() or name.startswith(".") or len(path.parts) > 2
        if is_path or path.suffix.lower() in _FILE_ENDINGS:
            raise FedtailError(f"There is no folder {name} for {self.flag}.")
        return name

    def folder(self, name: str, revision: str | None = None) -> Path:
        """Return the folder that holds a model's files: the one named, or its download."""
        folder = Path(name) if Path(name).is_absolute() else self._downloaded(name, revision)
        if not folder.is_dir():
            raise FedtailError(
                f"There is no folder {name}. If it has moved, give its new place to fedtail.load "
                "as `network`."
            )
        absent = _absent(folder, _basic_files(folder))
        if absent:
            raise FedtailError(f"{name} lacks {listing(absent)}. Weights must be safetensors.")
        return folder

    def unchanged_folder(self, name: str, revision: str | None, digest: str) -> Path:
        """Return a model's folder, unless its weights no longer have this hash."""
        folder = self.folder(name, revision)
        if weights_digest(folder) != digest:
            raise FedtailError(f"The weights of {name} are not those it was trained with.")
        return folder

    def _downloaded(self, name: str, revision: str | None) -> Path:
        """Return a model's folder in the hub's cache. The hub is asked only if it may lack files.

        Other programs fill the same cache, each with only the files that it needs.
        """
        folder = None
        absent = []
        with suppress(ValueError):  # The download says what is wrong with the name.
            folder = earlier_download(name, revision)
        if folder is not None:
            absent = _absent(folder, self._files_of(name, folder))
            if not absent:
                return folder
            revision = folder.name
        try:
            patterns = (_CONFIG, _WEIGHTS, _WEIGHTS_INDEX, *self.patterns)
            folder, names = download_model(name, revision, patterns)
        except Exception as error:  # The client raises its HTTP library's own errors.
            what = f"{listing(absent)} of {name}" if absent else name
            raise FedtailError(
                f"Could not download {what} from Hugging Face: {first_line(error)}\n"
                "Check the name and the connection, or pass a folder that holds the whole model, "
                f"with {self.flag} FOLDER."
            ) from None
        with suppress(OSError):
            files.write(self._list_of_files(name, folder), json.dumps(names).encode())
        return folder

    def _files_of(self, name: str, folder: Path) -> list[str]:
        """Return the files that the hub has listed for a download, or else the expected ones."""
        with suppress(OSError, ValueError):
            return list(json.loads(self._list_of_files(name, folder).read_bytes()))
        return [*_basic_files(folder), *self.expected(folder)]

    def _list_of_files(self, name: str, folder: Path) -> Path:
        return cache.entry(["model files", name, folder.name, self.patterns], ".json")


def _basic_files(folder: Path) -> list[str]:
    """Return the names of the configuration and of each file of weights."""
    if (folder / "model.safetensors").is_file():
        return [_CONFIG, "model.safetensors"]
    shards = read_settings(folder / _WEIGHTS_INDEX).get("weight_map", {}).values()
    return [_CONFIG, *(sorted(set(shards)) or ["model.safetensors"])]


def _absent(folder: Path, names: Iterable[str]) -> list[str]:
    return [name for name in names if not (folder / name).is_file()]


def read_settings(path: Path) -> Any:
    """Return what a model's JSON file says, which is nothing if it is absent."""
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise FedtailError(f"{path} is damaged: {error}") from None


def check_no_random_weights(name: str, missing: Iterable[str]) -> None:
    """Refuse a network whose features would depend on weights that its checkpoint lacks."""
    used = sorted(key for key in missing if _UNUSED_WEIGHTS.isdisjoint(key.split(".")))
    if used:
        raise FedtailError(
            f"The checkpoint of {name} lacks weights that its {_CONFIG} asks for, so they would be "
            f"random: {listing(used, 3)}. Use a whole checkpoint of that architecture."
        )


def revision_of(name: str, folder: Path) -> str | None:
    """Return the commit that a download is of. A folder that the user named has none."""
    return None if Path(name).is_absolute() else folder.name


def weights_digest(folder: Path) -> str:
    """Return a hash of a model's weights."""
    return digest_of(sorted(folder.glob(_WEIGHTS)))


def digest_of(paths: Iterable[Path]) -> str:
    """Return one hash of these files' contents."""
    state = hashlib.sha256()
    for path in paths:
        state.update(bytes.fromhex(files.file_digest(path)))
    return state.hexdigest()[:32]
