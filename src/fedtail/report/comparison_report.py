"""What the report of a comparison holds, and the figures and tables for a paper.

`report.html` has no scripts, and opens with the finding. Runs that failed, diverged or have not
finished are listed with their reason, and count in no score. Only the first seed's own reports have
figures.

`fedtail report` writes each figure as PDF and PNG, and each table as Markdown, LaTeX and CSV. In a
grid, each setting's files start with its number and values. The last column gives the figure's
number in the CRePA paper.

| Figure | Shows | CRePA paper |
|---|---|---|
| `gains` | Paired differences from the baseline, with intervals | |
| `trade-off` | Many against Few | |
| `sweep-OPTION` | Scores against each option that varied | 6, 12 |
| `partition` | Class counts, overall and by client | 8 |
| `curves` | Scores over the rounds, with bands over seeds | 6, 12 |
| `each-method` | Each method's curve with its intervention and without | 9 |
| `traffic` | Scores against bytes sent | |
| `recall-by-class` | Each class's recall, and the rarest ten where there are many | 5, 10 |
| `gain-by-class` | The paired change in each class's recall | 7 |
| `confusion` | What each class is taken for, with counts | |
| `roc` | ROC curves for Many, Medium and Few, and for the rarest class | 13, 14 |
| `calibration`, `risk-distribution`, `decision-curve` | A run's risks, class by class | |
| `calibration-pooled` | Calibration of all classes together, and of the Few classes | |
| `input-importance` | The inputs that the rarest classes rest on, after `fedtail explain` | |
| `interventions` | What dropping clients changed for each method | 11 |
| `crepa` | The means and deviations of CRePA's weights over the rounds | 8 |
| `client-effects` | Each client's effect on the tail, and how often it was dropped | |

A run with two classes has a 2×2 table in place of `confusion` and `recall-by-class`.

- Figures are made to be printed 180 mm wide, or 90 mm if they have one square panel. Their text
  then has 7 to 9 points, and the PNG files have 300 dpi.
- A method has one colour throughout, from palettes for colour-blind readers. Past ten methods the
  colours repeat, with other dashes and markers.
- A panel holds at most seven lines, which are the baseline and the best methods. With more than 60
  clients, only the top and bottom of their ranking are shown.
- LaTeX tables need `booktabs`, and long ones `longtable`. One that is too wide for any page comes
  in parts.
- Under pdfLaTeX, a character outside the Latin alphabets prints as its code point. XeLaTeX and
  LuaLaTeX set it if your font has it. Figures likewise need an installed font for other scripts,
  and the command says if there is none.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from fedtail import files
from fedtail.analysis.effects import read_effects
from fedtail.analysis.run_facts import FinishedRun
from fedtail.analysis.standings import MethodRow, RowPair, ScenarioBlock, describe
from fedtail.analysis.stored_runs import Comparison
from fedtail.methods import presentation
from fedtail.report.document import Document, Item, Section
from fedtail.report.figures import (
    class_figures,
    class_spread,
    client_figures,
    curves,
    gains,
    roc,
    sweeps,
)
from fedtail.report.figures.drawing import Series, Style, styles
from fedtail.report.figures.privacy_cost import recall_by_epsilon
from fedtail.report.finding import with_clients_finding
from fedtail.report.run_report import client_items
from fedtail.report.tables import comparison_tables, other_measures, run_tables
from fedtail.report.tables.privacy_tables import has_noisy_scores, statement
from fedtail.report.verdict import block_finding, comparison_finding, ranking
from fedtail.store.manifest import varying
from fedtail.store.summary import Summary

#: Lines that one panel can hold. Other figures show every method.
_MOST_LINES = 7

Styles = Mapping[str, Style]


def comparison_document(comparison: Comparison, blocks: Sequence[ScenarioBlock]) -> Document:
    """Return a comparison's report. With several settings, each gets a folded section."""
    option_sweeps = sweeps.find_sweeps(blocks, comparison.select)
    names = [row.name for block in blocks for row in block.rows]
    for sweep in option_sweeps:
        names += sweep.line_names
    looks = styles(names)
    sweep_figures = [
        partial(sweeps.sweep_figure, sweep, _best_lines(sweep), looks) for sweep in option_sweeps
    ]

    doubts: list[Item] = [comparison_tables.unfinished_table(blocks), *_cautions(blocks)]
    if len(blocks) == 1:
        (block,) = blocks
        opening = [*comparison_tables.headline_tables(block), *doubts, *_score_items(block, looks)]
        details = _detail_sections(block, looks)
    else:
        opening = [*comparison_tables.overview_tables(blocks), *doubts]
        details = [_folded_section(number, block, looks) for number, block in enumerate(blocks, 1)]

    settings = [run.entry.settings for run in comparison.runs]
    data_names = dict.fromkeys(map(run_tables.data_name, settings))
    sections = [
        Section("Scores", opening),
        Section("Sweeps", sweep_figures),
        Section("Privacy", _statements(blocks)),
        *details,
        Section("Settings", [run_tables.settings_table(_shared(settings))], folded=True),
    ]
    multi_label = any(run.summary.get("multi_label") for run in comparison.runs if run.summary)
    terms = run_tables.terms_sentence(_shared(settings), multi_label)
    title = f"Comparison on {', '.join(data_names)}"
    return Document(title, comparison_finding(blocks), terms, sections)


