"""The held-out scores of several labels, and the sums that sites take of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fedtail.direct import items
from fedtail.direct.feature_moments import MapSpec, Moments, decompose, sampled_features, sides_of
from fedtail.direct.linear_heads import FoldHeads, scores_by_fold
from fedtail.direct.row_samples import Population, Rows, Sample, remembered
from fedtail.direct.trees.generation import Trees
from fedtail.sums.site import Site
from fedtail.sums.statistic import Entry, Layout, Statistic, Tensors


@dataclass(frozen=True)
class Solution:
    """All that the scores of `label_head` follow from, in the eigenbasis of its covariance A."""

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
    def of(cls, moments: Moments, row_counts: Tensor, standardise: bool) -> "Solution":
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


@dataclass(frozen=True)
class HeldOutPart:
    """What gives rows some labels' scores from heads that did not see those rows."""

    #: The positions of its features.
    columns: Tensor
    penalties: Tensor
    #: Either each row is left out of this, or there are heads by fold.
    solution: Solution | None = None
    by_fold: FoldHeads | None = None
    #: Each label's coefficients for its scores under the penalties, once they are chosen.
    mixture: Tensor | None = None

    def scores(self, rows: Rows, features: Tensor) -> Tensor:
        """Return the scores as (row, label, penalty), or as (row, label, 1) once they are mixed."""
        features, solution = features.index_select(1, self.columns), self.solution
        if solution is None:
            assert self.by_fold is not None
            scores = scores_by_fold(self.by_fold, rows, features)
        else:
            coordinates = (features - solution.centre) @ solution.basis
            scores = [solution.leave_one_out(each, coordinates, rows) for each in self.penalties]
        stacked = torch.stack(scores, dim=-1)
        if self.mixture is None:
            return stacked
        return (stacked * self.mixture).sum(dim=-1, keepdim=True)


@dataclass(frozen=True)
class LabelScoring:
    """The rows to score, and the heads and any trees that score them."""

    sample: Sample
    #: How many rows one of each class stands for.
    row_counts: Tensor
    feature_map: MapSpec
    heads: tuple[tuple[HeldOutPart, ...], ...]
    trees: Trees | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """The number of labels, and of the scores that each has."""
        parts = [head[0] for head in self.heads]
        scores = sum(len(part.penalties) if part.mixture is None else 1 for part in parts)
        return len(self.sample.present) - 1, scores + (self.trees is not None)

    def scores(self, site: Site) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Return the sampled rows in chunks, as their cases, weights by side and scores."""
        return remembered(site, "held-out scores", self, lambda: list(self._computed(site)))

    def _computed(self, site: Site) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for rows, features in sampled_features(site, self.sample, self.feature_map):
            scores = [
                torch.stack([part.scores(rows, features) for part in head]).sum(dim=0)
                for head in self.heads
            ]
            if self.trees is not None:
                scores.append(self.trees.held_out_scores(rows.keys, features)[0][..., None])
            stacked = torch.cat(scores, dim=-1).double()
            sides = sides_of(rows, stacked)
            yield sides[1], sides * self.row_counts[rows.labels, None], stacked


def scoring_of(
    population: Population,
    described_map: MapSpec,
    heads: Sequence[tuple[HeldOutPart, ...]],
    trees: Trees | None = None,
) -> LabelScoring:
    """Return the scoring of a sample of the rows by these heads."""
    budget = population.scored_rows(len(population.present))
    row_counts = 1 / population.rates(budget)
    return LabelScoring(population.sample(budget), row_counts, described_map, tuple(heads), trees)


@dataclass(frozen=True)
class ScoreProducts(Statistic):
    """The summed products of 1 and the held-out scores, as (side, label, term, term)."""

    name = "scores"
    items = (items.SCORE_MOMENTS,)

    scoring: LabelScoring

    def layout(self) -> Layout:
        labels, scores = self.scoring.shape
        return {"score_moments": Entry((2, labels, scores + 1, scores + 1))}

    def compute(self, site: Site) -> Tensors:
        shape = self.layout()["score_moments"].shape
        products = torch.zeros(shape, dtype=torch.float64, device=site.device)
        for _, weights, scores in self.scoring.scores(site):
            terms = F.pad(scores, (1, 0), value=1)
            products += _summed_products(weights, terms, terms)
        return {"score_moments": products}


@dataclass(frozen=True)
class LabelDerivatives(Statistic):
    """The logistic loss's gradient, and under it the Hessian, for each side and label."""

    name = "newton"
    items = (items.SCORE_MOMENTS,)

    scoring: LabelScoring
    #: A regression reads (score − centre)·unit. Both are (label, score).
    centres: Tensor
    units: Tensor
    #: Each label's intercept and slopes.
    fitted: Tensor

    def layout(self) -> Layout:
        labels, terms = self.fitted.shape
        return {"score_moments": Entry((2, labels, terms + 1, terms))}

    def compute(self, site: Site) -> Tensors:
        fitted = self.fitted.double()
        sums = fitted.new_zeros(self.layout()["score_moments"].shape)
        for is_case, weights, scores in self.scoring.scores(site):
            terms = F.pad((scores - self.centres) * self.units, (1, 0), value=1)
            chances = (terms * fitted).sum(dim=-1, keepdim=True).sigmoid()
            errors = chances - is_case[..., None]
            derivatives = torch.cat([errors, chances * (1 - chances) * terms], dim=-1)
            sums += _summed_products(weights, derivatives, terms)
        return {"score_moments": sums}


def _summed_products(weights: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Return Σ weight·left·rightᵀ over rows, by side and label. Both are (row, label, term)."""
    return (weights[..., None] * left).permute(0, 2, 3, 1) @ right.transpose(0, 1)
