"""Correcting a trained network's risks, from sums over its training rows.

A network fits the rows that trained it better than new ones, so its risks are too extreme, and its
training labels do not show that: the slope that suits them is about 1. No rows can be held back
either, since that would change the network. So the correction is not fitted to the labels, but to
the risks that the same network gave each row early in training, before it had learned much by
heart. Those stand in for the outcome of a new patient with the same inputs.

1. The server keeps the global model of an early round: the one after a quarter of the rounds, or
   after 20 passes over the rows if that is later.
2. After the last round, that model's risks get the slope and the class offsets that suit the
   training labels.
3. The final model's risks get the slope and the class offsets that suit those risks best, by the
   log loss with soft labels. The slope is kept from 0.1 to 1, so risks are never sharpened.

A run that ends before the early round fits step 3 to the labels themselves. Both fits take a few
exchanges of `TrainingDerivatives`, and neither reads a test row. Predictions do not change.

The early model knows less than the final one. So a network that truly improves to the last round
gets risks that are somewhat too flat, and one that learns its rows by heart within 20 passes keeps
risks that are too extreme. A run that is extended keeps its early model, unless the new early round
is still to come. Personal and clusters' models are not corrected, nor are those of more than 256
classes. Nor is a model whose real sites have no masks and keep their class counts to themselves,
since these sums would show those counts.
"""

import math
from dataclasses import replace

import torch

from fedtail.config.schema import Training
from fedtail.evaluation.predictions import SentModel
from fedtail.runs.scoreboard import Scoreboard
from fedtail.scoring.calibration.recalibration import (
    LEAST_SLOPE,
    WEAK_OFFSET_VARIANCE,
    WEAK_SLOPE_VARIANCE,
    Derivatives,
    Recalibration,
    most_probable,
)
from fedtail.site_models import TRAINING_RISK_SUMS, NetworkRisks, TrainingDerivatives
from fedtail.sums.statistic import Tensors, under

_EARLY_SHARE = 0.25
#: After fewer passes over the rows, a network has too much left to learn to be a yardstick.
_LEAST_PASSES = 20
#: The early model lacks any served head, so its logits may assume a very different class mix.
_EARLY_OFFSET_VARIANCE = 25.0
#: Each step of a fit is an exchange, so it ends at this gain in log-likelihood.
_TOLERANCE = 0.5


def early_round(training: Training) -> int:
    """Return the round whose global model is kept. A short run may never reach it."""
    passes_a_round = training.epochs * training.participation
    return math.ceil(max(_EARLY_SHARE * training.rounds, _LEAST_PASSES / passes_a_round))


def network_risks(scoreboard: Scoreboard, model: SentModel, change: Recalibration) -> NetworkRisks:
    """Return a network's risks for its training rows, with a change in place of any correction."""
    setup = scoreboard.setup
    centre = torch.from_numpy(setup.schema.target.odds(setup.training_mix())).log()
    return NetworkRisks(replace(model, correction=None), centre, change.offsets, change.slope)


def fit_correction(
    scoreboard: Scoreboard, model: SentModel, early: Tensors | None
) -> Recalibration | None:
    """Return the correction of a final model's risks, or None if it cannot have one."""
    federation = scoreboard.federation
    if TRAINING_RISK_SUMS.name not in federation.disclosure.items or not model.is_global:
        return None
    # Without masks, these sums would show the class counts that a site has kept to itself.
    hides_classes = federation.masks is None and scoreboard.setup.census.known != "counts"
    if hides_classes or not federation.allows(TRAINING_RISK_SUMS):
        scoreboard.warn(
            "The risks are not corrected for overfitting, since some site sends no class counts or "
            f"no “{TRAINING_RISK_SUMS.name}”. They may be too extreme: see --calibrated."
        )
        return None
    with federation.journal.uncounted():
        soft_labels = None
        if early is not None:
            early_model = replace(model, tensors=model.tensors | early)
            change = _fitted(scoreboard, early_model, None, _EARLY_OFFSET_VARIANCE)
            soft_labels = network_risks(scoreboard, early_model, change)
        change = _fitted(scoreboard, model, soft_labels)
        if LEAST_SLOPE <= change.slope <= 1:
            return change
        slope = min(max(change.slope, LEAST_SLOPE), 1.0)
        return _fitted(scoreboard, model, soft_labels, slope=slope)


def _fitted(
    scoreboard: Scoreboard,
    model: SentModel,
    soft_labels: NetworkRisks | None,
    offset_variance: float = WEAK_OFFSET_VARIANCE,
    slope: float | None = None,
) -> Recalibration:
    """Return the change that suits all sites' training rows. A given `slope` is not fitted."""
    target = scoreboard.setup.schema.target
    unchanged = network_risks(scoreboard, model, Recalibration.none(len(target)))

    def with_slope(change: Recalibration) -> Recalibration:
        return Recalibration(offsets=change.offsets, slope=slope or change.slope)

    def derivatives_at(change: Recalibration) -> Derivatives:
        risks = replace(unchanged, offsets=change.offsets, slope=with_slope(change).slope)
        (totals,) = scoreboard.federation.sum(TrainingDerivatives(risks, soft_labels))
        return Derivatives(**under(TRAINING_RISK_SUMS, totals))

    variances = offset_variance, WEAK_SLOPE_VARIANCE if slope is None else 0.0
    return with_slope(most_probable(derivatives_at, target, *variances, _TOLERANCE))
