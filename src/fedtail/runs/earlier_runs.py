"""Runs that were begun before patients were found and rare text was left out by default."""

from dataclasses import replace
from pathlib import Path

from fedtail.data.split.assignment import Split
from fedtail.data.split.split_file import read_split
from fedtail.errors import FedtailError
from fedtail.events import Notice
from fedtail.runs.spec import RunSpec
from fedtail.runs.start.server_setup import ServerSetup
from fedtail.store import checkpoint, run_folder
from fedtail.store.summary import read_summary

_OTHER_SPLIT = (
    "Warning: this run keeps the split that it was begun with, which may have a patient or a copy "
    "on both sides. For today's split, choose another --out."
)


def is_earlier(folder: Path) -> bool:
    """Return whether a folder holds a run that was begun before patients were found by default."""
    has_run = (folder / run_folder.SUMMARY).is_file()
    return has_run and "group_column" not in read_summary(folder)["data"]


def as_begun(spec: RunSpec, split: Split, folder: Path) -> Split:
    """Return the split that an earlier release stored for this data, or else `split`."""
    path = folder / run_folder.SPLIT
    if spec.config.data.split_file or not (is_earlier(folder) and path.is_file()):
        return split
    stored = read_summary(folder)["data"]
    if stored["fingerprint"] != spec.dataset.fingerprint or stored["split"] == split.fingerprint:
        return split
    listed = read_split(path, spec.dataset)
    return replace(listed, type=split.type, remarks=[Notice(_OTHER_SPLIT)])


def check_same_inputs(folder: Path, setup: ServerSetup) -> None:
    """Refuse to resume an earlier release's run whose model has inputs for rare text."""
    path = folder / run_folder.CHECKPOINT
    if not (is_earlier(folder) and path.is_file()):
        return
    stored = checkpoint.load(path)["server"]["model"]
    fresh = setup.initial_state().model
    if setup.job.method.trains_in_rounds and any(
        name in stored and stored[name].shape != tensor.shape for name, tensor in fresh.items()
    ):
        raise rare_text_error(folder)


def rare_text_error(folder: Path) -> FedtailError:
    """Return the error for a run whose model has other inputs than it would get today."""
    return FedtailError(
        f"The model in {folder} has inputs for text that under five patients have, which is now "
        "left out. Train it again, with another --out."
    )
