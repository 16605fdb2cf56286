"""Compare `--method logistic` with statsmodels and firthmodels on real tables, and count its cost.

    python benchmarks/regression.py TABLES

Each table is run with masks and without. The libraries get the same training
rows, pooled and dummy-coded by pandas.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import statsmodels.api as sm
from evidence.quiet_runs import trained
from firthmodels import FirthLogisticRegression

from fedtail.sums.journal import Journal

RESULTS = Path(__file__).parent / "results" / "regression.csv"
#: Stands for an empty cell among categories. It sorts last, so it is never the reference.
_EMPTY = "~"
#: On separated rows statsmodels never converges, and its Hessian is singular some steps later.
_STATSMODELS_STEPS = 20


def tables(folder: Path) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each table, with the columns `site` and `label`."""
    gusto = pd.read_csv(folder / "gusto.csv.gz")
    yield "gusto", gusto
    yield "gusto, three classes of smoking", gusto.assign(label=gusto["smk"]).drop(columns="smk")
    stroke = pd.read_csv(folder / "stroke.csv.gz").drop(columns="hospital")
    is_alive = stroke["label"] == "alive"
    yield "stroke, dead or alive", stroke.assign(label=np.where(is_alive, "alive", "dead"))
    # Its repeated rows would call for sandwich errors, and masks need three sites.
    wine = pd.read_csv(folder / "wine-quality.csv").drop(columns="site").drop_duplicates()
    wine = wine.reset_index(drop=True)
    yield "wine-quality, seven grades", wine.assign(site=wine.index % 4)


def dummy_coded(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the terms of a table that has no empty cells among its numbers."""
    inputs = rows.drop(columns=["site", "label"]).fillna(_EMPTY)
    terms = pd.get_dummies(inputs, prefix_sep=" = ", drop_first=True, dtype=float)
    terms.columns = terms.columns.str.replace(f"= {_EMPTY}", "missing")
    # fedtail reads a column of yes and no as 1 and 0, so its term has the column's own name.
    for column in inputs.columns[inputs.isin(["yes", "no", "Y", "N", _EMPTY]).all()]:
        terms[column] = inputs[column].isin(["yes", "Y"]).astype(float)
    return terms.assign(**{"(intercept)": 1.0})


def largest_differences(rows: pd.DataFrame, folder: Path, penalty: str) -> dict[str, float]:
    """Return how far a run's coefficients and standard errors are from a library's."""
    if penalty == "ridge":
        return {}
    ours = pd.read_csv(folder / "coefficients.csv")
    rows = rows[pd.read_csv(folder / "split.csv")["side"] == "train"]
    terms = dummy_coded(rows)[ours["input"].unique()]
    positions = {name: at for at, name in enumerate(ours["class"].unique(), start=1)}
    outcomes = rows["label"].map(positions).fillna(0).astype(int)
    if penalty == "firth":
        firth = FirthLogisticRegression(fit_intercept=False, gtol=1e-4, xtol=1e-7, max_iter=30)
        return {"estimates": np.abs(firth.fit(terms, outcomes).coef_ - ours["estimate"]).max()}
    fit = sm.MNLogit(outcomes, terms).fit(disp=False, maxiter=_STATSMODELS_STEPS, ridge_factor=0)
    return {
        "estimates": np.abs(fit.params.to_numpy().T.ravel() - ours["estimate"]).max(),
        "separated": int(ours["estimate"].isna().sum()),
        "errors": np.abs(fit.bse.to_numpy().T.ravel() - ours["standard_error"]).max(),
    }


def measure(rows: pd.DataFrame, penalty: str, secure: bool) -> dict[str, float]:
    """Return one run's agreement, its exchanges, and the bytes of its average site."""
    options = {"label": "label", "client_column": "site", "secure": secure or None}
    with (
        mock.patch.object(Journal, "record", autospec=True, side_effect=Journal.record) as exchange,
        trained(data=rows, method=f"logistic(penalty={penalty})", **options) as folder,
    ):
        summary = json.loads((folder / "summary.json").read_text())
        return {
            "coefficients": sum(map(len, summary["regression"]["coefficients"].values())),
            # The summary also counts the one exchange that scores the model.
            "fit_exchanges": summary["exchanges"] - 1,
            "all_exchanges": exchange.call_count,
            "site_bytes": round(sum(summary["bytes"].values()) / rows["site"].nunique()),
            **largest_differences(rows, folder, penalty),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help="the folder of the pooling study's tables")
    found = []
    for name, rows in tables(parser.parse_args().tables):
        usual = "firth" if rows["label"].nunique() == 2 else "ridge"
        for penalty, secure in (("none", False), ("none", True), (usual, True)):
            setting = {"table": name, "penalty": penalty, "masks": secure}
            found.append(setting | measure(rows, penalty, secure))
            print(found[-1])
    pd.DataFrame(found).to_csv(RESULTS, index=False, float_format="%.2g")


if __name__ == "__main__":
    main()
