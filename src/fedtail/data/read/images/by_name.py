"""Finding the images that a table names without their folder, or without their ending."""

import filecmp
import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from fedtail.data.read.user_files import IMAGE_SUFFIXES
from fedtail.errors import FedtailError

#: How many folders deep images are looked for.
_DEPTH = 2


class ImagesNearby:
    """The image files beside and below a table. They are only listed once one is asked for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def path_of(self, name: str) -> Path | None:
        """Return the image with this name, with or without its ending. Copies count as one."""
        if name not in self:
            return None
        first, *others = sorted(self._by_name[name])
        for other in others:
            if not filecmp.cmp(first, other, shallow=False):
                raise FedtailError(
                    f"{name!r} could be the image {first} or {other}. Give paths in the table."
                )
        return first

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        folders = [self._folder]
        for _ in range(_DEPTH + 1):
            entries = [entry for folder in folders for entry in _visible(folder)]
            folders = [Path(entry) for entry in entries if entry.is_dir()]
            for entry in entries:
                if entry.name.lower().endswith(IMAGE_SUFFIXES):
                    path = Path(entry)
                    found.setdefault(path.name, []).append(path)
                    found.setdefault(path.stem, []).append(path)
        return found


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        return [entry for entry in entries if not entry.name.startswith(".")]
    return []
