"""Marking the predictions of classes that a model knows only by their descriptions."""

import numpy as np

from fedtail.data.dataset import Array
from fedtail.errors import listing
from fedtail.store.model_file import ModelMetadata

_MARK = "predicted from the class's description alone"


def with_described_only(
    warnings: list[str], metadata: ModelMetadata, answers: Array
) -> tuple[list[str], list[str]]:
    """Return each row's warning with a mark on such predictions, and a notice if there are any."""
    labels = [metadata.classes.index(name) for name in metadata.described_only]
    rows = np.flatnonzero(np.isin(answers, labels))
    if not len(rows):
        return warnings, []
    marked = list(warnings)
    for row in rows:
        marked[row] = "; ".join(filter(None, [warnings[row], _MARK]))
    notice = (
        f"Warning: {len(rows):,} of the {len(answers):,} samples got a class that had no training "
        f"sample, and that the model knows by its description: {listing(metadata.described_only)}."
    )
    return marked, [notice]
