"""The tables of the studies in benchmarks/pooling.

A dash stands for a figure that the results file does not have.
"""

from functools import cache, partial

import pandas as pd

from fedtail.scoring.intervals import estimate
from pages.reading import RESULTS, markdown

RIVALS = {"catboost": "CatBoost", "lightgbm": "LightGBM", "logistic": "Logistic"}
_COMPARED = {"direct": "`direct`", **RIVALS}
_TRAINED_IN_ROUNDS = {"fedtail": "`fedtail`", "fedavg": "`fedavg`"}
_HALVES = ("tuning", "held out")
SCORES = {"log_loss": "Log loss", "auprc": "AUPRC", "balanced": "Balanced"}
_NOT_MEASURED = "–"


@cache
def by_table(measure: str) -> pd.DataFrame:
    """Return a measure's mean over folds, by half and table, with a column for each method."""
    rows = pd.read_csv(RESULTS / "pooling.csv")
    by_fold = rows.pivot(index=["half", "table", "fold"], columns="method", values=measure)
    folds = by_fold.groupby(["half", "table"])
    has_every_fold = folds.count().eq(folds.size(), axis=0)
    return folds.mean().where(has_every_fold).loc[list(_HALVES)]


def _shown(value: float, decimals: int = 1) -> str:
    return _NOT_MEASURED if pd.isna(value) else f"{value:.{decimals}f}"


def half_table(half: str) -> str:
    """Return each method's means, and its gap to `direct` with an interval over the tables."""
    rows = []
    for method, title in _COMPARED.items():
        row = [title]
        for score in SCORES:
            means = by_table(score).loc[half]
            row.append(_shown(means[method].mean(skipna=False)))
            row.append("" if method == "direct" else gap(means["direct"] - means[method]))
        row.append(_shown(by_table("cpu_seconds").loc[half, method].mean(skipna=False)))
        rows.append(row)
    header = [cell for title in SCORES.values() for cell in (title, "`direct` minus it")]
    return markdown(["", *header, "CPU s"], rows)


def gap(differences: pd.Series) -> str:
    """Return the mean of the tables' differences, with its 95% interval."""
    if differences.isna().any():
        return _NOT_MEASURED
    found = estimate(differences.tolist())
    return f"{found.mean:+z.1f} ±{found.margin:.1f}"


def score_table(score: str, methods: dict[str, str]) -> str:
    """Return one score for each table and method."""
    means = by_table(score)
    return _with_table_names({title: means[name].map(_shown) for name, title in methods.items()})


def cost_table() -> str:
    """Return each method's CPU seconds for each table, and the traffic of `direct`."""
    seconds = by_table("cpu_seconds")
    columns = {f"{title}, s": seconds[name].map(_shown) for name, title in _COMPARED.items()}
    columns["MB a site"] = (by_table("site_bytes")["direct"] / 1e6).map(_shown)
    columns["Exchanges"] = by_table("exchanges")["direct"].map(partial(_shown, decimals=0))
    return _with_table_names(columns)


def traffic_table() -> str:
    """Return the traffic of whole tables under masks, without and with a group column."""
    runs = pd.read_csv(RESULTS / "traffic.csv")
    rows = []
    for (table, size, sites), both in runs.groupby(["table", "rows", "sites"], sort=False):
        row = [table, f"{size:,}", str(sites)]
        for run in both.sort_values("grouped").itertuples():
            row += [_shown(run.site_bytes / 1e6), str(run.exchanges)]
        rows.append([*row, _shown(both["model_bytes"].max() / 1e6)])
    figures = ["MB a site", "Exchanges", "With groups, MB", "Exchanges", "Model, MB"]
    return markdown(["Table", "Rows", "Sites", *figures], rows)


def _with_table_names(columns: dict[str, pd.Series]) -> str:
    rows = [[table, half, *cells] for (half, table), cells in pd.DataFrame(columns).iterrows()]
    return markdown(["Table", "Half", *columns], rows, names=2)


TABLES = {
    "pooling-tuning": partial(half_table, "tuning"),
    "pooling-held-out": partial(half_table, "held out"),
    "pooling-log-loss": partial(score_table, "log_loss", _COMPARED),
    "pooling-auprc": partial(score_table, "auprc", _COMPARED),
    "pooling-balanced": partial(score_table, "balanced", _COMPARED | _TRAINED_IN_ROUNDS),
    "pooling-cost": cost_table,
    "direct-traffic": traffic_table,
}
