"""Small tables with one thing wrong, and short ways to read and check them."""

from pathlib import Path

import numpy as np
import pandas as pd

from fedtail.api.previews import partition
from fedtail.config.schema import Data
from fedtail.data.read import sources
from fedtail.data.read.reading import Reading
from fedtail.events import full_texts

ROLES = {"label": "y", "client_column": "site"}


def clinics(rows=300, seed=0):
    """Three sites of one population. The class shows in `a` and `b`, and `weight` is in kg."""
    rng = np.random.default_rng(seed)
    label = rng.choice(["well", "ill", "rare"], rows, p=[0.6, 0.3, 0.1])
    return pd.DataFrame(
        {
            "a": (rng.normal(size=rows) + 4 * (label == "ill")).round(3),
            "b": (rng.normal(size=rows) + 4 * (label == "rare")).round(3),
            "weight": rng.normal(75, 10, rows).round(1),
            "sex": rng.choice(["f", "m"], rows),
            "site": rng.choice(["north", "south", "west"], rows, p=[0.5, 0.3, 0.2]),
            "y": label,
        }
    )


def at(table, site, **columns):
    """The table with some columns changed at one site, each by a function of the column."""
    changed = table.copy()
    for name, change in columns.items():
        changed[name] = table[name].where(table["site"] != site, change(table[name]))
    return changed


def warnings_of(data, **options):
    """What `fedtail partition` warns of, apart from small test sets."""
    _, notices = partition(None, {"data": data, **ROLES, **options})
    return [text for text in notices if text.startswith("Warning") and "test sam" not in text]


def read(source, label="y", **options):
    """The data set of a file or an object."""
    if isinstance(source, str | Path):
        return sources.load(Data(source=str(source), label=label, **options))
    return sources.load(Data(source="<data>", label=label, **options), {"<data>": source})


def read_for(form, source, **options):
    """New rows, as a model of this form reads them."""
    reading = Reading(Data(source="", **options), form, labelled=False, cached=False)
    return sources.read(source, reading)


def read_text(text, name="table.csv", **options):
    Path(name).write_text(text, encoding="utf-8")
    return read(name, **options)


def cells(dataset):
    """Each column's values, with categories by name."""
    return {
        column.name: [
            value if column.categories is None else column.categories[int(value)]
            for value in dataset.inputs[:, index].tolist()
        ]
        for index, column in enumerate(dataset.columns)
    }


def labels(dataset):
    return dataset.target.names(dataset.labels)


def said(dataset):
    return " ".join(full_texts(dataset.notices))
