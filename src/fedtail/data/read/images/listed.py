"""Images that a table lists by their paths.

Give the table as `--data`, with `--label`. The column of paths is found automatically. A name
without a folder or a file ending, as in ISIC's lists, is looked for beside the table and up to two
folders down.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from shlex import quote

from fedtail.config.options import separated
from fedtail.data.read.images.by_name import ImagesNearby
from fedtail.data.read.images.decode import LabelledImages
from fedtail.data.read.reading import Reading
from fedtail.data.read.tables.cells import Cells, Field, matching
from fedtail.data.read.tables.columns import named_columns
from fedtail.data.read.tables.roles import Roles
from fedtail.data.read.user_files import IMAGE_SUFFIXES, UserFile
from fedtail.errors import FedtailError, listing
from fedtail.events import Notice

#: Distinct texts that are looked at to tell whether a column holds paths.
_SAMPLE = 100
_PATH = f"(?i).+({'|'.join(map(re.escape, IMAGE_SUFFIXES))})"
_NO_NUMBER = r".*[a-df-zA-DF-Z_].*"
_IMAGE_COLUMN = re.compile(r"image|img|file|photo|scan|id$", re.IGNORECASE)


def images_in_table(table: Roles, file: UserFile | None, reading: Reading) -> LabelledImages | None:
    """Return the table's images, or None if it has no column of paths.

    Paths are read from the table's own folder, then from the working folder. A bare name, with or
    without its ending, is looked for beside and below the table.
    """
    if reading.form is not None and reading.form.kind != "image":
        return None
    nearby = None
    if file is not None and file.archive is None:
        nearby = ImagesNearby(file.path.parent)
    name = _path_column(table, reading, nearby)
    if name is None:
        return None
    homes = [Path()] if file is None else [file.path.parent, Path()]
    paths = table.cells.fields[name].cells()
    image_files = []
    for row, text in zip(table.cells.rows, paths, strict=True):
        path = _image_named(text, homes, nearby)
        if path is None:
            message = f"{table.cells.where}, row {row}: there is no image {text!r} in {homes[0]}."
            if reading.form is None:
                message += f" To learn from the other columns instead, add --ignore {quote(name)}"
            raise FedtailError(message)
        image_files.append(UserFile.at(path))

    notices = list(table.notices)
    unused = [repr(other) for other in table.others if other != name]
    if unused and reading.form is None:
        text = f"Learning from the images in {name!r}, and not from {listing(unused)}."
        if not reading.joins_images:
            text += " To learn from both, use the default model, mlp or a frozen backbone."
        notices.append(Notice(text))
    fields = {**table.fields, "texts": {}}
    if not fields["carried"] and not reading.labelled:
        fields["carried"] = {name: paths}
    images = LabelledImages.of_files(image_files, fields, notices)
    # The table holds the labels, so the cache must go by it too. One in memory is not cached.
    return replace(images, files=[] if file is None else [*image_files, file], column=name)


def image_of_each_row(
    cells: Cells, columns: Sequence[str], file: UserFile, reading: Reading
) -> list[UserFile | None]:
    """Return the one image that each row names in these columns, or None if it has none or several.

    Each row is judged alone, and none can make this fail.
    """
    homes, nearby = [file.path.parent, Path()], ImagesNearby(file.path.parent)
    ignored = set(separated(reading.options.ignore, columns.__contains__))
    found: list[set[Path]] = [set() for _ in cells.rows]
    for name in set(columns) - ignored:
        for paths, text in zip(found, cells.fields[name].cells(), strict=True):
            is_bare_name = text in nearby and (
                _IMAGE_COLUMN.search(name) or re.fullmatch(_NO_NUMBER, text)
            )
            if is_bare_name or re.fullmatch(_PATH, text):
                # The name may be ambiguous, too long for a path, or in an unknown user's home.
                with suppress(FedtailError, OSError, RuntimeError, ValueError):
                    paths.update(filter(None, [_image_named(text, homes, nearby)]))
    return [UserFile.at(*paths) if len(paths) == 1 else None for paths in found]


def _image_named(text: str, homes: Sequence[Path], nearby: ImagesNearby | None) -> Path | None:
    """Return the file that a cell names, from one of these folders or else from nearby."""
    places = (home / Path(text.replace("\\", "/")).expanduser() for home in homes)
    path = next(filter(Path.is_file, places), None)
    if path is None and nearby is not None:
        return nearby.path_of(text)
    return path


def _path_column(table: Roles, reading: Reading, nearby: ImagesNearby | None) -> str | None:
    """Return the one column of image paths that is not ignored, or None."""
    candidates = [name for name in table.others if _holds_paths(table.cells.fields[name])]
    if not candidates and nearby is not None:
        fields = table.cells.fields
        candidates = [name for name in table.others if _names_images(name, fields[name], nearby)]
    ignored: set[str] = set()
    if candidates and reading.form is None:
        ignored = named_columns(reading.options.ignore, table.others, "--ignore")
    elif len(candidates) > 1:
        ignored = set(separated(reading.options.ignore, candidates.__contains__))
    candidates = [name for name in candidates if name not in ignored]
    if len(candidates) > 1:
        raise FedtailError(
            f"{table.cells.where} has several columns of image paths: {listing(candidates)}. Leave "
            "all but one out with --ignore."
        )
    return candidates[0] if candidates else None


def _holds_paths(field: Field) -> bool:
    """Return whether most of a column's first texts end as image files do."""
    sample = field.texts[:_SAMPLE]
    return bool(matching(sample, _PATH).sum() > len(sample) / 2)


def _names_images(name: str, field: Field, nearby: ImagesNearby) -> bool:
    """Return whether a column's texts mostly differ, and most of the first are images' names.

    Plain numbers may match files by chance, so their column must be called an image or an id.
    """
    if len(field.texts) <= len(field.codes) / 2:
        return False
    sample = field.texts[:_SAMPLE]
    if not matching(sample, _NO_NUMBER).any() and not _IMAGE_COLUMN.search(name):
        return False
    return sum(text in nearby for text in sample.to_pylist()) > len(sample) / 2
