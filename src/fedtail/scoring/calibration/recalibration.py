"""Recalibrating a model's risks on labelled rows: an offset for each class, and perhaps a slope.

With z a row's logits at the training prevalence, and c the log-odds of that prevalence, the new
logits are

    slope·(z − c) + c + offsets.

Both maximise the rows' likelihood under normal priors around no change. Two classes have one offset
between them, of which each takes half. Each of several labels has an offset of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from fedtail.data.dataset import Array
from fedtail.data.targets import Target

#: The variances of priors under which enough rows always win: of an offset, and of the slope.
WEAK_OFFSET_VARIANCE, WEAK_SLOPE_VARIANCE = 1.0, 0.25
#: No logit counts as further than this from even odds, or below its row's largest.
LARGEST_LOGIT = 30.0
#: The slope stays positive, so that higher risks stay higher.
LEAST_SLOPE = 0.1
#: Newton's method ends with a step that would gain about this little in log-likelihood.
_TOLERANCE = 1e-4
_MOST_STEPS, _LONGEST_STEP = 50, 2.0


@dataclass(frozen=True)
class LogitChange:
    """A recalibration as it acts on a model's own logits: slope·logits + intercepts."""

    slope: float
    intercepts: tuple[float, ...]

    def __call__(self, logits: Tensor) -> Tensor:
        return self.slope * logits + logits.new_tensor(self.intercepts)

    def undone(self, changed: Tensor) -> Tensor:
        """Return the logits that become these."""
        return (changed - changed.new_tensor(self.intercepts)) / self.slope


class Recalibration(BaseModel, frozen=True):
    """A change of a model's logits, as the module describes."""

    offsets: tuple[float, ...]
    slope: float = 1.0

    @classmethod
    def none(cls, classes: int) -> Self:
        """Return the one that changes nothing."""
        return cls(offsets=(0.0,) * classes)

    def then(self, later: "Recalibration") -> "Recalibration":
        """Return the one that has the effect of this one and then a later one."""
        pairs = zip(self.offsets, later.offsets, strict=True)
        offsets = [later.slope * first + second for first, second in pairs]
        return Recalibration(offsets=offsets, slope=later.slope * self.slope)

    def of_logits(self, assumed_odds: Array) -> LogitChange:
        """Return its effect on logits that assume a class mix with these odds, and still do."""
        intercepts = (1 - self.slope) * np.log(assumed_odds) + self.offsets
        return LogitChange(self.slope, tuple(intercepts.tolist()))


class Derivatives(NamedTuple):
    """A summed log loss, and its derivatives by the offsets and then the slope."""

    loss: Tensor
    gradient: Tensor
    hessian: Tensor


