"""The data and options of the runs in `format-1-runs`. Changing them breaks those fixtures."""

from pathlib import Path

import numpy as np
import pandas as pd

SITES = ("east", "north", "south", "west")
_COLUMNS = {"label": "y", "client_column": "site", "device": "cpu"}

PERSONAL = {**_COLUMNS, "method": "gcl+fedper", "rounds": 3, "set": {"model.widths": [4]}}
IMAGES = {
    "method": "fedtail",
    "clients": 2,
    "rounds": 3,
    "device": "cpu",
    "set": {"model.widths": [2, 2, 2, 2, 4], "training.augment": "crop-flip"},
}
FROZEN = {"method": "fedtail", "model": "backbone", "clients": 2, "rounds": 3, "device": "cpu"}
DEFAULT = {**_COLUMNS, "data": "table.csv"}
DEPLOY_INIT = [
    *("deploy", "init", "--out", "d", "--label", "y", "--rounds", "4"),
    *("--method", "fedtail+crepa+ci", "--set", "model.widths=4"),
    *(word for site in SITES for word in ("--site", site)),
]


def table():
    """Three classes at four sites, with a number that has gaps and a category."""
    number = np.arange(132)
    label = np.array([0, 0, 0, 0, 0, 0, 1, 1, 1, 2, 2])[number % 11]
    return pd.DataFrame(
        {
            "site": np.array(SITES)[np.array([0, 1, 1, 2, 3, 3, 3])[number % 7]],
            "y": np.array(["a", "b", "c"])[label],
            "x": label + number % 5 / 4,
            "gappy": np.where(number % 6 == 0, np.nan, 100 - 8 * label + number % 13),
            "kind": np.array(["p", "q", "r"])[(number % 4 + label) % 3],
        }
    )


def images():
    """Patterned 8×8 colour images, in which class c lights up row c."""
    labels = np.array([0, 0, 0, 1, 1, 2])[np.arange(60) % 6]
    pixels = (np.arange(60 * 8 * 8 * 3) ** 2 % 61).reshape(60, 8, 8, 3).astype(np.uint8)
    pixels[np.arange(60), labels] = 250
    return pixels, labels


def write_site_tables(folder):
    for site, rows in table().groupby("site"):
        rows.drop(columns="site").to_csv(Path(folder, f"{site}.csv"), index=False)
