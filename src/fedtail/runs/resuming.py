"""What a run keeps from its first start, when it is resumed, extended or explained.

Its weights suit the split and the scaling that it began with, even where a new run would get
others.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedtail import checkpoint
from fedtail.data.dataset import TRAIN
from fedtail.data.preprocessing import Preprocessing, moments_of
from fedtail.data.split.assignment import Split
from fedtail.data.split.split_file import read_split
from fedtail.errors import FedtailError
from fedtail.events import Notice
from fedtail.runs.setup import Setup
from fedtail.runs.spec import RunSpec
from fedtail.store import model_file, run_folder
from fedtail.store.summary import DataDescription, stored_summary

_OTHER_SPLIT = (
    "Warning: this run keeps the split that it was begun with, which may have a patient or a copy "
    "on both sides. For today's split, choose another --out."
)


def split_as_begun(spec: RunSpec, split: Split, folder: Path) -> Split:
    """Return the folder's stored split, if its run began without looking for patients.

    Any other run arrives at its own `split` again, or else its data has changed.
    """
    begun, path = stored_summary(folder), folder / run_folder.SPLIT
    if begun is None or begun["data"]["protects_patients"]:
        return split
    if spec.config.data.split_file or not path.is_file():
        return split
    stored = begun["data"]
    if stored["fingerprint"] != spec.dataset.fingerprint or stored["split"] == split.fingerprint:
        return split
    return replace(read_split(path, spec.dataset), type=split.type, remarks=[Notice(_OTHER_SPLIT)])


def scaling_as_begun(fitted: Preprocessing, split: Split, folder: Path) -> Preprocessing:
    """Return the scaling that the folder's run began with. `fitted` is what a new run would get."""
    begun = stored_summary(folder)
    if begun is None or begun["data"]["protects_patients"]:
        return fitted
    if (folder / run_folder.MODEL).is_file():
        with suppress(model_file.DamagedModelError):
            saved = model_file.load(folder)[0].preprocessing
            if saved.raw_shape != fitted.raw_shape:
                raise _other_inputs(folder)
            return saved
    if begun["data"]["scaled_with_outliers"] and fitted.ranges:
        moments = moments_of(split.dataset, np.flatnonzero(split.sides == TRAIN))
        return Preprocessing.fit(fitted.form, moments)
    return fitted


def data_as_begun(data: DataDescription, folder: Path) -> DataDescription:
    """Return a description of the data, with what the folder's run recorded of its first start."""
    begun = stored_summary(folder)
    if begun is None:
        return data
    stored = begun["data"]
    return {
        **data,
        "group_column": stored["group_column"],
        "protects_patients": stored["protects_patients"],
        "scaled_with_outliers": stored["scaled_with_outliers"],
    }


def check_checkpoint_fits(folder: Path, setup: Setup) -> None:
    """Refuse to resume from a checkpoint whose model has other inputs than the run now gets."""
    begun, path = stored_summary(folder), folder / run_folder.CHECKPOINT
    if begun is None or begun["data"]["protects_patients"] or not path.is_file():
        return
    stored = checkpoint.load(path)["server"]["model"]
    fresh = setup.learner.network(setup.schema).state_dict()
    if setup.method.trains_in_rounds and any(
        name in stored and stored[name].shape != tensor.shape for name, tensor in fresh.items()
    ):
        raise _other_inputs(folder)


def _other_inputs(folder: Path) -> FedtailError:
    return FedtailError(
        f"The model in {folder} has inputs that are now left out, such as text that under five "
        "patients have. Train it again, with another --out."
    )
