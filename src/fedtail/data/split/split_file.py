"""`split.csv`: a split written out, and read back for `--split-file`."""

import csv
from pathlib import Path

import numpy as np

from fedtail.data.dataset import NOBODY, SIDES, TRAIN, UNUSED, Dataset
from fedtail.data.names import ordered_names
from fedtail.data.split.assignment import Split
from fedtail.errors import FedtailError, listing, unknown
from fedtail.spreadsheet import read_csv, to_csv

_NEEDED = ("sample", "client", "side")


def split_text(split: Split) -> str:
    """A row for each sample in use. `sample` counts from 0, in the order the data is read."""
    rows = np.flatnonzero(split.sides != UNUSED)
    columns = (
        rows,
        np.array([*split.clients, ""], object)[split.owners[rows]],
        np.array(SIDES, object)[split.sides[rows]],
        np.array(split.dataset.classes, object)[split.dataset.labels[rows]],
    )
    return to_csv([(*_NEEDED, "label"), *zip(*(c.tolist() for c in columns), strict=True)])


def read_split(path: Path, dataset: Dataset) -> Split:
    """Samples that the file does not list are not used. Labels, if given, must match the data."""
    try:
        rows = read_csv(path)
    except (OSError, UnicodeDecodeError, csv.Error) as error:
        raise FedtailError(f"Cannot read the split file {path}: {error}") from None
    if not rows or not set(_NEEDED) <= set(rows[0]):
        raise FedtailError(f"The split file {path} needs rows with the columns {listing(_NEEDED)}.")
    clients = ordered_names(row["client"] for row in rows if row.get("client"))
    position = {"": NOBODY} | {name: index for index, name in enumerate(clients)}
    size = len(dataset.labels)
    owners, sides, seen = (
        np.full(size, NOBODY),
        np.full(size, UNUSED, np.int8),
        np.zeros(size, bool),
    )
    for number, row in enumerate(rows, start=2):
        text, client, side = (row.get(name, "") for name in _NEEDED)
        sample = int(text) if text.isdecimal() else size
        problem = ""
        if sample >= size:
            problem = f"{text!r} is not a sample number from 0 to {size - 1}."
        elif seen[sample]:
            problem = f"Sample {sample} is listed twice."
        elif side not in SIDES:
            problem = str(unknown("side", side, SIDES))
        elif side == SIDES[TRAIN] and not client:
            problem = "A training sample needs a client."
        elif row.get("label", "") not in ("", label := dataset.classes[dataset.labels[sample]]):
            problem = (
                f"Sample {sample} is a {row['label']!r} here but a {label!r} in the data. "
                "The file was made for other data."
            )
        if problem:
            raise FedtailError(f"{path}, row {number}: {problem}")
        seen[sample], owners[sample], sides[sample] = True, position[client], SIDES.index(side)
    return Split(dataset, clients, owners, sides, "file")
