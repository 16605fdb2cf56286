"""The tables of one run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedtail.analysis.standings import shown
from fedtail.config.options import short_name
from fedtail.errors import listing
from fedtail.report.tables.table import NOTHING, TITLES, Table, byte_size, count, duration, percent
from fedtail.scoring.scores import HEADLINE, PERSONALISED

_TYPES = {
    1: "Type 1: every client has the global class mix",
    2: "Type 2: each class is spread by a Dirichlet draw",
    3: "Type 3: each client has its own long tail",
    "natural": "The data's own clients",
    "pooled": "All training samples pooled, for reference",
    "file": "Clients from a split file",
}
PERSONAL_NOTE = "Each client has its own model, so scores are means over the clients' models."
PERSONAL_HEADER = ["Mean", "Worst client", "Balanced"]
PERSONAL_METHOD = "Each client's model on the test set, weighted by that client's class shares."


def data_name(config: Mapping[str, Any]) -> str:
    return Path(config["data.source"]).name.replace("<data>", "data from Python").strip("<>")


def partition_sentence(partition: Mapping[str, Any]) -> str:
    samples = sum(map(sum, partition["counts"].values()))
    return (
        f"{_TYPES[partition['type']]}. {count(samples, 'training sample')} of "
        f"{count(len(partition['classes']), 'class')} at "
        f"{count(len(partition['counts']), 'client')}, "
        f"global imbalance {partition['global_imbalance'] or 1:.4g}. "
        f"{partition['test']:,} test and {partition['validation']:,} validation samples."
    )


def cost_sentence(summary: Mapping[str, Any]) -> str:
    return (
        f"{count(summary['config']['training.rounds'], 'round')} in "
        f"{duration(summary['seconds']['total'])}. "
        f"Clients sent {byte_size(summary['bytes']['up'])} "
        f"and received {byte_size(summary['bytes']['down'])}."
    )


def mix_sentence(mix: Mapping[str, float] | None) -> str:
    """What a model's probabilities mean."""
    if mix is None:
        return "Each client's probabilities assume that client's own class mix."
    if max(mix.values()) == min(mix.values()):
        return (
            "Class mix in force: balanced. The probabilities assume equally common classes, so "
            "they are not real-world risks. For those, use --class-mix training or your own shares."
        )
    shares = listing(
        f"{name} {100 * mix[name]:.3g}%" for name in sorted(mix, key=lambda n: -mix[n])
    )
    return f"Class mix in force: {shares}. The probabilities are risks only at those shares."


def score_table(summary: Mapping[str, Any]) -> Table:
    window = summary["config"]["scoring.window"]
    named = {
        "Final (the saved model)": summary["final"],
        f"Settled (last {count(window, 'round')})": summary["settled"],
        "Settled, on validation": (summary["validation"] or {}).get("settled"),
        f"Best (round {summary['best']['round']})*": summary["best"],
    }
    rows = [[name, *(percent(own[key]) for key in HEADLINE)] for name, own in named.items() if own]
    notes = ["* Chosen on test data, so it flatters the method."]
    notes += [PERSONAL_NOTE] if summary["personal"] else []
    title = f"{summary['method']} on {data_name(summary['config'])}, seed {summary['seed']} (%)"
    return Table("scores", title, ["", *TITLES.values()], rows, notes)


def personalised_table(summary: Mapping[str, Any]) -> Table:
    rows = [
        [name.capitalize(), *(percent(summary[name]["personalised"][key]) for key in PERSONALISED)]
        for name in ("final", "settled")
    ]
    if own := summary["final"].get("own_mix"):
        rows.append(
            ["Final, retargeted to each client's mix", *(percent(own[key]) for key in PERSONALISED)]
        )
    return Table(
        "personalised", "Personalised accuracy (%)", ["", *PERSONAL_HEADER], rows, [PERSONAL_METHOD]
    )


def settings_table(settings: Mapping[str, Any]) -> Table:
    # A report gets passed around, so it names files and not their full paths.
    rows = [[short_name(k), shown(k, v)] for k, v in settings.items() if v not in (None, [])]
    return Table("settings", "Options in force", ["Option", "Value"], rows, names=2)


def partition_tables(partition: Mapping[str, Any], most: int = 50) -> list[Table]:
    """Counts by class, and by client. Only `most` of each are listed."""
    classes, counts = partition["classes"], partition["counts"]
    columns = dict(zip(classes, zip(*counts.values(), strict=True), strict=True))
    by_class = [
        [name, TITLES[group], f"{sum(columns[name]):,}", f"{sum(map(bool, columns[name])):,}"]
        for group, members in partition["groups"].items()
        for name in members
    ]
    few = [classes.index(name) for name in partition["groups"]["few"]]
    by_client = [
        [
            name,
            f"{sum(own):,}",
            str(sum(map(bool, own))),
            f"{sum(own[label] for label in few):,}",
            f"{local:.3g}" if (local := partition["local_imbalance"][name]) else NOTHING,
        ]
        for name, own in counts.items()
    ]

    def table(title: str, header: list[str], rows: list[list[str]], names: int) -> Table:
        notes = [f"And {len(rows) - most:,} more; --json lists all."] if len(rows) > most else []
        return Table(title.lower(), title, header, rows[:most], notes, names)

    return [
        table("Classes", ["Class", "Group", "Samples", "Clients"], by_class, 2),
        table(
            "Clients", ["Client", "Samples", "Classes", "Few samples", "Imbalance"], by_client, 1
        ),
    ]
