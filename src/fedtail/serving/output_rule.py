"""How a model's logits become risks and a prediction.

The logits assume the class mix that the method aims at, which is equally common classes for
`direct` and `fedtail`. The class with the largest logit is the prediction. Bayes' rule then moves
the probabilities to the training prevalence, which gives the risks. A trained network's logits are
first corrected for overfitting, but only on their way to the risks.

`--class-mix` is `balanced`, `training`, `client:NAME` for that site's class shares, or shares such
as `healthy=0.98,ill=0.02`. It moves the probabilities to that mix, and predicts the most probable
class there. `--calibrated` changes the probabilities, and changes the prediction only together with
`--class-mix`. Otherwise a network's prediction goes by its uncorrected logits, under any mix. So do
the probabilities of `fedtail` and other balanced methods under `balanced`, which are not risks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedtail.data.dataset import Array
from fedtail.data.targets import Target
from fedtail.scoring.calibration.recalibration import LogitChange
from fedtail.scoring.class_mix import log_shift
from fedtail.scoring.decisions import Decision
from fedtail.scoring.risks import Calibration


class Outputs(NamedTuple):
    """What a model makes of some samples."""

    #: The risks, or else the probabilities at the class mix that the user gave.
    probabilities: Tensor
    #: As labels.
    answers: Tensor
    #: Under a promise of coverage: whether each class is among a sample's candidates.
    candidates: Tensor | None
    #: The probabilities at the training prevalence.
    risks: Tensor
    #: What a sample's candidates are listed by, from the highest down.
    ranking: Tensor


class _Shifts(NamedTuple):
    """What Bayes' rule adds to the logits, to reach each class mix."""

    to_risks: list[float]
    to_scores: list[float]
    to_output: list[float]
    to_calibration: list[float]


