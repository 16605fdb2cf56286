"""Why rows are left out of a run."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from enum import StrEnum

import numpy as np

from fedtail.data.dataset import TRAIN, UNUSED, Array, Dataset


class Reason(StrEnum):
    """The reasons, in the order in which they apply. Summaries store their values."""

    NO_LABEL = "no label"
    SEVERAL_CLASSES = "several classes"
    NO_CLIENT = "no client"
    NO_GROUP = "no group"
    UNDECLARED_CLASS = "undeclared class"
    NOT_IN_SPLIT_FILE = "not in split file"
    OWN_TEST_SET = "own test set"
    SHARED_WITH_HELD_OUT = "shared with held-out"
    AT_SERVER = "at the server"
    LONG_TAIL = "long tail"
    MINIMUM_COUNT = "minimum count"
    SMALL_CLASS = "small class"
    EXCLUDED_CLIENT = "excluded client"


#: A reader drops such rows. All other rows stay in the data set, on the side `UNUSED`.
DROPPED_BY_READERS = (Reason.NO_LABEL, Reason.SEVERAL_CLASSES, Reason.NO_CLIENT, Reason.NO_GROUP)


def unused_count(sides: Array | None) -> int:
    """Return how many rows are on the side `UNUSED`."""
    return 0 if sides is None else int((sides == UNUSED).sum())


def added(*counts: Mapping[str, int]) -> dict[str, int]:
    """Return the sum of some counts by reason, without those that are zero."""
    return {str(reason): rows for reason, rows in sum(map(Counter, counts), Counter()).items()}


def without_rows(dataset: Dataset, is_left_out: Array, reason: Reason) -> Dataset:
    """Return the data set with the marked rows on the side `UNUSED`, for this reason."""
    before = TRAIN if dataset.sides is None else dataset.sides
    sides = np.where(is_left_out, UNUSED, before).astype(np.int8)
    newly_unused = unused_count(sides) - unused_count(dataset.sides)
    return replace(dataset, sides=sides, left_out=added(dataset.left_out, {reason: newly_unused}))
