"""Data that is already in memory: DataFrames, arrays and torch data sets.

In Python, `data` can be a DataFrame, `(samples, labels)`, `(samples, labels, clients)`, a torch
data set, or a dict of these by site. Several labels are a 2-D array or a DataFrame of 0, 1 and NaN.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from fedtail.config.validation import with_changes
from fedtail.data import limits, names
from fedtail.data.dataset import Dataset
from fedtail.data.join import at_site, join
from fedtail.data.read.arrays import as_array, from_arrays, from_items, label_fields
from fedtail.data.read.images.decode import LabelledImages
from fedtail.data.read.images.listed import images_in_table
from fedtail.data.read.mixed_inputs import images_to_join, with_images
from fedtail.data.read.paths import joined_tables
from fedtail.data.read.reading import Reading
from fedtail.data.read.tables.frames import from_frame
from fedtail.data.read.tables.label_marks import GIVEN_LABEL
from fedtail.data.read.tables.mending import refuse_mends
from fedtail.data.read.tables.roles import Roles, take_roles
from fedtail.data.read.user_files import UserFile
from fedtail.errors import FedtailError

#: The names of the columns that hold clients and groups which were given beside a DataFrame.
_CLIENT, _GROUP = "(client)", "(group)"


class GivenSamples(NamedTuple):
    """Samples, with each one's label and perhaps its client and its group."""

    samples: Any
    labels: Any
    clients: Any = None
    groups: Any = None


def read_object(data: Any, reading: Reading) -> Dataset:
    """Return a data set from labelled samples, `(samples, labels[, clients])`, or a dict."""
    if reading.form is not None and reading.form.kind == "table":
        data = _as_frame_if_texts(data, reading)
        data = _as_frame_if_records(
            data, [*(column.name for column in reading.form.columns), *reading.form.texts]
        )
    if isinstance(data, Mapping):
        return _read_by_client(data, reading)
    found = _recognise(data, "the data", reading)
    if isinstance(found, Dataset):
        return found
    if isinstance(found, LabelledImages):
        return found.read(reading)
    tables = {"the data": found}
    mixed = _with_any_images(tables, reading)
    images = None if mixed else images_in_table(found, None, reading)
    if images is not None:
        return images.read(reading)
    return joined_tables(mixed or tables, reading)


def _with_any_images(tables: dict[str, Roles], reading: Reading) -> dict[str, Roles] | None:
    """Return the tables with the images that they list, if those join their other inputs."""
    listed = images_to_join(tables, {}, reading)
    return with_images(tables, listed, reading) if listed else None


def _as_frame_if_texts(data: Any, reading: Reading) -> Any:
    """Return a DataFrame for a list or a Series of texts, if one text is all that a model takes."""
    import pandas as pd

    form = reading.form
    if form is None or form.columns or form.image is not None or len(form.texts) != 1:
        return data
    if reading.labelled and isinstance(data, tuple) and len(data) in (2, 3):
        return (_as_frame_if_texts(data[0], replace(reading, labelled=False)), *data[1:])
    is_sequence = isinstance(data, list | tuple | pd.Series | np.ndarray)
    if not is_sequence or (isinstance(data, pd.Series) and form.texts[0] in data.index):
        return data
    if pd.api.types.infer_dtype(data, skipna=True) != "string":
        return data
    return pd.DataFrame({form.texts[0]: list(data)})


def _as_frame_if_records(data: Any, columns: Sequence[str]) -> Any:
    """Return a DataFrame for one row as a dict or Series, a list of dicts, or a dict of columns."""
    import pandas as pd

    def names_columns(record: Any) -> bool:
        keys = record.keys() if isinstance(record, Mapping | pd.Series) else ()
        return any(map(names.Finder(columns), map(str, keys)))

    if isinstance(data, list) and data and all(map(names_columns, data)):
        return pd.DataFrame(data, dtype=object)
    if not names_columns(data):
        return data
    if all(np.ndim(value) == 0 for value in dict(data).values()):
        return pd.DataFrame([dict(data)])
    try:
        # As objects, whole numbers beside a None keep every digit.
        has_lists = any(isinstance(cells, list | tuple) for cells in dict(data).values())
        return pd.DataFrame(data, dtype=object if has_lists else None)
    except ValueError as error:
        raise FedtailError(f"Cannot make a table of these columns: {error}") from None


def _read_by_client(data: Mapping[Any, Any], reading: Reading) -> Dataset:
    """Return one data set from each client's data."""
    if not data:
        raise FedtailError("The data has no clients.")
    by_client = {
        str(name): _recognise(samples, f"the data of {name}", replace(reading, site=str(name)))
        for name, samples in data.items()
    }
    tables = {name: found for name, found in by_client.items() if isinstance(found, Roles)}
    if len(tables) == len(by_client) > 1:
        return joined_tables(_with_any_images(tables, reading) or tables, reading)
    parts: list[Dataset] = []
    for name, found in by_client.items():
        if isinstance(found, Roles):
            part = joined_tables({name: found}, reading)
        elif isinstance(found, LabelledImages):
            part = found.read(replace(reading, form=parts[0].form) if parts else reading)
        else:
            part = found
        parts.append(at_site(part, name))
    return join(parts, reading.exact, reading.unlisted)


