"""The tables of the studies in benchmarks/accuracy, apart from those on the papers' claims."""

from collections.abc import Sequence
from functools import partial

from accuracy.studies import (
    CONTEST,
    MOST_CHOSEN,
    NEWER,
    OLDER,
    ON_COMPACT,
    OURS,
    PROBES,
    RECORD,
    REFERENCES,
    SMALL_SETS,
    STAGES,
    USUAL,
)

from fedtail.report.tables.table import TITLES, difference, percent
from fedtail.scoring.scores import HEADLINE
from pages.reading import (
    SETS,
    Setting,
    best_fedavg,
    change,
    interval,
    markdown,
    mean,
    runs,
    tuned_setting,
    tuned_values,
    values,
)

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


def _tuned_row(name: str, method: str, setting: Setting) -> list[object]:
    found = {column: values(f"{name}-tuned", method, column, setting) for column in HEADLINE}
    gains = ["" for _ in GAINS]
    if method != "fedavg":
        changes = (found[column] - best_fedavg(name, column) for column in GAINS)
        gains = [difference(interval(paired.dropna())) for paired in changes]
    means = [percent(mean(found[column])) for column in HEADLINE]
    written = ", ".join(map(str, setting.values()))
    return [f"`{method}`", written, *means, *gains, len(found["balanced"])]


def tuned(name: str, methods: Sequence[str], *more: tuple[str, Setting]) -> str:
    """The methods on a searched set, from the best balanced accuracy down.

    `more` are methods at a setting that their search did not choose.
    """

    def balanced(case: tuple[str, Setting]) -> float:
        method, setting = case
        return values(f"{name}-tuned", method, "balanced", setting).mean()

    cases = [*((method, tuned_setting(name, method)) for method in methods), *more]
    rows = [_tuned_row(name, *case) for case in sorted(cases, key=balanced, reverse=True)]
    header = ["Method", "Rate, momentum", *TITLES.values(), "Few gain", "Balanced gain", "Seeds"]
    return markdown(header, rows)


def costs_on_cifar10() -> str:
    """Return the scores and the costs of each run of the two best methods."""
    found = runs("cifar10-tuned")
    rows = []
    for run in found[found.method.isin(["direct", RECORD])].itertuples():
        costs = [round(run.cpu_seconds), f"{run.bytes / 1e9:.1f}"]
        rows.append([f"`{run.method}`", run.seed, percent(run.few), percent(run.balanced), *costs])
    return markdown(["Method", "Seed", "Few", "Balanced", "CPU seconds", "Traffic, GB"], rows)


def probes() -> str:
    def validation(method: str, setting: Setting, column: str) -> str:
        return percent(mean(values("fashion-search", method, f"validation_{column}", setting)))

    rows = [
        [
            f"`{method}`",
            f"{setting['lr']}, {setting['server_momentum']}",
            setting.get("epochs", 1),
            *(validation(method, setting, column) for column in ("many", *GAINS)),
        ]
        for method, setting in PROBES
    ]
    return markdown(["Method", "Rate, momentum", "Epochs", "Many", "Few", "Balanced"], rows)


def tuned_personal() -> str:
    found = partial(tuned_values, "fashion")
    models = {
        "`fedavg`": ("fedavg", "personal"),
        "`fedavg` at the client's mix": ("fedavg", "own_mix"),
        "`fedetf`'s personal models": ("fedetf", "personal"),
        "`fedloge`'s personal models": ("fedloge", "personal"),
    }
    rows = [
        [title, *(percent(mean(found(method, f"{kind}_{c}"))) for c in ("mean", "worst"))]
        for title, (method, kind) in models.items()
    ]
    return markdown(["Model", "Mean", "Worst client"], rows)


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
    **{table.__name__: table for table in (probes, audit, personal)},
    **{
        f"{name}-tuned": partial(tuned, name, ["direct", *methods])
        for name, methods in SMALL_SETS.items()
    },
    "ptb-xl": partial(scores, "ptb-xl", [*CONTEST, "crepa"]),
    "cifar10-tuned": partial(
        tuned, "cifar10", [RECORD, "direct", *ON_COMPACT], ("fedavg", MOST_CHOSEN)
    ),
    "fashion-tuned": partial(tuned, "fashion", ["fedavg", "direct", *OLDER, *NEWER]),
    "cifar10-costs": costs_on_cifar10,
    "tuned-personal": tuned_personal,
    "heartbeats": partial(scores, "heartbeats", OURS, baseline="fedtail"),
    "references": partial(scores, "covertype", REFERENCES),
    **{f"ablation-{name}": partial(scores, name, STAGES) for name in ("fashion", "digits")},
}
