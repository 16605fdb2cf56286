"""What `fedtail predict`, `evaluate` and `export` do with a loaded model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedtail.errors import FedtailError
from fedtail.report.tables.confusion_tables import Confusions, class_table, site_table
from fedtail.report.tables.table import TITLES, Table, percent
from fedtail.scoring.scores import HEADLINE
from fedtail.serving.predictor import Predictor
from fedtail.store.predictions import prediction_text
from fedtail.store.run_folder import PREDICTIONS, SUMMARY


def predictions(
    model: Predictor, source: str, carry: Sequence[str], options: Mapping[str, Any]
) -> tuple[str, list[str]]:
    """CSV text, and notices about the input."""
    dataset = model._read(source, options, labelled=False, carry=carry)
    if lacking := [name for name in carry if name not in dataset.carried]:
        raise FedtailError(f"{source} has no column {lacking[0]!r} to carry through.")
    if "prediction" in carry:
        raise FedtailError("The output has its own column 'prediction'. Rename the input's.")
    text = prediction_text(dataset.carried, model.classes, model._served.probabilities(dataset))
    return text, [*dataset.notices, *model._unseen(dataset)]


def check_output(path: Path, source: str | None = None) -> None:
    """Only an earlier output of the same command may be replaced."""
    suffix = ".csv" if source else ".onnx"
    if path.is_dir() or path.suffix.lower() not in (suffix, ""):
        raise FedtailError(f"--out takes a file that ends in {suffix}, and got {path}.")
    if path.name == PREDICTIONS and (path.parent / SUMMARY).exists():
        raise FedtailError(f"{path} belongs to the run in that folder. Choose another --out.")
    if path.exists() and path.stat().st_size and (source or not path.suffix):
        with path.open("rb") as stream:
            ours = b"prediction,p_" in stream.readline().replace(b'"', b"")
        if not (ours and source) or (Path(source).exists() and path.samefile(source)):
            raise FedtailError(f"{path} exists and holds something else. Choose another --out.")
    path.parent.mkdir(parents=True, exist_ok=True)


def evaluation_tables(scores: Mapping[str, Any]) -> list[Table]:
    found = Confusions.of(list(scores["per_class"]), scores["groups"], scores["confusion"])
    row = [f"{found.overall.sum():,}", *(percent(scores[key]) for key in HEADLINE)]
    return [
        Table("scores", "Scores (%)", ["Samples", *TITLES.values()], [row], names=0),
        class_table(found, scores["auc"]["per_class"]),
        *[site_table(found)] * bool(found.sites),
    ]
