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

from fedtail.data.dataset import SIDE_NAMES, TEST, TRAIN
from fedtail.data.read.images.labelled import LabelledImages
from fedtail.data.read.reading import Reading
from fedtail.data.read.tables.cells import Cells
from fedtail.data.read.tables.frames import from_arrow
from fedtail.data.read.tables.roles import take_roles
from fedtail.data.read.user_files import UserFile
from fedtail.errors import FedtailError, listing

_LABELS = ("label", "fine_label", "labels")
_BATCH_ROWS = 256


def image_column(path: Path) -> str | None:
    with _opened(path) as file:
        return next((f.name for f in file.schema_arrow if "bytes: " in str(f.type)), None)


def parquet_album(files: Sequence[UserFile], wanted: Reading) -> LabelledImages:
    """A file's name or folder gives its side. A side with no labels is left out."""
    _check_complete(files)
    files = sorted(files, key=_side)
    with _opened(files[0].path) as first:
        schema = first.schema_arrow
    label = wanted.options.label or next((name for name in _LABELS if name in schema.names), None)
    wanted = replace(wanted, options=wanted.options.model_copy(update={"label": label}))
    tables, notices = {}, []
    for file in files:
        with _opened(file.path) as opened:
            plain = [f.name for f in opened.schema_arrow if not pa.types.is_nested(f.type)]
            table = opened.read(plain)
        hidden = wanted.labelled and label in plain and set(table[label].to_pylist()) <= {-1, None}
        if hidden and _side(file) == TEST:
            notices.append(f"Left out {file.name}, whose labels are not published.")
        else:
            tables[file] = table
    try:
        whole = pa.concat_tables(tables.values())
    except pa.ArrowException:
        raise FedtailError(
            f"The files {listing(tables, 3)} do not have the same columns."
        ) from None
    home = str(files[0] if len(files) == 1 else files[0].path.parent)
    cells = (
        from_arrow(whole, home)
        if whole.num_columns
        else Cells(home, np.arange(1, whole.num_rows + 1), {})
    )
    roles = take_roles(cells, wanted)
    kept = np.isin(cells.rows, roles.cells.rows)
    sides = np.concatenate([np.full(len(own), _side(f), np.int8) for f, own in tables.items()])
    fields = {**roles.fields, "sides": sides[kept]}
    if wanted.labelled and (classes := _class_names(schema.metadata, cells.find(label or ""))):
        numbers = np.array([int(name) for name in fields["classes"]])
        if not 0 <= numbers.min() <= numbers.max() < len(classes):
            raise FedtailError(
                f"Labels run from {numbers.min()} to {numbers.max()}, but {home} names "
                f"{len(classes)} classes."
            )
        fields |= {"labels": numbers[fields["labels"]], "classes": classes}

    def pictures() -> Iterator[tuple[str, bytes]]:
        every = (picture for file in tables for picture in _pictures(file.path))
        return (picture for picture, used in zip(every, kept, strict=True) if used)

    return LabelledImages(pictures, fields, notices + roles.notices, files)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with pq.ParquetFile(path) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise FedtailError(f"{path} is not a readable Parquet file: {error}") from None


def _pictures(path: Path) -> Iterator[tuple[str, bytes]]:
    if (column := image_column(path)) is None:
        raise FedtailError(f"{path} has no image column (a struct with `bytes`).")
    with _opened(path) as file:
        batches = file.iter_batches(_BATCH_ROWS, columns=[column])
        cells = (cell for batch in batches for cell in batch[column].to_pylist())
        for row, cell in enumerate(cells, start=1):
            yield f"at {path}, row {row}", (cell or {}).get("bytes") or b""


def _side(file: UserFile) -> int:
    words = re.findall("[a-z]+", str(file.name).lower())
    return next((SIDE_NAMES[word] for word in reversed(words) if word in SIDE_NAMES), TRAIN)


def _check_complete(files: Sequence[UserFile]) -> None:
    homes = sorted({f.path.parent for f in files if _side(f) == TRAIN})
    if len(homes) > 1:
        raise FedtailError(f"Several folders hold Parquet files: {listing(homes)}. Pass one.")
    for file in files if len(files) > 1 else ():
        if shard := re.match(r"(.+)-\d+-of-(\d+)", file.stem):
            found = sum(other.stem.startswith(f"{shard[1]}-") for other in files)
            if found != int(shard[2]):
                raise FedtailError(
                    f"{file.path.parent} has {found} of the {int(shard[2])} {shard[1]} files. "
                    "Copy the rest."
                )


def _class_names(metadata: dict[bytes, bytes] | None, column: str | None) -> list[str] | None:
    try:
        features = json.loads((metadata or {})[b"huggingface"])["info"]["features"]
        return [str(name) for name in features[column]["names"]]
    except (KeyError, TypeError, ValueError):
        return None
