"""What the report of one run holds."""

from functools import partial
from pathlib import Path
from typing import Any

from fedtail.analysis.effects import Effects, read_effects
from fedtail.report.document import Document, Item, Section
from fedtail.report.figures import (
    calibration,
    class_figures,
    class_spread,
    client_figures,
    curves,
    roc,
)
from fedtail.report.figures.drawing import Series, styles
from fedtail.report.finding import clients_finding, run_finding
from fedtail.report.tables import run_tables
from fedtail.report.tables.confusion_tables import (
    Confusions,
    class_table,
    site_class_table,
    site_table,
)
from fedtail.report.tables.explanation import explanation
from fedtail.store.run_folder import FINISHED


def run_document(folder: Path, summary: dict[str, Any]) -> Document:
    name, effects = summary["method"], read_effects(folder, summary)
    lines = [Series(name, styles([name])[name], [folder], [summary])]
    if summary["status"] == FINISHED:
        first, *rest = _scores(folder, summary, lines)
    else:
        first, rest = Section("Scores so far", [partial(curves.curves, lines)]), []
    telling = effects.ranked_by or effects.sole_sources or "crepa" in summary["parts"]
    items = [partial(client_figures.crepa_priors, folder, summary), *client_items(effects, summary)]
    return Document(
        f"{name} on {run_tables.data_name(summary['config'])}",
        f"{run_finding(summary)} {clients_finding(effects)}".strip(),
        [
            first,
            Section("Data", data_items(summary)),
            *rest[:1],
            Section("Clients", items, folded=not telling),
            *rest[1:],
            Section("Settings", [run_tables.settings_table(summary["config"])], folded=True),
        ],
    )


def client_items(effects: Effects, summary: dict[str, Any]) -> list[Item]:
    items: list[Item] = [*explanation(effects, summary)]
    items.insert(
        len(effects.sole_sources), partial(client_figures.client_effects, effects, summary)
    )
    return items


def data_items(summary: dict[str, Any]) -> list[Item]:
    described, data = summary["partition"], summary["data"]
    return [
        " ".join(data["description"]),
        run_tables.partition_sentence(described),
        *data["notices"],
        partial(class_spread.partition, described, summary["seed"]),
    ]


def _scores(folder: Path, summary: dict[str, Any], lines: list[Series]) -> list[Section]:
    found, areas = Confusions.of_run(summary), (summary["final"]["auc"] or {}).get("per_class")
    sites = bool(found.sites)
    scores: list[Item] = [
        run_tables.score_table(summary),
        run_tables.cost_sentence(summary),
        partial(curves.curves, lines),
    ]
    by_class: list[Item] = [
        partial(class_figures.recall_by_class, lines, "final"),
        class_table(found, areas),
        *[site_table(found)] * sites,
        partial(class_figures.confusion, lines),
        partial(roc.roc, lines),
    ]
    risks: list[Item] = [
        run_tables.mix_sentence(summary["class_mix"]),
        partial(calibration.calibration, folder, summary),
    ]
    details: list[Item] = [
        partial(curves.traffic, lines),
        run_tables.personalised_table(summary),
        *[site_class_table(found)] * sites,
    ]
    return [
        Section("Scores", scores),
        Section("Classes", by_class),
        Section("Probabilities as risks", risks),
        Section("Other measures", details, folded=True),
    ]
