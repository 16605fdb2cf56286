"""Measure what the average site sends and receives in a run of `direct` with masks.

    python benchmarks/pooling/traffic.py TABLES

Each whole table is run on its own sites, and again with an invented group column, in which a
patient has three rows of one site and class.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import pandas as pd
from table_folds import LABEL, SITE, table_path, whole_table

import fedtail

_TABLES = ("heart-disease", "gusto", "stroke", "covertype")
_VISITS = 3


def with_patients(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the rows with a column of invented patients."""
    patients = rows.groupby([SITE, LABEL]).cumcount() // _VISITS
    return rows.assign(patient=rows.groupby([SITE, LABEL, patients]).ngroup())


def traffic(rows: pd.DataFrame, **options: str) -> dict[str, int]:
    """Return a run's bytes for the average site, its exchanges, and the size of its model."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        roles = {"label": LABEL, "client_column": SITE, **options}
        result = fedtail.run(data=rows, secure=True, workers=1, out=Path(folder, "run"), **roles)
        return {
            "site_bytes": round(sum(result.summary["bytes"].values()) / rows[SITE].nunique()),
            "exchanges": result.summary["exchanges"],
            "model_bytes": (result.path / "model.safetensors").stat().st_size,
        }


def main() -> None:
    results = Path(__file__).parent.parent / "results" / "traffic.csv"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help="a folder of CSV files")
    given = parser.parse_args()
    found = []
    for table in _TABLES:
        rows = whole_table(table_path(given.tables, table))
        facts = {"table": table, "rows": len(rows), "sites": rows[SITE].nunique()}
        found.append(facts | {"grouped": False} | traffic(rows))
        grouped = traffic(with_patients(rows), group_column="patient")
        found.append(facts | {"grouped": True} | grouped)
    pd.DataFrame(found).to_csv(results, index=False)
    print(pd.DataFrame(found).to_string(index=False))


if __name__ == "__main__":
    main()
