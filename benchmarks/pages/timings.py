"""The tables of benchmarks/speed and benchmarks/deployment.py."""

import json
from functools import partial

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
    found = json.loads((RESULTS / "deployment.json").read_text())
    rows = [
        [
            f"{run['table']}, {run['sites']} sites",
            f"`{run['method']}`" + (f", {run['rounds']} rounds" if run["rounds"] else ""),
            "yes" if run["masks"] else "no",
            run["exchanges"],
            f"{run['seconds']:.0f}",
            f"{(run['bytes_down'] + run['bytes_up']) / run['sites'] / 1e6:,.1f}",
            f"{100 * run['same_answers']:.2f}",
        ]
        for run in found["runs"]
    ]
    figures = ["Exchanges", "Seconds", "MB a site", "Same predictions, %"]
    table = markdown(["Table", "Method", "Secure aggregation", *figures], rows, names=3)
    idle = f"A site that is connected and idle uses {found['idle_share']:.1%} of a core."
    return f"{table}\n{idle}\n"


TABLES = {"scaling": scaling, "direct-scaling": direct_scaling, "deployment": deployment} | {
    name: partial(speed, name) for name in ("images", "small-clients")
}
