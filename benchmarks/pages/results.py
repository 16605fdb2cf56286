"""The tables of the README and docs/results.md."""

from collections.abc import Sequence
from functools import partial

from accuracy.studies import (
    ABLATION,
    BASELINES,
    CONTEST,
    NO_COUNTS,
    OURS,
    REFERENCES,
    RIVALS,
    USUAL,
)

from fedtail.report.tables.table import TITLES, difference, percent
from fedtail.scoring.scores import HEADLINE
from pages.reading import SETS, change, interval, markdown, mean, runs, values

GAINS = ("few", "balanced")


def scores(file: str, methods: Sequence[str], baseline: str = "fedavg") -> str:
    def gain(method: str, column: str) -> str:
        if method == baseline:
            return ""
        return difference(interval(change(file, method, baseline, column)))

    rows = [
        [
            f"`{method}`",
            *(percent(mean(values(file, method, column))) for column in HEADLINE),
            *(gain(method, column) for column in GAINS),
            len(values(file, method, "balanced")),
        ]
        for method in methods
        if method in set(runs(file).method)
    ]
    return markdown(["Method", *TITLES.values(), "Few gain", "Balanced gain", "Seeds"], rows)


def headline() -> str:
    methods = ("fedavg", "fedtail", "direct")

    def few_and_balanced(file: str, method: str) -> str:
        return " / ".join(percent(mean(values(file, method, column))) for column in GAINS)

    rows = [[title, *(few_and_balanced(file, m) for m in methods)] for file, title in SETS.items()]
    return markdown(["Few / Balanced, %", *(f"`{method}`" for method in methods)], rows)


def rivals() -> str:
    others = [*RIVALS, "direct"]
    rows = [
        [title, *(difference(interval(change(file, "fedtail", m, "balanced"))) for m in others)]
        for file, title in SETS.items()
    ]
    return markdown(["`fedtail` minus", *(f"`{method}`" for method in others)], rows)


def audit() -> str:
    columns = [("influence", "effect"), ("ci", "effect")]
    columns += [("influence", score) for score in ("cosine", "size", "random")]
    rows = [
        [
            SETS[name],
            *(f"{mean(values(f'{name}-audit', m, f'spearman_{c}')):z.2f}" for m, c in columns),
            len(values(f"{name}-audit", "ci", "few")),
        ]
        for name in ("fashion", "cifar10")
    ]
    header = ["Spearman", "`influence`", "`ci`", "Raw cosine", "Client size", "Random", "Seeds"]
    return markdown(header, rows)


def personal() -> str:
    models = {
        "`fedavg`": ("fedavg", "personal"),
        "`fedper`": ("fedper", "personal"),
        "`fedavg` at the client's mix": ("fedavg", "own_mix"),
        "`fedtail` at the client's mix": ("fedtail", "own_mix"),
    }
    cases = [
        (own, score) for own in (USUAL, {"local_imbalance": 100}) for score in ("mean", "worst")
    ]
    rows = [
        [title, *(percent(mean(values("fashion", method, f"{kind}_{c}", own))) for own, c in cases)]
        for title, (method, kind) in models.items()
    ]
    return markdown(["Model", "Type 2, mean", "Worst client", "Type 3, mean", "Worst client"], rows)


TABLES = {
    **{table.__name__: table for table in (headline, rivals, audit, personal)},
    **{file: partial(scores, file, [*CONTEST, "crepa", "uniform"]) for file in SETS},
    "heartbeats": partial(scores, "heartbeats", OURS, baseline="fedtail"),
    "baselines": partial(scores, "fashion", ["fedprox", "gcl", *BASELINES]),
    "references": partial(scores, "covertype", REFERENCES),
    **{f"ablation-{f}": partial(scores, f, [*ABLATION, NO_COUNTS]) for f in ("fashion", "digits")},
}
