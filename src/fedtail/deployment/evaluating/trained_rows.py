"""Which of a site's present rows trained a model, by the hashes that the site kept then."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from fedtail.data.dataset import Array, Dataset
from fedtail.errors import FedtailError
from fedtail.store import model_file, run_folder
from fedtail.store.model_file import ModelMetadata
from fedtail.store.sample_hashes import known_rows


def runs_behind(metadata: ModelMetadata, out: Path) -> list[Path]:
    """Return the runs in a site's folder that a model comes from.

    They are known by the scaling, which follows from the training rows, and which stays the same
    when a model is adapted or saved again.
    """
    found = []
    for path in sorted(out.glob(f"*/{run_folder.MODEL}")):
        with suppress(FedtailError):
            if model_file.load(path)[0].preprocessing == metadata.preprocessing:
                found.append(path.parent)
    return found


def trained_rows(runs: list[Path], dataset: Dataset) -> Array:
    """Return whether each row trained one of these runs, or is of a patient who did."""
    is_trained = np.zeros(len(dataset.labels), bool)
    for folder in runs:
        is_trained |= known_rows(folder / run_folder.TRAINING_HASHES, dataset)
    if dataset.groups is None:
        return is_trained
    return np.isin(dataset.groups, dataset.groups[is_trained])
