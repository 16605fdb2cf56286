"""The tables of docs/direct.md, from the study in benchmarks/pooling."""

from functools import cache, partial

import pandas as pd

from fedtail.scoring.intervals import estimate
from pages.reading import RESULTS, markdown

_RIVALS = ["logistic", "forest", "boosting"]
BEST_POOLED = "best of those"
_METHODS = {
    "direct": "`direct`",
    "fedtail": "`fedtail`",
    "fedtail, release 1": "`fedtail` of release 1",
    "fedavg": "`fedavg`",
    "logistic": "Pooled logistic",
    "forest": "Pooled forest",
    "boosting": "Pooled boosting",
    BEST_POOLED: "Best pooled, with hindsight",
}
_HALVES = ("tuning", "held out")
#: Each score's number of decimals.
_SCORES = {"balanced": 1, "auroc": 1, "brier": 3}


@cache
def _by_table(half: str, score: str) -> pd.DataFrame:
    """Return a score's mean over folds, with a row for each table and a column for each method."""
    rows = pd.read_csv(RESULTS / "pooling.csv").query("half == @half")
    means = rows.pivot_table(score, "table", "method")
    rivals = means[_RIVALS]
    best = rivals.min(axis=1) if score == "brier" else rivals.max(axis=1)
    return means.assign(**{BEST_POOLED: best})


def mean_balanced(method: str) -> str:
    """Return a method's balanced accuracy, as a mean over all the tables."""
    return f"{pd.concat(_by_table(half, 'balanced')[method] for half in _HALVES).mean():.1f}"


def half_table(half: str) -> str:
    """Return each method's mean scores, and `direct`'s lead with an interval over the tables."""
    rows = []
    for method, title in _METHODS.items():
        row = [title]
        for score, decimals in _SCORES.items():
            means = _by_table(half, score)
            row.append(f"{means[method].mean():.{decimals}f}")
            lead = estimate((means["direct"] - means[method]).tolist())
            shown = f"{lead.mean:+z.{decimals}f} ±{lead.margin:.{decimals}f}"
            row.append("" if method == "direct" else shown)
        rows.append(row)
    lead = "`direct` minus it"
    return markdown(["", "Balanced", lead, "AUROC", lead, "Brier", lead], rows)


def each_table() -> str:
    methods = ["direct", "fedtail", "fedavg", *_RIVALS]
    rows = [
        [name, half, *(f"{scores[method]:.1f}" for method in methods)]
        for half in _HALVES
        for name, scores in _by_table(half, "balanced").iterrows()
    ]
    return markdown(["Table", "Half", *(_METHODS[method] for method in methods)], rows, names=2)


def worst_grade() -> str:
    titles = _METHODS | {"constant": "The prevalence, for everyone"}
    (_, areas), (_, briers) = (
        next(_by_table("neither", score).iterrows()) for score in ("auroc", "brier")
    )
    rows = [
        [title, f"{areas[method]:.1f}", f"{briers[method]:.4f}"]
        for method, title in titles.items()
        if method != BEST_POOLED
    ]
    return markdown(["", "AUROC", "Brier"], rows)


TABLES = {"pooling-tables": each_table, "worst-grade": worst_grade} | {
    f"pooling-{half.replace(' ', '-')}": partial(half_table, half) for half in _HALVES
}
