"""Images in Parquet files, laid out as on Hugging Face."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np

from fedtail.data.cache import cached
from fedtail.data.dataset import TEST, TRAIN, VALIDATION, Array, Dataset, encode, image_set
from fedtail.errors import FedtailError, listing, unknown

_PREFIXES = {"train": TRAIN, "validation": VALIDATION, "test": TEST}
_LABELS = ("label", "fine_label", "labels")


def find_parquet(folder: Path) -> list[Path]:
    """The split files in a folder, or in the one subfolder that has any."""
    for pattern in ("train*.parquet", "*/train*.parquet"):
        homes = sorted({path.parent for path in folder.glob(pattern)})
        if len(homes) > 1:
            raise FedtailError(f"Several folders hold Parquet files: {listing(homes)}. Pass one.")
        if homes:
            return [
                path for side in _PREFIXES for path in sorted(homes[0].glob(f"{side}*.parquet"))
            ]
    return []


def read_parquet(paths: list[Path], label: str | None) -> Dataset:
    """Decode the files that `find_parquet` found."""
    for path in paths:
        stem, separator, total = path.stem.rpartition("-of-")
        if separator and total.isdigit():
            side = stem.rpartition("-")[0]
            found = sum(other.name.startswith(f"{side}-") for other in paths)
            if found != int(total):
                raise FedtailError(
                    f"{path.parent} has {found} of the {int(total)} {side} files. Copy the rest."
                )
    options = ["parquet", [path.name for path in paths], label]
    return cached(paths, options, lambda: _read(paths, label))


def _read(paths: list[Path], label: str | None) -> Dataset:
    import pyarrow as pa
    import pyarrow.parquet as pq

    images: list[Array] = []
    labels: list[Any] = []
    sides: list[int] = []
    classes = None
    for path in paths:
        try:
            table = pq.read_table(path)
        except (pa.ArrowException, OSError) as error:
            raise FedtailError(f"{path} is not a readable Parquet file: {error}") from None
        pictures = [field.name for field in table.schema if "bytes: " in str(field.type)]
        if not pictures:
            raise FedtailError(f"{path} has no image column (a struct with `bytes`).")
        column = label or next((name for name in _LABELS if name in table.column_names), "label")
        if column not in table.column_names:
            raise FedtailError(f"{path}: {unknown('label column', column, table.column_names)}")
        if table[column].null_count:
            raise FedtailError(f"{path} has {table[column].null_count} rows with no {column}.")
        classes = classes or _class_names(table.schema.metadata, column)
        for row, cell in enumerate(table[pictures[0]].to_pylist(), start=1):
            images.append(_decode(cell, f"{path}, row {row}", images[0] if images else None))
        labels += table[column].to_pylist()
        sides += [next(s for p, s in _PREFIXES.items() if path.name.startswith(p))] * len(table)
    if not images:
        raise FedtailError(f"The Parquet files in {paths[0].parent} have no rows.")
    if not isinstance(labels[0], int):
        codes, classes = encode([str(value) for value in labels])
        labels = codes.tolist()
    stacked, targets, where = np.stack(images), np.array(labels), np.array(sides)
    return image_set(
        {side: (stacked[where == side], targets[where == side]) for side in sorted(set(sides))},
        classes,
    )


def _class_names(metadata: dict[bytes, bytes] | None, column: str) -> list[str] | None:
    try:
        features = json.loads((metadata or {})[b"huggingface"])["info"]["features"]
        return [str(name) for name in features[column]["names"]]
    except (KeyError, TypeError, ValueError):
        return None


def _decode(cell: Any, where: str, first: Array | None) -> Array:
    from PIL import Image

    try:
        with Image.open(io.BytesIO(cell["bytes"])) as image:
            if image.mode.startswith(("I", "F")):
                raise FedtailError(f"The image at {where} has more than 8 bits a channel.")
            pixels = np.asarray(image.convert("L" if image.mode in ("1", "L", "LA") else "RGB"))
    except (OSError, TypeError, ValueError, SyntaxError, Image.DecompressionBombError):
        raise FedtailError(f"The image at {where} is damaged or missing.") from None
    if first is not None and pixels.shape != first.shape:
        raise FedtailError(
            f"The image at {where} has shape {pixels.shape}, and the first has {first.shape}. "
            "All images must have the same size and channels."
        )
    return pixels
