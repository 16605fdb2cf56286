"""A saved model's scores on new labelled data."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedtail.data import names
from fedtail.data.dataset import TEST, Array, Dataset
from fedtail.data.split.assignment import class_warnings
from fedtail.data.split.partition import class_groups
from fedtail.data.targets import Target
from fedtail.errors import FedtailError, listing
from fedtail.scoring.histograms import ScoreHistograms
from fedtail.scoring.scores import OutcomeCounts, areas_under_roc, score
from fedtail.store.model_file import ModelMetadata


def scored_rows(dataset: Dataset, about: ModelMetadata) -> tuple[Array, Array, list[str]]:
    """The rows to score, their classes as the model numbers them, and notices."""
    own = np.array(names.positions(dataset.classes, about.classes))
    labels, notices = own[dataset.labels], []
    used = np.ones(len(labels), bool)
    if dataset.sides is not None and 0 < (dataset.sides == TEST).sum() < len(labels):
        used = dataset.sides == TEST
        notices.append(
            f"The data has a split of its own, so only its {used.sum():,} test samples count."
        )
    strange = listing(repr(name) for name, at in zip(dataset.classes, own, strict=True) if at < 0)
    if not (known := used & (labels >= 0)).any():
        raise FedtailError(
            f"The data has the classes {strange}, and the model has {listing(about.classes)}."
        )
    if left := used.sum() - known.sum():
        notices.append(f"Left out {left:,} samples of classes that the model lacks: {strange}.")
    return np.flatnonzero(known), labels[known], notices


def evaluation(
    dataset: Dataset,
    labels: Array,
    probabilities: Array,
    about: ModelMetadata,
    mix: Mapping[str, float],
) -> dict[str, Any]:
    """The fields of a run's `final`, with the confusion counts, groups, class mix and notices."""
    classes, chosen = about.classes, probabilities.argmax(axis=1)
    groups, overall = (
        class_groups(np.array(about.training_mix)),
        Target(classes).confusion(labels, chosen),
    )
    sites = {
        site: Target(classes).confusion(labels[own], chosen[own]).tolist()
        for at, site in enumerate(dataset.sites)
        if (own := np.asarray(dataset.owners) == at).any()
    }
    target = Target(classes)
    return {
        **score(OutcomeCounts.of(target, labels, chosen), classes, groups),
        "auc": areas_under_roc(ScoreHistograms.of(target, labels, probabilities), classes, groups),
        "groups": {name: [classes[at] for at in own] for name, own in groups.items()},
        "confusion": {"all": overall.tolist(), "clients": sites},
        "class_mix": dict(mix),
        "notices": [*dataset.notices, *class_warnings(classes, None, overall.sum(axis=1))],
    }
