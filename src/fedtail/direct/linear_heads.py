"""Fitting a linear head, with its penalty and temperature chosen from held-out scores.

Held-out scores come from leave-one-out cross-validation, in closed form. If patients have several
rows, perhaps at several sites, five folds of whole patients are used instead. Sites then sum the
moments by fold, and each fold is scored by the head of the other folds.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from fedtail.direct import direction_head, discriminant_head, items, ridge_head
from fedtail.direct.feature_moments import (
    MapSpec,
    Moments,
    Spectrum,
    decompose,
    folds_of,
    sampled_features,
    sum_moments,
    zeros_for,
)
from fedtail.direct.held_out_loss import (
    class_offsets,
    loss_weights,
    plausibility,
    summed_losses,
)
from fedtail.direct.row_samples import Population, Rows, Sample
from fedtail.sums.site import Site
from fedtail.sums.statistic import Entry, Layout, Statistic, Tensors
from fedtail.sums.steps import Steps, ask

#: Each fold costs one matrix of moments, so wide features get fewer folds.
_FOLDS, _WIDE_FOLDS, _WIDE = 5, 3, 2048
#: Penalties, in units of the mean eigenvalue.
PENALTIES = torch.logspace(-3, 2, 11, dtype=torch.float64)
_TAUS = torch.tensor([0.0, 0.25, 0.5, 0.75, 1.0], dtype=torch.float64)


@dataclass(frozen=True)
class Rule:
    """One way from moments to scores."""

    name: str
    #: Whether it uses the covariance within the classes, and not that about the overall mean.
    within: bool
    solve: Callable[[Spectrum, Tensor], tuple[Tensor, Tensor]]
    leave_one_out: Callable[[Spectrum, Tensor, Tensor, Tensor], Tensor]
    #: The powers of ten between which its scores' multiplier is sought.
    scales: tuple[float, float]
    #: A row's weight is its class's size to minus this power. At 1, all classes weigh the same.
    balancing: float = 0.0


RIDGE = Rule("ridge", False, ridge_head.solve, ridge_head.leave_one_out, (0.0, 2.0), balancing=1.0)
DISCRIMINANT = Rule(
    "discriminant", True, discriminant_head.solve, discriminant_head.leave_one_out, (-1.6, 0.4)
)
WEIGHTED_DISCRIMINANT = replace(DISCRIMINANT, name="weighted discriminant", balancing=0.5)
DIRECTION = Rule("direction", True, direction_head.solve, direction_head.leave_one_out, (-0.7, 1.3))
_RULES = {rule.name: rule for rule in (RIDGE, DISCRIMINANT, WEIGHTED_DISCRIMINANT, DIRECTION)}


@dataclass(frozen=True)
class FoldHeads:
    """The heads that are fitted without each fold, as (penalty, fold, class, ...)."""

    weights: Tensor
    biases: Tensor


@dataclass(frozen=True)
class HeldOutHead:
    """What gives rows the scores of heads that did not see them, under one or more penalties."""

    #: The positions of its features.
    columns: Tensor
    rule: str
    penalties: Tensor
    #: Either each row is left out of this, or there are heads by fold.
    spectrum: Spectrum | None = None
    by_fold: FoldHeads | None = None

    def at(self, index: int) -> "HeldOutHead":
        """Return it with only one of its penalties."""
        one = slice(index, index + 1)
        by_fold = self.by_fold and FoldHeads(self.by_fold.weights[one], self.by_fold.biases[one])
        return replace(self, penalties=self.penalties[one], by_fold=by_fold)

    def scores(self, rows: Rows, features: Tensor) -> list[Tensor]:
        """Return the rows' scores for each penalty."""
        features, spectrum = features.index_select(1, self.columns), self.spectrum
        if spectrum is None:
            assert self.by_fold is not None
            return scores_by_fold(self.by_fold, rows, features)
        coordinates = (features - spectrum.centre) @ spectrum.basis
        leave_one_out = _RULES[self.rule].leave_one_out
        return [leave_one_out(spectrum, each, coordinates, rows.labels) for each in self.penalties]


@dataclass(frozen=True)
class Trial:
    """The rows to score, and the candidates of `summed_losses` to score on them."""

    sample: Sample
    weights: Tensor
    offsets: Tensor
    candidates: Tensor

    def losses(self, scores: list[Tensor], rows: Rows) -> Tensor:
        """Return each candidate's loss, summed over these rows."""
        return summed_losses(scores, self.offsets, self.candidates, rows.labels, self.weights)


@dataclass(frozen=True)
class LinearHead:
    """Scores of the features at `columns`. Alone, its logits are scale·scores + tau·offsets."""

    columns: Tensor
    weight: Tensor
    bias: Tensor
    scale: float
    tau: float
    loss: float
    held_out: HeldOutHead
    #: The sums that it was solved from, if a `Rule` solved it.
    moments: Moments | None = None


