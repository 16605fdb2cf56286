"""The table of benchmarks/regression.py."""

import pandas as pd

from pages.reading import RESULTS, markdown


def _difference(value: float) -> str:
    return "–" if pd.isna(value) else f"{value:.0e}"


def agreement() -> str:
    found = pd.read_csv(RESULTS / "regression.csv")
    rows = [
        [
            row["table"],
            f"`{row['penalty']}`",
            row["coefficients"],
            _difference(row["estimates"]),
            _difference(row["errors"]),
            row["fit_exchanges"],
            row["all_exchanges"],
            f"{row['site_bytes'] / 1e6:.2f}",
        ]
        for _, row in found[found["masks"]].iterrows()
    ]
    header = ["Table", "Penalty", "Coefficients", "Estimates", "Errors"]
    return markdown([*header, "Exchanges, fit", "Whole run", "MB a site"], rows, names=2)


TABLES = {"regression": agreement}
