"""Images in Parquet files, laid out as on Hugging Face."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedtail.config.validation import with_changes
from fedtail.data.dataset import TEST, TRAIN
from fedtail.data.read.hub_splits import in_known_splits, side_of
from fedtail.data.read.images.decode import LabelledImages
from fedtail.data.read.reading import UNDECLARED, Reading
from fedtail.data.read.tables.cells import Cells
from fedtail.data.read.tables.frames import from_arrow
from fedtail.data.read.tables.roles import take_roles
from fedtail.data.read.user_files import UserFile
from fedtail.errors import FedtailError, listing
from fedtail.events import Notice

_LABELS = ("label", "fine_label", "labels")
_BATCH_ROWS = 256


def image_column(path: Path) -> str | None:
    """Return the first column that holds image files, or None."""
    with _opened(path) as file:
        return next(
            (field.name for field in file.schema_arrow if "bytes: " in str(field.type)), None
        )


def images_in_parquet(files: Sequence[UserFile], reading: Reading) -> LabelledImages:
    """Return the files' images. A test file with no labels is left out."""
    files, notices = in_known_splits(files, reading)
    _check_complete(files, reading)
    files = sorted(files, key=side_of)
    with _opened(files[0].path) as first:
        schema = first.schema_arrow
    label = reading.options.label or next((name for name in _LABELS if name in schema.names), None)
    reading = replace(reading, options=with_changes(reading.options, "data", {"label": label}))

    tables = {}
    for file in files:
        table = _plain_columns(file.path)
        if reading.labelled and side_of(file) == TEST and _hides_labels(table, label):
            notices.append(Notice(f"Left out {file.name}, whose labels are not published."))
        else:
            tables[file] = table
    home = str(files[0] if len(files) == 1 else files[0].path.parent)
    cells = _joined_cells(tables, home, reading)
    roles = take_roles(cells, reading)
    kept = np.isin(cells.rows, roles.cells.rows)
    sides = [np.full(len(table), side_of(file), np.int8) for file, table in tables.items()]
    fields = {**roles.fields, "sides": np.concatenate(sides)[kept]}

    classes = None
    if reading.labelled and label is not None:
        classes = _class_names(schema.metadata, cells.find(label))
    if classes:
        numbers = np.array([int(name) for name in fields["classes"]])
        is_named = (numbers >= 0) & (numbers < len(classes))
        if reading.each_alone:
            numbers[~is_named] = len(classes)
            classes = [*classes, UNDECLARED]
        elif not is_named.all():
            raise FedtailError(
                f"Labels run from {numbers.min()} to {numbers.max()}, but {home} names "
                f"{len(classes)} classes."
            )
        fields |= {"labels": numbers[fields["labels"]], "classes": classes}

    def pictures() -> Iterator[tuple[str, bytes]]:
        every = (picture for file in tables for picture in _pictures(file.path))
        return (picture for picture, used in zip(every, kept, strict=True) if used)

    return LabelledImages(pictures, fields, notices + roles.notices, files)


def _plain_columns(path: Path) -> Any:
    """Return a file's table without its images and other nested columns."""
    with _opened(path) as file:
        return file.read(
            [field.name for field in file.schema_arrow if not pa.types.is_nested(field.type)]
        )


def _hides_labels(table: Any, label: str | None) -> bool:
    """Return whether every label is -1 or empty."""
    return label in table.column_names and set(table[label].to_pylist()) <= {-1, None}


def _joined_cells(tables: dict[UserFile, Any], where: str, reading: Reading) -> Cells:
    """Return the rows of all the files as one table."""
    try:
        whole = pa.concat_tables(tables.values())
    except pa.ArrowException:
        raise FedtailError(
            f"The files {listing(tables, 3)} do not have the same columns."
        ) from None
    if not whole.num_columns:
        return Cells(where, np.arange(1, whole.num_rows + 1), {})
    return from_arrow(whole, where, reading.options)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Open a Parquet file, and turn any failure to read it into a message that names it."""
    try:
        with pq.ParquetFile(path) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise FedtailError(f"{path} is not a readable Parquet file: {error}") from None


def _pictures(path: Path) -> Iterator[tuple[str, bytes]]:
    """Yield each image's place, for messages, and its bytes."""
    column = image_column(path)
    if column is None:
        raise FedtailError(f"{path} has no image column (a struct with `bytes`).")
    with _opened(path) as file:
        batches = file.iter_batches(_BATCH_ROWS, columns=[column])
        cells = (cell for batch in batches for cell in batch[column].to_pylist())
        for row, cell in enumerate(cells, start=1):
            yield f"at {path}, row {row}", (cell or {}).get("bytes") or b""


def _check_complete(files: Sequence[UserFile], reading: Reading) -> None:
    """Refuse the files of several data sets, or only some of the shards of one."""
    homes = sorted({file.path.parent for file in files if side_of(file) == TRAIN})
    if len(homes) > 1:
        raise FedtailError(f"Several folders hold Parquet files: {listing(homes)}. Pass one.")
    if len(files) == 1:
        return
    for file in files:
        shard = re.match(r"(.+)-\d+-of-(\d+)", file.stem)
        if shard is None:
            continue
        side_name = shard[1]
        expected = int(shard[2])
        found = sum(other.stem.startswith(f"{side_name}-") for other in files)
        if found != expected:
            raise FedtailError(
                f"{file.path.parent} has {found} of the {expected} {side_name} files. "
                "Copy the rest."
            )


def _class_names(metadata: dict[bytes, bytes] | None, column: str | None) -> list[str] | None:
    """Return the names that Hugging Face recorded for a column's numbers, if any."""
    try:
        features = json.loads((metadata or {})[b"huggingface"])["info"]["features"]
        return [str(name) for name in features[column]["names"]]
    except (KeyError, TypeError, ValueError):
        return None