@dataclass
class OutputRule:
    """All that follows a model's logits. Calling it can be traced into ONNX."""

    target: Target
    #: The class mix that the logits assume, and that of the training samples.
    assumed: Array
    prevalence: Array
    #: The class mix of the held-out scores, to which thresholds apply.
    threshold_mix: Array
    decision: Decision
    #: A class mix that the user gave, for the probabilities and the plain decision.
    class_mix: Array | None = None
    calibration: Calibration | None = None
    #: The classes whose thresholds the user gave. Those apply to the stated probabilities.
    given_thresholds: frozenset[int] = frozenset()
    #: In an adapted model: the slope and the intercepts that first change the trained logits. The
    #: class mixes above describe the result.
    adaptation: LogitChange | None = None
    #: In a trained network: what changes the logits for the risks, and not for the plain decision.
    correction: LogitChange | None = None
    #: These follow from the others. They are worked out once, since tracing takes no NumPy.
    _shifts: _Shifts = field(init=False)
    _keeps_the_threshold_mix: bool = field(init=False)
    _states_uncorrected: bool = field(init=False)

    def __post_init__(self) -> None:
        calibrated_at = self.output_mix
        if self.calibration is not None:
            calibrated_at = np.array(self.calibration.mix)
        mixes = self.prevalence, self.threshold_mix, self.output_mix, calibrated_at
        self._shifts = _Shifts(*(log_shift(self.target, self.assumed, m).tolist() for m in mixes))
        self._keeps_the_threshold_mix = all(
            np.allclose(mix, self.threshold_mix, rtol=1e-6, atol=0)
            for mix in (self.output_mix, calibrated_at)
        )
        # Balanced probabilities are no risks, so a balanced model states those that it decides by.
        self._states_uncorrected = (
            self.correction is not None
            and self.calibration is None
            and self.class_mix is not None
            and np.allclose([self.class_mix, self.assumed], self.target.balanced_mix)
        )
        if self._states_uncorrected:
            self._keeps_the_threshold_mix = False

    @property
    def output_mix(self) -> Array:
        """The class mix that the stated probabilities assume."""
        return self.prevalence if self.class_mix is None else self.class_mix

    @property
    def decides_before_correction(self) -> bool:
        """Whether the stated probabilities have a correction that the plain decision lacks."""
        follows_calibration = self.class_mix is not None and self.calibration is not None
        return self.correction is not None and not (self._states_uncorrected or follows_calibration)

    @property
    def has_chosen_thresholds(self) -> bool:
        """Whether held-out samples chose any of the thresholds."""
        chosen = self.decision.sought_labels - self.given_thresholds
        return bool(chosen) or self.decision.floors is not None

    def __call__(self, logits: Tensor) -> Outputs:
        logits = self._adapted(logits)
        corrected = self.corrected(logits)
        calibrated = self._calibrated(corrected)
        risks = self._shifted(calibrated, self._shifts.to_risks)
        scores = self._shifted(corrected, self._shifts.to_scores)
        if self.class_mix is None:
            probabilities, ranking = risks, scores
            preferences = self.target.probabilities(logits)
        else:
            stated = logits if self._states_uncorrected else calibrated
            probabilities = ranking = preferences = self._shifted(stated, self._shifts.to_output)
            if self.decides_before_correction:
                preferences = self._shifted(logits, self._shifts.to_output)
        compared = scores
        if self.given_thresholds:
            is_given = [label in self.given_thresholds for label in range(len(self.target))]
            weights = logits.new_tensor(is_given)
            compared = weights * probabilities + (1 - weights) * scores
        answers = self.decision(preferences, compared)
        candidates = None
        if self.decision.floors is not None:
            candidates = self.decision.candidates(answers, scores)
        return Outputs(probabilities, answers, candidates, risks, ranking)

    def log_odds(self, logits: Tensor, label: int) -> Tensor:
        """Return the log-odds of a class's stated probability, in double precision."""
        stated = self._adapted(logits.double())
        if not self._states_uncorrected:
            stated = self._calibrated(self.corrected(stated))
        stated = stated + stated.new_tensor(self._shifts.to_output)
        if self.target.multi_label:
            return stated[:, label]
        is_other = torch.arange(len(self.target)) != label
        return stated[:, label] - stated[:, is_other].logsumexp(dim=1)

    def logits_with(self, label: int, scores: Array, others: Array) -> Tensor:
        """Return logits that give a class these scores, and the rest in proportion to `others`."""
        class_score = scores.clip(1e-30, 1 - 1e-12)[:, None]
        is_the_class = np.arange(len(self.target)) == label
        if self.target.multi_label:
            at_threshold_mix = np.log(class_score / (1 - class_score)) * is_the_class
        else:
            other_weights = others.clip(1e-30) * ~is_the_class
            other_scores = (1 - class_score) * other_weights / other_weights.sum()
            at_threshold_mix = np.log(np.where(is_the_class, class_score, other_scores))
        return self.trained_logits(torch.from_numpy(at_threshold_mix - self._shifts.to_scores))

    def corrected(self, logits: Tensor) -> Tensor:
        """Return the logits after any correction, still at the class mix that they assume."""
        return logits if self.correction is None else self.correction(logits)

    def trained_logits(self, changed: Tensor) -> Tensor:
        """Return the model's logits, given those after any adaptation and correction."""
        if self.correction is not None:
            changed = self.correction.undone(changed)
        return changed if self.adaptation is None else self.adaptation.undone(changed)

    def stated_thresholds(self, label: int, thresholds: Sequence[float]) -> Array | None:
        """Return thresholds on a class's score on the output's scale, or None if they have none.

        Among three classes or more, a change of class mix reorders the samples.
        """
        is_one_question = self.target.multi_label or len(self.target) == 2
        if not (is_one_question or self._keeps_the_threshold_mix):
            return None
        logits = self.logits_with(label, np.array(thresholds), self.threshold_mix)
        return self(logits).probabilities[:, label].numpy()

    def _adapted(self, logits: Tensor) -> Tensor:
        return logits if self.adaptation is None else self.adaptation(logits)

    def _calibrated(self, logits: Tensor) -> Tensor:
        """Return the logits after any calibration, still at the class mix that they assume."""
        if self.calibration is None:
            return logits
        shift = logits.new_tensor(self._shifts.to_calibration)
        sought = self.decision.sought if self._keeps_the_threshold_mix else None
        return self.calibration.corrected_logits(logits + shift, self.target, sought) - shift

    def _shifted(self, logits: Tensor, shift: list[float]) -> Tensor:
        return self.target.probabilities(logits + logits.new_tensor(shift))
