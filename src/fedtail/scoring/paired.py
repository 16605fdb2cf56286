"""Paired differences between two models' scores on the same rows.

Each score is a ratio of sums, such as the summed loss over the number of rows. Sites sum the terms
of a difference's variance patient by patient, so the intervals allow for repeated patients and the
sums add up over sites and folds.
"""

from collections.abc import Sequence
from typing import NamedTuple, NotRequired

import numpy as np
from typing_extensions import TypedDict

from fedtail.data.dataset import Array
from fedtail.data.targets import Target
from fedtail.scoring.histograms import ClassHistogram, ScoreHistograms, cells_of
from fedtail.scoring.intervals import margin_of, mean_of_sums, patient_numbers
from fedtail.scoring.ranking import UNSEEN_RANK, auroc
from fedtail.scoring.within_sites import (
    SitePairs,
    classes_with_pairs,
    concordant_pairs,
)

#: Log loss takes no risk to be below this, which is about float32's step next to 1.
_LEAST_RISK = 1e-7
#: The columns of `paired_sums` begin with log loss and the Brier score.
_LOSSES = 2


class Answers(NamedTuple):
    """What one model says of some rows."""

    #: Its decisions, in the form of the labels.
    answers: Array
    #: As (row, class).
    risks: Array


class Difference(TypedDict):
    """A score of two models, and the 95% interval of the first's less the second's."""

    first: float
    second: float
    difference: float
    low: float
    high: float


class Differences(TypedDict):
    """Each is None where it rests on fewer than two patients."""

    log_loss: Difference | None
    brier: Difference | None
    #: The rest are by class.
    recall: dict[str, Difference | None]
    auroc_within_sites: dict[str, Difference | None]
    #: Only where `auroc_differences` has had its own exchange.
    auroc: NotRequired[dict[str, Difference | None]]


class _Sums(NamedTuple):
    """The sums of one score. Below, d is a patient's difference and w that patient's weight."""

    first: float
    second: float
    weight: float
    patients: float
    #: Σ d², Σ d·w and Σ w².
    squares: float
    products: float = 0.0
    weight_squares: float = 0.0

    def by_group(self) -> Array:
        """Return the `sums_by_group` of the differences between the two models."""
        of_differences = self.first - self.second, self.squares, self.products
        return np.array([self.weight, *of_differences, self.weight_squares, self.patients])


def paired_shape(classes: int) -> tuple[int, int]:
    """Return the shape of `paired_sums`."""
    return len(_Sums._fields), _LOSSES + 2 * classes


def paired_sums(
    target: Target,
    labels: Array,
    first: Answers,
    second: Answers,
    groups: Array | None,
    site_pairs: SitePairs,
) -> Array:
    """Return one site's sums, with a column for each loss, each recall, and each AUROC."""
    classes, models = len(target), (first, second)
    patients = patient_numbers(groups, len(labels))
    membership, is_known = target.membership(labels), target.is_known(labels)
    sums = np.zeros(paired_shape(classes))

    questions = is_known.sum(axis=1)
    losses = [_log_losses(target, labels, model.risks) for model in models]
    sums[:, 0] = _sums_of(losses, questions if target.multi_label else questions > 0, patients)
    errors = [(np.square(model.risks - membership) * is_known).sum(axis=1) for model in models]
    sums[:, 1] = _sums_of(errors, questions, patients)

    given = [target.membership(model.answers) for model in models]
    for label in np.flatnonzero(membership.any(axis=0)).tolist():
        cases = membership[:, label]
        hits = [is_given[cases, label] * 1.0 for is_given in given]
        sums[:, _LOSSES + label] = _sums_of(hits, np.ones(cases.sum()), patients[cases])

    of_first, of_second = (site_pairs.sums(target, labels, m.risks, groups) for m in models)
    for label, rows, is_case in classes_with_pairs(target, labels):
        concordant = [concordant_pairs(is_case, model.risks[rows, label]) for model in models]
        gains = (concordant[0] - concordant[1]) / (is_case.sum() * (~is_case).sum())
        pairs, first_total, _, fewer_patients = of_first[:, label]
        # The gains are not centred, so that a site with one case still shows its spread.
        squares = pairs**2 * np.square(np.bincount(patients[rows], gains)).sum()
        area_sums = _Sums(first_total, of_second[1, label], pairs, fewer_patients, squares)
        sums[:, _LOSSES + classes + label] = area_sums
    return sums


