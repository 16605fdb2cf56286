"""Images that a table lists by their paths."""

import re
from pathlib import Path

from fedtail.config.options import separated
from fedtail.data.read.images.labelled import LabelledImages
from fedtail.data.read.reading import Reading
from fedtail.data.read.tables.cells import matching
from fedtail.data.read.tables.columns import named_columns
from fedtail.data.read.tables.roles import Roles
from fedtail.data.read.user_files import IMAGE_SUFFIXES, UserFile
from fedtail.errors import FedtailError, listing

_PATH = f"(?i).+({'|'.join(map(re.escape, IMAGE_SUFFIXES))})"


def listed_album(table: Roles, file: UserFile | None, wanted: Reading) -> LabelledImages | None:
    """The table's images, or None if it has no column of paths.

    Paths are read from the table's own folder, then from the working folder.
    """
    if wanted.like is not None and wanted.like.kind != "image":
        return None
    fields = table.cells.fields
    paths = [
        name
        for name in table.others
        if 2 * matching(fields[name].texts[:100], _PATH).sum() > min(100, len(fields[name].texts))
    ]
    if paths and wanted.like is None:
        ignored = named_columns(wanted.options.ignore, table.others, "--ignore")
        paths = [name for name in paths if name not in ignored]
    elif len(paths) > 1:
        ignored = {*separated(wanted.options.ignore, paths.__contains__)}
        paths = [name for name in paths if name not in ignored]
    if len(paths) > 1:
        raise FedtailError(
            f"{table.cells.where} has several columns of image paths: {listing(paths)}. Leave all "
            "but one out with --ignore."
        )
    if not paths:
        return None
    (name,), homes = paths, [*([file.path.parent] if file else []), Path()]
    texts, images = fields[name].cells(), []
    for row, text in zip(table.cells.rows, texts, strict=True):
        places = (home / Path(text.replace("\\", "/")).expanduser() for home in homes)
        if (path := next(filter(Path.is_file, places), None)) is None:
            raise FedtailError(
                f"{table.cells.where}, row {row}: there is no image {text!r} in {homes[0]}. To "
                f"learn from the other columns instead, add --ignore {name}"
            )
        images.append(UserFile.at(path))
    unused = [repr(other) for other in table.others if other != name]
    notices = [f"Learning from the images in {name!r}, and not from {listing(unused)}."]
    own = dict(table.fields)
    own["carried"] = own["carried"] or ({} if wanted.labelled else {name: texts})
    album = LabelledImages.of_files(
        images, own, table.notices + notices * bool(unused and not wanted.like)
    )
    return LabelledImages(album.pictures, own, album.notices, [*images, file] if file else [])
