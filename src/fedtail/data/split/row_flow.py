"""What became of the rows that were read: left out, trained on, or held out."""

from collections.abc import Collection, Mapping

import numpy as np
from typing_extensions import TypedDict

from fedtail.data.dataset import SIDES, TRAIN, UNUSED, Array
from fedtail.data.left_out import DROPPED_BY_READERS, Reason, added, unused_count
from fedtail.data.split.assignment import Split

_READ = "read"
#: What `count_flow` counts, in order.
FLOW_STEPS = (_READ, *Reason, *SIDES[:UNUSED])


class RowFlow(TypedDict):
    """The rows that were read are those left out, and those on the three sides."""

    read: int
    #: By the values of `Reason`.
    left_out: dict[str, int]
    train: int
    validation: int
    test: int


def sides_in_use(split: Split, excluded: Collection[str]) -> Array:
    """Return each row's side, where the training rows of the `excluded` clients are unused."""
    positions = [at for at, name in enumerate(split.clients) if name in excluded]
    is_excluded = (split.sides == TRAIN) & np.isin(split.owners, positions)
    return np.where(is_excluded, UNUSED, split.sides)


def count_flow(split: Split, excluded: Collection[str]) -> Array:
    """Return the number of rows at each of the `FLOW_STEPS`. Those of several sites add up."""
    dataset = split.dataset
    by_side = np.bincount(sides_in_use(split, excluded), minlength=len(SIDES)).tolist()
    counts = added(dataset.left_out, split.left_out)
    dropped = sum(counts.get(reason, 0) for reason in DROPPED_BY_READERS)
    # A split that was read from a file gives no reasons.
    unused_for_a_reason = sum(counts.values()) - dropped
    counts[Reason.NOT_IN_SPLIT_FILE] = unused_count(split.sides) - unused_for_a_reason
    counts[Reason.EXCLUDED_CLIENT] = by_side[UNUSED] - unused_count(split.sides)
    counts[_READ] = len(dataset.labels) + dropped
    counts |= zip(SIDES, by_side, strict=True)
    return np.array([counts.get(step, 0) for step in FLOW_STEPS])


def flow_of(counted: Array) -> RowFlow:
    """Return the flow from what `count_flow` gives, or from a sum of that."""
    counts: Mapping[str, int] = dict(zip(FLOW_STEPS, map(round, counted.tolist()), strict=True))
    return {
        "read": counts[_READ],
        "left_out": {reason.value: counts[reason] for reason in Reason if counts[reason]},
        "train": counts["train"],
        "validation": counts["validation"],
        "test": counts["test"],
    }
