"""`fedtail explain`: which clients help the tail, in words and tables."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedtail.analysis.effects import ClientEffects, Effects, Spread
from fedtail.report.tables.table import NOTHING, Table, count, percent

#: With more clients than this, only the top and the bottom of the ranking are shown.
_MOST_CLIENTS = 60
_MOST_CLASSES = 10
_SCORES = {
    "effect": "The estimated effect",
    "cosine": "Raw gradient cosine",
    "size": "Client size",
    "random": "A random score",
}

MEANING = (
    "An effect compares two versions of one round: the average with this client's model, and the "
    "average without it. A positive one means that the tail classes were better served with it. "
    "It does not say what would happen if the client left for good, it is not a verdict on the "
    "quality of its data, and a client that holds only common classes will often score below zero "
    "while it is needed for those."
)
_NO_EFFECTS = (
    "This run estimated no client effects. Add +influence(drop=0) to the method to estimate them "
    "without dropping anyone, or --audit-every N for exact ones."
)


def explanation(effects: Effects, summary: Mapping[str, Any]) -> list[str | Table]:
    """Paragraphs and tables, with any warnings first."""
    warnings = [
        f"Warning: {client} holds {held:,} of the {total:,} training samples of {name}, and was "
        "dropped. In those rounds the model had next to no source for that class."
        for client, name, held, total in effects.sole_sources
    ]
    items: list[str | Table] = [*warnings, _client_table(effects, summary)]
    if effects.classes:
        items.append(_class_table(effects))
    if effects.agreement:
        rows = [
            [_SCORES[name], f"{own.mean:.2f}", f"{own.low:.2f} to {own.high:.2f}", str(own.rounds)]
            for name, own in effects.agreement.items()
        ]
        header = ["Score", "Spearman", "Middle 80%", "Audited rounds"]
        note = "The rank correlation over clients, averaged over rounds. 1 is a perfect match."
        items.append(Table("agreement", "Agreement with the exact effect", header, rows, [note]))
    elif effects.ranked_by == "effect":
        items.append("No audit checked these estimates. --audit-every N adds exact effects.")
    return [*items, MEANING if effects.ranked_by else _NO_EFFECTS]


def effect_scale(column: str, summary: Mapping[str, Any]) -> int:
    """Log-likelihoods are shown in thousandths. Other parts' effects have units of their own."""
    return 1 if column == "effect" and "influence" not in summary["parts"] else 1000


def shown_clients(effects: Effects) -> Sequence[ClientEffects]:
    half, clients = _MOST_CLIENTS // 2, effects.clients
    return clients if len(clients) <= _MOST_CLIENTS else [*clients[:half], *clients[-half:]]


def _figure(spread: Spread | None, scale: int) -> str:
    return f"{scale * spread.mean:+z.2f}" if spread else NOTHING


def _client_table(effects: Effects, summary: Mapping[str, Any]) -> Table:
    titles = {"effect": "Effect", "exact_effect": "Exact", "shapley": "Shapley"}
    columns = [c for c in titles if any(c in client.columns for client in effects.clients)]
    header = ["Client", "Samples", "Weight %", "Dropped", *(titles[column] for column in columns)]
    rows = []
    for client in shown_clients(effects):
        row = [
            client.name,
            f"{client.samples:,}",
            percent(client.weight),
            f"{client.dropped}/{client.rounds}",
        ]
        row += [
            _figure(client.columns.get(column), effect_scale(column, summary)) for column in columns
        ]
        if columns:
            own, scale = client.columns.get(columns[0]), effect_scale(columns[0], summary)
            row.insert(
                5, f"{scale * own.low:+z.2f} to {scale * own.high:+z.2f}" if own else NOTHING
            )
        rows.append(row)
    notes = []
    if columns:
        header.insert(5, "Middle 80%")
        units = "the change in the tail classes' mean log-likelihood, in thousandths of a nat"
        if effect_scale(columns[0], summary) > 1:
            notes.append(f"Figures are means over rounds of {units}.")
        else:
            notes.append("Effect is a mean over rounds, on the method's own scale: use it to rank.")
            notes += [f"The audit's figures are {units}."] * (len(columns) > 1)
    if len(columns) > 1 and columns[0] == "effect":
        notes.append("The audit's columns cover only the audited rounds.")
    if len(rows) < len(effects.clients):
        notes.append(
            f"The top and bottom of {count(len(effects.clients), 'client')}. See clients.csv."
        )
    return Table(
        "clients",
        "Clients, from most to least helpful for the tail" if columns else "Clients",
        header,
        rows,
        notes,
    )


def _class_table(effects: Effects) -> Table:
    classes = dict(list(effects.classes.items())[-_MOST_CLASSES:])
    rows = [
        [client.name, *(_figure(client.columns.get(column), 1000) for column in classes.values())]
        for client in shown_clients(effects)
    ]
    notes = [f"{len(classes)} of {len(effects.classes)} classes. See clients.csv."]
    title = "Effect on each tail class (thousandths of a nat)"
    return Table(
        "clients-by-class",
        title,
        ["Client", *classes],
        rows,
        notes * (len(classes) < len(effects.classes)),
    )
