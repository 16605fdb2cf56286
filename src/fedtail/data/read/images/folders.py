"""Images whose folders give their class, and perhaps their client and side."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedtail.data import names
from fedtail.data.dataset import NOBODY, SIDE_NAMES, TRAIN, unlabelled
from fedtail.data.read.images.labelled import LabelledImages
from fedtail.data.read.reading import Reading
from fedtail.data.read.user_files import UserFile
from fedtail.errors import FedtailError, listing

_LAYOUTS = "Use class/, client/class/, or either of them under train/ and test/"


def folder_album(
    images: Sequence[UserFile], others: Sequence[UserFile], wanted: Reading
) -> LabelledImages:
    skipped = listing((file.name for file in others), 3)
    notices = [f"Skipped {len(others):,} files that are not images: {skipped}."] * bool(others)
    if not wanted.labelled:
        carried = {"file": [str(file.name) for file in images]}
        fields = unlabelled(len(images)) | {"carried": carried}
        return LabelledImages.of_files(images, fields, notices)
    return LabelledImages.of_files(images, _labelled(images, wanted), notices)


def _labelled(images: Sequence[UserFile], wanted: Reading) -> dict[str, Any]:
    folders = [list(file.name.parts[:-1]) for file in images]
    layout = wanted.options.layout
    while min(map(len, folders)) > 1 and len({own[0] for own in folders}) == 1:
        folders = [own[1:] for own in folders]  # A zip often wraps everything in one folder.

    sides = np.full(len(images), TRAIN, np.int8)
    for index, own in enumerate(folders):
        # The last folder is the class, even if that class is a train.
        named = [name for name in own[:-1] if names.key(name) in SIDE_NAMES]
        if named:
            own.remove(named[0])
            sides[index] = SIDE_NAMES[names.key(named[0])]
    if layout:
        folders = [own[: len(layout.split("/"))] for own in folders]
    _check_depths(images, folders, sides.tolist())

    labels, classes = names.encode_all((own[-1] for own in folders), wanted.exact)
    if set(map(names.key, classes)) <= set(SIDE_NAMES):
        raise FedtailError(f"{images[0]} is in no class folder. {_LAYOUTS}.")
    fields = {"labels": labels, "classes": classes, "sides": sides}
    held = np.array([len(own) == 2 for own in folders])
    if held.any():
        codes, sites = names.encode_all((own[0] for own in folders if len(own) == 2), wanted.exact)
        owners = np.full(len(images), NOBODY)
        owners[held] = codes
        pairs = {*zip(codes.tolist(), labels[held].tolist(), strict=True)}
        if not layout and len(sites) > 1 and len(pairs) == len({label for _, label in pairs}):
            raise FedtailError(
                f"No two of the folders {listing(sites, 4)} share a subfolder, so they may be "
                "classes and not clients. Say which: --set data.layout=class or =client/class"
            )
        fields |= {"owners": owners, "sites": sites}
    return fields


def _check_depths(images: Sequence[UserFile], folders: list[list[str]], sides: list[int]) -> None:
    """Test images may have no client, but within a side all lie equally deep."""
    depths = Counter(zip(sides, map(len, folders), strict=True))
    usual = {side: depth for (side, depth), _ in reversed(depths.most_common())}
    for file, own, side in zip(images, folders, sides, strict=True):
        if not own:
            raise FedtailError(
                f"{file} is in no class folder. {_LAYOUTS}; or give a table of paths and labels."
            )
        if len(own) != usual[side] or len(own) > 2:
            raise FedtailError(
                f"Cannot tell the class of {file}. {_LAYOUTS}. To ignore deeper folders, add "
                "--set data.layout=class or =client/class"
            )
