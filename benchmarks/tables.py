"""Write the docs' tables from the files in benchmarks/results.

python benchmarks/tables.py [--check]
"""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd
from accuracy.studies import ABLATION, BASELINES, CONTEST, NO_COUNTS, REFERENCES, RIVALS

from fedtail.experiments.statistics import paired
from fedtail.report.table import difference, percent

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks/results"
SETS = {
    "cifar10": "CIFAR-10",
    "fashion": "Fashion-MNIST",
    "digits": "Digits",
    "covertype": "Covertype",
    "heart-disease": "Heart Disease",
    "ptb-xl": "PTB-XL subset",
}
SCORES = ["many", "medium", "few", "balanced", "accuracy"]


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (header, rule, *rows))


def by_seed(study: str, method: str, column: str) -> dict[int, float]:
    runs = pd.read_csv(RESULTS / f"{study}.csv")
    return runs[runs["method"] == method].set_index("seed")[column].dropna().to_dict()


def mean(study: str, method: str, column: str) -> float | None:
    values = by_seed(study, method, column).values()
    return sum(values) / len(values) if values else None


def gain(study: str, method: str, column: str, baseline: str = "fedavg") -> str:
    found = paired(by_seed(study, method, column), by_seed(study, baseline, column))
    return "" if method == baseline else difference(found)


def scores(study: str, methods: Sequence[str]) -> str:
    rows = [
        [
            f"`{method}`",
            *(percent(mean(study, method, column)) for column in SCORES),
            *(gain(study, method, column) for column in ("few", "balanced")),
            len(by_seed(study, method, "balanced")),
        ]
        for method in methods
    ]
    titles = [column.capitalize() for column in SCORES]
    return markdown(["Method", *titles, "Few gain", "Balanced gain", "Seeds"], rows)


def headline() -> str:
    def change(study: str, column: str) -> str:
        return " → ".join(percent(mean(study, method, column)) for method in ("fedavg", "fedtail"))

    rows = [
        [title, *(change(study, column) for column in SCORES[2:])] for study, title in SETS.items()
    ]
    return markdown(["`fedavg` → `fedtail`, %", "Few", "Balanced", "Accuracy"], rows)


def rivals() -> str:
    rows = [
        [title, *(gain(study, "fedtail", "balanced", rival) for rival in RIVALS)]
        for study, title in SETS.items()
    ]
    return markdown(["`fedtail` minus", *(f"`{rival}`" for rival in RIVALS)], rows)


def audit() -> str:
    columns = [
        ("influence", "effect"),
        ("ci", "effect"),
        *(("influence", c) for c in ("cosine", "size", "random")),
    ]
    rows = [
        [
            SETS[name],
            *(f"{mean(f'{name}-audit', method, f'spearman_{c}'):.2f}" for method, c in columns),
            len(by_seed(f"{name}-audit", "ci", "few")),
        ]
        for name in ("fashion", "cifar10")
    ]
    return markdown(
        ["Spearman", "`influence`", "`ci`", "Raw cosine", "Client size", "Random", "Seeds"], rows
    )


def personal() -> str:
    models = {
        "`fedavg`": ("fedavg", "personal"),
        "`fedper`": ("fedper", "personal"),
        "`fedavg` at the client's mix": ("fedavg", "own_mix"),
        "`fedtail` at the client's mix": ("fedtail", "own_mix"),
    }
    cases = [
        (study, score) for study in ("fashion", "fashion-type3") for score in ("mean", "worst")
    ]
    rows = [
        [title, *(percent(mean(study, method, f"{kind}_{score}")) for study, score in cases)]
        for title, (method, kind) in models.items()
    ]
    return markdown(["Model", "Type 2, mean", "Worst client", "Type 3, mean", "Worst client"], rows)


def speed(workload: str) -> str:
    found = json.loads((RESULTS / "speed.json").read_text())[workload]["contenders"]
    rows = [
        [
            name,
            f"{own['rate']:,.0f}",
            f"{found['fedtail']['rate'] / own['rate']:.2f}",
            f"{own['peak_mb']:,.0f}",
            percent(own["accuracy"]),
        ]
        for name, own in found.items()
    ]
    return markdown(["", "Samples/s", "fedtail is × faster", "Peak MB", "Accuracy %"], rows)


def scaling() -> str:
    found = json.loads((RESULTS / "scaling.json").read_text())
    rows = [
        [name, f"{own['train']:.1f}", f"{own['seconds']:.1f}", f"{own['peak_mb']:,.0f}"]
        for name, own in found.items()
        if name != "machine"
    ]
    return markdown(["Case", "Training, s", "Whole command, s", "Peak MB"], rows)


def deployment() -> str:
    found = pd.read_csv(RESULTS / "deployment.csv")
    rows = [
        [
            f"`{method}`",
            number or "set-up",
            ", ".join(own["request"]),
            f"{own['seconds'].sum():.0f}",
            *(f"{own[way].sum() / 1e3:,.0f}" for way in ("bytes_down", "bytes_up")),
        ]
        for (method, number), own in found.groupby(["method", "round"], sort=False)
    ]
    return markdown(
        ["Method", "Round", "Exchanges", "Seconds", "kB to sites", "kB from sites"], rows
    )


def table(name: str) -> str:
    studies = {study: (study, CONTEST) for study in SETS} | {
        "crepa": ("fashion", ["fedavg", "uniform", "crepa"]),
        "baselines": ("fashion", BASELINES),
        "references": ("covertype", REFERENCES),
        **{f"ablation-{s}": (s, [*ABLATION, NO_COUNTS]) for s in ("fashion", "digits")},
    }
    if name in studies:
        return scores(*studies[name])
    if name in ("images", "small-clients"):
        return speed(name)
    return {own.__name__: own for own in (headline, rivals, audit, personal, scaling, deployment)}[
        name
    ]()


def main() -> None:
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        text = page.read_text(encoding="utf-8")
        fresh = re.sub(
            r"(?s)(<!-- table: (\S+) -->\n).*?(<!-- end -->)",
            lambda m: f"{m[1]}\n{table(m[2])}\n{m[3]}",
            text,
        )
        if fresh != text and "--check" in sys.argv:
            raise SystemExit(f"{page.name} is out of date. Run: python benchmarks/tables.py")
        if fresh != text:
            page.write_text(fresh, encoding="utf-8")


if __name__ == "__main__":
    main()
