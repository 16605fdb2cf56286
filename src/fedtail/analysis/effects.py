"""What `clients.csv` says about each client, and how well estimates matched the audit."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedtail.seeds import generator
from fedtail.spreadsheet import read_csv
from fedtail.store.run_folder import CLIENTS

#: A client that holds this share of a class's samples counts as its only real source.
_SOLE_SHARE = 0.9
_MIN_RANKED = 3
_BY_CLASS = "effect_"


@dataclass(frozen=True)
class Spread:
    """A figure's mean over rounds, and the range that holds its middle 80%."""

    mean: float
    low: float
    high: float
    rounds: int


@dataclass(frozen=True)
class ClientEffects:
    name: str
    samples: int
    rounds: int
    dropped: int
    weight: float
    #: By column of `clients.csv`, for those that have values.
    columns: Mapping[str, Spread]


@dataclass(frozen=True)
class Effects:
    #: From the most helpful to the least, by `ranked_by`.
    clients: list[ClientEffects]
    ranked_by: str | None
    #: Each class that has effects of its own, and its column.
    classes: Mapping[str, str]
    #: For each score, its Spearman correlation with the exact effect over the audited rounds.
    agreement: Mapping[str, Spread]
    #: (client, class, the client's samples of it, all samples of it) for dropped sole sources.
    sole_sources: list[tuple[str, str, int, int]]


def client_rows(folder: Path) -> list[dict[str, str]]:
    """The rows of `clients.csv`, without one that a crash cut short."""
    rows = read_csv(folder / CLIENTS) if (folder / CLIENTS).is_file() else []
    return [row for row in rows if len(row) == len(rows[0]) and row.get("dropped")]


def tail_shares(partition: Mapping[str, Any]) -> dict[str, float]:
    """The share of each client's samples that belongs to the Few classes."""
    few = [partition["classes"].index(name) for name in partition["groups"]["few"]]
    counts = partition["counts"].items()
    return {name: sum(own[label] for label in few) / max(1, sum(own)) for name, own in counts}


def read_effects(folder: Path, summary: Mapping[str, Any]) -> Effects:
    rows = client_rows(folder)
    counts, names = summary["partition"]["counts"], summary["classes"]
    wanted = ["effect", "exact_effect", "shapley", *(_BY_CLASS + name for name in names)]
    wanted = [column for column in wanted if rows and column in rows[0]]
    clients = [
        ClientEffects(
            name,
            sum(counts[name]),
            len(own),
            sum(row["dropped"] == "1" for row in own),
            float(np.mean([float(row["weight"]) for row in own])),
            {c: _spread(found) for c in wanted if (found := [float(r[c]) for r in own if r[c]])},
        )
        for name, own in _grouped(rows, "client").items()
    ]
    present = {column for client in clients for column in client.columns}
    ranked_by = next((column for column in ("effect", "exact_effect") if column in present), None)

    def merit(client: ClientEffects) -> float:
        if ranked_by is None:
            return client.weight
        return client.columns[ranked_by].mean if ranked_by in client.columns else -np.inf

    totals = np.sum([counts[client.name] for client in clients] or [[0] * len(names)], axis=0)
    return Effects(
        sorted(clients, key=merit, reverse=True),
        ranked_by,
        {name: _BY_CLASS + name for name in names if _BY_CLASS + name in present},
        _agreement(rows, {client.name: client.samples for client in clients}, summary["seed"]),
        [
            (client.name, name, held, int(total))
            for client in clients
            for name, held, total in zip(names, counts[client.name], totals, strict=True)
            if client.dropped and held and held >= _SOLE_SHARE * total
        ],
    )


def _agreement(
    rows: list[dict[str, str]], sizes: Mapping[str, int], seed: int
) -> dict[str, Spread]:
    audited = _grouped([row for row in rows if row["exact_effect"]], "round")
    if not audited:
        return {}
    from scipy.stats import spearmanr

    found: dict[str, list[float]] = {}
    for number, own in audited.items():
        exact = [float(row["exact_effect"]) for row in own]
        scores = {c: [float(row[c]) for row in own] for c in ("effect", "cosine") if own[0].get(c)}
        scores["size"] = [sizes[row["client"]] for row in own]
        scores["random"] = generator(seed, "random score", number).random(len(own)).tolist()
        for name, values in scores.items():
            if len(own) >= _MIN_RANKED and np.ptp(values) and np.ptp(exact):
                found.setdefault(name, []).append(float(spearmanr(values, exact).statistic))
    order = ("effect", "cosine", "size", "random")
    return {name: _spread(found[name]) for name in order if name in found}


def _grouped(rows: list[dict[str, str]], column: str) -> dict[str, list[dict[str, str]]]:
    groups: dict[str, list[dict[str, str]]] = {}
    for row in rows:
        groups.setdefault(row[column], []).append(row)
    return groups


def _spread(values: list[float]) -> Spread:
    low, high = np.quantile(values, [0.1, 0.9]).tolist()
    return Spread(sum(values) / len(values), low, high, len(values))
