"""For a rehearsal: each client's samples in files of its own, as a real site would have them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from fedtail import files
from fedtail.config.schema import Config, Data
from fedtail.data.dataset import NOBODY, SIDES, TEST, TRAIN, UNUSED, VALIDATION, Array, Dataset
from fedtail.data.patients.headers import names_patient_id
from fedtail.data.read.tables.label_marks import GIVEN_LABEL
from fedtail.data.split.assignment import Split
from fedtail.data.subgroups import ValueCounts
from fedtail.data.targets import UNKNOWN
from fedtail.store.model_file import reading_of

_NPZ_NAMES = {TRAIN: "train", VALIDATION: "val", TEST: "test"}
_MICROSECONDS_A_DAY = 86_400_000_000


def site_owners(split: Split) -> Array:
    """Return each sample's site. Held-out samples that are nobody's go to the clients in turn."""
    owners = split.owners.copy()
    loose = (owners == NOBODY) & (split.sides != UNUSED)
    owners[loose] = np.resize(np.flatnonzero(split.tallies.any(axis=1)), loose.sum())
    return np.where(split.sides == UNUSED, NOBODY, owners)


def sites_split_alone(split: Split, config: Config) -> bool:
    """Return whether sites that get all their samples would arrive at this split by themselves."""
    data = config.data
    dataset = split.dataset
    cut = config.partition.imbalance or data.validation_per_class or data.test_clients
    has_sides = dataset.sides is not None and dataset.sides.any()
    # Only a simulation can see that a class would be held out at every site that has it.
    has_thin_class = split.counts.sum(axis=0).min() <= 1
    needs_help = cut or has_sides or has_thin_class or dataset.groups is not None
    # The dealt files lack the patient ids that a private run holds out by.
    needs_help = needs_help or any(map(names_patient_id, dataset.identifiers))
    return split.type == "natural" and not needs_help


def reading_options(dataset: Dataset, config: Config) -> dict[str, Any]:
    """Return the data options under which the dealt files give the same columns again."""
    options: dict[str, Any] = dict.fromkeys(("client_column", "decimal", "image_size"))
    options |= dict.fromkeys(("ignore", "keep", "categorical", "test_clients"), ())
    options |= dict.fromkeys(("test_source", "split_file", "validation_per_class", "label"))
    # The dealt files are corrected already, and only the model must still know how.
    options["rehearsed"] = json.dumps(reading_of(config.data), ensure_ascii=False)
    options |= dict.fromkeys(("rename", "map", "rescale"))
    options["missing"] = config.data.missing_marks
    if dataset.images is not None:
        options["image_size"] = config.data.image_size
    if dataset.kind != "table":
        options["label_separator"] = None
    else:
        options["label"] = config.data.label or GIVEN_LABEL
        if dataset.target.multi_label and config.data.label is None:
            options["label"] = f"{GIVEN_LABEL}*"
        options["keep"] = tuple(column.name for column in dataset.columns)
        options["categorical"] = tuple(c.name for c in dataset.columns if c.categories is not None)
    return options


def deal(dataset: Dataset, rows: Array, sides: Array | None, options: Data, stem: Path) -> Path:
    """Write these rows, whole or side by side, and return the path for the site's `data`."""
    if sides is None:
        by_side = {TRAIN: rows}
    else:
        by_side = {side: rows[sides[rows] == side] for side in _NPZ_NAMES}
    by_side = {side: side_rows for side, side_rows in by_side.items() if len(side_rows)}
    if options.label is None:
        path = stem.with_name(f"{stem.name}.npz")
        _write_arrays(dataset, by_side, path)
        return path
    _write_tables(dataset, by_side, options, stem)
    return stem


def in_order_read(dataset: Dataset, rows: Array, sides: Array | None) -> Array:
    """Return these rows in the order that a site reads them from `deal`'s files."""
    if sides is None:
        return rows
    # A folder's tables are read in the order of their names, and an `.npz` file's arrays by side.
    order = np.array(SIDES)[sides[rows]] if dataset.kind == "table" else sides[rows]
    return rows[np.argsort(order, kind="stable")]


def deal_groups(dataset: Dataset, rows: Array, stem: Path) -> Path:
    """Write these rows' groups, and return the path."""
    assert dataset.groups is not None
    path = stem.with_name(f"{stem.name}-groups.npy")
    with files.replacing(path) as stream:
        np.save(stream, dataset.groups[rows])
    return path


@dataclass(frozen=True)
class Dealt:
    """What a rehearsal's site takes from the simulation, in place of working it out alone."""

    #: Each of its samples' fold, patient, and value in each column that makes subgroups.
    folds: Array | None = None
    patients: Array | None = None
    subgroups: Mapping[str, Array] = field(default_factory=dict)
    #: Where the data has no sites of its own: the categories that may be named, and the site's
    #: share of the subgroups' counts.
    categories: Sequence[Sequence[str]] | None = None
    subgroup_counts: ValueCounts | None = None


