"""What the fits of all kinds of input share: fitting linear heads, and blending them to a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedtail.direct import items
from fedtail.direct.feature_moments import describe_map
from fedtail.direct.head_blend import blend, fit_shares
from fedtail.direct.held_out_risks import Fitted
from fedtail.direct.labels.label_blend import blend_labels
from fedtail.direct.labels.label_head import fit_label_head
from fedtail.direct.linear_heads import DIRECTION, RIDGE, Rule, fit_linear
from fedtail.direct.row_samples import Population
from fedtail.direct.trees.generation import Trees
from fedtail.models.fixed.feature_map import FeatureMap
from fedtail.sums.schema import Schema
from fedtail.sums.statistic import Item
from fedtail.sums.steps import Steps, together


@dataclass(frozen=True)
class Fit:
    """What every step of one fit is given."""

    schema: Schema
    population: Population
    #: The number of fixed features, if the user gave one.
    features: int | None
    rng: np.random.Generator
    #: Whether every site allows an item.
    allows: Callable[[Item], bool]
    warn: Callable[[str], None]
    #: With several labels: the groups of those that are often unknown.
    label_groups: Tensor
    #: About how many rows fit the blend to the log loss of the risks, or 0 for none.
    calibration_rows: int

    def first_withheld(self, *needed: Item) -> str | None:
        """Return the quoted name of an item that some site withholds, among these.

        With groups they include the counts which show that a bin or a leaf has five patients.
        """
        if self.population.grouped:
            needed = (*needed, items.PATIENT_COUNTS)
        return next((f"“direct: {item.name}”" for item in needed if not self.allows(item)), None)

    def generator(self) -> torch.Generator:
        """Return a new stream of random numbers."""
        return torch.Generator().manual_seed(int(self.rng.integers(1 << 62)))

    def heads(
        self,
        feature_map: FeatureMap,
        columns: Tensor,
        standardise: bool,
        *rules: Rule,
        budget: float = torch.inf,
    ) -> Steps[list[Any]]:
        """Fit a head by each rule on some features. Several labels have one rule, their own."""
        arguments = self.population, describe_map(feature_map), columns, standardise
        if self.schema.target.multi_label:
            return [(yield from fit_label_head(*arguments, self.label_groups, budget))]
        return (yield from together(*(fit_linear(rule, *arguments, budget) for rule in rules)))

    def heads_on_blocks(self, own: Tensor) -> Steps[list[Any]]:
        """Fit heads on the inputs' blocks of features, and on these other inputs.

        Each of several labels weighs the blocks in its own way, so there each block gets a head.
        """
        parts = [own, *(torch.arange(*block) for block in self.schema.inputs.blocks)]
        if not self.schema.target.multi_label:
            parts = [torch.cat(parts).sort().values]
        strands = (
            self.heads(FeatureMap(), part, False, DIRECTION, RIDGE) for part in parts if len(part)
        )
        return [head for some in (yield from together(*strands)) for head in some]

    def shares(self, feature_map: FeatureMap, heads: list[Any]) -> Steps[Tensor | None]:
        """Return the coefficients that blend linear heads. Several labels are blended later."""
        if self.schema.target.multi_label:
            return None
        return (yield from fit_shares(self.population, describe_map(feature_map), heads))

    def model(
        self,
        feature_map: FeatureMap,
        head: nn.Module,
        width: int,
        heads: list[Any],
        shares: Tensor | None,
        versions: Sequence[Trees] = (),
    ) -> Steps[Fitted]:
        """Return the tensors of the map and of an unfitted `head` over so many features.

        That blends the linear heads by their `shares`, and at most one version of the trees.
        """
        arguments = self.population, describe_map(feature_map), width, heads, versions
        if shares is None:
            fitted, risks = yield from blend_labels(*arguments, self.calibration_rows)
        else:
            fitted, risks = yield from blend(*arguments, shares, self.calibration_rows)
        tensors = {f"backbone.{name}": tensor for name, tensor in feature_map.state_dict().items()}
        tensors |= {f"head.{name}": tensor for name, tensor in (head.state_dict() | fitted).items()}
        return {name: tensor.contiguous() for name, tensor in tensors.items()}, risks
