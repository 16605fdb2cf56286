"""The decisions of a model for one site.

A site that took part keeps the shared model's predictions, because the run measured those at that
site. `--sensitivity`, `--specificity` and `--coverage` also flag the same patients as under the
shared model. Only the risks change, and `--threshold` and ONNX use the site's risks.

An adapted model's predictions follow its new risks, with the same aim as its method had, at the new
site's prevalence. Its operating point is chosen on that site's rows, and any earlier operating
point is dropped.
"""

from dataclasses import replace

import numpy as np

from fedtail.data.dataset import Array
from fedtail.data.limits import FEWEST_PATIENTS
from fedtail.scoring.calibration.recalibration import LogitChange
from fedtail.scoring.class_mix import BEFORE_CORRECTION, log_shift, meaning_of_outputs
from fedtail.serving.output_rule import OutputRule
from fedtail.store.model_file import Adaptation, ModelMetadata, OwnOffsets


def local_rule(shared: OutputRule, metadata: ModelMetadata) -> OutputRule:
    """Return the rule with any correction, offsets or adaptation that the metadata has."""
    target = shared.target
    if metadata.risk_correction is not None:
        correction = metadata.risk_correction.of_logits(target.odds(shared.assumed))
        shared = replace(shared, correction=correction)
    if metadata.adaptation is not None:
        return _adapted_rule(shared, metadata.adaptation)
    if metadata.own_offsets is None:
        return shared
    # Adding offsets to the logits is the same as stating the risks at another class mix.
    odds = target.odds(shared.prevalence) * np.exp(metadata.own_offsets.change.offsets)
    return replace(shared, prevalence=target.mix_with(odds))


def _adapted_rule(trained: OutputRule, adaptation: Adaptation) -> OutputRule:
    target, change = trained.target, adaptation.change
    prevalence = np.array(adaptation.prevalence)
    favour = target.odds(trained.assumed) / target.odds(_weighing_mix(trained, adaptation))
    assumed = target.mix_with(favour * target.odds(prevalence))
    to_risks = np.log(target.odds(trained.prevalence)) + change.offsets
    to_risks -= change.slope * np.log(target.odds(trained.assumed))
    intercepts = to_risks - log_shift(target, assumed, prevalence)
    return replace(
        trained,
        assumed=assumed,
        prevalence=prevalence,
        threshold_mix=prevalence,
        adaptation=LogitChange(change.slope, tuple(intercepts.tolist())),
    )


def _weighing_mix(trained: OutputRule, adaptation: Adaptation) -> Array:
    """Return the class shares by which an adapted model's decision divides its risks.

    A method that treats all classes as equally important does so at the site's prevalence. A class
    that the site hardly has would then be predicted at tiny risks, so it counts as having five
    cases, or its share in training if that is less. Any other method weighs risks as it did.
    """
    from_balance = np.abs(trained.assumed - trained.target.balanced_mix).sum()
    if from_balance > np.abs(trained.assumed - trained.prevalence).sum():
        return trained.prevalence
    least = np.minimum(FEWEST_PATIENTS / adaptation.rows, trained.prevalence)
    shares: Array = np.maximum(adaptation.prevalence, least)
    return shares


def meaning_of(rule: OutputRule, metadata: ModelMetadata) -> list[str]:
    """Return what a model's probabilities and predictions mean."""
    *first, last = _meaning_without_thresholds(rule, metadata)
    if rule.decides_before_correction:
        last += f" {BEFORE_CORRECTION}"
    if rule.decision.sought_labels:
        last += " A class with an operating point is predicted by its own threshold instead."
    return [*first, last]


def _meaning_without_thresholds(rule: OutputRule, metadata: ModelMetadata) -> list[str]:
    mixes = rule.prevalence, rule.assumed, rule.class_mix
    if metadata.adaptation is not None:
        adapted = (
            f"This model was adapted to one site, on {metadata.adaptation.rows:,} of its rows."
        )
        return [adapted, meaning_of_outputs(rule.target, *mixes, whose="that site's")]
    if metadata.own_offsets is not None:
        return _meaning_of_own(rule, metadata.own_offsets)
    return [meaning_of_outputs(rule.target, *mixes)]


def _meaning_of_own(rule: OutputRule, own: OwnOffsets) -> list[str]:
    whose = f"This is the own model of the site {own.site}."
    if not any(own.change.offsets):
        whose += " It equals the shared model, since the sites differed no more than by chance."
    elif rule.class_mix is None:
        return [
            f"{whose} The probabilities are risks at that site: the shared model's, with the "
            "site's offsets. The prediction is the shared model's."
        ]
    elif not np.allclose(rule.class_mix, rule.prevalence):
        whose += " The class mix that was given takes the place of its offsets."
    return [whose, meaning_of_outputs(rule.target, rule.prevalence, rule.assumed, rule.class_mix)]
