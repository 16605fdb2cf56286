"""What `fedtail predict`, `evaluate` and `export` do with a loaded model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedtail.errors import FedtailError
from fedtail.report.tables.confusion_tables import Confusions, class_table, site_table
from fedtail.report.tables.table import TITLES, Table, amount, percent
from fedtail.scoring.scores import HEADLINE
from fedtail.serving.predictor import Predictor, predict_file
from fedtail.store.predictions import prediction_text
from fedtail.store.run_folder import PREDICTIONS, SUMMARY


def predictions(
    model: Predictor, source: str, carry: Sequence[str], options: Mapping[str, Any]
) -> tuple[str, list[str]]:
    """Return the predictions as CSV text, and notices about the input."""
    predicted = predict_file(model, source, carry, options)
    text = prediction_text(predicted.carried, model.classes, predicted.probabilities)
    return text, predicted.notices


def _is_earlier_output(path: Path, source: str | None) -> bool:
    """Return whether a file is an export, or is predictions that are not also the input."""
    if not source:
        return bool(path.suffix)
    with path.open("rb") as stream:
        header = stream.readline().replace(b'"', b"")
    if b"prediction,p_" not in header:
        return False
    return not (Path(source).exists() and path.samefile(source))


def check_output(path: Path, source: str | None = None) -> None:
    """Refuse a path that must not be written, and make its folder.

    `source` is the input of `predict`, and None for `export`. Only an earlier output of the same
    command may be replaced.
    """
    suffix = ".csv" if source else ".onnx"
    if path.is_dir() or path.suffix.lower() not in (suffix, ""):
        raise FedtailError(f"--out takes a file that ends in {suffix}, and got {path}.")
    if path.name == PREDICTIONS and (path.parent / SUMMARY).exists():
        raise FedtailError(f"{path} belongs to the run in that folder. Choose another --out.")
    if path.exists() and path.stat().st_size and not _is_earlier_output(path, source):
        raise FedtailError(f"{path} exists and holds something else. Choose another --out.")
    path.parent.mkdir(parents=True, exist_ok=True)


def evaluation_tables(scores: Mapping[str, Any]) -> list[Table]:
    """Return what `Predictor.evaluate` found: overall, by class, and by site if there are any."""
    confusions = Confusions.of(list(scores["per_class"]), scores["groups"], scores["confusion"])
    row: list[str] = [amount(confusions.overall.sum()), *(percent(scores[key]) for key in HEADLINE)]
    tables = [
        Table("scores", "Scores (%)", ["Samples", *TITLES.values()], [row], names=0),
        class_table(confusions, scores["auc"]),
    ]
    if confusions.sites:
        tables.append(site_table(confusions))
    return tables
