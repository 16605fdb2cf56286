"""Which of several labels are known in the same rows.

A discriminant whose covariance included the rows where its label is unknown would learn to give
those rows an average score. At a site that never records the label, it would then miss the cases.
So the labels that are often unknown form groups, and each has the covariance of its own rows.
"""

import torch
from torch import Tensor

from fedtail.data.targets import UNKNOWN

#: A label that is unknown in a smaller share of the rows goes with those that are always known.
_NOTABLE_SHARE = 0.02
#: Each group costs one more matrix of moments, so only the most often unknown get one.
MOST_GROUPS = 8


def partly_known_groups(known: Tensor, rows: float) -> Tensor:
    """Return the members of each group as (group, label), given each label's known rows.

    Labels that are known in equally many rows are taken to be known in the same ones.
    """
    is_partly_known = (known > 0) & (known < (1 - _NOTABLE_SHARE) * rows)
    groups: Tensor = known == known[is_partly_known].unique()[:MOST_GROUPS, None]
    return groups


def records_every_group(marks: Tensor, groups: Tensor) -> Tensor:
    """Return whether each row has a known mark in each of these groups."""
    return torch.all((marks != UNKNOWN).float() @ groups.float().T > 0, dim=1)