def fit_linear(
    rule: Rule,
    population: Population,
    described_map: MapSpec,
    columns: Tensor,
    standardise: bool,
    budget: float = torch.inf,
) -> Steps[LinearHead]:
    """Fit a head on about `budget` rows, in two exchanges."""
    sample = population.sample(budget)
    weights = sample.balance**rule.balancing
    folds = fold_count(population, columns)
    moments = yield from sum_moments(sample, described_map, columns, weights, folds)
    of_all_rows = moments.without(None)
    spectrum = decompose(of_all_rows, rule.within, standardise)
    penalties = penalties_for(spectrum.values, spectrum.means)

    held_out = HeldOutHead(columns, rule.name, penalties)
    if population.needs_folds:
        others = (moments.without(fold) for fold in range(folds))
        spectra = (decompose(other, rule.within, standardise) for other in others)
        by_fold = fold_heads([_on_features(rule, s, penalties) for s in spectra])
        held_out = replace(held_out, by_fold=by_fold)
    else:
        held_out = replace(held_out, spectrum=spectrum)

    def solve(index: int) -> tuple[Tensor, Tensor]:
        weights, biases = _on_features(rule, spectrum, penalties[index : index + 1])
        return weights[0], biases[0]

    head = yield from tuned_head(population, described_map, held_out, rule.scales, solve)
    return replace(head, moments=of_all_rows)


def tuned_head(
    population: Population,
    described_map: MapSpec,
    held_out: HeldOutHead,
    scales: tuple[float, float],
    solve: Callable[[int], tuple[Tensor, Tensor]],
) -> Steps[LinearHead]:
    """Return a head with the penalty, scale and τ that suit its held-out scores.

    `scales` is as in `Rule`. `solve` gives the weights and biases for a penalty's position.
    """
    candidates = torch.cartesian_prod(torch.logspace(*scales, 17, dtype=torch.float64), _TAUS)
    totals = yield from ask(
        PenaltyLosses(trial_of(population, candidates), described_map, held_out)
    )
    losses = totals["penalty_losses"]
    # Between penalties whose losses differ only by rounding, the larger wins.
    best = int((losses.amin(dim=1) - 1e-5 * torch.arange(len(losses))).argmin())
    chances = plausibility(losses[best], population, torch.zeros(len(candidates)))
    return LinearHead(
        held_out.columns,
        *solve(best),
        scale=float((chances @ candidates[:, 0].log()).exp()),
        tau=float(chances @ candidates[:, 1]),
        loss=float(losses[best].min()),
        held_out=held_out.at(best),
    )


def fold_count(population: Population, columns: Tensor) -> int:
    """Return the number of folds by which these features' moments are summed."""
    if not population.needs_folds:
        return 1
    return _FOLDS if len(columns) <= _WIDE else _WIDE_FOLDS


def penalties_for(eigenvalues: Tensor, means: Tensor) -> Tensor:
    """Return the penalties to try, on the scale of the features."""
    return (eigenvalues.mean() + 1e-6 * means.square().mean() + 1e-12) * PENALTIES


def trial_of(population: Population, candidates: Tensor) -> Trial:
    """Return the trial of these candidates on a sample of the rows."""
    budget = population.scored_rows(len(population.counts))
    weights = loss_weights(population, budget)
    return Trial(population.sample(budget), weights, class_offsets(population), candidates)


@dataclass(frozen=True)
class PenaltyLosses(Statistic):
    """A head's held-out loss for each penalty and candidate."""

    name = "penalties"
    items = (items.PENALTY_LOSSES,)

    trial: Trial
    feature_map: MapSpec
    head: HeldOutHead

    def layout(self) -> Layout:
        return {"penalty_losses": Entry((len(self.head.penalties), len(self.trial.candidates)))}

    def compute(self, site: Site) -> Tensors:
        (losses,) = zeros_for(self.layout(), site).values()
        for rows, features in sampled_features(site, self.trial.sample, self.feature_map):
            for index, scores in enumerate(self.head.scores(rows, features)):
                losses[index] += self.trial.losses([scores], rows)
        return {"penalty_losses": losses}


def scores_by_fold(head: FoldHeads, rows: Rows, features: Tensor) -> list[Tensor]:
    """Give, for each penalty, each row's scores from the head of the other folds."""
    penalties, folds, classes = head.biases.shape
    row_folds = folds_of(rows.keys, folds)
    scores = features.new_empty(len(features), penalties * classes)
    for fold in range(folds):
        inside = row_folds == fold
        weight, bias = head.weights[:, fold].flatten(0, 1), head.biases[:, fold].flatten()
        scores[inside] = F.linear(features[inside], weight, bias)
    return list(scores.split(classes, dim=1))


def _on_features(rule: Rule, spectrum: Spectrum, penalties: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights and biases for each penalty, on features in place of coordinates."""
    solved = [rule.solve(spectrum, penalty) for penalty in penalties]
    weights = torch.stack([weight for weight, _ in solved]) @ spectrum.basis.T
    biases = torch.stack([bias for _, bias in solved]) - weights @ spectrum.centre
    return weights, biases


def fold_heads(heads: list[tuple[Tensor, Tensor]]) -> FoldHeads:
    """Stack the folds' heads as (penalty, fold, class, ...)."""
    weights, biases = zip(*heads, strict=True)
    return FoldHeads(torch.stack(weights, dim=1), torch.stack(biases, dim=1))
