"""The tables of the README and of docs/results.md that sum up several studies."""

import pandas as pd

from fedtail.report.tables.table import difference, percent
from fedtail.scoring.intervals import estimate
from pages.pooling_tables import RIVALS, SCORES, by_table, gap
from pages.reading import (
    best_fedavg,
    interval,
    markdown,
    mean,
    tuned_change,
    tuned_values,
    values,
)

_DATA_SETS = {
    "heart-disease": "Heart Disease, 4 hospitals",
    "covertype": "Covertype, 4 areas",
    "fashion": "Fashion-MNIST-LT",
    "cifar10": "CIFAR-10-LT",
}
_WITH_OWN_SITES = ("heart-disease", "covertype")
_README_SCORES = {
    "log_loss": "Relative log loss, % (lower is better)",
    "auprc": "AUPRC, %",
    "balanced": "Balanced accuracy, %",
}


def _median_and_longest(seconds: pd.Series) -> str:
    return f"{seconds.median():.1f} ({seconds.max():.1f})"


def pooling_summary() -> str:
    """Return each method's means over all tables, with the pooled models' gaps to `direct`."""
    rows = []
    for method, title in {"direct": "`direct`", **RIVALS}.items():
        row = [title]
        for score in SCORES:
            means = by_table(score)
            cell = f"{means[method].mean():.1f}"
            if method != "direct":
                cell += f" ({gap(means['direct'] - means[method])})"
            row.append(cell)
        rows.append([*row, _median_and_longest(by_table("cpu_seconds")[method])])
    return markdown(["Model", *SCORES.values(), "CPU seconds, median (longest)"], rows)


def _against_fedavg(name: str, method: str) -> list[str]:
    """Return the balanced accuracy of tuned FedAvg and of a method, and their paired difference."""
    return [
        percent(mean(best_fedavg(name, "balanced"))),
        percent(mean(tuned_values(name, method, "balanced"))),
        difference(interval(tuned_change(name, method, "balanced"))),
    ]


def against_fedavg() -> str:
    """Return the balanced accuracy of each site alone, of tuned FedAvg and of `direct`."""
    rows = []
    for name in _DATA_SETS:
        alone = ""
        if name in _WITH_OWN_SITES:
            alone = percent(mean(values(name, "direct+local", "balanced")))
        seeds = len(tuned_change(name, "direct", "balanced"))
        rows.append([_DATA_SETS[name], alone, *_against_fedavg(name, "direct"), seeds])
    header = ["Data", "Alone", "FedAvg", "`direct`", "Gain", "Seeds"]
    return markdown(header, rows)


def readme() -> str:
    """Return `direct` beside pooled CatBoost and tuned FedAvg.

    A difference is called level if its 95% interval over the tables holds zero.
    """
    seconds = by_table("cpu_seconds")
    against_catboost = ["Pooled CatBoost", f"{len(seconds)} public tables"]
    rows = []
    for score, title in _README_SCORES.items():
        means = by_table(score)
        gaps = means["direct"] - means["catboost"]
        found = estimate(gaps.tolist())
        verdict = f"level, {gap(gaps)}" if abs(found.mean) <= found.margin else gap(gaps)
        figures = [f"{means[method].mean():.1f}" for method in ("catboost", "direct")]
        rows.append([*against_catboost, title, *figures, verdict])
    times = [_median_and_longest(seconds[method]) for method in ("catboost", "direct")]
    faster = f"faster on {(seconds['direct'] < seconds['catboost']).sum()} of {len(seconds)}"
    rows.append([*against_catboost, "CPU seconds, median (longest)", *times, faster])
    for name in ("covertype", "heart-disease", "cifar10"):
        names = ["Tuned FedAvg", _DATA_SETS[name], _README_SCORES["balanced"]]
        rows.append([*names, *_against_fedavg(name, "direct")])
    return markdown(["Against", "On", "Measure", "Theirs", "`direct`", "Difference"], rows, names=3)


TABLES = {"headline": readme, "pooling-summary": pooling_summary, "against-fedavg": against_fedavg}
