"""`predictions.csv`: a run's test samples, with the final model's probabilities."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fedtail.data.dataset import Array
from fedtail.errors import FedtailError
from fedtail.spreadsheet import protect, to_csv


def prediction_text(
    leading: Mapping[str, Sequence[object]], classes: Sequence[str], probabilities: Array
) -> str:
    """The leading columns, then `prediction` and `p_<class>`."""
    chosen = np.array(classes, object)[probabilities.argmax(axis=1)].tolist()
    rows = zip(*leading.values(), chosen, probabilities.tolist(), strict=True)
    header = [*leading, "prediction", *(f"p_{name}" for name in classes)]
    return to_csv([header]) + to_csv([*cells, *(f"{p:.7g}" for p in own)] for *cells, own in rows)


def held_out_text(
    rows: Array, owners: Sequence[str], labels: Array, classes: Sequence[str], probabilities: Array
) -> str:
    names = np.array(classes, object)[labels].tolist()
    leading = {"sample": rows.tolist(), "client": owners, "label": names}
    return prediction_text(leading, classes, probabilities)


def read_predictions(path: Path, classes: Sequence[str]) -> tuple[Array, Array]:
    """Each sample's true class and its probabilities."""
    import pandas as pd

    position = {protect(name): index for index, name in enumerate(classes)}
    try:
        names = dict.fromkeys(("label", "client", "prediction"), str)
        table = pd.read_csv(path, dtype=names, na_filter=False)
        labels = np.array([position[name] for name in table["label"].tolist()], np.int64)
        return labels, table[[f"p_{name}" for name in classes]].to_numpy(float)
    except (ValueError, KeyError) as error:
        raise FedtailError(f"{path} is damaged: {error}") from None