def _recognise(data: Any, where: str, reading: Reading) -> Dataset | LabelledImages | Roles:
    """Return a data set, images that are yet to be decoded, or a table that is yet to be read."""
    could_be_columns = isinstance(data, tuple | list) and len(data) in (2, 3)
    if reading.labelled and could_be_columns and not isinstance(data[0], tuple):
        data = GivenSamples(*data)
    given = data if isinstance(data, GivenSamples) else GivenSamples(data, None)
    data, labels, clients, groups = given
    if hasattr(data, "columns") and hasattr(data, "to_pandas"):  # Polars and Arrow.
        is_arrow = hasattr(data, "__arrow_c_stream__")
        # Whole numbers beside a null would become floats, and long ids would lose digits.
        data = data.to_pandas(integer_object_nulls=True) if is_arrow else data.to_pandas()
    if hasattr(data, "toarray"):  # SciPy's sparse matrices.
        limits.check(data.shape[-1], limits.COLUMNS, "columns", where)
        data = data.toarray()
    if hasattr(labels, "toarray"):
        labels = labels.toarray()
    if hasattr(data, "iloc") and data.ndim == 2:
        return _frame_roles(GivenSamples(data, labels, clients, groups), where, reading)

    if reading.form is None:
        refuse_mends(reading.options, where)
    found = _samples(data, labels, where, reading)
    fields: dict[str, Any] = {}
    if clients is not None:
        client_names = _one_a_sample(clients, labels, "clients' names", where)
        fields["owners"], fields["sites"] = names.encode_all(client_names, reading.exact)
    if groups is not None:
        ids = _one_a_sample(groups, labels, "groups", where)
        fields["groups"] = names.id_hashes(ids, reading.exact)
    if isinstance(found, LabelledImages):
        return replace(found, fields={**found.fields, **fields})
    return replace(found, **fields)


def _one_a_sample(values: Any, labels: Any, what: str, where: str) -> list[str]:
    """Return values as text, or refuse them unless there are as many as there are labels."""
    texts = list(map(str, as_array(values, where).ravel().tolist()))
    if labels is None or len(texts) != len(labels):
        raise FedtailError(f"{where} has {len(texts):,} {what}, and needs one a sample.")
    return texts


def _samples(data: Any, labels: Any, where: str, reading: Reading) -> Dataset | LabelledImages:
    """Return the samples in an array, a list of paths, or anything that gives them one by one."""
    if isinstance(data, Image.Image):
        data = [data]
    if isinstance(data, list | tuple) and data and isinstance(data[0], str | os.PathLike):
        files = [UserFile.at(Path(path).expanduser()) for path in data]
        fields = label_fields(labels, len(files), where, reading)
        # The labels are in no file, so the files must not identify a cache entry.
        return replace(LabelledImages.of_files(files, fields, []), files=())
    if hasattr(data, "shape") and hasattr(data, "dtype"):
        return from_arrays(data, labels, where, reading)
    if not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise FedtailError(
            f"Cannot read a {type(data).__name__} as data. Give a path, a DataFrame, the pair "
            "(samples, labels), a torch data set, or a dict with one of those for each client."
        )
    if labels is None:
        return from_items(data, where, reading)
    if len(data) != len(labels):
        raise FedtailError(f"{where} has {len(data):,} samples but {len(labels):,} labels.")
    return from_items(list(zip(data, labels, strict=True)), where, reading)


def _frame_roles(given: GivenSamples, where: str, reading: Reading) -> Roles:
    """Return a DataFrame's roles. Labels, clients and groups that come beside it become columns."""
    frame, labels, clients, groups = given
    columns = {}
    if labels is not None and as_array(labels, where).shape[1:] > (1,):
        import pandas as pd

        for name, marks in pd.DataFrame(labels).items():
            frame = frame.drop(
                columns=[name] if hasattr(labels, "columns") else [], errors="ignore"
            )
            frame = _with_column(frame, f"{GIVEN_LABEL}{name}", marks.to_numpy(), "labels", where)
        columns["label"] = f"{GIVEN_LABEL}*"
    elif labels is not None:
        frame = _with_column(frame, GIVEN_LABEL, labels, "labels", where)
        columns["label"] = GIVEN_LABEL
    if clients is not None:
        frame = _with_column(frame, _CLIENT, clients, "clients", where)
        columns["client_column"] = _CLIENT
    if groups is not None:
        frame = _with_column(frame, _GROUP, groups, "groups", where)
        columns["group_column"] = _GROUP
    options = with_changes(reading.options, "data", columns)
    return take_roles(from_frame(frame, where, options), replace(reading, options=options))


def _with_column(frame: Any, name: str, values: Any, what: str, where: str) -> Any:
    """Return the frame with one more column."""
    if len(values) != len(frame):
        raise FedtailError(f"{where} has {len(frame):,} rows but {len(values):,} {what}.")
    # A Series that is also a column of the frame must not be learned from.
    frame = frame.drop(columns=[getattr(values, "name", None)], errors="ignore")
    cells = values.array if hasattr(values, "array") else np.asarray(values).ravel()
    return frame.assign(**{name: cells})
