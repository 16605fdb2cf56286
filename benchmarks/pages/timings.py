"""The tables of docs/speed.md and docs/deployment.md."""

import json
from functools import partial

import pandas as pd

from fedtail.report.tables.table import percent
from pages.reading import RESULTS, markdown

_DIRECT = "direct, "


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
        if name != "machine" and not name.startswith(_DIRECT)
    ]
    return markdown(["Case", "Training, s", "Whole command, s", "Peak MB"], rows)


def direct_scaling() -> str:
    found = json.loads((RESULTS / "scaling.json").read_text())
    columns = ("train", "seconds", "peak_mb", "up_mb", "down_mb")
    rows = [
        [name.removeprefix(_DIRECT), *(f"{figures[column]:,.0f}" for column in columns)]
        for name, figures in found.items()
        if name.startswith(_DIRECT)
    ]
    header = ["Case", "Fit, s", "Whole command, s", "Peak MB", "MB from clients", "MB to clients"]
    return markdown(header, rows)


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


TABLES = {"scaling": scaling, "direct-scaling": direct_scaling, "deployment": deployment} | {
    name: partial(speed, name) for name in ("images", "small-clients")
}
