"""Fitting a linear head, with its penalty and temperature chosen from held-out scores.

Without groups, each row is left out in turn, in closed form. With groups, a group's rows may be at
several clients, so moments are summed by fold and each fold is scored by the others' head.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fedtail.methods.direct import direction_head, discriminant_head, ridge_head
from fedtail.methods.direct.feature_moments import (
    Spectrum,
    decompose,
    folds_of,
    sampled_features,
    sum_moments,
)
from fedtail.methods.direct.held_out_loss import (
    class_offsets,
    loss_weights,
    plausibility,
    summed_losses,
)
from fedtail.methods.direct.questions import Named, Steps, ask, prefixed, under
from fedtail.methods.direct.row_samples import Population, Rows
from fedtail.methods.views import Client, Tensors

#: About this many rows give held-out scores, or fewer if those would have more scores than this.
_SCORED_ROWS, _SCORES = 20_000, 2_000_000
#: With groups, each fold costs one matrix of moments, so wide features get fewer folds.
_FOLDS, _WIDE_FOLDS, _WIDE = 5, 3, 2048
#: Penalties, in units of the mean eigenvalue.
PENALTIES = torch.logspace(-3, 2, 11, dtype=torch.float64)
_TAUS = torch.tensor([0.0, 0.25, 0.5, 0.75, 1.0], dtype=torch.float64)


@dataclass(frozen=True)
class Rule:
    """One way from moments to scores."""

    #: Whether it weighs the classes equally and uses the covariance about the overall mean.
    balanced: bool
    solve: Callable[[Spectrum, Tensor], tuple[Tensor, Tensor]]
    leave_one_out: Callable[[Spectrum, Tensor, Tensor, Tensor], Tensor]
    #: The powers of ten between which its scores' multiplier is sought.
    scales: tuple[float, float]


RIDGE = Rule(True, ridge_head.solve, ridge_head.leave_one_out, (0.0, 2.0))
DISCRIMINANT = Rule(False, discriminant_head.solve, discriminant_head.leave_one_out, (-1.6, 0.4))
DIRECTION = Rule(False, direction_head.solve, direction_head.leave_one_out, (-0.7, 1.3))
_RULES = (RIDGE, DISCRIMINANT, DIRECTION)


@dataclass(frozen=True)
class LinearHead:
    """Scores of the features in `span`. Alone, its logits are scale·scores + tau·offsets."""

    span: range
    weight: Tensor
    bias: Tensor
    scale: float
    tau: float
    loss: float
    #: The announcement from which `held_out_scores` gives its scores.
    held_out: Tensors


def fit_linear(
    rule: Rule,
    population: Population,
    described_map: Named,
    span: range,
    standardise: bool,
    budget: float = torch.inf,
) -> Steps[LinearHead]:
    """Fit a head on about `budget` rows, in two exchanges."""
    sample = population.sample(budget)
    weights = sample["balance"] if rule.balanced else torch.ones_like(population.counts)
    folds = fold_count(population, span)
    moments = yield from sum_moments({**sample, **described_map}, span, weights, folds)
    spectrum = decompose(moments.without(None), not rule.balanced, standardise)
    penalties = penalties_for(spectrum.values, spectrum.means)

    shared = {"sizes": torch.tensor([span.start, span.stop, _RULES.index(rule)])}
    if population.grouped:
        others = (moments.without(fold) for fold in range(folds))
        spectra = (decompose(other, not rule.balanced, standardise) for other in others)
        by_penalty = fold_heads([_on_features(rule, s, penalties) for s in spectra])
    else:
        shared |= prefixed("spectrum", vars(spectrum))
        by_penalty = {"penalties": penalties}

    scales = torch.logspace(*rule.scales, 17, dtype=torch.float64)
    candidates = torch.cartesian_prod(scales, _TAUS)
    arguments = {**described_map, **scoring_arguments(population, candidates)}
    totals = yield from ask("penalties", arguments | prefixed("head", shared | by_penalty))
    losses = totals["penalty_losses"]
    # Between penalties whose losses differ only by rounding, the larger wins.
    best = int((losses.amin(dim=1) - 1e-5 * torch.arange(len(penalties))).argmin())
    chances = plausibility(losses[best], population, torch.zeros(len(candidates)))
    weight, bias = _on_features(rule, spectrum, penalties[best : best + 1])
    return LinearHead(
        span,
        weight[0],
        bias[0],
        scale=float((chances @ candidates[:, 0].log()).exp()),
        tau=float(chances @ candidates[:, 1]),
        loss=float(losses[best].min()),
        held_out=shared | {name: each[best : best + 1] for name, each in by_penalty.items()},
    )


def fold_count(population: Population, span: range) -> int:
    """Return the number of folds by which these features' moments are summed."""
    if not population.grouped:
        return 1
    return _FOLDS if len(span) <= _WIDE else _WIDE_FOLDS


