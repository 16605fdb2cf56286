"""The papers' experiments at our scale, for benchmarks/papers.md."""

from collections.abc import Mapping, Sequence
from functools import partial

import pandas as pd
from accuracy.studies import (
    ALPHAS,
    DROPS,
    EVERY_ROUND,
    EXCLUDING,
    GRID,
    IMBALANCES,
    LOCAL,
    PAPER,
    PERIODS,
    TYPE_ALPHAS,
    TYPES,
    points,
    with_ci,
)

from fedtail.report.tables.table import difference, percent
from pages.reading import (
    RESULTS,
    Setting,
    by_seed,
    change,
    interval,
    markdown,
    mean,
    runs,
    values,
)

POINTS = points(IMBALANCES, ALPHAS)
SWEPT = ("few", "many", "balanced")


def by_setting(
    methods: Sequence[str], column: str, settings: Sequence[Setting], title: str = "IF, α"
) -> str:
    """Each column is over the seeds that all its methods have."""
    columns = [
        pd.concat({m: values("fashion", m, column, own) for m in methods}, axis=1).dropna()
        for own in settings
    ]
    rows = [[f"`{m}`", *(percent(mean(own[m])) for own in columns)] for m in methods]
    names = (", ".join(map(str, own.values())) for own in settings)
    return markdown([title, *names], [*rows, ["Seeds", *map(len, columns)]])


def gains(title: str, found: Mapping[str, Sequence[pd.Series]]) -> str:
    rows = [
        [name, *(difference(interval(own)) for own in each), len(by_seed(each[0]))]
        for name, each in found.items()
    ]
    return markdown([title, *(key.capitalize() for key in SWEPT), "Seeds"], rows)


def interventions() -> str:
    pairs = [(f"{method}+ci", method) for method in PAPER]
    pairs += [("random-drop", "fedavg"), ("influence", "fedavg")]
    found = {
        f"`{new}` − `{old}`": [change("fashion", new, old, k, *POINTS) for k in SWEPT]
        for new, old in pairs
    }
    return gains("Points", found)


def sweeps() -> str:
    swept = {f"F = {n - 1}": ("fashion-period", with_ci("period", n)) for n in PERIODS}
    swept |= {f"N = {n}": ("fashion", with_ci("drop", n)) for n in DROPS}
    found = {name: [change(*own, "fedavg", k) for k in SWEPT] for name, own in swept.items()}
    return gains("`fedavg+ci` − `fedavg`", found)


def exclusion() -> str:
    found = {
        f"`{m}`": [change("fashion", f"{m}, excluding", m, k) for k in SWEPT] for m in EXCLUDING
    }
    return gains("Excluding − all clients", found)


def flattery() -> str:
    def above(file: str, method: str, key: str, *setting: Setting) -> str:
        if method not in set(runs(file).method):
            return ""
        best, settled = (values(file, method, name, *setting) for name in (f"best_{key}", key))
        return f"{100 * (best - settled).mean():+z.1f}"

    cases = [("fashion", EVERY_ROUND), ("cifar10",), ("ptb-xl",)]
    rows = [
        [f"`{m}`", *(above(file, m, k, *own) for file, *own in cases for k in ("few", "balanced"))]
        for m in GRID
    ]
    header = [
        f"{name}, {key}" for name in ("Fashion", "CIFAR-10", "PTB-XL") for key in ("Few", "Bal.")
    ]
    return markdown(["Best − settled", *header], rows)


def published() -> str:
    found = pd.read_csv(RESULTS / "published.csv", dtype=str)
    return markdown(list(found.columns), found.to_numpy().tolist())


TABLES = {
    **{own.__name__: own for own in (interventions, sweeps, exclusion, flattery, published)},
    **{f"grid-{key}": partial(by_setting, GRID, key, POINTS) for key in ("few", "balanced")},
    "types-1-2": partial(by_setting, TYPES, "balanced", points((1, *IMBALANCES), TYPE_ALPHAS)),
    "type-3": partial(by_setting, TYPES, "balanced", LOCAL, "Local IF"),
}
