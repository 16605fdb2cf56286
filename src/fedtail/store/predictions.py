"""`predictions.csv`: a run's test samples, with the final model's probabilities."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fedtail.data.dataset import Array
from fedtail.data.targets import Target
from fedtail.errors import FedtailError
from fedtail.scoring.decisions import MOST_PROBABLE
from fedtail.spreadsheet import protect, to_csv


def prediction_text(
    leading: Mapping[str, Sequence[object]], classes: Sequence[str], probabilities: Array
) -> str:
    """Return CSV text with the leading columns, then `prediction` and `p_<class>`."""
    answers = Target(classes).names(MOST_PROBABLE(probabilities))
    header = [*leading, "prediction", *(f"p_{name}" for name in classes)]
    samples = zip(*leading.values(), answers, probabilities.tolist(), strict=True)
    rows = ([*cells, *(f"{p:.7g}" for p in by_class)] for *cells, by_class in samples)
    return to_csv([header]) + to_csv(rows)


def held_out_text(
    rows: Array, owners: Sequence[str], labels: Array, classes: Sequence[str], probabilities: Array
) -> str:
    """Return the text of a run's `predictions.csv`."""
    names = Target(classes).names(labels)
    leading = {"sample": rows.tolist(), "client": owners, "label": names}
    return prediction_text(leading, classes, probabilities)


def read_predictions(path: Path, classes: Sequence[str]) -> tuple[Array, Array]:
    """Return each sample's true class and its probabilities."""
    import pandas as pd

    position = {protect(name): index for index, name in enumerate(classes)}
    try:
        text_columns = dict.fromkeys(("label", "client", "prediction"), str)
        table = pd.read_csv(path, dtype=text_columns, na_filter=False)
        labels = np.array([position[name] for name in table["label"].tolist()], np.int64)
        return labels, table[[f"p_{name}" for name in classes]].to_numpy(float)
    except (ValueError, KeyError) as error:
        raise FedtailError(f"{path} is damaged: {error}") from None
