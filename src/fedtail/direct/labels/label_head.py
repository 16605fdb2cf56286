"""A linear score for each label, from a covariance that the labels share.

With the means μ₊ of a label's cases and μ₋ of the rows that are known to lack it, its score is

    s(φ) = (μ₊ − μ₋)ᵀ(A + λI)⁻¹(φ − m).

A row whose mark is unknown is in neither mean. Balanced least squares would give this direction
with an A of its own for each label. Here the labels that are known in the same rows share the
covariance A about the mean m of those, each weighing 1/√n for the n rows with its rarest label.

A rare label's own λ would follow its noise. So each label's score is a posterior mean over the
penalties, under a prior that is centred on the one that suits all the labels best.

Leaving a row out takes it from its side's mean, from m and from A, by the Sherman–Morrison formula.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedtail.direct.feature_moments import MapSpec, sum_moments
from fedtail.direct.labels.held_out_labels import HeldOutPart, ScoreProducts, Solution, scoring_of
from fedtail.direct.labels.score_moments import ScoreMoments
from fedtail.direct.linear_heads import (
    fold_count,
    fold_heads,
    penalties_for,
)
from fedtail.direct.row_samples import Population
from fedtail.sums.steps import Steps, ask, together

#: The prior's deviation, in steps of the grid of penalties.
_PRIOR_STEPS = 0.7


@dataclass(frozen=True)
class LabelHead:
    """Each label's score of the features at `columns`."""

    columns: Tensor
    weight: Tensor
    bias: Tensor
    #: Its held-out scores are the sum of those of these parts.
    held_out: tuple[HeldOutPart, ...]


def fit_label_head(
    population: Population,
    described_map: MapSpec,
    columns: Tensor,
    standardise: bool,
    groups: Tensor,
    budget: float = torch.inf,
) -> Steps[LabelHead]:
    """Fit a head on about `budget` rows. Each of the `partly_known_groups` has its own rows."""
    parts = [(population.recording(group[None]), group) for group in groups]
    if not groups.any(dim=0).all():
        parts.append((population, ~groups.any(dim=0)))
    heads = yield from together(
        *(
            _fit_part(rows, described_map, columns, standardise, labels, budget)
            for rows, labels in parts
        )
    )
    held_out = tuple(part for head in heads for part in head.held_out)
    weight = torch.stack([head.weight for head in heads]).sum(dim=0)
    return LabelHead(
        columns, weight, torch.stack([head.bias for head in heads]).sum(dim=0), held_out
    )


def _fit_part(
    population: Population,
    described_map: MapSpec,
    columns: Tensor,
    standardise: bool,
    labels: Tensor,
    budget: float,
) -> Steps[LabelHead]:
    """Fit a head that scores only these labels, in two exchanges."""
    row_counts = 1 / population.rates(budget)
    sample, weights = population.sample(budget), row_counts / population.counts.sqrt()
    folds = fold_count(population, columns)
    moments = yield from sum_moments(sample, described_map, columns, weights, folds, row_counts)
    solution = Solution.of(moments.without(None), row_counts, standardise)
    penalties = penalties_for(solution.values, solution.means)

    part = HeldOutPart(columns, penalties)
    if population.needs_folds:
        others = (Solution.of(moments.without(f), row_counts, standardise) for f in range(folds))
        part = replace(part, by_fold=fold_heads([other.on_features(penalties) for other in others]))
    else:
        part = replace(part, solution=solution)

    totals = yield from ask(ScoreProducts(scoring_of(population, described_map, [(part,)])))
    scored = ScoreMoments.of(totals["score_moments"])
    mixture = _mixture_of_penalties(scored) * labels[:, None]
    weights, biases = solution.on_features(penalties)
    weight, bias = (mixture.T[..., None] * weights).sum(dim=0), (mixture.T * biases).sum(dim=0)
    return LabelHead(columns, weight, bias, (replace(part, mixture=mixture),))


def _mixture_of_penalties(scored: ScoreMoments) -> Tensor:
    """Return each label's coefficients for its scores under the penalties."""
    places = torch.arange(scored.means.shape[-1], dtype=torch.float64)
    losses = scored.losses(torch.eye(len(places), dtype=torch.float64))
    # Between penalties whose losses differ only by rounding, the larger wins.
    best = (scored.mean(losses) - 1e-5 * places).argmin()
    log_prior = -((places - best) / _PRIOR_STEPS).square() / 2
    return torch.softmax(log_prior - (scored.worths * losses).T, dim=1) * scored.units
