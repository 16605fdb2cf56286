"""For a rehearsal: each client's samples in files of its own, as a real site would have them."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedtail.config.schema import Config
from fedtail.data.dataset import NOBODY, SIDES, TEST, TRAIN, UNUSED, VALIDATION, Array, Dataset
from fedtail.data.split.assignment import Split

_NPZ_NAMES = {TRAIN: "train", VALIDATION: "val", TEST: "test"}
_LABEL = "(label)"
_DAY = 86_400_000_000


def site_owners(split: Split) -> Array:
    """Each sample's site. Held-out samples that belong to nobody go to the clients in turn."""
    owners = split.owners.copy()
    loose = (owners == NOBODY) & (split.sides != UNUSED)
    owners[loose] = np.resize(np.flatnonzero(split.counts.sum(axis=1)), loose.sum())
    return np.where(split.sides == UNUSED, NOBODY, owners)


def sites_split_alone(split: Split, config: Config) -> bool:
    """Whether sites that get all their samples would arrive at this split by themselves."""
    data, dataset = config.data, split.dataset
    cut = config.partition.imbalance or data.validation_per_class or data.test_clients
    given = dataset.sides is not None and dataset.sides.any()
    return split.type == "natural" and not (cut or given or dataset.groups is not None)


def reading_options(dataset: Dataset, config: Config) -> dict[str, Any]:
    """The data options under which the dealt files give the same columns again."""
    options: dict[str, Any] = dict.fromkeys(
        ("client_column", "group_column", "decimal", "image_size")
    )
    options |= dict.fromkeys(("ignore", "keep", "categorical", "test_clients"), ())
    options |= dict.fromkeys(("test_source", "split_file", "validation_per_class", "label"))
    if dataset.kind == "table":
        options["label"] = config.data.label or _LABEL
        options["keep"] = tuple(column.name for column in dataset.columns)
        options["categorical"] = tuple(c.name for c in dataset.columns if c.categories is not None)
    return options


def deal(dataset: Dataset, rows: Array, sides: Array | None, label: str | None, stem: Path) -> Path:
    """Write these rows, whole or side by side, and give the path for the site's `data`."""
    parts = {TRAIN: rows} if sides is None else {s: rows[sides[rows] == s] for s in _NPZ_NAMES}
    parts = {side: own for side, own in parts.items() if len(own)}
    names = np.array(dataset.classes)
    if label is None:
        arrays: dict[str, Any] = {}
        for side, own in parts.items():
            arrays[f"x_{_NPZ_NAMES[side]}"] = dataset.inputs[own]
            arrays[f"y_{_NPZ_NAMES[side]}"] = names[dataset.labels[own]]
        np.savez(path := stem.with_name(f"{stem.name}.npz"), **arrays)
        return path
    stem.mkdir(exist_ok=True)
    for side, own in parts.items():
        columns = {
            column.name: _cells(dataset, own, index) for index, column in enumerate(dataset.columns)
        }
        table = pa.table(columns | {label: names[dataset.labels[own]]})
        pq.write_table(table, stem / f"{SIDES[side]}.parquet")
    return stem


def _cells(dataset: Dataset, rows: Array, index: int) -> Any:
    column, values = dataset.columns[index], dataset.inputs[rows, index]
    if column.categories is not None:
        return pa.array(np.array(column.categories, object)[values.astype(int)], pa.string())
    gaps = np.isnan(values)
    if column.type == "date":
        return pa.array(
            (np.nan_to_num(values) * _DAY).round().astype(np.int64), pa.timestamp("us"), mask=gaps
        )
    return pa.array(values.astype(bool) if column.type == "boolean" else values, mask=gaps)
