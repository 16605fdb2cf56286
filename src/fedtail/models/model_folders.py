"""Where a pretrained model's files are: in a folder that the user names, or in a download."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from fedtail.downloads import download_model
from fedtail.errors import FedtailError, first_line
from fedtail.files import file_digest

_WEIGHTS = "model*.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class ModelFiles:
    """The files that one kind of model has, as glob patterns."""

    #: How a user gives a folder in place of a name.
    flag: str
    optional: tuple[str, ...] = ()

    def folder(self, name: str, revision: str | None = None) -> Path:
        """Return the folder that holds a model's files: the one named, or its download."""
        needed = ("config.json", _WEIGHTS)
        folder = Path(name)
        if not folder.is_absolute():
            try:
                folder = download_model(name, revision, needed, (*self.optional, _WEIGHTS_INDEX))
            except Exception as error:  # The client raises its HTTP library's own errors.
                raise FedtailError(
                    f"Could not download {name} from Hugging Face: {first_line(error)}\n"
                    f"Check the name, or pass a folder that holds the model, with {self.flag}."
                ) from None
        if not all(any(folder.glob(pattern)) for pattern in needed):
            raise FedtailError(f"{name} lacks config.json or model.safetensors.")
        return folder

    def unchanged_folder(self, name: str, revision: str | None, digest: str) -> Path:
        """Return a model's folder, unless its weights no longer have this hash."""
        folder = self.folder(name, revision)
        if weights_digest(folder) != digest:
            raise FedtailError(f"The weights of {name} are not those it was trained with.")
        return folder


def revision_of(name: str, folder: Path) -> str | None:
    """Return the commit that a download is of. A folder that the user named has none."""
    return None if Path(name).is_absolute() else folder.name


def weights_digest(folder: Path) -> str:
    """Return a hash of a model's weights."""
    state = hashlib.sha256()
    for path in sorted(folder.glob(_WEIGHTS)):
        state.update(bytes.fromhex(file_digest(path)))
    return state.hexdigest()[:32]
