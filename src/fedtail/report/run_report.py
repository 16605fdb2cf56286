"""What the report of one run holds."""

from functools import partial
from pathlib import Path

from fedtail.analysis.effects import Effects, read_effects
from fedtail.analysis.run_facts import FinishedRun, can_be_refitted, has_rounds, if_finished
from fedtail.methods import presentation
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
from fedtail.report.figures.input_importance import input_importance
from fedtail.report.finding import run_finding, unfinished_finding, with_clients_finding
from fedtail.report.tables import run_tables
from fedtail.report.tables.confusion_tables import (
    Confusions,
    class_table,
    class_tables,
    site_class_table,
    site_tables,
    subgroup_tables,
)
from fedtail.report.tables.evidence_tables import operating_table, ranking_table
from fedtail.report.tables.explanation import client_account, sole_source_warnings
from fedtail.report.tables.importance_tables import importance_table
from fedtail.report.tables.privacy_tables import (
    has_noisy_scores,
    noise_tables,
    statement,
)
from fedtail.report.tables.refit_tables import counted_dependences, refit_account
from fedtail.report.tables.within_sites import within_sites_table
from fedtail.store.importance_file import read_importance
from fedtail.store.refit_file import read_refits
from fedtail.store.run_folder import REFITS
from fedtail.store.summary import Summary

_NO_HISTOGRAMS = (
    "There are no ROC curves, operating points or calibration figure, since some site withheld "
    "its score histograms, as one with a `min_count` does."
)
_NO_REFITS = (
    "For a simulated run, fedtail explain shows what changes without each client, and which "
    "inputs matter."
)


def run_document(folder: Path, summary: Summary) -> Document:
    """Return a run's report. One that has not finished shows what it has logged so far."""
    method = summary["method"]
    lines = [Series(method, styles([method])[method], [folder], [summary])]
    effects = read_effects(folder, summary)
    warnings = Section("Warnings", run_tables.cautions(summary))
    privacy = Section("Privacy", statement(summary))
    data = Section("Data", data_items(summary))
    clients = _client_section(folder, summary, effects)
    options = run_tables.settings_table(summary["config"], has_rounds(summary))
    settings = Section("Settings", [options], folded=True)

    run = if_finished(folder, summary)
    if run is None:
        finding = unfinished_finding(summary)
        so_far = Section("Scores so far", [partial(curves.curves, lines)])
        sections = [warnings, privacy, so_far, data, clients, settings]
    elif has_noisy_scores(summary):
        finding = run_finding(run)
        scores = [*_score_items(run, lines), run_tables.run_mix_sentence(summary)]
        sections = [warnings, privacy, Section("Scores", scores), data, settings]
    else:
        finding = run_finding(run)
        confusions = Confusions.of_run(run)
        sections = [
            warnings,
            Section("Scores", _score_items(run, lines)),
            data,
            Section("Classes", _class_items(confusions, lines)),
            Section("Discrimination", _discrimination_items(run, confusions, lines)),
            Section("Calibration", _calibration_items(run)),
            Section("Clinical usefulness", _usefulness_items(run, confusions)),
            Section("Subgroups and sites", _subgroup_and_site_items(run, confusions)),
            Section("The model", _model_items(run)),
            clients,
            privacy,
            Section("Technical details", _technical_items(run, confusions, lines), folded=True),
            settings,
        ]
    terms = run_tables.terms_sentence(summary["config"], summary.get("multi_label", False))
    title = run_tables.run_title(summary)
    return Document(title, with_clients_finding(finding, effects), terms, sections)


def client_items(effects: Effects, summary: Summary) -> list[Item]:
    """Return any warnings, the figure of the clients' effects, and their tables."""
    figure = partial(client_figures.client_effects, effects, summary)
    return [*sole_source_warnings(effects), figure, *client_account(effects, summary)]


def data_items(summary: Summary) -> list[Item]:
    """Return what the data is, how it is split, and what was noticed in reading it."""
    if has_noisy_scores(summary):
        return [" ".join(summary["data"]["description"])]
    return [
        " ".join(summary["data"]["description"]),
        run_tables.partition_sentence(summary["partition"]),
        *summary["data"]["notices"],
        partial(class_spread.partition, summary["partition"], summary["seed"]),
    ]


def _client_section(folder: Path, summary: Summary, effects: Effects) -> Section:
    """Return the section on the clients, which is folded if the method judged none of them."""
    if not has_rounds(summary):
        return _refit_section(folder, summary)
    gaussians = presentation.weight_gaussians(summary["parts"])
    worth_a_look = effects.ranked_by or effects.sole_sources or gaussians
    figure = partial(client_figures.learned_weights, folder, summary)
    return Section("Clients", [figure, *client_items(effects, summary)], folded=not worth_a_look)


def _refit_section(folder: Path, summary: Summary) -> Section:
    """Return the section on the clients of a run with no rounds."""
    if "privacy" in summary:
        return Section("Clients", [])
    if not (can_be_refitted(summary) and (folder / REFITS).exists()):
        return Section("Clients", [*counted_dependences(summary), _NO_REFITS], folded=True)
    return Section("Clients", [*refit_account(read_refits(folder), summary)])


def _score_items(run: FinishedRun, lines: list[Series]) -> list[Item]:
    items: list[Item] = [run_tables.score_table(run), *noise_tables(run)]
    items.append(run_tables.cost_sentence(run))
    if has_rounds(run.summary):
        items.append(partial(curves.curves, lines))
    return items


def _class_items(confusions: Confusions, lines: list[Series]) -> list[Item]:
    """Return the figures and tables of the model's answers, class by class."""
    items: list[Item] = []
    if confusions.positive is None:
        items.append(partial(class_figures.recall_by_class, lines, "final"))
    return [*items, *class_tables(confusions), partial(class_figures.confusion, lines)]


def _discrimination_items(
    run: FinishedRun, confusions: Confusions, lines: list[Series]
) -> list[Item]:
    """Return how well the risks tell cases from non-cases."""
    if run.evidence is None:
        return [_NO_HISTOGRAMS]
    items: list[Item] = [ranking_table(confusions), partial(roc.roc, lines)]
    items.append(within_sites_table(run.summary.get("within_sites", {}), confusions))
    return items


def _calibration_items(run: FinishedRun) -> list[Item]:
    """Return how well the risks agree with what happened."""
    mix = run_tables.run_mix_sentence(run.summary)
    return [mix, partial(calibration.calibration, run)]


def _usefulness_items(run: FinishedRun, confusions: Confusions) -> list[Item]:
    """Return what acting on the risks would achieve."""
    items: list[Item] = [operating_table(run, confusions)]
    return items


def _subgroup_and_site_items(run: FinishedRun, confusions: Confusions) -> list[Item]:
    """Return the scores in each subgroup and at each site."""
    items: list[Item] = [*subgroup_tables(confusions), *site_tables(confusions)]
    return items


def _model_items(run: FinishedRun) -> list[Item]:
    """Return what the model rests on."""
    items: list[Item] = []
    importance = read_importance(run.folder)
    if importance is not None:
        items.append(partial(input_importance, importance, run.summary))
        items.append(importance_table(importance, run.summary))
    return items


def _technical_items(run: FinishedRun, confusions: Confusions, lines: list[Series]) -> list[Item]:
    """Return traffic, personalised scores, and each site's classes."""
    items: list[Item] = [run_tables.personalised_table(run)]
    if has_rounds(run.summary):
        items.insert(0, partial(curves.traffic, lines))
    if confusions.positive is not None:
        items.append(class_table(confusions))
    if confusions.sites:
        items.append(site_class_table(confusions))
    return items
