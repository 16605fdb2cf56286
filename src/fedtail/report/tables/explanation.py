"""`fedtail explain`: which clients help the tail, in words and tables."""

from collections.abc import Sequence

from fedtail.analysis.effects import ClientEffects, Effects, Spread
from fedtail.events import Notice
from fedtail.methods import presentation
from fedtail.report.tables.table import (
    NOTHING,
    NumberCell,
    Table,
    amount,
    count,
    number,
    out_of,
    percent,
    span,
)
from fedtail.store.summary import Summary

#: A paragraph, a warning or a table.
Passage = str | Notice | Table

#: Log-likelihoods are shown in thousandths of a nat.
THOUSANDTHS = 1000
#: With more clients than this, only the top and the bottom of the ranking are shown.
_MOST_CLIENTS = 60
_MOST_CLASSES = 10
_EFFECT_TITLES = {"effect": "Effect", "exact_effect": "Exact", "shapley": "Shapley"}
_SCORE_TITLES = {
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
    f"This run estimated no client effects. Add {presentation.ADD_FOR_EFFECTS_ONLY} to the method "
    "to estimate them without dropping anyone, or --audit-every N for exact ones."
)


def explanation(effects: Effects, summary: Summary) -> list[Passage]:
    """Return any warnings, and then the account of the clients."""
    return [*sole_source_warnings(effects), *client_account(effects, summary)]


def sole_source_warnings(effects: Effects) -> list[Notice]:
    """Return a warning for each class whose only real source was dropped."""
    return [
        Notice(
            f"Warning: {source.client} holds {source.held:,} of the {source.total:,} training "
            f"samples of {source.class_name}, and was dropped. In those rounds the model had next "
            "to no source for that class."
        )
        for source in effects.sole_sources
    ]


def client_account(effects: Effects, summary: Summary) -> list[str | Table]:
    """Return the tables of the clients' effects, and what they mean."""
    passages: list[str | Table] = [_client_table(effects, summary)]
    if effects.classes:
        passages.append(_class_table(effects))
    if effects.agreement:
        passages.append(_agreement_table(effects))
    elif effects.ranked_by == "effect":
        passages.append("No audit checked these estimates. --audit-every N adds exact effects.")
    passages.append(MEANING if effects.ranked_by else _NO_EFFECTS)
    return passages


def effect_scale(column: str, summary: Summary) -> int:
    """Return what a column's values are multiplied by: `THOUSANDTHS` if they are in nats, or 1."""
    if column == "effect" and not presentation.effects_in_nats(summary["parts"]):
        return 1
    return THOUSANDTHS


def shown_clients(effects: Effects) -> Sequence[ClientEffects]:
    """Return all clients, or the top and the bottom of a long ranking."""
    if len(effects.clients) <= _MOST_CLIENTS:
        return effects.clients
    half = _MOST_CLIENTS // 2
    return [*effects.clients[:half], *effects.clients[-half:]]


def _mean_cell(spread: Spread | None, scale: int) -> NumberCell:
    return NOTHING if spread is None else number(scale * spread.mean, 2, signed=True)


def _range_cell(spread: Spread | None, scale: int) -> NumberCell:
    return NOTHING if spread is None else span(scale * spread.low, scale * spread.high, signed=True)


def _client_table(effects: Effects, summary: Summary) -> Table:
    """Return each client's weight, drops and effects. The first effect also gets its range."""
    logged = {column for client in effects.clients for column in client.columns}
    columns = [column for column in _EFFECT_TITLES if column in logged]
    header = ["Client", "Samples", "Weight %", "Dropped"]
    for column in columns:
        header.append(_EFFECT_TITLES[column])
        if column == columns[0]:
            header.append("Middle 80%")

    rows = []
    for client in shown_clients(effects):
        dropped = out_of(client.dropped, client.rounds)
        row = [client.name, amount(client.samples), percent(client.weight), dropped]
        for column in columns:
            spread = client.columns.get(column)
            scale = effect_scale(column, summary)
            row.append(_mean_cell(spread, scale))
            if column == columns[0]:
                row.append(_range_cell(spread, scale))
        rows.append(row)

    notes = _unit_notes(columns, summary)
    if len(rows) < len(effects.clients):
        clients = count(len(effects.clients), "client")
        notes.append(f"The top and bottom of {clients}. See clients.csv.")
    title = "Clients, from most to least helpful for the tail" if columns else "Clients"
    return Table("clients", title, header, rows, notes)


def _unit_notes(columns: Sequence[str], summary: Summary) -> list[str]:
    """Return what the figures in these columns of effects measure."""
    if not columns:
        return []
    units = "the change in the tail classes' mean log-likelihood, in thousandths of a nat"
    estimated_and_audited = columns[0] == "effect" and len(columns) > 1
    if effect_scale(columns[0], summary) == THOUSANDTHS:
        notes = [f"Figures are means over rounds of {units}."]
    else:
        notes = ["Effect is a mean over rounds, on the method's own scale: use it to rank."]
        if estimated_and_audited:
            notes.append(f"The audit's figures are {units}.")
    if estimated_and_audited:
        notes.append("The audit's columns cover only the audited rounds.")
    return notes


def _class_table(effects: Effects) -> Table:
    """Return each client's effect on each of the last tail classes."""
    classes = list(effects.classes)[-_MOST_CLASSES:]
    rows = []
    for client in shown_clients(effects):
        spreads = [client.columns.get(effects.classes[name]) for name in classes]
        rows.append([client.name, *(_mean_cell(spread, THOUSANDTHS) for spread in spreads)])
    notes = []
    if len(classes) < len(effects.classes):
        notes.append(f"{len(classes)} of {len(effects.classes)} classes. See clients.csv.")
    title = "Effect on each tail class (thousandths of a nat)"
    return Table("clients-by-class", title, ["Client", *classes], rows, notes)


def _agreement_table(effects: Effects) -> Table:
    """Return how well each score ranked the clients, as judged by the audit."""
    rows = []
    for name, spread in effects.agreement.items():
        middle = span(spread.low, spread.high)
        rows.append([_SCORE_TITLES[name], number(spread.mean, 2), middle, number(spread.rounds)])
    header = ["Score", "Spearman", "Middle 80%", "Audited rounds"]
    note = "The rank correlation over clients, averaged over rounds. 1 is a perfect match."
    return Table("agreement", "Agreement with the exact effect", header, rows, [note])
