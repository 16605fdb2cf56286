"""`report.html` for a run or a comparison: one file that works offline."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedtail import files
from fedtail.config.options import short_name
from fedtail.experiments import folder as layout
from fedtail.experiments.effects import read_effects
from fedtail.experiments.manifest import varying
from fedtail.experiments.results import read_comparison
from fedtail.experiments.standings import Block, shown, standings
from fedtail.report import comparison_tables, figures, run_tables
from fedtail.report.calibration import calibration
from fedtail.report.confusion_tables import Confusions, class_table, site_class_table, site_table
from fedtail.report.drawing import Picture, styled
from fedtail.report.explanation import effects_picture, explanation
from fedtail.report.model_card import model_card
from fedtail.report.table import Table
from fedtail.spreadsheet import to_csv

_PAGES = Environment(
    loader=PackageLoader("fedtail.report", "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass
class Section:
    title: str
    #: Paragraphs, tables and pictures, in order.
    items: list[str | Table | Picture] = field(default_factory=list)
    folded: bool = False


def write_report(folder: Path) -> None:
    """Rebuild a folder's report, and for a comparison its `results.csv`."""
    with styled():
        is_comparison = (folder / layout.MANIFEST).is_file()
        title, sections = _comparison(folder) if is_comparison else _run(folder)
        page = _PAGES.get_template("page.html.jinja").render(title=title, sections=sections)
    files.write(folder / layout.REPORT, page)


def _run(folder: Path) -> tuple[str, list[Section]]:
    summary = layout.read_summary(folder)
    lines = {summary["method"]: [folder]}
    if summary["status"] == layout.FINISHED:
        files.write(folder / layout.CARD, model_card(summary))
        sections = _scores(folder, summary)
    else:
        state = f"This run is {summary['status']}, so it has no scores. {summary['error'] or ''}"
        sections = [Section("Scores", [state, figures.curves(lines)])]
    sections += [_clients(folder, summary), _data(summary), _settings(summary["config"])]
    return f"{summary['method']} on {run_tables.data_name(summary['config'])}", sections


def _scores(folder: Path, summary: dict[str, Any]) -> list[Section]:
    lines, found = {summary["method"]: [folder]}, Confusions.of_run(summary)
    scores, cost = run_tables.score_table(summary), run_tables.cost_sentence(summary)
    by_class = Section(
        "The saved model", [class_table(found, (summary["final"]["auc"] or {}).get("per_class"))]
    )
    risks = Section("Probabilities as risks", [run_tables.mix_sentence(summary["class_mix"])])
    if found.sites:
        by_class.items.append(site_table(found))
    if (folder / layout.PREDICTIONS).is_file():
        by_class.items.append(figures.roc(lines, {folder: summary["partition"]["groups"]}))
        risks.items += [calibration(folder, summary)] if summary["class_mix"] else []
    details = [
        run_tables.personalised_table(summary),
        *[site_class_table(found)] * bool(found.sites),
    ]
    return [
        Section("Scores", [scores, cost, figures.curves(lines)]),
        by_class,
        risks,
        Section("Each site in detail", [*details], folded=True),
    ]


def _comparison(folder: Path) -> tuple[str, list[Section]]:
    comparison = read_comparison(folder)
    blocks = standings(comparison)
    files.write(folder / layout.RESULTS, to_csv(comparison_tables.result_rows(comparison, blocks)))
    sections = [section for block in blocks for section in _block(block, len(blocks) > 1)]
    settings = [run.entry.settings for run in comparison.runs]
    varied = {"method", *varying(settings)}
    shared = {key: value for own in settings for key, value in own.items() if key not in varied}
    names = dict.fromkeys(run_tables.data_name(own) for own in settings)
    return f"Comparison on {', '.join(names)}", [*sections, _settings(shared)]


def _block(block: Block, one_of_many: bool) -> list[Section]:
    suffix = f": {comparison_tables.heading(block)}" if one_of_many else ""
    scores = Section(f"Scores{suffix}", [*comparison_tables.headline_tables(block)])
    for row in block.rows:
        for run in row.runs:
            if error := run.summary.get("error") or run.entry.error:
                scores.items.append(f"{row.name}, seed {run.entry.seed}: {error}")
    finished = [run for row in block.rows for run in row.finished]
    if not finished:
        return [scores]
    lines = {row.name: [run.folder for run in row.finished] for row in block.rows}
    scores.items.append(figures.curves(lines))
    groups = {run.folder: run.summary["partition"]["groups"] for run in finished}
    details, roc = comparison_tables.detail_tables(block), figures.roc(lines, groups)
    federated = [run for run in finished if run.summary["partition"]["type"] != "pooled"]
    data = _data((federated or finished)[0].summary)
    return [
        scores,
        Section(data.title + suffix, data.items, folded=one_of_many),
        Section(f"Other measures{suffix}", [*details, roc], folded=one_of_many),
    ]


def _clients(folder: Path, summary: dict[str, Any]) -> Section:
    effects = read_effects(folder, summary)
    section = Section("Which clients help the tail", [*explanation(effects, summary)])
    if effects.ranked_by:
        section.items.insert(len(effects.sole_sources), effects_picture(effects, summary))
    section.folded = not (effects.ranked_by or effects.sole_sources)
    return section


def _data(summary: dict[str, Any]) -> Section:
    described = summary["partition"]
    picture = figures.partition(described, summary["seed"])
    read, notices = summary["data"]["description"], summary["data"]["notices"]
    return Section(
        "Data", [" ".join(read), run_tables.partition_sentence(described), *notices, picture]
    )


def _settings(settings: dict[str, Any]) -> Section:
    # A report gets passed around, so it names files and not their full paths.
    rows = [[short_name(k), shown(k, v)] for k, v in settings.items() if v not in (None, [])]
    return Section("Settings", [Table("", ["Option", "Value"], rows, names=2)], folded=True)