@dataclass(frozen=True)
class LabelledRisks:
    """Some rows' labels, and what a model says of them. Numbers are float64, on the CPU."""

    target: Target
    #: The logits at the training prevalence, as (row, class).
    logits: Tensor
    labels: Tensor
    #: A number for each row's patient, if a patient may have several rows.
    patients: Tensor | None = None
    #: How many rows each one stands for, if they are a sample.
    weights: Tensor | None = None
    #: Each row's chance of each class, if `derivatives` are to take those in place of its labels.
    soft_labels: Tensor | None = None

    @classmethod
    def of(
        cls,
        target: Target,
        logits: Tensor,
        labels: Tensor,
        patients: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Self:
        """Return these rows, with their logits kept within bounds."""
        logits = logits.cpu().double()
        if not target.multi_label:
            logits = logits.log_softmax(dim=1)
        return cls(
            target,
            logits.clamp(-LARGEST_LOGIT, LARGEST_LOGIT),
            labels.cpu(),
            None if patients is None else patients.cpu(),
            None if weights is None or bool((weights == 1).all()) else weights.cpu().double(),
        )

    @classmethod
    def from_risks(cls, target: Target, risks: Array, labels: Array, groups: Array | None) -> Self:
        """Return the rows that have these risks. `groups` has a hash of each one's patient."""
        stated = torch.from_numpy(risks).double()
        logits = stated.logit() if target.multi_label else stated.log()
        patients = None if groups is None else torch.from_numpy(groups.astype(np.int64))
        return cls.of(target, logits, torch.from_numpy(labels), patients)

    @classmethod
    def without_rows(cls, target: Target) -> Self:
        """Return what a site has when none of its rows is in a sample."""
        labels = torch.from_numpy(target.of_classes([]))
        return cls.of(target, torch.zeros(0, len(target)), labels)

    def only(self, rows: Tensor) -> Self:
        """Return some of the rows."""
        patients = None if self.patients is None else self.patients[rows]
        weights = None if self.weights is None else self.weights[rows]
        return type(self)(self.target, self.logits[rows], self.labels[rows], patients, weights)

    def recalibrated(self, change: Recalibration, centre: Tensor | float = 0.0) -> Self:
        """Return the rows with new logits. `centre` is c, which matters only with a slope."""
        offsets = self.logits.new_tensor(change.offsets)
        return replace(self, logits=change.slope * (self.logits - centre) + centre + offsets)

    def risks(self) -> Tensor:
        """Return each row's risk of each class."""
        return self.target.probabilities(self.logits)

    def losses(self) -> Tensor:
        """Return each row's log loss. With several labels, it is the sum over the known ones."""
        return -self.target.log_likelihoods(self.logits, self.labels, self.soft_labels)

    def derivatives(self, change: Recalibration, centre: Tensor | float = 0.0) -> Derivatives:
        """Return the summed log loss after a change, and how further changes would move it."""
        moved = self.recalibrated(change, centre)
        risks, losses = moved.risks(), moved.losses()
        is_case, weights = self._cases_and_weights
        errors, by_slope = weights * (risks - is_case), self.logits - centre
        if self.target.multi_label:
            curvature = weights * risks * (1 - risks)
            of_offsets = curvature.sum(dim=0).diag()
        else:
            curvature = weights * risks
            of_offsets = curvature.sum(dim=0).diag() - curvature.T @ risks
            by_slope = by_slope - (risks * by_slope).sum(dim=1, keepdim=True)
        crossed = (curvature * by_slope).sum(dim=0)
        of_slope = (curvature * by_slope.square()).sum()
        upper = torch.column_stack([of_offsets, crossed])
        return Derivatives(
            losses.sum() if self.weights is None else self.weights @ losses,
            torch.hstack([errors.sum(dim=0), (errors * by_slope).sum()]),
            torch.vstack([upper, torch.hstack([crossed, of_slope])]),
        )

    def excess(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return for each class g = Σ(y − p), h = Σ p(1 − p), and g's variance if p is right.

        That variance is h for independent rows, and otherwise comes from each patient's summed
        errors.
        """
        risks = self.risks()
        is_case, weights = self._cases_and_weights
        errors = weights * (is_case - risks)
        information = (weights * risks * (1 - risks)).sum(dim=0)
        if self.patients is None and self.weights is None:
            return errors.sum(dim=0), information, information
        if self.patients is not None:
            _, patient_of_row = self.patients.unique(return_inverse=True)
            errors = torch.zeros_like(errors).index_add_(0, patient_of_row, errors)
        return errors.sum(dim=0), information, errors.square().sum(dim=0)

    @cached_property
    def _cases_and_weights(self) -> tuple[Tensor, Tensor]:
        """1 for each case, and each cell's weight, which is 0 for an unknown label."""
        labels = self.labels.numpy()
        is_case = torch.tensor(self.target.membership(labels), dtype=torch.float64)
        if self.soft_labels is not None:
            is_case = self.soft_labels
        weights = torch.tensor(self.target.is_known(labels), dtype=torch.float64)
        return is_case, weights if self.weights is None else weights * self.weights[:, None]


def recalibrate(
    rows: LabelledRisks,
    offset_variances: Tensor | float,
    slope_variance: float = 0.0,
    centre: Tensor | float = 0.0,
) -> Recalibration:
    """Return the most probable change under priors with these variances. 0 allows no change.

    Rows of one patient say less than as many patients would, so their likelihood is divided by the
    design effect.
    """

    def fitted(rows: LabelledRisks, of_offsets: Tensor | float, of_slope: float) -> Recalibration:
        derivatives_at = partial(rows.derivatives, centre=centre)
        return most_probable(derivatives_at, rows.target, of_offsets, of_slope)

    change = fitted(rows, offset_variances, slope_variance)
    if rows.patients is not None or rows.weights is not None:
        # Errors that the change explains are no sign that a patient's rows are alike.
        _, information, variance = rows.recalibrated(change, centre).excess()
        design_effect = float(variance.sum() / information.sum().clamp_min(1e-12))
        if design_effect > 1:
            offset_variances = offset_variances / design_effect
            change = fitted(rows, offset_variances, slope_variance / design_effect)
    if change.slope < LEAST_SLOPE:
        flat = Recalibration(offsets=(0.0,) * len(rows.target), slope=LEAST_SLOPE)
        change = flat.then(fitted(rows.recalibrated(flat, centre), offset_variances, 0.0))
    return change


def most_probable(
    derivatives_at: Callable[[Recalibration], Derivatives],
    target: Target,
    offset_variances: Tensor | float,
    slope_variance: float,
    tolerance: float = _TOLERANCE,
) -> Recalibration:
    """Return the change that Newton's method finds, whether the rows are here or at the sites.

    It works in units of the priors' deviations, so that a variance may be 0.
    """
    variances = torch.full((len(target) + 1,), slope_variance, dtype=torch.float64)
    variances[:-1] = offset_variances / 2 if target.has_two_classes else offset_variances
    deviations = variances.sqrt()

    def change_at(units: Tensor) -> Recalibration:
        *offsets, tilt = (deviations * units).tolist()
        return Recalibration(offsets=offsets, slope=1 + tilt)

    def judged(units: Tensor) -> tuple[float, Tensor, Tensor]:
        """Return the loss with the prior's part, its gradient, and the next step."""
        loss, gradient, hessian = derivatives_at(change_at(units))
        gradient = deviations * gradient + units
        hessian = torch.outer(deviations, deviations) * hessian + torch.eye(len(units))
        step = torch.linalg.solve(hessian, gradient)
        step /= ((deviations * step).abs().max() / _LONGEST_STEP).clamp_min(1)
        return float(loss + units @ units / 2), gradient, step

    units = torch.zeros_like(deviations)
    loss, gradient, step = judged(units)
    for _ in range(_MOST_STEPS):
        if gradient @ step < tolerance:
            return change_at(units - step)
        after_step = judged(units - step)
        if after_step[0] <= loss:
            units = units - step
            loss, gradient, step = after_step
        else:
            step = step / 2
    return change_at(units)
