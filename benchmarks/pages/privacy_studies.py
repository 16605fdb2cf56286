"""The tables of the studies in benchmarks/privacy."""

from dataclasses import asdict
from functools import partial

import pandas as pd

from fedtail.direct.private import Estimator
from fedtail.scoring.intervals import estimate
from pages.reading import RESULTS, SETS, markdown

_TRIED = {
    "The defaults": {},
    "No correction of the bias": {"caution": -1},
    "z = 0": {"caution": 0},
    "z = 2": {"caution": 2},
    "Counts of at least one standard deviation": {"least_count": 1},
    "Shares of 5%, 55% and 40%": {"sum_share": 0.55},
    "Eigenvalue floor ×0.3": {"floor": 0.3},
    "Eigenvalue floor ×2": {"floor": 2},
}


def _study(name: str) -> pd.DataFrame:
    return pd.read_csv(RESULTS / f"privacy-{name}.csv")


def _mean(shares: pd.Series) -> str:
    found = estimate(shares.tolist())
    return f"{100 * found.mean:.1f} ±{100 * found.margin:.1f}"


def by_epsilon(score: str) -> str:
    runs = _study("epsilon").fillna({"epsilon": 0})
    settings = {"No privacy": (0, False), "ε = 8": (8, True), "ε = 3": (3, True)}
    settings |= {"ε = 1": (1, True), "ε = 1, not secure": (1, False)}
    rows = []
    for name, of_data in runs.groupby("data", sort=False):
        by_setting = of_data.groupby(["epsilon", "secure"])
        means = [_mean(by_setting.get_group(key)[score]) for key in settings.values()]
        rows.append([SETS[name], *means])
    return markdown(["Data", *settings], rows)


def tuning() -> str:
    tried = _study("tuning").fillna({"caution": -1})
    scores = tried.pivot_table("balanced", list(asdict(Estimator())), ["kind", "epsilon"])
    rows = []
    for title, change in _TRIED.items():
        found = scores.loc[tuple((asdict(Estimator()) | change).values())]
        by_kind = (" / ".join(f"{100 * x:.1f}" for x in found[k]) for k in ("tables", "features"))
        rows.append([title, *by_kind])
    return markdown(["Balanced %, at ε = 1 / 3 / 8", "Nine tables", "Fashion-MNIST"], rows)


TABLES = {
    "privacy-balanced": partial(by_epsilon, "balanced"),
    "privacy-few": partial(by_epsilon, "few"),
    "privacy-tuning": tuning,
}
