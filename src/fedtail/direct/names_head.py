"""The names' head: how well each class's name suits a sample, as a pretrained encoder sees it.

With the direction t_c of a class's name among the features, and the mean m of the class means,

    s_c(φ) = (t_c − t̄)ᵀ(φ − m)/σ,

where t̄ is the mean direction and σ gives the scores a deviation of 1. Subtracting m removes the
encoder's liking for some names. No label shapes the head, so every row is held out from it. Its
temperature and its share of the blend come from the held-out loss, so that meaningless names get
next to no weight. It is made from sums that the ridge head needs anyway.

Zero-shot classification by names is from Radford et al. (2021).
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtail.direct.feature_moments import Moments, describe_map
from fedtail.direct.head_blend import ABSENT
from fedtail.direct.linear_heads import FoldHeads, HeldOutHead, LinearHead, tuned_head
from fedtail.direct.row_samples import Population
from fedtail.models.fixed.feature_map import FeatureMap
from fedtail.sums.schema import Schema
from fedtail.sums.statistic import Tensors
from fedtail.sums.steps import Steps

#: The powers of ten between which the scores' multiplier is sought.
_SCALES = (-1.5, 1.2)


@dataclass(frozen=True)
class NamesHead:
    """The head for the classes that have samples, and what predicts the others."""

    for_blend: LinearHead
    #: The buffers of a `DescribedHead`. Empty unless a described class has no samples.
    described_only: Tensors


def fit_names_head(schema: Schema, population: Population, moments: Moments) -> Steps[NamesHead]:
    """Return the names' head, from the class-balanced moments of all the model's inputs."""
    assert schema.names is not None
    present, width = population.present, schema.inputs.width
    directions = schema.names.directions()
    on_inputs = directions.new_zeros(len(present), width)
    # A text's word counts follow its encoder's features. The inputs are features over their scales.
    encoded = directions.shape[1]
    on_inputs[:, :encoded] = directions * directions.new_tensor(
        schema.preprocessing.scale[:encoded]
    )
    weight, bias = standardised_scores(on_inputs, present, moments)

    for_any_row = FoldHeads(weight[present][None, None], bias[present][None, None])
    held_out = HeldOutHead(torch.arange(width), "names", weight.new_zeros(1), by_fold=for_any_row)
    unchanged = describe_map(FeatureMap())
    head = yield from tuned_head(
        population, unchanged, held_out, _SCALES, lambda _: (weight[present], bias[present])
    )

    is_described = torch.tensor([text is not None for text in schema.names.descriptions])
    by_name_alone = is_described & ~present
    if not by_name_alone.any():
        return NamesHead(head, {})
    buffers = {
        "name_weight": head.scale * weight,
        "name_bias": torch.where(present | by_name_alone, head.scale * bias, ABSENT),
        "by_name_alone": by_name_alone.double(),
    }
    return NamesHead(head, buffers)


def standardised_scores(
    directions: Tensor, present: Tensor, moments: Moments
) -> tuple[Tensor, Tensor]:
    """Return the weights and biases of every class's s_c. The classes with samples give t̄ and σ."""
    masses = moments.weights * moments.counts
    centre = moments.weights @ moments.sums / masses.sum()
    covariance = moments.products / masses.sum() - torch.outer(centre, centre)
    weight = directions - directions[present].mean(dim=0)
    variances = ((weight[present] @ covariance) * weight[present]).sum(dim=1)
    weight = weight / variances.mean().clamp_min(1e-30).sqrt()
    return weight, -weight @ centre
