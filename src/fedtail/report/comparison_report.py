"""What the report of a comparison holds."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain

from fedtail import files
from fedtail.analysis.effects import read_effects
from fedtail.analysis.standings import Block, Row, describe
from fedtail.analysis.stored_runs import Comparison, StoredRun
from fedtail.report.document import Document, Item, Section
from fedtail.report.figures import class_figures, client_figures, curves, gains, roc, sweeps
from fedtail.report.figures.drawing import Series, Style, styles
from fedtail.report.finding import block_finding, clients_finding, comparison_finding, ranking
from fedtail.report.run_report import client_items, data_items
from fedtail.report.tables import comparison_tables as tables
from fedtail.report.tables import run_tables
from fedtail.store.manifest import varying

#: Lines that one panel can hold. Other figures show every method.
_MOST_LINES = 7

Styles = Mapping[str, Style]


def comparison_document(comparison: Comparison, blocks: Sequence[Block]) -> Document:
    found = list(sweeps.find_sweeps(blocks, comparison.select))
    names = [row.name for block in blocks for row in block.rows]
    looks = styles([*names, *(n for own in found for lines in own.rows.values() for n in lines)])
    first = tables.overview_tables(blocks) if len(blocks) > 1 else tables.headline_tables(blocks[0])
    opening: list[Item] = [*first, tables.unfinished_table(blocks)]
    swept = Section("Sweeps", [partial(sweeps.sweep, own, _best(own), looks) for own in found])
    if len(blocks) == 1:
        scores, *rest = _sections(blocks[0], looks)
        sections = [Section("Scores", [*opening, *scores.items]), swept, *rest]
    else:
        each = (_folded(number, block, looks) for number, block in enumerate(blocks, 1))
        sections = [Section("Scores", opening), swept, *each]

    settings = [run.entry.settings for run in comparison.runs]
    varied = {"method", *varying(settings)}
    shared = {key: value for own in settings for key, value in own.items() if key not in varied}
    return Document(
        f"Comparison on {', '.join(dict.fromkeys(map(run_tables.data_name, settings)))}",
        comparison_finding(blocks),
        [*sections, Section("Settings", [run_tables.settings_table(shared)], folded=True)],
    )


def _folded(number: int, block: Block, looks: Styles) -> Section:
    """All about one of several settings."""
    own = chain.from_iterable(section.items for section in _sections(block, looks))
    items = [block_finding(block), *tables.headline_tables(block), *own]
    prefix = f"{number}-{files.slug(describe(block.scenario))}-"
    return Section(tables.heading(block), items, folded=True, prefix=prefix)


def _sections(block: Block, looks: Styles) -> list[Section]:
    if not (rows := [row for row in block.rows if row.finished]):
        return [Section("Scores", [])]

    def series(row: Row) -> Series:
        folders, summaries = zip(*((run.folder, run.summary) for run in row.finished), strict=True)
        return Series(row.name, looks[row.name], folders, summaries)

    key, ranked = ranking(block)
    leading = [*dict.fromkeys([rows[0], *ranked, *rows])]
    lines = [series(row) for row in rows if row in leading[:_MOST_LINES]]
    paired = [(row, other) for row, other in block.against_baseline if {row, other} <= {*rows}]
    nearest = [(row, row.plain or other) for row, other in paired]

    scores: list[Item] = []
    rounds: list[Item] = [partial(curves.curves, lines)]
    by_class: list[Item] = [partial(class_figures.recall_by_class, lines, "settled")]
    if paired:
        scores.append(partial(gains.gains, "gains", paired, looks, tables.baseline_name(block)))
        by_class.append(partial(class_figures.gain_by_class, nearest))
    if paired and (block.against_plain or len(lines) < len(rows)):
        panels = [(series(row), series(other)) for row, other in nearest]
        rounds.append(partial(curves.each_against, panels, key))
    if len(lines) < len(rows):
        rounds.insert(
            0,
            f"Figures with a line for each method show {rows[0].name} and the best "
            f"{_MOST_LINES - 1} of the other {len(rows) - 1}. The rest show them all.",
        )
    by_class += [
        partial(class_figures.confusion, [*map(series, leading[:2])]),
        partial(roc.roc, lines),
    ]
    return [
        Section("Scores", [*scores, partial(gains.trade_off, rows, looks)]),
        Section("Data", data_items((ranked or rows)[0].finished[0].summary)),
        Section("Rounds and traffic", [*rounds, partial(curves.traffic, lines)]),
        Section("Classes", by_class),
        Section("Clients", _clients(block, looks)),
        Section("Other measures", tables.detail_tables(block), folded=True),
    ]


def _clients(block: Block, looks: Styles) -> list[Item]:
    """What dropping clients did. Seeds have different clients, so the rest is from single runs."""
    items: list[Item] = []
    if pairs := block.against_plain:
        items.append(tables.intervention_table(block))
    if len(pairs) > 1:
        items.append(partial(gains.gains, "interventions", pairs, looks, tables.WITHOUT))
    firsts = {row.name: row.finished[0] for row in block.rows if row.finished}
    if name := next((n for n, run in firsts.items() if "crepa" in run.summary["parts"]), None):
        run = firsts[name]
        items.append(f"The weights of {name}, seed {run.entry.seed}:")
        items.append(partial(client_figures.crepa_priors, run.folder, run.summary))
    for name in sorted(firsts, key=lambda name: _doubt(firsts[name])):
        run = firsts[name]
        if (effects := read_effects(run.folder, run.summary)).ranked_by:
            lead = f"Client effects under {name}, seed {run.entry.seed}. {clients_finding(effects)}"
            return [*items, lead, *client_items(effects, run.summary)]
    return items


def _doubt(run: StoredRun) -> bool:
    """`influence` computes effects that `ci` only learns, so its runs go first."""
    return "influence" not in run.summary["parts"]


def _best(sweep: sweeps.Sweep) -> list[str]:
    """The first line, and the best others that fit, in the table's order."""
    scores: dict[str, list[float]] = {}
    for lines in sweep.rows.values():
        for name, rows in lines.items():
            own = (row.by_seed("settled", "few").values() for row in rows.values())
            scores.setdefault(name, []).extend(chain.from_iterable(own))
    first, *others = scores
    others.sort(key=lambda name: -sum(scores[name]) / max(1, len(scores[name])))
    return [name for name in scores if name in [first, *others][:_MOST_LINES]]
