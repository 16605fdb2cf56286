"""Budget shares and estimators, tried on public data that no reported result uses."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from by_epsilon import BACKBONE, EPSILONS

from fedtail.api.planning import one_spec
from fedtail.config.layers import read_options
from fedtail.config.schema import USUAL_DELTA, Data
from fedtail.data.dataset import TEST, TRAIN
from fedtail.data.read import sources
from fedtail.data.split.partition import profile
from fedtail.direct.private import Estimator, bounded_sums
from fedtail.events import silent
from fedtail.models.fixed.unit_map import ClippedUnitMap, UnitMap
from fedtail.privacy.accounting import Budget
from fedtail.runs.prepare import prepare, split_for
from fedtail.sums.noise import COUNT_SHARE

TABLES = [
    *("thyroid0387", "ann-thyroid", "ctg10", "page-blocks", "shuttle"),
    *("nsl-kdd", "wine-quality", "mammography", "steel-plates"),
]
CHOICES = {
    "sum_share": (0.55, 0.8),
    "floor": (0.3, 1, 2),
    "caution": (None, 0, 1, 2, 3),
    "least_count": (1, 2, 3),
}
ESTIMATORS = [Estimator(*choice) for choice in product(*CHOICES.values())]
DRAWS = 10
#: A class with fewer scored rows is left out of the balanced accuracy.
FEWEST_SCORED = 5


def tuning(tables: Path, fashion: str) -> Iterator[dict[str, Any]]:
    """Yield each estimator's mean balanced accuracy at each ε, on tables and on features."""
    found = pd.DataFrame(_by_data_set(tables, fashion))
    found["kind"] = np.where(found["data"] == "fashion", "features", "tables")
    by_choice = found.groupby(["kind", "epsilon", *CHOICES], dropna=False, as_index=False)
    yield from by_choice["balanced"].mean().to_dict("records")


def _by_data_set(tables: Path, fashion: str) -> Iterator[dict[str, Any]]:
    for name in TABLES:
        path = next(tables.glob(f"{name}.csv*"))
        header = sources.load(Data(source=str(path), label="label")).columns
        roles = [column.name for column in header if column.name in ("site", "recording")]
        yield from _tried(name, {"data": path, "label": "label", "set": {"data.ignore": roles}})
    yield from _tried("fashion", _fashion_long_tail(fashion) | BACKBONE)


def _fashion_long_tail(folder: str) -> dict[str, Any]:
    """Return a long tail of the training images, and 200 others of each class to score on."""
    dataset = sources.load(Data(source=folder))
    trained, scored = [], []
    for label, kept in enumerate(profile(5000, 10, 100, "exponential")):
        rows = np.flatnonzero((dataset.labels == label) & (dataset.sides == TRAIN))
        trained += rows[:kept].tolist()
        scored += rows[-200:].tolist()
    pairs = [(dataset.inputs[rows], dataset.labels[rows]) for rows in (trained, scored)]
    return dict(zip(("data", "test_data"), pairs, strict=True))


def _tried(name: str, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    spec = one_spec(read_options(None, {**options, "epsilon": 1}), "run")
    split = split_for(spec)
    holdings = prepare(spec, split, silent).simulator.holdings
    feature_map = UnitMap() if spec.network.frozen else ClippedUnitMap()
    features = feature_map(holdings.feed.batch(torch.arange(len(split.sides))).double())
    labels, classes = holdings.labels, len(split.dataset.classes)
    trained, scored = torch.from_numpy(split.sides == TRAIN), torch.from_numpy(split.sides == TEST)
    weights = torch.ones(int(trained.sum()), dtype=torch.float64)
    exact = bounded_sums(features[trained], labels[trained], weights, classes)
    exact["counts"] = labels[trained].bincount(minlength=classes).double()

    for epsilon, estimator in product(EPSILONS, ESTIMATORS):
        noise = Budget(epsilon, USUAL_DELTA, sites=4, secure=True).in_total
        scores = []
        for draw in range(DRAWS):
            torch.manual_seed(draw)
            shares = estimator.shares | {"counts": COUNT_SHARE}
            noisy = {
                key: sums + torch.randn_like(sums) * noise / shares[key] ** 0.5
                for key, sums in exact.items()
            }
            weight, bias = estimator.solve(noisy["counts"].round(), noisy, noise).values()
            scores.append(_balanced((features[scored] @ weight.T + bias).argmax(1), labels[scored]))
        yield {"data": name, "epsilon": epsilon, **asdict(estimator), "balanced": np.mean(scores)}


def _balanced(answers: torch.Tensor, labels: torch.Tensor) -> float:
    support = labels.bincount()
    hits = labels[answers == labels].bincount(minlength=len(support))
    return float((hits / support)[support >= FEWEST_SCORED].mean())
