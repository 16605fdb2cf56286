"""From `--data` and `--test-data` to one data set."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedtail.config.placeholders import is_placeholder
from fedtail.config.schema import Data
from fedtail.data import limits
from fedtail.data.cache import IN_MEMORY_BYTES, remembered
from fedtail.data.dataset import TEST, Dataset
from fedtail.data.join import join, on_side
from fedtail.data.read.hub import HUB_SETS, is_hub_name
from fedtail.data.read.in_memory import read_object
from fedtail.data.read.paths import read_named
from fedtail.data.read.reading import USUAL_SIDE, Reading
from fedtail.errors import FedtailError, listing, nearest

NAMED = ("digits", *HUB_SETS)


def locate(source: str) -> str:
    """A data set's name as it is, or an absolute path. Write `./digits` for a folder so named."""
    if source in NAMED or is_placeholder(source):
        return source
    path = Path(source).expanduser()
    if source and path.exists():
        return str(path.resolve())
    if is_hub_name(source):
        return source
    if source == "ptb-xl":
        raise FedtailError(
            "PTB-XL is not downloaded for you. Get it from PhysioNet, and pass --data FOLDER."
        )
    beside = [str(own) for own in path.parent.iterdir()] if path.parent.is_dir() else []
    match = nearest(source, [*NAMED, *beside[:1000]])
    hint = f"Did you mean {match!r}?" if match else f"Data sets by name: {listing(NAMED)}."
    raise FedtailError(f"There is no file, folder or data set {source!r}. {hint}")


def located(options: Data) -> Data:
    """The same options with absolute paths, so that they work from any folder."""
    paths = {
        "source": locate(options.source),
        "test_source": options.test_source and locate(options.test_source),
        "split_file": options.split_file and str(Path(options.split_file).expanduser().resolve()),
    }
    return options.model_copy(update=paths)


def read(source: Any, wanted: Reading) -> Dataset:
    """A path, a data set's name, or data in memory."""
    if not isinstance(source, str | Path):
        return read_object(source, wanted)
    if is_placeholder(str(source)):
        raise FedtailError("This run's data came from Python. Pass it again, or give a file.")
    return read_named(locate(str(source)), wanted)


def load(
    options: Data, objects: Mapping[str, Any] | None = None, largest_side: int = USUAL_SIDE
) -> Dataset:
    """The data to train and test on. `objects` stand behind any placeholders in the options."""
    wanted, given = Reading(options, largest_side=largest_side), objects or {}
    dataset = read(given.get(options.source, options.source), wanted)
    present = np.unique(dataset.labels)
    if len(present) < 2:
        found = f"only the class {dataset.classes[present[0]]!r}" if len(present) else "no samples"
        raise FedtailError(f"The data has {found}. Training needs two classes or more.")
    limits.check(len(dataset.classes), limits.CLASSES, "classes", "The data")
    if options.group_column is not None and dataset.groups is None:
        raise FedtailError(f"{options.source} has no columns for --group-column to name.")
    return with_test_data(dataset, wanted, given)


def with_test_data(dataset: Dataset, wanted: Reading, given: Mapping[str, Any]) -> Dataset:
    options = wanted.options
    if (source := options.test_source) is None:
        return dataset
    if dataset.sides is not None and (dataset.sides == TEST).any():
        raise FedtailError(f"{options.source} has a test set of its own. Leave out --test-data.")
    test = read(given.get(source, source), replace(wanted, like=dataset.form))

    def joined() -> Dataset:
        return join([dataset, on_side(test, TEST)], wanted.exact)

    if dataset.inputs.nbytes + test.inputs.nbytes <= IN_MEMORY_BYTES:
        return joined()
    return remembered([dataset.fingerprint, test.fingerprint, wanted.exact], joined)