def write_dealt(dealt: Dealt, stem: Path) -> Path:
    """Write what a site is told, and return the path for its `dealt`."""
    path = stem.with_name(f"{stem.name}-scoring.npz")
    arrays: dict[str, Any] = {
        "folds": dealt.folds,
        "columns": list(dealt.subgroups),
        "values": list(dealt.subgroups.values()),
        "names": json.dumps([dealt.categories, dealt.subgroup_counts]),
    }
    if dealt.patients is not None:
        arrays["patients"] = dealt.patients
    with files.replacing(path) as stream:
        np.savez(stream, **arrays)
    return path


def read_dealt(path: Path) -> Dealt:
    """Return what `write_dealt` wrote."""
    with np.load(path, allow_pickle=False) as stored:
        subgroups = dict(zip(stored["columns"].tolist(), stored["values"], strict=True))
        names = json.loads(str(stored["names"]))
        return Dealt(stored["folds"], stored.get("patients"), subgroups, *names)


def _write_arrays(dataset: Dataset, by_side: dict[int, Array], path: Path) -> None:
    """Write one `.npz` file with the inputs and class names of each side."""
    arrays: dict[str, Any] = {}
    if dataset.target.multi_label:
        arrays["classes"] = np.array(dataset.classes)
        labels = np.where(dataset.labels == UNKNOWN, np.nan, dataset.labels)
    else:
        labels = np.array(dataset.classes)[dataset.labels]
    for side, rows in by_side.items():
        arrays[f"x_{_NPZ_NAMES[side]}"] = dataset.inputs[rows]
        arrays[f"y_{_NPZ_NAMES[side]}"] = labels[rows]
    with files.replacing(path) as stream:
        np.savez(stream, **arrays)


def _write_tables(dataset: Dataset, by_side: dict[int, Array], options: Data, folder: Path) -> None:
    """Write a Parquet file for each side, which these options can read."""
    files.make_folder(folder)
    for side, rows in by_side.items():
        columns = {}
        for index, column in enumerate(dataset.columns):
            columns[column.name] = _cells(dataset, rows, index)
        columns |= {
            name: pa.array(texts[rows], pa.string()) for name, texts in dataset.texts.items()
        }
        if dataset.images is not None:
            columns[dataset.image_column or ""] = _write_images(dataset.images, rows, folder)
        columns |= _label_columns(dataset, rows, options)
        with files.replacing(folder / f"{SIDES[side]}.parquet") as stream:
            pq.write_table(pa.table(columns), stream)


def _write_images(images: Array, rows: Array, tables: Path) -> list[str]:
    """Write these rows' images beside a folder of tables, and return their paths from there."""
    folder = tables.with_name(f"{tables.name}-images")
    files.make_folder(folder)
    for row in rows:
        pixels = images[row]
        image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
        with files.appending(folder / f"{row}.png") as stream:
            image.save(stream, "PNG")
    return [f"../{folder.name}/{row}.png" for row in rows]


def _label_columns(dataset: Dataset, rows: Array, options: Data) -> dict[str, Any]:
    """Return the labels as class names, as joined names, or as a column of marks for each."""
    labels, classes, label = dataset.labels[rows], np.array(dataset.classes), options.label or ""
    if not dataset.target.multi_label:
        return {label: classes[labels]}
    separator = options.label_separator
    if separator is not None:
        # A separator alone lists no label, where an empty cell would leave them unknown.
        listed = (classes[is_case] for is_case in dataset.target.membership(labels))
        return {label: [separator.join(names) or separator for names in listed]}
    prefix = GIVEN_LABEL if label.startswith(GIVEN_LABEL) else ""
    by_class = zip(dataset.classes, labels.T, strict=True)
    return {prefix + name: pa.array(marks, mask=marks == UNKNOWN) for name, marks in by_class}


def _cells(dataset: Dataset, rows: Array, index: int) -> Any:
    """Return some rows of a column as an Arrow array of the type that it was read from."""
    column = dataset.columns[index]
    values = dataset.inputs[rows, index]
    if column.categories is not None:
        return pa.array(np.array(column.categories, object)[values.astype(int)], pa.string())
    gaps = np.isnan(values)
    if column.type == "date":
        microseconds = (np.nan_to_num(values) * _MICROSECONDS_A_DAY).round().astype(np.int64)
        return pa.array(microseconds, pa.timestamp("us"), mask=gaps)
    if column.type == "boolean":
        return pa.array(values.astype(bool), mask=gaps)
    return pa.array(values, mask=gaps)
