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

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtail.methods.direct.feature_moments import Moments, decompose, sides_of, sum_moments
from fedtail.methods.direct.labels.score_moments import ScoreMoments, sum_scores
from fedtail.methods.direct.linear_heads import (
    fold_count,
    fold_heads,
    penalties_for,
    scores_by_fold,
)
from fedtail.methods.direct.questions import Named, Steps, prefixed, under
from fedtail.methods.direct.row_samples import Population, Rows
from fedtail.methods.views import Tensors

#: The prior's deviation, in steps of the grid of penalties.
_PRIOR_STEPS = 0.7


@dataclass(frozen=True)
class LabelHead:
    """Each label's score of the features in `span`."""

    span: range
    weight: Tensor
    bias: Tensor
    #: The announcement from which `held_out_label_scores` gives its scores.
    held_out: Tensors


@dataclass(frozen=True)
class _Solution:
    """All that the scores follow from, in the eigenbasis of A."""

    centre: Tensor
    basis: Tensor
    values: Tensor
    #: As (side, label, coordinate) and (side, label), with the cases second.
    means: Tensor
    counts: Tensor
    #: By a row's stratum: its share of the weight in A, and how many rows it stands for.
    row_shares: Tensor
    row_counts: Tensor

    @classmethod
    def of(cls, moments: Moments, row_counts: Tensor, standardise: bool) -> "_Solution":
        """Return the solution for the rows in these moments."""
        assert moments.label_sums is not None
        spectrum = decompose(moments, within=False, standardise=standardise)
        sums, counts = moments.label_sums[..., :-1], moments.label_sums[..., -1]
        means = (sums / counts.clamp_min(1)[..., None] - spectrum.centre) @ spectrum.basis
        means *= (counts > 0).all(dim=0)[:, None]
        row_shares = spectrum.shares / spectrum.counts.clamp_min(1)
        return cls(
            spectrum.centre, spectrum.basis, spectrum.values, means, counts, row_shares, row_counts
        )

    def on_features(self, penalties: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights and biases for each penalty."""
        gaps = self.means[1] - self.means[0]
        weights = (gaps / (self.values + penalties[:, None, None])) @ self.basis.T
        return weights, -weights @ self.centre

    def leave_one_out(self, penalty: Tensor, coordinates: Tensor, rows: Rows) -> Tensor:
        """Return each row's scores from the head that is fitted without it."""
        whitened = coordinates / (self.values + penalty)
        lengths = (whitened * coordinates).sum(dim=1, keepdim=True)
        along = whitened @ self.means.transpose(1, 2)
        stands_for = self.row_counts[rows.labels, None]
        moved = stands_for / (self.counts[:, None] - stands_for).clamp_min(1)
        along = along - sides_of(rows, along) * moved * (lengths - along)
        leverage = self.row_shares[rows.labels, None] * (1 + lengths)
        return (along[1] - along[0]) / (1 - leverage).clamp_min(1e-6)


def fit_label_head(
    population: Population,
    described_map: Named,
    span: range,
    standardise: bool,
    groups: Tensor,
    budget: float = torch.inf,
) -> Steps[LabelHead]:
    """Fit a head on about `budget` rows. Each of the `partly_known_groups` has its own rows."""
    parts = [(population.recording(group[None]), group) for group in groups]
    if not groups.any(dim=0).all():
        parts.append((population, ~groups.any(dim=0)))
    heads = []
    for rows, labels in parts:
        heads.append((yield from _fit_part(rows, described_map, span, standardise, labels, budget)))
    held_out = {"parts": torch.tensor([len(heads)])}
    for index, head in enumerate(heads):
        held_out |= prefixed(f"part{index}", head.held_out)
    weight = torch.stack([head.weight for head in heads]).sum(dim=0)
    return LabelHead(span, weight, torch.stack([head.bias for head in heads]).sum(dim=0), held_out)


def _fit_part(
    population: Population,
    described_map: Named,
    span: range,
    standardise: bool,
    labels: Tensor,
    budget: float,
) -> Steps[LabelHead]:
    """Fit a head that scores only these labels, in two exchanges."""
    row_counts = 1 / population.rates(budget)
    source = {**population.sample(budget), **described_map, "row_counts": row_counts}
    folds = fold_count(population, span)
    moments = yield from sum_moments(source, span, row_counts / population.counts.sqrt(), folds)
    solution = _Solution.of(moments.without(None), row_counts, standardise)
    penalties = penalties_for(solution.values, solution.means)

    shared = {"sizes": torch.tensor([span.start, span.stop])}
    if population.grouped:
        others = (_Solution.of(moments.without(f), row_counts, standardise) for f in range(folds))
        by_penalty = fold_heads([other.on_features(penalties) for other in others])
    else:
        shared |= prefixed("solution", vars(solution))
        by_penalty = {"penalties": penalties}

    scored = yield from sum_scores(population, described_map, [shared | by_penalty])
    mixture = _mixture_of_penalties(scored) * labels[:, None]
    weights, biases = solution.on_features(penalties)
    weight, bias = (mixture.T[..., None] * weights).sum(dim=0), (mixture.T * biases).sum(dim=0)
    return LabelHead(span, weight, bias, shared | by_penalty | {"mixture": mixture})


def _mixture_of_penalties(scored: ScoreMoments) -> Tensor:
    """Return each label's coefficients for its scores under the penalties."""
    places = torch.arange(scored.means.shape[-1], dtype=torch.float64)
    losses = scored.losses(torch.eye(len(places), dtype=torch.float64))
    # Between penalties whose losses differ only by rounding, the larger wins.
    best = (scored.mean(losses) - 1e-5 * places).argmin()
    log_prior = -((places - best) / _PRIOR_STEPS).square() / 2
    return torch.softmax(log_prior - (scored.worths * losses).T, dim=1) * scored.units


def held_out_label_scores(head: Named, rows: Rows, features: Tensor) -> list[Tensor]:
    """Give the rows' scores from heads that did not see them: by penalty, or else mixed."""
    if "parts" in head:
        parts = (under(f"part{index}", head) for index in range(int(head["parts"])))
        by_part = [held_out_label_scores(part, rows, features)[0] for part in parts]
        return [torch.stack(by_part).sum(dim=0)]
    start, stop = head["sizes"].tolist()
    features = features[:, start:stop]
    if "penalties" in head:
        solution = _Solution(**under("solution", head))
        coordinates = (features - solution.centre) @ solution.basis
        scores = [solution.leave_one_out(each, coordinates, rows) for each in head["penalties"]]
    else:
        scores = scores_by_fold(head, rows, features)
    if "mixture" not in head:
        return scores
    return [(torch.stack(scores, dim=-1) * head["mixture"]).sum(dim=-1)]
