"""Figures from the results files, and Markdown tables of them."""

from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
from accuracy.studies import CANDIDATES, USUAL, chosen, described

from fedtail.scoring.intervals import Estimate, estimate

ROOT = Path(__file__).resolve().parent.parent.parent
RESULTS = ROOT / "benchmarks/results"
SETS = {
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "fashion": "Fashion-MNIST",
    "digits": "Digits",
    "covertype": "Covertype",
    "heart-disease": "Heart Disease",
    "ptb-xl": "PTB-XL subset",
}
Setting = dict[str, Any]


@cache
def runs(file: str) -> pd.DataFrame:
    return pd.read_csv(RESULTS / f"{file}.csv").fillna({"setting": ""})


def values(file: str, method: str, column: str, *settings: Setting) -> pd.Series:
    """A figure for each finished run, by the setting's position and the seed."""
    found = runs(file)
    wanted = [*map(described, settings or [USUAL if file == "fashion" else {}])]
    found = found[(found.method == method) & found.setting.isin(wanted)]
    return found.set_index([found.setting.map(wanted.index), "seed"])[column].dropna()


def tuned_setting(name: str, method: str) -> Setting:
    """What a method's search on a data set chose. It is empty if there was nothing to search."""
    return chosen(method, runs(f"{name}-search").to_dict("records")) or {}


def tuned_values(name: str, method: str, column: str) -> pd.Series:
    """A figure for each seed on a data set, at the setting that the method's search chose."""
    return values(f"{name}-tuned", method, column, tuned_setting(name, method))


def best_fedavg(name: str, column: str) -> pd.Series:
    """The same for `fedavg`. If it was run at several settings, hindsight gives it the best."""
    found = runs(f"{name}-tuned")
    by_setting = found[found.method == "fedavg"].groupby("setting").balanced.mean()
    (setting,) = (each for each in CANDIDATES if described(each) == by_setting.idxmax())
    return values(f"{name}-tuned", "fedavg", column, setting)


def tuned_change(name: str, method: str, column: str) -> pd.Series:
    """A tuned method's difference from the best `fedavg`, where both were run."""
    return (tuned_values(name, method, column) - best_fedavg(name, column)).dropna()


def change(file: str, method: str, baseline: str, column: str, *settings: Setting) -> pd.Series:
    """A method's `values` minus a baseline's, where both were run."""
    return (
        values(file, method, column, *settings) - values(file, baseline, column, *settings)
    ).dropna()


def mean(found: pd.Series) -> float | None:
    return float(found.mean()) if len(found) else None


def by_seed(found: pd.Series) -> pd.Series:
    """The mean over settings, for each seed that has them all.

    Settings share a seed's initial model and draws, so only the seeds are independent.
    """
    return found.unstack("seed").dropna(axis=1).mean()


def interval(found: pd.Series) -> Estimate | None:
    return estimate(by_seed(found).tolist())


def markdown(header: Sequence[object], rows: Iterable[Sequence[object]], names: int = 1) -> str:
    rule = ["---" if index < names else "--:" for index in range(len(header))]
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (header, rule, *rows))