def _log_losses(target: Target, labels: Array, risks: Array) -> Array:
    """Return each row's log loss. With several labels, it is the sum over those that are known."""
    membership = target.membership(labels)
    of_truth = np.where(membership, risks, 1 - risks).astype(np.float64).clip(_LEAST_RISK)
    counted = target.is_known(labels) if target.multi_label else membership
    losses: Array = -(np.log(of_truth) * counted).sum(axis=1)
    return losses


def _sums_of(by_row: Sequence[Array], weights: Array, patients: Array) -> _Sums:
    first, second = by_row
    gains, by_patient = np.bincount(patients, first - second), np.bincount(patients, weights)
    return _Sums(
        first=first.sum(dtype=np.float64),
        second=second.sum(dtype=np.float64),
        weight=by_patient.sum(),
        patients=int(np.count_nonzero(by_patient)),
        squares=float(gains @ gains),
        products=float(gains @ by_patient),
        weight_squares=float(by_patient @ by_patient),
    )


def paired_differences(total: Array, classes: Sequence[str]) -> Differences:
    """Return the differences, given the `paired_sums` of all sites and any folds."""
    log_loss, brier, *by_class = (_Sums(*column) for column in total.T.tolist())
    recalls = zip(classes, by_class[: len(classes)], strict=True)
    areas = zip(classes, by_class[len(classes) :], strict=True)
    return {
        "log_loss": _difference(log_loss),
        "brier": _difference(brier),
        # A few cases often all agree. So half a gain and half a loss are added, as Agresti and
        # Min do.
        "recall": {name: _difference(sums, unseen=1.0) for name, sums in recalls},
        "auroc_within_sites": {name: _difference(sums, UNSEEN_RANK) for name, sums in areas},
    }


def _difference(sums: _Sums, unseen: float = 0.0) -> Difference | None:
    """Return one score's difference. Its variance is raised by `unseen` / patients²."""
    if round(sums.patients) < 2:
        return None
    gain, error, patients = mean_of_sums(sums.by_group())
    assert error is not None
    margin = margin_of((error**2 + unseen / patients**2) ** 0.5, patients)
    return {
        "first": sums.first / sums.weight,
        "second": sums.second / sums.weight,
        "difference": gain,
        "low": gain - margin,
        "high": gain + margin,
    }


def auroc_sums(
    target: Target,
    labels: Array,
    risks: Sequence[Array],
    groups: Array | None,
    overall: Sequence[ScoreHistograms],
) -> Array:
    """Return one site's part of DeLong's variance of each class's difference in overall AUROC.

    A row's influence depends on its rank among all sites' rows. So this needs the two models'
    `overall` histograms, from an earlier exchange.
    """
    patients = patient_numbers(groups, len(labels))
    is_known, bins = target.is_known(labels), overall[0].bins
    cells = [cells_of(target, labels, of_model, bins, None) for of_model in risks]
    variances = np.zeros(len(target))
    for label in range(len(target)):
        histograms = [of_model.of_class(label) for of_model in overall]
        if histograms[0].has_both:
            first, second = map(
                _influences, histograms, (model_cells[:, label] for model_cells in cells)
            )
            gains = np.bincount(patients, (first - second) * is_known[:, label])
            variances[label] = gains @ gains
    return variances


def _influences(histogram: ClassHistogram, cells: Array) -> Array:
    """Return how far a row in each of these cells moves a class's AUROC."""
    by_bin = np.zeros((2, histogram.bins))
    by_bin[:, histogram.places] = auroc(histogram).influence
    influences: Array = by_bin.ravel()[cells % by_bin.size]
    return influences


def auroc_differences(
    variances: Array,
    paired_total: Array,
    overall: Sequence[ScoreHistograms],
    classes: Sequence[str],
) -> dict[str, Difference | None]:
    """Return each class's difference in overall AUROC, given the totals of both kinds of sums."""
    found: dict[str, Difference | None] = dict.fromkeys(classes)
    for label, name in enumerate(classes):
        histograms = [of_model.of_class(label) for of_model in overall]
        if histograms[0].has_both:
            first, second = (auroc(histogram).value for histogram in histograms)
            with_the_class = _Sums(*paired_total[:, _LOSSES + label]).patients
            patients = min(with_the_class, histograms[0].others.sum())
            sums = _Sums(first, second, 1.0, patients, float(variances[label]))
            found[name] = _difference(sums, UNSEEN_RANK)
    return found
