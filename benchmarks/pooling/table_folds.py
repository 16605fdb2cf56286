"""The tables of the study, their two halves, and the folds that every method is scored on."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold, train_test_split

LABEL, SITE, GROUP = "label", "site", "recording"
_OTHER_LABELS = {"cover_type": LABEL, "severity": LABEL}

#: They alternate between the two halves, and the first is for tuning.
TABLES = [
    "ann-thyroid",
    "arrhythmia",
    "covertype",
    "ctg10",
    "eicu-demo-discharge",
    "hcv",
    "heart-disease",
    "mammography",
    "mi-lethal",
    "nsl-kdd",
    "page-blocks",
    "shuttle",
    "steel-plates",
    "thyroid0387",
    "wine-quality",
    "yeast",
]
WORST_GRADE = "heart-disease, grade 4"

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


def all_folds(folder: Path) -> Iterator[Fold]:
    """Yield every fold of the study."""
    for path, half in halves(folder).items():
        yield from folds_of(path, half)
    if (folder / "heart-disease.csv").exists():
        yield from worst_grade_folds(folder)


def halves(folder: Path) -> dict[Path, str]:
    """Return the half of each of the study's tables that is in the folder."""
    paths = [path for path in sorted(folder.glob("*.csv*")) if table_name(path) in TABLES]
    return {path: ("tuning", "held out")[TABLES.index(table_name(path)) % 2] for path in paths}


def table_name(path: Path) -> str:
    return path.name.split(".")[0]


def read_table(path: Path) -> pd.DataFrame:
    """Read a table, thin it, and leave out the classes with fewer rows than there are folds."""
    rows = pd.read_csv(path).rename(columns=_OTHER_LABELS)
    rows[LABEL] = rows[LABEL].astype(str)
    rows = _without_tiny_classes(rows)
    if len(rows) > MOST_ROWS:
        rows, _ = train_test_split(rows, train_size=MOST_ROWS, stratify=rows[LABEL], random_state=0)
    return _without_tiny_classes(rows).sort_index()


def folds_of(path: Path, half: str) -> list[Fold]:
    """Cut a table into stratified folds that keep groups whole."""
    rows = read_table(path)
    if GROUP in rows:
        splitter = StratifiedGroupKFold(FOLDS, shuffle=True, random_state=0)
    else:
        splitter = StratifiedKFold(FOLDS, shuffle=True, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        splits = list(splitter.split(rows, rows[LABEL], rows.get(GROUP)))
    if len(rows) >= LARGE_ROWS:
        splits = splits[:2]
    return [
        Fold(table_name(path), half, number, rows.iloc[train], rows.iloc[test])
        for number, (train, test) in enumerate(splits)
    ]


def worst_grade_folds(folder: Path) -> list[Fold]:
    """Return Heart Disease's folds as a task of two classes: grade 4, and the rest."""

    def two_classes(rows: pd.DataFrame) -> pd.DataFrame:
        return rows.assign(**{LABEL: rows[LABEL].where(rows[LABEL] == "4", "rest")})

    return [
        Fold(WORST_GRADE, "neither", fold.number, two_classes(fold.train), two_classes(fold.test))
        for fold in folds_of(folder / "heart-disease.csv", "tuning")
    ]


def inputs_of(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the columns that a model may see."""
    return rows.drop(columns=[LABEL, SITE, GROUP], errors="ignore")


def _without_tiny_classes(rows: pd.DataFrame) -> pd.DataFrame:
    sizes = rows[LABEL].map(rows[LABEL].value_counts())
    return rows[sizes >= FOLDS]
