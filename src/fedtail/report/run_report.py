"""What the report of one run holds.

With many classes, its tables on calibration and clinical usefulness list the 30 rarest. Its figures
show the 3 rarest, or 12 after `fedtail report`.
"""

from functools import partial
from pathlib import Path

from fedtail.analysis.effects import Effects, read_effects
from fedtail.analysis.run_facts import (
    FinishedRun,
    can_be_refitted,
    has_rounds,
    has_two_classes,
    if_finished,
    sample_noun,
    site_noun,
)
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
from fedtail.report.figures.decision_curve import decision_curve
from fedtail.report.figures.drawing import Series, styles
from fedtail.report.figures.drawn_classes import DrawnClasses
from fedtail.report.figures.input_importance import input_importance
from fedtail.report.figures.risk_distribution import risk_distribution
from fedtail.report.finding import run_finding, unfinished_finding, with_clients_finding
from fedtail.report.site_validation import new_site_sections
from fedtail.report.tables import run_tables
from fedtail.report.tables.cluster_table import cluster_table
from fedtail.report.tables.confusion_tables import (
    Confusions,
    class_tables,
    site_class_table,
    site_tables,
    subgroup_tables,
    two_by_two_table,
)
from fedtail.report.tables.evidence_tables import operating_table, ranking_table
from fedtail.report.tables.explanation import client_account, sole_source_warnings
from fedtail.report.tables.importance_tables import importance_table
from fedtail.report.tables.patient_tables import patient_items
from fedtail.report.tables.privacy_tables import (
    has_noisy_scores,
    noise_tables,
    statement,
)
from fedtail.report.tables.recalibration_tables import own_models_table
from fedtail.report.tables.refit_tables import counted_dependences, refit_account
from fedtail.report.tables.regression_tables import regression_items
from fedtail.report.tables.risk_tables import (
    calibration_table,
    distribution_table,
    net_benefit_table,
    subgroup_risk_tables,
)
from fedtail.report.tables.within_sites import within_sites_table
from fedtail.store.importance_file import read_importance
from fedtail.store.refit_file import read_refits
from fedtail.store.run_folder import REFITS
from fedtail.store.summary import Summary

_NO_HISTOGRAMS = (
    "There is no AUROC, calibration or decision curve, since some site withheld its score "
    "histograms, as one with a `min_count` does."
)
_OTHER_PREVALENCE = (
    "The prevalence in the test data is unlike that in training, which alone moves O/E and the "
    "intercept. These are of the risks as the model gives them. The Brier score and the dashed "
    "curves are of risks that were first adjusted to the test prevalence."
)
_ONLY_ADJUSTED = (
    "This run did not store its risks as the model gives them. Here they are adjusted to the "
    "prevalence in the test data, which brings O/E and the intercept nearer to perfect."
)
_NO_REFITS = (
    "For a simulated run, fedtail explain shows what changes without each site, and which "
    "inputs matter."
)


def run_document(folder: Path, summary: Summary, for_paper: bool = False) -> Document:
    """Return a run's report. One that has not finished shows what it has logged so far.

    A report `for_paper` draws more classes, which takes longer.
    """
    method = summary["method"]
    lines = [Series(method, styles([method])[method], [folder], [summary])]
    effects = read_effects(folder, summary)
    warnings = Section(
        "Warnings", [*_notices(summary, warnings=True), *run_tables.cautions(summary)]
    )
    privacy = Section("Privacy", statement(summary))
    data = _data_section(summary)
    clients = _client_section(folder, summary, effects)
    config = dict(summary["config"])
    if "patients" in summary and summary["patients"].get("has_own_test_set"):
        config["data.test_share"] = None
    options = run_tables.settings_table(config, has_rounds(summary))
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
        drawn = DrawnClasses.of(run.evidence, confusions, for_paper, run.has_other_test_mix)
        opening = [data]
        if confusions.positive is None:
            by_class = Section("Classes", _class_items(confusions, lines))
            opening = [Section("Scores", _score_items(run, lines)), data, by_class]
        sections = [
            warnings,
            *opening,
            Section("Discrimination", _discrimination_items(run, confusions, drawn, lines)),
            Section("Calibration", _calibration_items(run, confusions, drawn)),
            Section("Clinical usefulness", _usefulness_items(run, confusions, drawn)),
            *new_site_sections(summary),
            Section("Subgroups and sites", _subgroup_and_site_items(run, confusions)),
            Section("The model", _model_items(run)),
            privacy,
            clients,
            Section("Technical details", _technical_items(run, confusions, lines), folded=True),
            settings,
        ]
    if not has_two_classes(summary["partition"]):
        finding = with_clients_finding(finding, effects)
    return Document(run_tables.run_title(summary), finding, run_tables.run_terms(summary), sections)


def client_items(effects: Effects, summary: Summary) -> list[Item]:
    """Return any warnings, the figure of the clients' effects, and their tables."""
    figure = partial(client_figures.client_effects, effects, summary)
    return [*sole_source_warnings(effects), figure, *client_account(effects, summary)]