def penalties_for(eigenvalues: Tensor, means: Tensor) -> Tensor:
    """Return the penalties to try, on the scale of the features."""
    return (eigenvalues.mean() + 1e-6 * means.square().mean() + 1e-12) * PENALTIES


def scored_rows(classes: int) -> int:
    """Return about how many rows give held-out scores."""
    return min(_SCORED_ROWS, _SCORES // classes)


def scoring_arguments(population: Population, candidates: Tensor) -> Tensors:
    """Return the announcement of the rows to score and of the candidates to score on them."""
    budget = scored_rows(len(population.counts))
    return population.sample(budget) | {
        "weights": loss_weights(population, budget),
        "offsets": class_offsets(population),
        "candidates": candidates,
    }


def answer_penalties(client: Client, asked: Named) -> Tensors:
    head, candidates = under("head", asked), asked["candidates"]
    losses = candidates.new_zeros(len(PENALTIES), len(candidates), dtype=torch.float64)
    for rows, features in sampled_features(client, asked):
        for index, scores in enumerate(held_out_scores(head, rows, features)):
            losses[index] += summed_losses(
                [scores], asked["offsets"], candidates, rows.labels, asked["weights"]
            )
    return {"penalty_losses": losses}


def held_out_scores(head: Named, rows: Rows, features: Tensor) -> list[Tensor]:
    """Give, for each announced penalty, the rows' scores from heads that did not see them."""
    start, stop, rule = head["sizes"].tolist()
    features = features[:, start:stop]
    if "penalties" in head:
        spectrum = Spectrum(**under("spectrum", head))
        coordinates = (features - spectrum.centre) @ spectrum.basis
        leave_one_out = _RULES[rule].leave_one_out
        return [leave_one_out(spectrum, p, coordinates, rows.labels) for p in head["penalties"]]
    return scores_by_fold(head, rows, features)


def scores_by_fold(head: Named, rows: Rows, features: Tensor) -> list[Tensor]:
    """Give, for each announced penalty, each row's scores from the head of the other folds."""
    penalties, folds, classes = head["biases"].shape
    row_folds = folds_of(rows, folds)
    scores = features.new_empty(len(features), penalties * classes)
    for fold in range(folds):
        inside = row_folds == fold
        weight, bias = head["weights"][:, fold].flatten(0, 1), head["biases"][:, fold].flatten()
        scores[inside] = F.linear(features[inside], weight, bias)
    return list(scores.split(classes, dim=1))


def _on_features(rule: Rule, spectrum: Spectrum, penalties: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights and biases for each penalty, on features in place of coordinates."""
    solved = [rule.solve(spectrum, penalty) for penalty in penalties]
    weights = torch.stack([weight for weight, _ in solved]) @ spectrum.basis.T
    biases = torch.stack([bias for _, bias in solved]) - weights @ spectrum.centre
    return weights, biases


def fold_heads(heads: list[tuple[Tensor, Tensor]]) -> Tensors:
    """Stack the folds' heads as (penalty, fold, class, ...)."""
    weights, biases = zip(*heads, strict=True)
    return {"weights": torch.stack(weights, dim=1), "biases": torch.stack(biases, dim=1)}
