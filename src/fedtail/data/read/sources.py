"""From `--data` and `--test-data` to one data set."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedtail.config.options import is_placeholder
from fedtail.config.schema import Data
from fedtail.config.validation import with_changes
from fedtail.data import limits
from fedtail.data.cache import IN_MEMORY_BYTES, remembered
from fedtail.data.dataset import TEST, Dataset, Form, hash_arrays
from fedtail.data.join import join, on_side
from fedtail.data.read.hub import HUB_SETS, is_hub_name
from fedtail.data.read.in_memory import read_object
from fedtail.data.read.label_kind import with_settled_labels
from fedtail.data.read.mixed_inputs import beside_empty_columns, holds_only_images
from fedtail.data.read.paths import read_named
from fedtail.data.read.reading import USUAL_SIDE, Reading
from fedtail.data.read.tables.label_marks import check_listed
from fedtail.data.screening.empty_samples import with_checked_texts
from fedtail.data.subgroups import check_subgroups
from fedtail.errors import FedtailError, listing, nearest

NAMED = ("digits", *HUB_SETS)


def locate(source: str) -> str:
    """Return a data set's name as it is, or an absolute path. `./digits` is a folder."""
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
    beside = [str(sibling) for sibling in path.parent.iterdir()] if path.parent.is_dir() else []
    match = nearest(source, [*NAMED, *beside[:1000]])
    hint = f"Did you mean {match!r}?" if match else f"Data sets by name: {listing(NAMED)}."
    raise FedtailError(f"There is no file, folder or data set {source!r}. {hint}")


def located(options: Data) -> Data:
    """Return the same options with absolute paths, so that they work from any folder."""
    paths = {"source": locate(options.source)}
    for name in ("test_source", "server_source", "server_unlabelled"):
        if getattr(options, name):
            paths[name] = locate(getattr(options, name))
    if options.text_model and Path(options.text_model).expanduser().is_dir():
        paths["text_model"] = str(Path(options.text_model).expanduser().resolve())
    if options.split_file:
        paths["split_file"] = str(Path(options.split_file).expanduser().resolve())
    return with_changes(options, "data", paths)


def read(source: Any, reading: Reading) -> Dataset:
    """Return the data set at a path, under a name, or in memory."""
    form = reading.form
    if form is not None and form.image is not None and holds_only_images(source):
        for_images = replace(reading, form=replace(form.image, multi_label=form.multi_label))
        return beside_empty_columns(read(source, for_images), form)
    if not isinstance(source, str | Path):
        dataset = read_object(source, reading)
    elif is_placeholder(str(source)):
        raise FedtailError("This run's data came from Python. Pass it again, or give a file.")
    else:
        dataset = read_named(locate(str(source)), reading)
    wants_text = reading.options.text if form is None else form.texts
    if wants_text and not dataset.texts:
        raise FedtailError(
            "--text needs a table with that column, and a model that takes features: the default, "
            "mlp, linear or a frozen backbone."
        )
    return with_settled_labels(with_checked_texts(dataset, reading), reading)


def load(
    options: Data,
    objects: Mapping[str, Any] | None = None,
    largest_side: int = USUAL_SIDE,
    form: Form | None = None,
    joins_images: bool = False,
) -> Dataset:
    """Return the data to train and test on. `objects` stand behind any placeholders."""
    reading = Reading(options, form, largest_side=largest_side, joins_images=joins_images)
    given = objects or {}
    dataset = read(given.get(options.source, options.source), reading)
    _check_classes(dataset, options)
    if options.named_group is not None and dataset.groups is None:
        raise FedtailError(f"{options.source} has no columns for --group-column to name.")
    dataset = with_test_data(dataset, reading, given)
    check_subgroups(dataset.subgroups, options)
    return dataset


def _check_classes(dataset: Dataset, options: Data) -> None:
    """Refuse data with too few classes or too many, or without a label that the options list."""
    multi_label = dataset.target.multi_label
    if multi_label:
        check_listed(options, dataset.classes)
    present = np.flatnonzero(dataset.target.counts(dataset.labels))
    if len(present) < 2:
        found = f"only the class {dataset.classes[present[0]]!r}" if len(present) else "no cases"
        if not len(dataset.labels):
            found = "no samples"
        raise FedtailError(f"The data has {found}. Training needs two classes or more.")
    most = limits.LABELS if multi_label else limits.CLASSES
    limits.check(len(dataset.classes), most, "classes", "The data")


def with_test_data(dataset: Dataset, reading: Reading, given: Mapping[str, Any]) -> Dataset:
    """Return the data set with the samples of `--test-data` on its test side."""
    options = reading.options
    source = options.test_source
    if source is None:
        return dataset
    if dataset.sides is not None and (dataset.sides == TEST).any():
        raise FedtailError(f"{options.source} has a test set of its own. Leave out --test-data.")
    test = read(given.get(source, source), replace(reading, form=dataset.form))

    def joined() -> Dataset:
        return join([dataset, on_side(test, TEST)], reading.exact, reading.unlisted)

    if dataset.inputs.nbytes + test.inputs.nbytes <= IN_MEMORY_BYTES:
        return joined()
    parts = [hash_arrays(part.fingerprint, *part.identifiers.values()) for part in (dataset, test)]
    return remembered([*parts, reading.exact], joined)
