"""Images whose folders give their class, and perhaps their client and side."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedtail.data import names
from fedtail.data.dataset import NOBODY, SIDE_NAMES, TRAIN, unlabelled
from fedtail.data.read.images.decode import LabelledImages, notice_of_files
from fedtail.data.read.reading import Reading
from fedtail.data.read.user_files import UserFile
from fedtail.errors import FedtailError, listing
from fedtail.events import Notice, NoticeKind

_LAYOUTS = "Use class/, client/class/, or either of them under train/ and test/"


def images_in_folders(
    images: Sequence[UserFile], others: Sequence[UserFile], reading: Reading
) -> LabelledImages:
    """Return the images with what their folders say, and a notice of the other files."""
    notices = []
    if others:
        text = f"Skipped {len(others):,} files that are not images"
        skipped = (file.name for file in others)
        notices.append(notice_of_files(text, skipped, NoticeKind.SKIPPED_FILES))
    if reading.each_alone:
        return _in_declared_classes(images, notices, reading)
    if reading.labelled:
        fields = _fields_from_folders(images, reading)
    else:
        fields = unlabelled(len(images))
        fields["carried"] = {"file": [str(file.name) for file in images]}
    return LabelledImages.of_files(images, fields, notices)


def _in_declared_classes(
    images: Sequence[UserFile], notices: Sequence[Notice], reading: Reading
) -> LabelledImages:
    """Return the images that lie under a declared class's folder, each judged by its own path."""
    classes = list(reading.declared_classes)
    kept, strays, labels, sides = [], [], [], []
    for file in images:
        folders = file.name.parts[:-1]
        positions = names.positions(folders, classes)
        depths = [depth for depth, position in enumerate(positions) if position >= 0]
        if not depths:
            strays.append(file.name)
            continue
        # A layout says that the folders below the class mean nothing.
        depth = depths[0] if reading.options.layout else depths[-1]
        above = map(names.key, folders[:depth])
        kept.append(file)
        labels.append(positions[depth])
        sides.append(next((SIDE_NAMES[name] for name in above if name in SIDE_NAMES), TRAIN))
    if strays:
        text = (
            f"Left out {len(strays):,} images that are in no folder of one of the schema's classes"
        )
        notices = [*notices, notice_of_files(text, strays)]
    fields = {"labels": np.array(labels, np.int64), "sides": np.array(sides, np.int8)}
    return LabelledImages.of_files(kept, {**fields, "classes": classes}, notices)


def _fields_from_folders(images: Sequence[UserFile], reading: Reading) -> dict[str, Any]:
    """Return the labels, sides and clients that the images' folders give."""
    folders = [list(file.name.parts[:-1]) for file in images]
    layout = reading.options.layout
    while min(map(len, folders)) > 1 and len({path[0] for path in folders}) == 1:
        folders = [path[1:] for path in folders]  # A zip often wraps everything in one folder.

    sides = np.full(len(images), TRAIN, np.int8)
    for index, path in enumerate(folders):
        # The last folder is the class, even if that class is a train.
        named = [name for name in path[:-1] if names.key(name) in SIDE_NAMES]
        if named:
            path.remove(named[0])
            sides[index] = SIDE_NAMES[names.key(named[0])]
    if layout:
        folders = [path[: len(layout.split("/"))] for path in folders]
    _check_depths(images, folders, sides.tolist())

    labels, classes = names.encode_all((path[-1] for path in folders), reading.exact)
    if set(map(names.key, classes)) <= set(SIDE_NAMES):
        raise FedtailError(f"{images[0]} is in no class folder. {_LAYOUTS}.")
    fields = {"labels": labels, "classes": classes, "sides": sides}
    has_client = np.array([len(path) == 2 for path in folders])
    if has_client.any():
        client_folders = (path[0] for path in folders if len(path) == 2)
        codes, sites = names.encode_all(client_folders, reading.exact)
        owners = np.full(len(images), NOBODY)
        owners[has_client] = codes
        pairs = {*zip(codes.tolist(), labels[has_client].tolist(), strict=True)}
        if not layout and len(sites) > 1 and len(pairs) == len({label for _, label in pairs}):
            raise FedtailError(
                f"No two of the folders {listing(sites, 4)} share a subfolder, so they may be "
                "classes and not clients. Say which: --set data.layout=class or =client/class"
            )
        fields |= {"owners": owners, "sites": sites}
    return fields


def _check_depths(images: Sequence[UserFile], folders: list[list[str]], sides: list[int]) -> None:
    """Refuse images that lie deeper or less deep than the others of their side.

    Sides may differ, since test images may have no client.
    """
    depths = Counter(zip(sides, map(len, folders), strict=True))
    usual = {side: depth for (side, depth), _ in reversed(depths.most_common())}
    for file, path, side in zip(images, folders, sides, strict=True):
        if not path:
            raise FedtailError(
                f"{file} is in no class folder. {_LAYOUTS}; or give a table of paths and labels."
            )
        if len(path) != usual[side] or len(path) > 2:
            raise FedtailError(
                f"Cannot tell the class of {file}. {_LAYOUTS}. To ignore deeper folders, add "
                "--set data.layout=class or =client/class"
            )
