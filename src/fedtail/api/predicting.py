"""What `fedtail predict`, `evaluate` and `export` do with a loaded model."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedtail.report.tables.confusion_tables import Confusions, outcome_tables
from fedtail.report.tables.evidence_tables import candidates_table, ranking_table
from fedtail.report.tables.run_tables import MULTI_LABEL_NOTE, headline_titles
from fedtail.report.tables.table import Table, amount, percent
from fedtail.serving.predictor import Predictor, predict_file
from fedtail.store.predictions import prediction_text


def predictions(
    model: Predictor, source: str, carry: Sequence[str], options: Mapping[str, Any]
) -> tuple[str, list[str]]:
    """Return the predictions as CSV text, and notices about the input."""
    predicted = predict_file(model, source, carry, options)
    text = prediction_text(
        predicted.carried,
        predicted.target,
        predicted.answers,
        predicted.candidates,
        predicted.probabilities,
        predicted.warnings,
    )
    return text, predicted.notices


def evaluation_tables(scores: Mapping[str, Any]) -> list[Table]:
    """Return what `Predictor.evaluate` found: overall, by class, and by any sites and subgroups."""
    per_class, subgroups = scores["per_class"], scores.get("subgroups")
    confusions = Confusions.of(
        list(per_class), scores["groups"], scores["confusion"], per_class, subgroups
    )
    titles = headline_titles(scores["groups"])
    row: list[str] = [
        amount(confusions.overall.samples),
        *(percent(scores[key]) for key in titles),
    ]
    notes = [MULTI_LABEL_NOTE] if confusions.multi_label else []
    tables = [
        Table("scores", "Scores (%)", ["Samples", *titles.values()], [row], notes, names=0),
        *outcome_tables(confusions),
        ranking_table(confusions),
    ]
    if "candidates" in scores:
        tables.append(candidates_table(scores["candidates"], confusions))
    return [table for table in tables if table.rows]