def _data_section(summary: Summary) -> Section:
    """Return who the model was trained and tested on, and then how the data was read."""
    description = " ".join(summary["data"]["description"])
    if has_noisy_scores(summary):
        return Section("Data", [description])
    items: list[Item] = [run_tables.study_sentence(summary)]
    # The table of patients says more than a figure of two classes by site can.
    is_table = sample_noun(summary) == "row" and summary["partition"]["type"] == "natural"
    if not (is_table and has_two_classes(summary["partition"])):
        items.append(partial(class_spread.partition, summary))
    items += [*patient_items(summary), description, *_notices(summary, warnings=False)]
    return Section("Data and patients" if is_table else "Data", items)


def _notices(summary: Summary, warnings: bool) -> list[str]:
    """Return the warnings among the notices on the data, or else the other notices."""
    return [text for text in summary["data"]["notices"] if text.startswith("Warning") == warnings]


def _client_section(folder: Path, summary: Summary, effects: Effects) -> Section:
    """Return what each client contributes, which is folded unless that has been measured."""
    title = f"What each {site_noun(summary)} contributes"
    is_clinical = has_two_classes(summary["partition"])
    if has_rounds(summary):
        gaussians = presentation.weight_gaussians(summary["parts"])
        is_measured = effects.ranked_by or effects.sole_sources or gaussians
        if is_clinical and not is_measured:
            return Section(title, [])
        figure = partial(client_figures.learned_weights, folder, summary)
        items = [figure, *client_items(effects, summary)]
        return Section(title, items, folded=is_clinical or not is_measured)
    if "privacy" in summary:
        return Section(title, [])
    if can_be_refitted(summary) and (folder / REFITS).exists():
        return Section(title, [*refit_account(read_refits(folder), summary)])
    return Section(title, [*counted_dependences(summary), _NO_REFITS], folded=True)


def _score_items(run: FinishedRun, lines: list[Series]) -> list[Item]:
    items: list[Item] = [run_tables.score_table(run), *noise_tables(run)]
    items.append(run_tables.cost_sentence(run))
    if has_rounds(run.summary):
        items.append(partial(curves.curves, lines))
    return items


def _class_items(confusions: Confusions, lines: list[Series]) -> list[Item]:
    """Return the figures and tables of the model's answers, class by class."""
    recalls = partial(class_figures.recall_by_class, lines, "final")
    return [recalls, *class_tables(confusions), partial(class_figures.confusion, lines)]


def _discrimination_items(
    run: FinishedRun, confusions: Confusions, drawn: DrawnClasses, lines: list[Series]
) -> list[Item]:
    """Return how well the risks tell cases from non-cases."""
    if run.evidence is None:
        return [_NO_HISTOGRAMS]
    items: list[Item] = [ranking_table(confusions)]
    items.append(within_sites_table(run.summary.get("within_sites", {}), confusions))
    items += [partial(roc.roc, lines), partial(risk_distribution, drawn)]
    items.append(distribution_table(run.evidence, confusions))
    return items


def _calibration_items(run: FinishedRun, confusions: Confusions, drawn: DrawnClasses) -> list[Item]:
    """Return how well the risks agree with what happened."""
    if run.evidence is None:
        return []
    items: list[Item] = [calibration_table(confusions)]
    if not run.evidence.scores_are_risks:
        items.append(_ONLY_ADJUSTED)
    elif run.has_other_test_mix:
        items.append(_OTHER_PREVALENCE)
    items.append(partial(calibration.calibration, drawn))
    return [*items, partial(calibration.pooled_calibration, run)]


def _usefulness_items(run: FinishedRun, confusions: Confusions, drawn: DrawnClasses) -> list[Item]:
    """Return what acting on the risks would achieve."""
    items: list[Item] = [partial(decision_curve, drawn)]
    if run.evidence is not None:
        items.append(net_benefit_table(run.evidence, confusions))
    items.append(operating_table(run, confusions))
    if confusions.positive is not None:
        items.append(run_tables.threshold_sentence(run.summary))
        items.append(two_by_two_table(confusions, confusions.positive))
    if not confusions.sites:
        items += site_tables(confusions)
    return items


def _subgroup_and_site_items(run: FinishedRun, confusions: Confusions) -> list[Item]:
    """Return the scores in each subgroup and at each site."""
    items: list[Item] = [*subgroup_risk_tables(confusions)]
    if confusions.subgroups or confusions.sites:
        items.append(run_tables.threshold_sentence(run.summary))
    items += subgroup_tables(confusions)
    if confusions.sites:
        items += site_tables(confusions)
    if "site_models" in run.summary:
        items.append(own_models_table(run.summary["site_models"]))
    return [*items, cluster_table(run)]


def _model_items(run: FinishedRun) -> list[Item]:
    """Return what the model's outputs mean, and what it rests on."""
    items: list[Item] = [run_tables.run_mix_sentence(run.summary), *regression_items(run.summary)]
    importance = read_importance(run.folder)
    if importance is not None:
        items.append(partial(input_importance, importance, run.summary))
        items.append(importance_table(importance, run.summary))
    return items


def _technical_items(run: FinishedRun, confusions: Confusions, lines: list[Series]) -> list[Item]:
    """Return traffic, personalised scores, and the scores that no other section has."""
    items: list[Item] = []
    if confusions.positive is not None:
        items += _score_items(run, lines)
    if has_rounds(run.summary):
        items.append(partial(curves.traffic, lines))
    if confusions.positive is None or run.summary["personal_models"]:
        items.append(run_tables.personalised_table(run))
    if confusions.positive is None and confusions.sites:
        items.append(site_class_table(confusions))
    return items
