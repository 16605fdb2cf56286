"""Matching the descriptions of `--class-names` to the data's classes."""

from collections.abc import Sequence
from dataclasses import replace

from fedtail.config.class_names import descriptions_in
from fedtail.config.schema import Config, Data
from fedtail.data.dataset import Dataset
from fedtail.data.join import united
from fedtail.data.names import positions
from fedtail.errors import FedtailError, listing


def descriptions_of(classes: Sequence[str], options: Data) -> list[str | None]:
    """Return each class's description, or None for a class that has none."""
    described = descriptions_in(options.class_names)
    texts = list(described.values())
    return [None if at < 0 else texts[at] for at in positions(classes, list(described))]


def only_described(classes: Sequence[str], config: Config, multi_label: bool) -> list[str]:
    """Return the described classes that the data lacks, and that the model should still have."""
    described = list(descriptions_in(config.data.class_names))
    matched = set(positions(classes, described))
    if described and matched == {-1}:
        raise FedtailError(
            f"--class-names describes {listing(described, 4)}, and the data has none of these. "
            f"Spell its column `class` as the labels are spelt: {listing(classes, 4)}."
        )
    if multi_label or config.privacy.epsilon is not None:
        return []
    return [name for at, name in enumerate(described) if at not in matched]


def with_described_classes(dataset: Dataset, config: Config) -> Dataset:
    """Return the same samples, with the described classes that have none among the classes."""
    added = only_described(dataset.classes, config, dataset.target.multi_label)
    if not added:
        return dataset
    classes, (moved, _) = united([dataset.classes, added], exact=True)
    return replace(dataset, classes=classes, labels=moved[dataset.labels])
