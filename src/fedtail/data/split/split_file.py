"""`split.csv`: a split written out, and read back for `--split-file`."""

import csv
from pathlib import Path

import numpy as np

from fedtail.data.dataset import NOBODY, SIDES, TRAIN, UNUSED, Array, Dataset
from fedtail.data.names import ordered_names
from fedtail.data.split.assignment import Split
from fedtail.errors import FedtailError, listing, unknown
from fedtail.spreadsheet import read_csv, to_csv

_NEEDED = ("sample", "client", "side")


def split_text(split: Split) -> str:
    """Return a row for each sample in use. `sample` counts from 0, in the data's order."""
    samples = np.flatnonzero(split.sides != UNUSED)
    # NOBODY is -1, so it picks the empty cell at the end.
    clients = np.array([*split.clients, ""], object)[split.owners[samples]].tolist()
    sides = np.array(SIDES, object)[split.sides[samples]].tolist()
    labels = split.dataset.target.names(split.dataset.labels[samples])
    rows = zip(samples.tolist(), clients, sides, labels, strict=True)
    return to_csv([(*_NEEDED, "label"), *rows])


def read_split(path: Path, dataset: Dataset) -> Split:
    """Return the split that a file lists.

    Samples that the file does not list are not used. Labels, if given, must match the data.
    """
    try:
        rows = read_csv(path)
    except (OSError, UnicodeDecodeError, csv.Error) as error:
        raise FedtailError(f"Cannot read the split file {path}: {error}") from None
    if not rows or not set(_NEEDED) <= set(rows[0]):
        raise FedtailError(f"The split file {path} needs rows with the columns {listing(_NEEDED)}.")
    clients = ordered_names(row["client"] for row in rows if row.get("client"))
    position = {name: index for index, name in enumerate(clients)}
    size = len(dataset.labels)
    owners = np.full(size, NOBODY)
    sides = np.full(size, UNUSED, np.int8)
    seen = np.zeros(size, bool)
    for number, row in enumerate(rows, start=2):
        problem = _problem_with(row, dataset, seen)
        if problem is not None:
            raise FedtailError(f"{path}, row {number}: {problem}")
        sample = int(row["sample"])
        seen[sample] = True
        sides[sample] = SIDES.index(row["side"])
        if row.get("client"):
            owners[sample] = position[row["client"]]
    return Split(dataset, clients, owners, sides, "file")


def _problem_with(row: dict[str, str], dataset: Dataset, seen: Array) -> str | None:
    """Return what is wrong with a row, or None. `seen` marks the samples of earlier rows."""
    text = row.get("sample", "")
    if not text.isdecimal() or int(text) >= len(seen):
        return f"{text!r} is not a sample number from 0 to {len(seen) - 1}."
    sample = int(text)
    if seen[sample]:
        return f"Sample {sample} is listed twice."
    side = row.get("side", "")
    if side not in SIDES:
        return str(unknown("side", side, SIDES))
    if side == SIDES[TRAIN] and not row.get("client"):
        return "A training sample needs a client."
    (label,) = dataset.target.names(dataset.labels[sample : sample + 1])
    if row.get("label") and row["label"] != label:
        return (
            f"Sample {sample} is a {row['label']!r} here but a {label!r} in the data. "
            "The file was made for other data."
        )
    return None
