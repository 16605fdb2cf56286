"""Labels that some sites do not record.

If a discriminant's covariance included the rows where its label is unknown, it would learn to give
those rows an average score. It would then miss the cases at a site that never records the label. So
a label that is unknown in more than 2% of the rows gets the covariance of the rows where it is
known. Labels that are known in the same rows share that covariance. There are at most eight such
groups of labels. With more, sensitivity can fall at a site that does not record a label.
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
