"""What `clients.csv` says about each client, and how well estimates matched the audit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedtail.analysis.run_facts import client_sizes, knows_clients
from fedtail.data.split.census import PartitionDescription
from fedtail.seeds import generator
from fedtail.spreadsheet import read_csv
from fedtail.store.run_folder import CLIENTS
from fedtail.store.summary import Summary

#: A client that holds this share of a class's samples counts as its only real source.
_SOLE_SHARE = 0.9
#: A round with fewer clients gives no rank correlation.
_LEAST_RANKED = 3

#: One client in one round, by column of `clients.csv`.
LoggedRow = dict[str, str]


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
class SoleSource:
    """A client that was dropped, though it holds nearly all training samples of a class."""

    client: str
    class_name: str
    held: int
    total: int


@dataclass(frozen=True)
class Effects:
    #: From the most helpful to the least, by `ranked_by`.
    clients: list[ClientEffects]
    ranked_by: str | None
    #: Each class that has effects of its own, and its column.
    classes: Mapping[str, str]
    #: For each score, its Spearman correlation with the exact effect over the audited rounds.
    agreement: Mapping[str, Spread]
    sole_sources: list[SoleSource]


def client_rows(folder: Path) -> list[LoggedRow]:
    """Return the rows of `clients.csv`, without one that a crash cut short."""
    if not (folder / CLIENTS).is_file():
        return []
    rows = read_csv(folder / CLIENTS)
    return [row for row in rows if len(row) == len(rows[0]) and row.get("dropped")]


def read_effects(folder: Path, summary: Summary) -> Effects:
    """Return what a run logged of its clients, summed up over the rounds."""
    rows = client_rows(folder)
    partition = summary["partition"]
    class_columns = {name: f"effect_{name}" for name in summary["classes"]}
    columns = ["effect", "exact_effect", "shapley", *class_columns.values()]
    known_sizes = client_sizes(partition)
    clients = [
        _client_effects(name, known_sizes[name] or 0, logged, columns)
        for name, logged in _grouped(rows, "client").items()
    ]
    present = {column for client in clients for column in client.columns}
    ranked_by = next((column for column in ("effect", "exact_effect") if column in present), None)

    def merit(client: ClientEffects) -> float:
        if ranked_by is None:
            return client.weight
        if ranked_by not in client.columns:
            return -np.inf
        return client.columns[ranked_by].mean

    sizes = {client.name: client.samples for client in clients}
    return Effects(
        clients=sorted(clients, key=merit, reverse=True),
        ranked_by=ranked_by,
        classes={name: column for name, column in class_columns.items() if column in present},
        agreement=_agreement(rows, sizes, summary["seed"]),
        sole_sources=_sole_sources(clients, partition) if knows_clients(partition) else [],
    )


def _client_effects(
    name: str, samples: int, rows: Sequence[LoggedRow], columns: Sequence[str]
) -> ClientEffects:
    """Return one client's figures over the rounds that it took part in."""
    spreads = {}
    for column in columns:
        values = [float(row[column]) for row in rows if row.get(column)]
        if values:
            spreads[column] = _spread(values)
    return ClientEffects(
        name=name,
        samples=samples,
        rounds=len(rows),
        dropped=sum(row["dropped"] == "1" for row in rows),
        weight=float(np.mean([float(row["weight"]) for row in rows])),
        columns=spreads,
    )


def _sole_sources(
    clients: Sequence[ClientEffects], partition: PartitionDescription
) -> list[SoleSource]:
    """Return each case of a dropped client that a class had next to no other source than."""
    counts = partition["counts"]
    totals = np.sum([counts[client.name] for client in clients], axis=0)
    sources = []
    for client in clients:
        if not client.dropped:
            continue
        for name, held, total in zip(
            partition["classes"], counts[client.name], totals, strict=True
        ):
            if held and held >= _SOLE_SHARE * total:
                sources.append(SoleSource(client.name, name, held, int(total)))
    return sources


def _agreement(rows: Sequence[LoggedRow], sizes: Mapping[str, int], seed: int) -> dict[str, Spread]:
    """Return each score's rank correlation with the exact effect, over the audited rounds."""
    audited = _grouped([row for row in rows if row["exact_effect"]], "round")
    if not audited:
        return {}
    from scipy.stats import spearmanr

    correlations: dict[str, list[float]] = {"effect": [], "cosine": [], "size": [], "random": []}
    for number, logged in audited.items():
        exact = [float(row["exact_effect"]) for row in logged]
        if len(logged) < _LEAST_RANKED or not np.ptp(exact):
            continue
        scores: dict[str, Sequence[float]] = {
            "size": [sizes[row["client"]] for row in logged],
            "random": generator(seed, "random score", number).random(len(logged)).tolist(),
        }
        for column in ("effect", "cosine"):
            if logged[0].get(column):
                scores[column] = [float(row[column]) for row in logged]
        for name, values in scores.items():
            if np.ptp(values):
                correlations[name].append(float(spearmanr(values, exact).statistic))
    return {name: _spread(values) for name, values in correlations.items() if values}


def _grouped(rows: Sequence[LoggedRow], column: str) -> dict[str, list[LoggedRow]]:
    """Return the rows by their value in one column."""
    groups: dict[str, list[LoggedRow]] = {}
    for row in rows:
        groups.setdefault(row[column], []).append(row)
    return groups


def _spread(values: Sequence[float]) -> Spread:
    low, high = np.quantile(values, [0.1, 0.9]).tolist()
    return Spread(sum(values) / len(values), low, high, len(values))
