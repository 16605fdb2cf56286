"""`predictions.csv`: a run's test samples, with the final model's answers and risks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from fedtail.data.dataset import Array
from fedtail.data.targets import Target, joined_names
from fedtail.errors import FedtailError
from fedtail.spreadsheet import read_csv, restore, to_csv

#: Of more classes, a run's file gives only the probability of the one that is predicted.
MOST_CLASSES = 1000
_OWN_TITLES = ("sample", "client", "label", "prediction", "unknown", "probability", "fold")


@dataclass(frozen=True)
class HeldOutAnswers:
    """What a run's file says of some test samples."""

    rows: Array
    answers: Array
    #: Those of every class, or one column with that of the answer.
    probabilities: Array

    @classmethod
    def of(cls, target: Target, rows: Array, answers: Array, probabilities: Array) -> Self:
        """Return what is kept of these answers and risks."""
        if probabilities.shape[1] > MOST_CLASSES and not target.multi_label:
            probabilities = np.take_along_axis(probabilities, answers[:, None], axis=1)
        return cls(rows, answers, probabilities)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Return the samples of all the parts, in the order of their rows."""
        rows = np.concatenate([part.rows for part in parts])
        answers = np.concatenate([part.answers for part in parts])
        probabilities = np.concatenate([part.probabilities for part in parts])
        order = np.argsort(rows)
        return cls(rows[order], answers[order], probabilities[order])

    @property
    def has_every_class(self) -> bool:
        return bool(self.probabilities.shape[1] > 1)


def prediction_text(
    leading: Mapping[str, Sequence[object]],
    target: Target,
    answers: Array,
    candidates: Sequence[Sequence[str]] | None,
    probabilities: Array,
    reasons: Mapping[str, Sequence[str]],
    warnings: Sequence[str],
) -> str:
    """Return CSV text: `leading`, `prediction`, `candidates`, `p_<class>`, reasons, `warning`."""
    columns = {**leading, "prediction": target.names(answers)}
    if candidates is not None:
        columns["candidates"] = list(map(joined_names, candidates))
    trailing = {**reasons, "warning": warnings} if any(warnings) else reasons
    return _text(columns, [f"p_{name}" for name in target.classes], probabilities, trailing)


def held_out_text(
    tested: HeldOutAnswers,
    owners: Sequence[str],
    labels: Array,
    target: Target,
    ids: Mapping[str, Sequence[str]],
) -> str:
    """Return the text of a run's `predictions.csv`. `ids` has the user's own, for all samples."""
    rows = tested.rows.tolist()
    columns = {
        "sample": rows,
        **{_id_title(name): [texts[row] for row in rows] for name, texts in ids.items()},
        "client": owners,
        "label": target.names(labels),
        "prediction": target.names(tested.answers),
    }
    if target.multi_label:
        columns["unknown"] = target.names(~target.is_known(labels))
    titles = [f"p_{name}" for name in target.classes] if tested.has_every_class else ["probability"]
    return _text(columns, titles, tested.probabilities, {})


def _id_title(column: str) -> str:
    """Return the title of a user's column, which must differ from the file's own titles."""
    is_taken = column in _OWN_TITLES or column.startswith("p_")
    return f"your_{column}" if is_taken else column


def out_of_fold_text(paths: Mapping[int, Path]) -> str:
    """Return the rows of the folds' own files in order of sample, each with its `fold`."""
    rows = [row | {"fold": str(fold)} for fold, path in paths.items() for row in read_csv(path)]
    rows.sort(key=lambda row: int(row["sample"]))
    # A stored fold's file may lack the ids.
    widest = max(rows, key=len)
    titles = list(widest)
    return to_csv([titles, *([row.get(title, "") for title in titles] for row in rows)])


def _text(
    leading: Mapping[str, Sequence[object]],
    titles: Sequence[str],
    probabilities: Array,
    trailing: Mapping[str, Sequence[object]],
) -> str:
    rows = (
        [
            *(column[row] for column in leading.values()),
            *(f"{p:.7g}" for p in by_class.tolist()),
            *(column[row] for column in trailing.values()),
        ]
        for row, by_class in enumerate(probabilities)
    )
    return to_csv([[*leading, *titles, *trailing]]) + to_csv(rows)


def read_predictions(path: Path, classes: Sequence[str]) -> tuple[Array, Array]:
    """Return each sample's true class and its probabilities."""
    import pandas as pd

    position = {name: index for index, name in enumerate(classes)}
    try:
        text_columns = dict.fromkeys(("label", "client", "prediction"), str)
        table = pd.read_csv(path, dtype=text_columns, na_filter=False)
        labels = np.array([position[restore(name)] for name in table["label"].tolist()], np.int64)
        return labels, table[[f"p_{name}" for name in classes]].to_numpy(float)
    except (ValueError, KeyError) as error:
        raise FedtailError(f"{path} is damaged: {error}") from None
