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
from fedtail.events import texts
from fedtail.scoring.confusion import confusion_of, to_stored
from fedtail.scoring.decisions import MOST_PROBABLE
from fedtail.scoring.histograms import ScoreHistograms
from fedtail.scoring.scores import OutcomeCounts, areas_under_roc, score
from fedtail.store.model_file import ModelMetadata


def scored_rows(dataset: Dataset, metadata: ModelMetadata) -> tuple[Array, Array, list[str]]:
    """Return the rows to score, their classes as the model numbers them, and notices."""
    model_labels = np.array(names.positions(dataset.classes, metadata.classes))
    labels = model_labels[dataset.labels]
    notices = []
    used = np.ones(len(labels), bool)
    if dataset.sides is not None and 0 < (dataset.sides == TEST).sum() < len(labels):
        used = dataset.sides == TEST
        notices.append(
            f"The data has a split of its own, so only its {used.sum():,} test samples count."
        )
    strange = listing(
        repr(name) for name, label in zip(dataset.classes, model_labels, strict=True) if label < 0
    )
    known = used & (labels >= 0)
    if not known.any():
        raise FedtailError(
            f"The data has the classes {strange}, and the model has {listing(metadata.classes)}."
        )
    left = used.sum() - known.sum()
    if left:
        notices.append(f"Left out {left:,} samples of classes that the model lacks: {strange}.")
    return np.flatnonzero(known), labels[known], notices


def evaluation(
    dataset: Dataset,
    labels: Array,
    probabilities: Array,
    metadata: ModelMetadata,
    mix: Mapping[str, float],
) -> dict[str, Any]:
    """Return a run's `final` fields, with the confusion counts, groups, class mix and notices."""
    classes = metadata.classes
    target = Target(classes)
    answers = MOST_PROBABLE(probabilities)
    groups = class_groups(np.array(metadata.training_mix))
    overall = confusion_of(labels, answers, len(classes))
    by_site = {}
    for position, site in enumerate(dataset.sites):
        at_site = np.asarray(dataset.owners) == position
        if at_site.any():
            by_site[site] = to_stored(confusion_of(labels[at_site], answers[at_site], len(classes)))
    return {
        **score(OutcomeCounts.of(target, labels, answers), classes, groups),
        "auc": areas_under_roc(ScoreHistograms.of(target, labels, probabilities), classes, groups),
        "groups": {name: target.names(np.array(group, int)) for name, group in groups.items()},
        "confusion": {"all": to_stored(overall), "clients": by_site},
        "class_mix": dict(mix),
        "notices": [*texts(dataset.notices), *class_warnings(classes, None, target.counts(labels))],
    }
