"""What `fedtail predict`, `evaluate`, `adapt` and `export` do with a loaded model."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedtail.data.targets import target_of
from fedtail.errors import FedtailWarning
from fedtail.events import Notice
from fedtail.report.formats.terminal import ProgressBar
from fedtail.report.tables.confusion_tables import Confusions, outcome_tables
from fedtail.report.tables.evidence_tables import candidates_table, ranking_table
from fedtail.report.tables.risk_tables import calibration_table, subgroup_risk_tables
from fedtail.report.tables.run_tables import MULTI_LABEL_NOTE, headline_titles
from fedtail.report.tables.table import Table, amount, percent
from fedtail.serving.opening import load
from fedtail.serving.operating_aims import aims_of
from fedtail.serving.predictor import WARNING, Predictor, adapt_model, predict_file
from fedtail.serving.reasons import AskedReasons
from fedtail.store.predictions import prediction_text

_GROUPS_NOTE = (
    "Many, Medium and Few group the classes from the commonest to the rarest in training. A "
    "group's score is the mean recall of its classes, and Balanced is the mean over all classes."
)


def predictions(
    model: Predictor,
    source: str,
    carry: Sequence[str],
    options: Mapping[str, Any],
    reasons: AskedReasons | None = None,
) -> tuple[str, list[str]]:
    """Return the predictions as CSV text, and notices about the input."""
    with ProgressBar() as progress:
        predicted = predict_file(model, source, carry, options, reasons, progress)
    text = prediction_text(
        predicted.carried,
        predicted.target,
        predicted.answers,
        predicted.candidates,
        predicted.probabilities,
        predicted.reasons,
        predicted.warnings,
    )
    return text, predicted.notices


def adaptation(
    model: Path,
    client: str | None,
    trust_code: bool,
    data: str,
    out: Path,
    points: Sequence[str | None],
    options: Mapping[str, Any],
) -> tuple[list[Table], list[str | Notice]]:
    """Adapt a saved model and save the result. Return the tables and the words on what changed.

    `points` has what was given for --threshold, --sensitivity and --specificity.
    """
    with warnings.catch_warnings(action="ignore", category=FedtailWarning):
        old = load(model, client=client, trust_code=trust_code)
    aims = aims_of(target_of(old.classes, old.multi_label), *points)
    new, tables = adapt_model(old, data, out, aims, options)
    texts = [*new.notices, *new.promises]
    return tables, [Notice(text) if text.startswith(WARNING) else text for text in texts]


def evaluation_tables(scores: Mapping[str, Any]) -> list[Table]:
    """Return what `Predictor.evaluate` found: overall, by class, and by any sites and subgroups."""
    per_class, subgroups = scores["per_class"], scores.get("subgroups")
    confusions = Confusions.of(
        list(per_class), scores["groups"], scores["confusion"], per_class, subgroups
    )
    confusions = replace(confusions, subgroup_scores=scores.get("subgroup_scores", {}))
    titles = headline_titles(scores["groups"])
    row: list[str] = [
        amount(confusions.overall.samples),
        *(percent(scores[key]) for key in titles),
    ]
    notes = []
    if confusions.multi_label:
        notes.append(MULTI_LABEL_NOTE)
    elif confusions.positive is None:
        notes.append(_GROUPS_NOTE)
    tables = [
        Table("scores", "Scores (%)", ["Samples", *titles.values()], [row], notes, names=0),
        *outcome_tables(confusions),
        ranking_table(confusions),
        calibration_table(confusions),
        *subgroup_risk_tables(confusions),
    ]
    if "candidates" in scores:
        tables.append(candidates_table(scores["candidates"], confusions))
    return [table for table in tables if table.rows]
