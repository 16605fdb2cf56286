"""`Schema`: what the server and the sites have agreed about the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedtail.data.dataset import Form
from fedtail.data.preprocessing import Preprocessing
from fedtail.data.subgroups import Subgrouping
from fedtail.data.targets import Target
from fedtail.models.class_names import ClassNames
from fedtail.models.input_form import InputForm


@dataclass(frozen=True)
class Schema:
    """The columns, classes and scaling, whether found from sums or declared. It holds no rows."""

    #: The form of the samples as they are read, before any frozen encoder.
    form: Form
    #: How they become a model's inputs, and what those inputs are like.
    preprocessing: Preprocessing
    inputs: InputForm
    #: The classes, and whether a sample has one or several.
    target: Target
    #: The number of training samples of each site that takes part.
    sizes: Mapping[str, int]
    #: The `Target.tally` of all their samples, if the learner needs class counts.
    tally: tuple[int, ...] | None = None
    #: The type of the inputs and of the model's numbers.
    dtype: torch.dtype = torch.float32
    #: The subgroups by which test samples are scored.
    subgroups: Sequence[Subgrouping] = ()
    #: In a private run: the deviation of the noise in a total that has the whole budget.
    noise: float = 0.0
    #: Whether only held-out sites have groups. Those widen the intervals, and change no fit.
    groups_only_in_test: bool = False
    #: At the server, where the inputs come from an encoder that can read them: the classes' names.
    names: ClassNames | None = None

    @property
    def scores_by_group(self) -> bool:
        """Whether the scores allow for samples that belong together."""
        return self.inputs.grouped or self.groups_only_in_test

    @cached_property
    def order(self) -> list[str]:
        """The one order in which sites are asked and summed: largest first, then by name."""
        return sorted(self.sizes, key=lambda name: (-self.sizes[name], name.casefold(), name))

    @cached_property
    def position(self) -> dict[str, int]:
        """Each site's place in `order`."""
        return {name: index for index, name in enumerate(self.order)}

    @property
    def counts(self) -> Tensor:
        """The number of training samples of each class, over all sites."""
        assert self.tally is not None
        return torch.tensor(self.target.cases(np.array(self.tally)))

    @property
    def others(self) -> Tensor:
        """For each class, the number of training samples that are known not to have it."""
        assert self.tally is not None
        return torch.tensor(self.target.others(np.array(self.tally)))
