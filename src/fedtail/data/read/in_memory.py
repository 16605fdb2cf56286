"""Data that is already in memory: DataFrames, arrays, torch data sets, or one of them a client."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fedtail.data import names
from fedtail.data.dataset import Dataset
from fedtail.data.join import at_site, join
from fedtail.data.read.arrays import as_array, from_arrays, from_items, label_fields
from fedtail.data.read.images.labelled import LabelledImages
from fedtail.data.read.images.listed import listed_album
from fedtail.data.read.paths import joined_tables
from fedtail.data.read.reading import Reading
from fedtail.data.read.tables.frames import from_frame
from fedtail.data.read.tables.roles import Roles, take_roles
from fedtail.data.read.user_files import UserFile
from fedtail.errors import FedtailError

_LABEL, _CLIENT = "(label)", "(client)"


def read_object(data: Any, wanted: Reading) -> Dataset:
    """Samples with labels, `(samples, labels[, clients])`, or a dict of those by client."""
    if not isinstance(data, Mapping):
        found = _found(data, "the data", wanted)
        if isinstance(found, Roles):
            album = listed_album(found, None, wanted)
            return album.read(wanted) if album else joined_tables({"": found}, wanted)
        return found.read(wanted) if isinstance(found, LabelledImages) else found
    if not data:
        raise FedtailError("The data has no clients.")
    each = {str(name): _found(own, f"the data of {name}", wanted) for name, own in data.items()}
    tables = {name: own for name, own in each.items() if isinstance(own, Roles)}
    if len(tables) == len(each) > 1:
        return joined_tables(tables, wanted)
    parts: list[Dataset] = []
    for name, own in each.items():
        if isinstance(own, Roles):
            own = joined_tables({name: own}, wanted)
        elif isinstance(own, LabelledImages):
            own = own.read(replace(wanted, like=parts[0].form) if parts else wanted)
        parts.append(at_site(own, name))
    return join(parts, wanted.exact)


def _found(data: Any, where: str, wanted: Reading) -> Dataset | LabelledImages | Roles:
    labels, clients = None, None
    if (
        wanted.labelled
        and isinstance(data, tuple | list)
        and len(data) in (2, 3)
        and not isinstance(data[0], tuple)
    ):
        data, labels, clients = (*data, None)[:3]
    if hasattr(data, "columns") and hasattr(data, "to_pandas"):  # Polars and Arrow.
        data = data.to_pandas()
    if hasattr(data, "iloc") and data.ndim == 2:
        return _frame(data, labels, clients, where, wanted)
    if isinstance(data, Image.Image):
        data = [data]
    if isinstance(data, list | tuple) and data and isinstance(data[0], str | os.PathLike):
        files = [UserFile.at(Path(path).expanduser()) for path in data]
        found: Dataset | LabelledImages = replace(
            LabelledImages.of_files(files, label_fields(labels, len(files), where, wanted), []),
            files=(),
        )
    elif hasattr(data, "shape") and hasattr(data, "dtype"):
        found = from_arrays(data, labels, where, wanted)
    elif isinstance(data, Iterable) or hasattr(data, "__getitem__"):
        if labels is not None and len(data) != len(labels):
            raise FedtailError(f"{where} has {len(data):,} samples but {len(labels):,} labels.")
        found = from_items(
            data if labels is None else list(zip(data, labels, strict=True)), where, wanted
        )
    else:
        raise FedtailError(
            f"Cannot read a {type(data).__name__} as data. Give a path, a DataFrame, the pair "
            "(samples, labels), a torch data set, or a dict with one of those for each client."
        )
    if clients is None:
        return found
    owners, sites = names.encode_all(
        map(str, as_array(clients, where).ravel().tolist()), wanted.exact
    )
    if len(owners) != len(labels):  # type: ignore[arg-type]
        raise FedtailError(f"{where} has {len(owners):,} clients' names, and needs one a sample.")
    if isinstance(found, LabelledImages):
        return replace(found, fields={**found.fields, "owners": owners, "sites": sites})
    return replace(found, owners=owners, sites=sites)


def _frame(frame: Any, labels: Any, clients: Any, where: str, wanted: Reading) -> Roles:
    for option, name, values in (("label", _LABEL, labels), ("client_column", _CLIENT, clients)):
        if values is None:
            continue
        if len(values) != len(frame):
            raise FedtailError(
                f"{where} has {len(frame):,} rows but {len(values):,} {name[1:-1]}s."
            )
        # A Series that is also a column of the frame must not be learned from.
        own = getattr(values, "name", None)
        frame = frame.drop(columns=[own], errors="ignore").assign(
            **{name: np.asarray(values).ravel()}
        )
        wanted = replace(wanted, options=wanted.options.model_copy(update={option: name}))
    return take_roles(from_frame(frame, where), wanted)
