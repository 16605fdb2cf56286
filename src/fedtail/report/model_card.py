"""`model_card.md`: what someone who is handed the model should know."""

from fedtail.analysis.run_facts import FinishedRun, has_rounds
from fedtail.analysis.standings import shown
from fedtail.config.options import option_in
from fedtail.errors import listing
from fedtail.methods.presentation import working_parts
from fedtail.models.text_encoder import USUAL_TEXT_MODEL
from fedtail.report.formats.markup import bullets, escaped, markdown
from fedtail.report.tables import run_tables
from fedtail.report.tables.across_sites import new_site_finding, pooled_table
from fedtail.report.tables.cluster_table import cluster_table
from fedtail.report.tables.confusion_tables import Confusions, outcome_tables
from fedtail.report.tables.evidence_tables import operating_table, ranking_table
from fedtail.report.tables.importance_tables import importance_table
from fedtail.report.tables.privacy_tables import has_noisy_scores, noise_tables, statement
from fedtail.report.tables.recalibration_tables import own_models_table
from fedtail.report.tables.regression_tables import comparator_tables, equation_tables
from fedtail.report.tables.risk_tables import calibration_table, subgroup_risk_tables
from fedtail.report.tables.table import Table
from fedtail.report.tables.within_sites import within_sites_table
from fedtail.store.importance_file import read_importance
from fedtail.store.revocations import revocation_sentence, revocations
from fedtail.store.study import read_study
from fedtail.store.summary import Summary

_LIMITS = (
    "These scores come from one seed and one split. They hold for data like the test samples, and "
    "say nothing of other sites."
)
_NO_PRIVACY = (
    "The run had no differential privacy or secure aggregation, so the weights may reveal "
    "something of the training data."
)
_FILE_HOLDS = (
    "The model file holds the names of the classes, sites and columns; the categories that at "
    "least five patients have; each column's mean, scale and rounded range, and its shares of "
    "categories and of empty cells; any corrections as they were typed; the fitted weights, and "
    "any trees, whose leaves stand for at least five patients; and the held-out scores in bins of "
    "at least five. It holds no row and no id. Without differential privacy, no model is proof "
    "against inference about its patients."
)
_MAY_HOLD_PATIENTS = (
    "This run began without fedtail's protection of single patients. Its model file may name text "
    "that only one patient has, and its ranges, trees and held-out scores may describe single "
    "patients. Train it again before you share it."
)


def model_card(run: FinishedRun) -> str:
    """Return the card as Markdown."""
    summary = run.summary
    data = list(summary["data"]["description"])
    if not has_noisy_scores(summary):
        data.append(run_tables.study_sentence(summary))
    scores = "\n\n".join(map(markdown, _score_tables(run)))
    study = read_study(run.folder)
    sections = {
        "Intended use": _in_own_words(study.intended_use, "intended use", "intended_use"),
        "Outcome": _in_own_words(study.outcome, "outcome's definition", "outcome"),
        "Data": bullets(data),
        "Exclusions and warnings": bullets(_exclusions_and_warnings(summary) or ["None."]),
        "Method": bullets(_method(run)),
        "Equation": "\n\n".join(map(markdown, equation_tables(summary))),
        "Privacy": bullets(_privacy(summary)),
        "Disclosures": bullets(_disclosures(summary)),
        "Scores out of fold" if run.folds else "Scores on test data": scores,
        "Limits": escaped(new_site_finding(summary)) or _LIMITS,
    }
    sections = {title: text for title, text in sections.items() if text}
    revoked = [escaped(revocation_sentence(*one)) for one in revocations(run.folder).items()]
    body = "\n\n".join([*revoked, *(f"## {title}\n\n{text}" for title, text in sections.items())])
    return f"# Model card: {escaped(run_tables.run_title(summary))}\n\n{body}\n"


def _in_own_words(words: str | None, what: str, option: str) -> str:
    """Return what the authors have written of something, or else say that it is missing."""
    missing = (
        f"The {what} is missing. To add it, set {option} under [study] in the run's config.toml, "
        "and run fedtail report."
    )
    return f"As its authors state it: {escaped(words)}" if words else escaped(missing)


def _exclusions_and_warnings(summary: Summary) -> list[str]:
    """Return what was left out of the run, and what makes its result doubtful."""
    lines = list(summary["data"]["notices"])
    excluded = option_in(summary["config"], "exclude.clients")
    if excluded:
        lines.append(f"Excluded clients: {listing(excluded)}.")
    return [*lines, *run_tables.cautions(summary)]


def _method(run: FinishedRun) -> list[str]:
    """Return how the model was trained, and what its probabilities mean."""
    summary = run.summary
    makeup = f"Parts: {' + '.join(working_parts(summary['parts'], has_rounds(summary)))}."
    if has_rounds(summary) or option_in(summary["config"], "model.frozen"):
        makeup += f" Model: {shown('model.name', option_in(summary['config'], 'model.name'))}."
    if option_in(summary["config"], "model.adapters"):
        rank = option_in(summary["config"], "model.adapter_rank")
        makeup += f" The file holds its adapters of rank {rank}, and not its own weights."
    if option_in(summary["config"], "data.text"):
        encoder = option_in(summary["config"], "data.text_model") or USUAL_TEXT_MODEL
        makeup += f" Text encoder: {shown('data.text_model', encoder)}."
    return [
        makeup,
        f"Seed {summary['seed']}, fedtail {summary['versions']['fedtail']}.",
        run_tables.cost_sentence(run),
        run_tables.run_mix_sentence(summary),
    ]


def _privacy(summary: Summary) -> list[str]:
    """Return what protected the run, and what its model file holds of the patients."""
    lines = statement(summary) or [_NO_PRIVACY]
    if "epsilon" in summary.get("privacy", {}):
        return lines
    return [*lines, _FILE_HOLDS if summary["data"]["protects_patients"] else _MAY_HOLD_PATIENTS]


def _disclosures(summary: Summary) -> list[str]:
    """Return each item that left the sites, under the name that their files give it."""
    return [f"{item}: {meaning}." for item, meaning in summary["sent"].items()]


def _score_tables(run: FinishedRun) -> list[Table]:
    """Return the scores overall and by class, and whatever other evidence the run has."""
    tables = [run_tables.score_table(run), *noise_tables(run)]
    if has_noisy_scores(run.summary):
        return tables
    confusions = Confusions.of_run(run)
    tables += [*outcome_tables(confusions), ranking_table(confusions)]
    tables.append(within_sites_table(run.summary.get("within_sites", {}), confusions))
    tables += [calibration_table(confusions), *subgroup_risk_tables(confusions)]
    tables.append(operating_table(run, confusions))
    tables += comparator_tables(run.summary)
    tables.append(pooled_table(run.summary))
    importance = read_importance(run.folder)
    if importance is not None:
        tables.append(importance_table(importance, run.summary))
    if "site_models" in run.summary:
        tables.append(own_models_table(run.summary["site_models"]))
    if run.summary["personal_models"]:
        tables += [cluster_table(run), run_tables.personalised_table(run)]
    return [table for table in tables if table.rows]
