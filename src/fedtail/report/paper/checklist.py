"""`checklist.md`: the items of TRIPOD+AI and TRIPOD-Cluster, each with where a run answers it."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from fedtail.analysis.run_facts import is_regression
from fedtail.report.formats.markup import escaped, markdown
from fedtail.report.paper.facts import Facts
from fedtail.report.tables import run_tables
from fedtail.report.tables.regression_tables import NOT_THE_MODEL
from fedtail.report.tables.table import Table

_INTRODUCTION = (
    "Each item says where this run answers it, in the draft (methods.md) or the report "
    "(report.html), and what the authors must add. The items are paraphrased, so submit the "
    "official checklists: TRIPOD+AI (Collins et al., BMJ 2024) and TRIPOD-Cluster (Debray et al., "
    "BMJ 2023)."
)
_ITEMS = Path(__file__).with_suffix(".toml")


@dataclass(frozen=True)
class ChecklistItem:
    number: str
    asks: str
    #: The sections of the draft that answer it, and the keys of the report's tables and figures.
    draft: Sequence[str] = ()
    report: Sequence[str] = ()
    #: What the authors must add in any case, and if the report lacks the first of those keys.
    add: str = ""
    if_lacking: str = ""
    #: The option under `[study]` that answers it.
    study: str | None = None
    #: Whether it asks for the model's equation, which a comparator's odds ratios are not.
    asks_for_equation: bool = False


def checklist_items() -> dict[str, list[ChecklistItem]]:
    """Return each checklist's items, under its title."""
    stored = tomllib.loads(_ITEMS.read_text(encoding="utf-8"))
    return {title: [ChecklistItem(**item) for item in items] for title, items in stored.items()}


def checklist(facts: Facts) -> str:
    """Return the checklists as Markdown."""
    title = f"# Reporting checklist: {escaped(run_tables.run_title(facts.summary))}"
    tables = [_table(name, items, facts) for name, items in checklist_items().items()]
    return "\n\n".join([title, _INTRODUCTION, *map(markdown, tables)]) + "\n"


def _table(title: str, items: Sequence[ChecklistItem], facts: Facts) -> Table:
    rows = [[item.number, item.asks, _where(item, facts), _to_add(item, facts)] for item in items]
    return Table(
        "checklist", title, ["Item", "Asks for", "Where", "Authors must add"], rows, names=4
    )


def _where(item: ChecklistItem, facts: Facts) -> str:
    places = [f"Draft: {'; '.join(item.draft)}."] if item.draft else []
    for section, exhibits in groupby(facts.showing(*item.report), lambda one: one.section):
        places.append(f"Report, {section}: {'; '.join(one.name for one in exhibits)}.")
    if item.asks_for_equation and is_regression(facts.summary):
        places.append("Model card: Equation.")
    elif item.asks_for_equation and facts.showing("odds-ratios"):
        places.append(NOT_THE_MODEL)
    return " ".join(places) or "–"


def _to_add(item: ChecklistItem, facts: Facts) -> str:
    if not (item.draft or item.report or item.add):
        return "All of it."
    texts = [item.add]
    if item.report and not facts.showing(item.report[0]):
        texts.insert(0, item.if_lacking)
    if item.study is not None and not getattr(facts.study, item.study):
        texts.insert(0, f"It is missing. Set {item.study} under [study] in config.toml.")
    return " ".join(filter(None, texts)) or "–"
