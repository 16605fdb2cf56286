"""A model for one site beside the model that it came from: in a run, at a site, and on adapting."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedtail.data.dataset import Array
from fedtail.data.targets import Target
from fedtail.report.tables.table import (
    NOTHING,
    Table,
    amount,
    bracketed,
    count,
    number,
    percent,
)
from fedtail.scoring.calibration.recalibration import LabelledRisks, Recalibration
from fedtail.scoring.intervals import Measurement, mean_of_sums, sums_by_group
from fedtail.scoring.scores import ratios
from fedtail.store.model_file import ModelMetadata
from fedtail.store.summary import SiteModels

_LOG_LOSS = (
    "A lower log loss means better risks. The 95% interval of the difference is paired, and keeps "
    "a patient's rows together."
)
_RATIOS = (
    "Expected is the sum of the risks. Where observed over expected (O/E) is above 1, the risks "
    "are too low."
)
_OUT_OF_FOLD = "Each row's risk after adapting comes from a fit on other patients' rows."
_FITTED_RATIO = (
    "Adapting brings O/E near 1 on these rows. On new ones it stays as "
    "uncertain as the count of cases."
)
_SHARED_AND_OWN = "Shared model", "Own model"


def own_models_table(record: SiteModels) -> Table:
    """Return a run's log loss with each site's own model, against the shared one's."""
    losses, variances = record["log_loss"], record["variances"]
    if losses is None:
        return Table("own-models", "", [], [])
    widest = max(variances, key=variances.__getitem__)
    spread = "The sites differ no more than by chance, so each keeps the shared model."
    if variances[widest]:
        deviation = f"{math.sqrt(variances[widest]):.2f} in log-odds"
        if len(variances) > 2:
            deviation = f"up to {deviation}, for {widest}"
        spread = (
            f"Between sites, the offsets have a standard deviation of {deviation}. Test rows that "
            "were drawn class by class flatter the own models, by about "
            f"{losses['optimism']:.4f} at most."
        )
    note = (
        "A site's own model is the shared one with offsets that were fitted on its training rows. "
        f"{spread} All other scores here are the shared model's."
    )
    names = "Shared model", "Sites' own models"
    change = Measurement(losses["own"] - losses["shared"], losses["standard_error"])
    table = _loss_table(names, losses["rows"], losses["shared"], change, note)
    return replace(table, title="Log loss with a model for each site")


def own_model_tables(shared: LabelledRisks, own: LabelledRisks) -> list[Table]:
    """Return a site's own model beside the shared one, on that site's test rows."""
    return [
        _paired_loss_table(_SHARED_AND_OWN, shared, own),
        _expected_table(("shared", "own"), shared, own),
    ]


def adaptation_tables(
    before: LabelledRisks, after: LabelledRisks, answers: tuple[Array, Array] | None
) -> list[Table]:
    """Return the figures before and after adapting, with the sensitivities of any `answers`."""
    tables = [
        _paired_loss_table(("Before", "After"), before, after, _OUT_OF_FOLD),
        _expected_table(("before", "after"), before, after, _FITTED_RATIO),
    ]
    if answers is not None:
        tables.append(_sensitivity_table(before.target, before.labels.numpy(), answers))
    return tables


def adaptation_finding(before: LabelledRisks, after: LabelledRisks, change: Recalibration) -> str:
    """Return what was fitted and what it gains, with O/E for the class that was furthest off."""
    target, difference = before.target, _difference(before, after)
    fitted = "offsets" if change.slope == 1 else f"offsets and a slope of {change.slope:.2f}"
    old_loss, (low, high) = float(before.losses().mean()), difference.interval
    verdict = "These rows do not show that either model is better."
    if high < 0:
        verdict = "The adapted model is better on these rows."
    elif low > 0:
        verdict = "The adapted model is worse on these rows, so keep the old one."
    observed, old = _observed_and_expected(before)
    _, new = _observed_and_expected(after)
    minority_labels = np.flatnonzero(observed < len(before.labels) / 2).tolist()
    standard_errors_off = np.abs(observed - old) / np.sqrt(old + 1)
    label = max(minority_labels, key=lambda at: standard_errors_off[at], default=0)
    return (
        f"Fitted {fitted} on {count(len(before.labels), 'row')}. Out of fold, the log loss goes "
        f"from {old_loss:.4f} to {old_loss + difference.value:.4f}, and observed over expected "
        f"cases of {target.classes[label]} from {_ratio(observed[label], old[label])} to "
        f"{_ratio(observed[label], new[label])}. {verdict}"
    )


