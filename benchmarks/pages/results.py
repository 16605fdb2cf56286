"""The tables of the README and docs/results.md."""

from collections.abc import Sequence
from functools import partial

from accuracy.studies import ABLATION, BASELINES, CONTEST, NO_COUNTS, REFERENCES, USUAL

from fedtail.report.tables.table import TITLES, difference, percent
from fedtail.scoring.scores import HEADLINE
from pages.reading import SETS, change, interval, markdown, mean, runs, values

GAINS = ("few", "balanced")


def scores(file: str, methods: Sequence[str], baseline: str = "fedavg") -> str:
    rows = [
        [
            f"`{method}`",
            *(percent(mean(values(file, method, column))) for column in HEADLINE),
            *(
                difference(interval(change(file, method, baseline, column))) * (method != baseline)
                for column in GAINS
            ),
            len(values(file, method, "balanced")),
        ]
        for method in methods
        if method in set(runs(file).method)
    ]
    return markdown(["Method", *TITLES.values(), "Few gain", "Balanced gain", "Seeds"], rows)


def headline() -> str:
    def both(file: str, column: str) -> str:
        return " → ".join(percent(mean(values(file, m, column))) for m in ("fedavg", "fedtail"))

    rows = [[title, *(both(file, key) for key in HEADLINE[2:])] for file, title in SETS.items()]
    return markdown(["`fedavg` → `fedtail`, %", "Few", "Balanced", "Accuracy"], rows)


def rivals() -> str:
    others = CONTEST[2:]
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
    **{own.__name__: own for own in (headline, rivals, audit, personal)},
    **{file: partial(scores, file, [*CONTEST, "crepa", "uniform"]) for file in SETS},
    "baselines": partial(scores, "fashion", ["fedprox", "gcl", *BASELINES]),
    "references": partial(scores, "covertype", REFERENCES),
    **{f"ablation-{f}": partial(scores, f, [*ABLATION, NO_COUNTS]) for f in ("fashion", "digits")},
}
