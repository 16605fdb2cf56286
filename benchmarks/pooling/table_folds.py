"""The tables of the study, their two halves, and the folds that every method is scored on."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold, train_test_split

LABEL, SITE, GROUP = "label", "site", "recording"
_OTHER_LABELS = {"cover_type": LABEL, "severity": LABEL}
#: The stroke trial's finer site, which is no input.
_UNUSED = "hospital"

HALVES = {
    "tuning": [
        "ann-thyroid",
        "covertype",
        "eicu-demo-discharge",
        "gusto",
        "heart-disease",
        "mi-lethal",
        "page-blocks",
        "steel-plates",
        "wine-quality",
    ],
    "held out": [
        "arrhythmia",
        "ctg10",
        "hcv",
        "mammography",
        "nsl-kdd",
        "shuttle",
        "stroke",
        "thyroid0387",
        "yeast",
    ],
}
HALF_OF = {table: half for half, tables in HALVES.items() for table in tables}

FOLDS = 5
#: A larger table is thinned to this many rows, keeping its class shares.
MOST_ROWS = 12_000
#: From this many rows up, only the first two folds are scored.
LARGE_ROWS = 3_000


@dataclass(frozen=True)
class Fold:
    table: str
    half: str
    number: int
    train: pd.DataFrame
    test: pd.DataFrame


def table_path(folder: Path, table: str) -> Path:
    """Return a table's CSV file, which may be gzipped."""
    for path in (folder / f"{table}.csv", folder / f"{table}.csv.gz"):
        if path.exists():
            return path
    raise SystemExit(f"{folder} has no {table}.csv. Name the tables that it has with --table.")


def whole_table(path: Path) -> pd.DataFrame:
    """Read all of a table's rows, with the class as text in `LABEL`."""
    rows = pd.read_csv(path).rename(columns=_OTHER_LABELS).drop(columns=_UNUSED, errors="ignore")
    return rows.astype({LABEL: str})


def read_table(path: Path) -> pd.DataFrame:
    """Read a table, thin it, and leave out the classes with fewer rows than there are folds."""
    rows = _without_tiny_classes(whole_table(path))
    if len(rows) > MOST_ROWS:
        rows, _ = train_test_split(rows, train_size=MOST_ROWS, stratify=rows[LABEL], random_state=0)
    return _without_tiny_classes(rows).sort_index()


def folds_of(folder: Path, table: str) -> list[Fold]:
    """Cut a table into stratified folds that keep groups whole."""
    rows = read_table(table_path(folder, table))
    if GROUP in rows:
        splitter = StratifiedGroupKFold(FOLDS, shuffle=True, random_state=0)
    else:
        splitter = StratifiedKFold(FOLDS, shuffle=True, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        splits = list(splitter.split(rows, rows[LABEL], rows.get(GROUP)))
    if len(rows) >= LARGE_ROWS:
        splits = splits[:2]
    return [
        Fold(table, HALF_OF[table], number, rows.iloc[train], rows.iloc[test])
        for number, (train, test) in enumerate(splits)
    ]


def inputs_of(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the columns that a model may see."""
    return rows.drop(columns=[LABEL, SITE, GROUP], errors="ignore")


def _without_tiny_classes(rows: pd.DataFrame) -> pd.DataFrame:
    sizes = rows[LABEL].map(rows[LABEL].value_counts())
    return rows[sizes >= FOLDS]