def change_table(metadata: ModelMetadata, change: Recalibration) -> Table:
    """Return each class's offset. Of two classes, the rarer has the one offset between them."""
    target = metadata.target
    offsets = dict(zip(target.classes, change.offsets, strict=True))
    if target.has_two_classes:
        rarer, commoner = np.argsort(metadata.training_mix).tolist()
        offsets = {target.classes[rarer]: change.offsets[rarer] - change.offsets[commoner]}
    rows = [[name, number(offset, 2, signed=True)] for name, offset in offsets.items()]
    note = "An offset is added to the original model's log-odds."
    if change.slope != 1:
        note += (
            " First, their distance from the log-odds of the training prevalence is multiplied by "
            f"{change.slope:.3f}."
        )
    return Table("offsets", "Offsets", [_noun(target), "Offset"], rows, [note])


def _difference(first: LabelledRisks, second: LabelledRisks) -> Measurement:
    """Return the second model's mean log loss less the first's. One patient gives no error."""
    patients = None if first.patients is None else first.patients.numpy()
    mean, error, _ = mean_of_sums(
        sums_by_group((second.losses() - first.losses()).numpy(), patients)
    )
    return Measurement(mean, math.inf if error is None else error)


def _paired_loss_table(
    names: Sequence[str], first: LabelledRisks, second: LabelledRisks, *notes: str
) -> Table:
    loss = float(first.losses().mean())
    return _loss_table(names, len(first.labels), loss, _difference(first, second), *notes)


def _loss_table(
    names: Sequence[str], rows: int, first: float, change: Measurement, *notes: str
) -> Table:
    difference = number(change.value, 4)
    if math.isfinite(change.error):
        difference = bracketed(change.value, *change.interval, decimals=4)
    row: list[str] = [amount(rows), number(first, 4), number(first + change.value, 4), difference]
    header = ["Rows", *names, "Difference"]
    return Table("own-models", "Log loss", header, [row], [_LOG_LOSS, *notes], names=0)


def _observed_and_expected(rows: LabelledRisks) -> tuple[Array, Array]:
    labels = rows.labels.numpy()
    expected = (rows.risks().numpy() * rows.target.is_known(labels)).sum(axis=0)
    return rows.target.counts(labels), expected


def _ratio(observed: float, expected: float) -> str:
    # A class that the model never learned has no risks to speak of.
    return number(observed / expected, 2) if expected > 1e-6 else NOTHING


def _expected_table(
    names: Sequence[str], first: LabelledRisks, second: LabelledRisks, *notes: str
) -> Table:
    target, (observed, old) = first.target, _observed_and_expected(first)
    _, new = _observed_and_expected(second)
    rows = []
    for label in np.argsort(-observed, kind="stable"):
        row: list[str] = [target.classes[label], amount(observed[label])]
        row += [number(expected[label], 1) for expected in (old, new)]
        rows.append(row + [_ratio(observed[label], expected[label]) for expected in (old, new)])
    header = [_noun(target), "Observed"]
    header += [f"{figure}, {name}" for figure in ("Expected", "O/E") for name in names]
    return Table("own-expected", "Observed and expected cases", header, rows, [_RATIOS, *notes])


def _sensitivity_table(target: Target, labels: Array, answers: Sequence[Array]) -> Table:
    cases = target.counts(labels)
    found = [ratios(target.hits(labels, given), cases) for given in answers]
    rows = [
        [target.classes[label], *(percent(shares[label]) for shares in found)]
        for label in np.argsort(-cases, kind="stable")
        if cases[label]
    ]
    note = "The prediction follows the new risks. To set it yourself, use --sensitivity."
    header = [_noun(target), "Before", "After"]
    return Table("sensitivity", "Sensitivity of the prediction (%)", header, rows, [note])


def _noun(target: Target) -> str:
    return "Label" if target.multi_label else "Class"
