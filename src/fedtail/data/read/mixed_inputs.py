"""A table's columns together with the images that it lists.

With a pretrained backbone as `--model`, each image gives that frozen backbone's features. Otherwise
it gives about 1,000 features from fixed Gabor filters at 32 pixels. Those need no download, and are
weaker than the features that `direct` builds for images alone.

An image network such as `cnn`, any `training.augment`, and `--epsilon` use the images without the
other columns, with a notice. If a model of images and columns is given images alone, it counts the
columns as empty and warns. Its ONNX graph takes `images` beside `numbers` and `categories`.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedtail.data.dataset import Dataset, Form
from fedtail.data.names import Finder
from fedtail.data.read.images.decode import LabelledImages, common_form, survey
from fedtail.data.read.images.listed import images_in_table
from fedtail.data.read.reading import Reading
from fedtail.data.read.tables.columns import choose_columns
from fedtail.data.read.tables.reader import profiles
from fedtail.data.read.tables.roles import Roles
from fedtail.data.read.user_files import UserFile, files_in
from fedtail.errors import FedtailError
from fedtail.events import Notice, NoticeKind


def images_to_join(
    tables: Mapping[str, Roles], files: Mapping[str, UserFile], reading: Reading
) -> dict[str, LabelledImages]:
    """Return the images that each table lists, or none unless they can join its other inputs."""
    form = reading.form
    may_join = reading.joins_images if form is None else form.image is not None
    if not may_join:
        return {}
    for_images = replace(reading, form=form and form.image)
    wanted = (form and form.image_column) or ""
    listed = {}
    for name, table in tables.items():
        images = images_in_table(table, files.get(name), for_images)
        if form is not None and not (images and Finder([images.column or ""])(wanted)):
            raise FedtailError(f"{table.cells.where} lacks a column {wanted!r} of image paths.")
        if images is None:
            return {}
        listed[name] = replace(images, notices=[])
    return listed


def with_images(
    tables: Mapping[str, Roles], listed: Mapping[str, LabelledImages], reading: Reading
) -> dict[str, Roles] | None:
    """Return the tables with their images decoded, or None if they have no other input."""
    tables = {name: without_paths(table, listed[name]) for name, table in tables.items()}
    if reading.form is not None:
        form, notices = reading.form.image, []
    else:
        found = {table.cells.where: profiles(table, reading) for table in tables.values()}
        if not (reading.options.text or choose_columns(found, reading.options)[0]):
            return None
        form = common_form([survey(images.pictures) for images in listed.values()], reading)
        notices = [Notice(_joining(next(iter(listed.values()))))]
    joined = {}
    for name, table in tables.items():
        decoded = listed[name].read(replace(reading, form=form))
        fields = {**table.fields, "images": decoded.inputs, "white": decoded.white}
        fields["image_column"] = listed[name].column
        fields["carried"] = listed[name].fields["carried"]
        joined[name] = replace(
            table, fields=fields, notices=[*table.notices, *notices, *decoded.notices]
        )
    return joined


def without_paths(table: Roles, images: LabelledImages) -> Roles:
    """Return the table less the column that lists its images."""
    return replace(table, others=[name for name in table.others if name != images.column])


def _joining(images: LabelledImages) -> str:
    return (
        f"The images in {images.column!r} join the other columns. To learn from them alone, leave "
        "the others out with --ignore."
    )


def holds_only_images(source: Any) -> bool:
    """Return whether a source is images, as files, arrays or a list, and not a table."""
    if isinstance(source, str | Path):
        path = Path(source).expanduser()
        held = files_in(path) if path.exists() and path.suffix.lower() != ".npz" else []
        return path.suffix.lower() == ".npz" or any(file.is_image for file in held)
    while isinstance(source, tuple | list) and len(source):
        source = source[0]
    return not (hasattr(source, "columns") or hasattr(source, "keys"))


def beside_empty_columns(images: Dataset, form: Form) -> Dataset:
    """Return images as the rows of a table in this form, whose other cells are all empty."""
    count = len(images.labels)
    is_category = [column.categories is not None for column in form.columns]
    columns = [
        column if column.categories is None else replace(column, categories=[""])
        for column in form.columns
    ]
    text = "Warning: the model also takes a table's columns, which count as empty for bare images."
    return replace(
        images,
        kind="table",
        inputs=np.tile(np.where(is_category, 0.0, np.nan), (count, 1)),
        columns=columns,
        texts={name: np.full(count, "", object) for name in form.texts},
        images=images.inputs,
        image_column=form.image_column,
        notices=[*images.notices, Notice(text, NoticeKind.DOUBTFUL_CELLS)],
    )
