"""What `fedtail predict`, `evaluate` and `export` do with a loaded model."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedtail.report.tables.confusion_tables import Confusions, class_table, site_table
from fedtail.report.tables.table import TITLES, Table, amount, percent
from fedtail.scoring.scores import HEADLINE
from fedtail.serving.predictor import Predictor, predict_file
from fedtail.store.predictions import prediction_text


def predictions(
    model: Predictor, source: str, carry: Sequence[str], options: Mapping[str, Any]
) -> tuple[str, list[str]]:
    """Return the predictions as CSV text, and notices about the input."""
    predicted = predict_file(model, source, carry, options)
    text = prediction_text(
        predicted.carried, model.classes, predicted.probabilities, predicted.warnings
    )
    return text, predicted.notices


def evaluation_tables(scores: Mapping[str, Any]) -> list[Table]:
    """Return what `Predictor.evaluate` found: overall, by class, and by site if there are any."""
    confusions = Confusions.of(list(scores["per_class"]), scores["groups"], scores["confusion"])
    row: list[str] = [
        amount(confusions.overall.support.sum()),
        *(percent(scores[key]) for key in HEADLINE),
    ]
    tables = [
        Table("scores", "Scores (%)", ["Samples", *TITLES.values()], [row], names=0),
        class_table(confusions, scores["auc"]),
    ]
    if confusions.sites:
        tables.append(site_table(confusions))
    return tables
