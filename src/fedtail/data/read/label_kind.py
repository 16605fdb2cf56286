"""Whether marks for several labels are in truth one class a sample."""

from dataclasses import replace

import numpy as np

from fedtail.config.schema import Data
from fedtail.data.dataset import Array, Dataset
from fedtail.data.read.reading import Reading
from fedtail.data.targets import YES
from fedtail.errors import FedtailError


def are_several(labels: Array, options: Data) -> bool:
    """Return whether labels must stay marks: the options say so, or some sample has not one."""
    if labels.ndim == 1:
        return False
    if options.multi_label or options.label_separator is not None:
        return True
    return bool(((labels == YES).sum(axis=1) != 1).any())


def with_settled_labels(dataset: Dataset, reading: Reading) -> Dataset:
    """Return the samples with one class each, if they can have that and no form says otherwise."""
    if not reading.labelled:
        return dataset
    several = are_several(dataset.labels, reading.options)
    if reading.form is not None and reading.form.multi_label:
        if dataset.labels.ndim == 1:
            raise FedtailError(
                "The model has several labels a sample, and the data has one class. Give its "
                "labels as columns of 0 and 1, or with data.label_separator."
            )
        return dataset
    if several and reading.form is not None:
        raise FedtailError("The model has one class a sample, and the data has several labels.")
    if several or dataset.labels.ndim == 1:
        return dataset
    present, labels = np.unique(dataset.target.cases_in(dataset.labels)[1], return_inverse=True)
    return replace(dataset, labels=labels, classes=[dataset.classes[at] for at in present])