def _shared(settings: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the options that have one value in all the runs that have them."""
    varied = {"method", *varying(settings)}
    return {
        key: value for options in settings for key, value in options.items() if key not in varied
    }


def _cautions(blocks: Sequence[ScenarioBlock]) -> list[str]:
    """Return what each method's runs warned of. What several seeds say is said once."""
    sentences = []
    for block in blocks:
        for row in block.rows:
            for run in row.finished:
                sentences += [f"{row.name}. {text}" for text in run_tables.cautions(run.summary)]
    return list(dict.fromkeys(sentences))


def _statements(blocks: Sequence[ScenarioBlock]) -> list[str]:
    """Return the rows' privacy statements. What all of them say is said once, at the end."""
    rows = [row for block in blocks for row in block.scored_rows]
    by_row = {row.name: statement(row.finished[0].summary) for row in rows}
    stated = {name: texts for name, texts in by_row.items() if texts}
    first = next(iter(stated.values()), [])
    shared = [text for text in first if all(text in texts for texts in stated.values())]
    paragraphs = [
        " ".join([f"{name}.", *(text for text in texts if text not in shared)])
        for name, texts in stated.items()
    ]
    return [*paragraphs, *shared]


def _folded_section(number: int, block: ScenarioBlock, looks: Styles) -> Section:
    """Return one section with all about one of several settings."""
    items: list[Item] = [block_finding(block), *comparison_tables.headline_tables(block)]
    items += _score_items(block, looks)
    for section in _detail_sections(block, looks):
        items += section.items
    prefix = f"{number}-{files.slug(describe(block.scenario))}-"
    return Section(comparison_tables.heading(block), items, folded=True, prefix=prefix)


def _scored_pairs(block: ScenarioBlock) -> list[RowPair]:
    """Return each row with its baseline, where both have scores."""
    return [
        (row, other) for row, other in block.against_baseline if row.finished and other.finished
    ]


def _score_items(block: ScenarioBlock, looks: Styles) -> list[Item]:
    """Return the figures that follow a block's headline tables."""
    items: list[Item] = []
    pairs = _scored_pairs(block)
    if pairs:
        baseline = comparison_tables.baseline_name(block)
        items.append(partial(gains.gains, "gains", pairs, looks, baseline))
    if block.scored_rows:
        items.append(partial(gains.trade_off, block.scored_rows, looks))
        items.append(partial(recall_by_epsilon, block.scored_rows))
    return items


def _detail_sections(block: ScenarioBlock, looks: Styles) -> list[Section]:
    """Return a block's sections on its data, rounds, classes, clients and other measures."""
    rows = block.scored_rows
    if not rows:
        return []

    def series(row: MethodRow) -> Series:
        folders = [run.folder for run in row.finished]
        summaries = [run.summary for run in row.finished]
        return Series(row.name, looks[row.name], folders, summaries)

    ranked = ranking(block)
    leading = list(dict.fromkeys([rows[0], *ranked.rows, *rows]))
    lines = [series(row) for row in rows if row in leading[:_MOST_LINES]]
    some_lack_lines = len(lines) < len(rows)
    nearest = [(row, row.plain or baseline) for row, baseline in _scored_pairs(block)]

    rounds: list[Item] = []
    if some_lack_lines:
        rounds.append(
            f"Figures with a line for each method show {rows[0].name} and the best "
            f"{_MOST_LINES - 1} of the other {len(rows) - 1}. The rest show them all."
        )
    rounds.append(partial(curves.curves, lines))
    if nearest and (block.against_plain or some_lack_lines):
        panels = [(series(row), series(other)) for row, other in nearest]
        rounds.append(partial(curves.each_against, panels, ranked.score))
    rounds.append(partial(curves.traffic, lines))

    by_class: list[Item] = [partial(class_figures.recall_by_class, lines, "settled")]
    if nearest:
        by_class.append(partial(class_figures.gain_by_class, nearest))
    by_class.append(partial(class_figures.confusion, [series(row) for row in leading[:2]]))
    by_class.append(partial(roc.roc, lines))

    best = (ranked.rows or rows)[0]
    return [
        Section("Data", _data_items(best.finished[0].summary)),
        Section("Rounds and traffic", rounds),
        Section("Classes", by_class),
        Section("Clients", _client_items(block, looks)),
        Section("Other measures", other_measures.detail_tables(block), folded=True),
    ]


def _data_items(summary: Summary) -> list[Item]:
    """Return what the data is, how it is split, and what was noticed in reading it."""
    description = " ".join(summary["data"]["description"])
    if has_noisy_scores(summary):
        return [description]
    split = run_tables.partition_sentence(summary["partition"])
    return [
        description,
        split,
        *summary["data"]["notices"],
        partial(class_spread.partition, summary),
    ]


def _client_items(block: ScenarioBlock, looks: Styles) -> list[Item]:
    """Return what dropping clients did, and then single runs, since seeds have other clients."""
    items: list[Item] = []
    pairs = block.against_plain
    if pairs:
        items.append(comparison_tables.intervention_table(block))
    if len(pairs) > 1:
        items.append(partial(gains.gains, "interventions", pairs, looks, comparison_tables.WITHOUT))
    first_runs = {row.name: row.finished[0] for row in block.scored_rows}
    return [*items, *_weight_items(first_runs), *_effect_items(first_runs)]


def _weight_items(runs: Mapping[str, FinishedRun]) -> list[Item]:
    """Return the learned weights of the first method that has any."""
    for name, run in runs.items():
        if presentation.weight_gaussians(run.summary["parts"]):
            return [
                f"The weights of {name}, seed {run.summary['seed']}:",
                partial(client_figures.learned_weights, run.folder, run.summary),
            ]
    return []


def _effect_items(runs: Mapping[str, FinishedRun]) -> list[Item]:
    """Return one method's client effects. Those in nats are computed, so they are preferred."""

    def has_scale_of_its_own(name: str) -> bool:
        return not presentation.effects_in_nats(runs[name].summary["parts"])

    for name in sorted(runs, key=has_scale_of_its_own):
        run = runs[name]
        effects = read_effects(run.folder, run.summary)
        if effects.ranked_by:
            lead = f"Client effects under {name}, seed {run.summary['seed']}."
            return [with_clients_finding(lead, effects), *client_items(effects, run.summary)]
    return []


def _best_lines(sweep: sweeps.OptionSweep) -> list[str]:
    """Return the first line, and the best others that fit, in the table's order."""
    scores: dict[str, list[float]] = {name: [] for name in sweep.line_names}
    for lines in sweep.panels.values():
        for name, line in lines.items():
            for row in line.rows:
                scores[name] += row.by_seed("settled", "few").values()
    first, *others = scores
    others.sort(key=lambda name: -sum(scores[name]) / max(1, len(scores[name])))
    kept = [first, *others][:_MOST_LINES]
    return [name for name in scores if name in kept]
