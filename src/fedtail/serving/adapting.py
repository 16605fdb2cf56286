"""Adapting a model to a site that took no part in its training, on that site's labelled rows.

Each class gets an offset to its log-odds, under a weak prior. With at least 50 cases, the log-odds
also get a slope. The log loss and the observed over expected cases are stated before and after, by
ten-fold cross-validation. The adapted model gets a model card of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedtail import files, migrate
from fedtail.data.dataset import Array, Dataset
from fedtail.data.limits import FEWEST_PATIENTS
from fedtail.data.targets import Target
from fedtail.errors import FedtailError, listing
from fedtail.report.adaptation_card import adaptation_card
from fedtail.report.tables.recalibration_tables import adaptation_finding, adaptation_tables
from fedtail.report.tables.table import Table
from fedtail.scoring.calibration.recalibration import (
    WEAK_OFFSET_VARIANCE,
    WEAK_SLOPE_VARIANCE,
    LabelledRisks,
    Recalibration,
    recalibrate,
)
from fedtail.scoring.decisions import usual_decision
from fedtail.scoring.evidence import ScoreEvidence
from fedtail.scoring.promises import HeldOutScores
from fedtail.seeds import generator
from fedtail.serving.local_rules import local_rule, meaning_of
from fedtail.serving.operating_aims import Aim
from fedtail.serving.output_rule import OutputRule
from fedtail.serving.promised_decisions import with_promises
from fedtail.serving.served_model import ServedModel
from fedtail.store import model_file
from fedtail.store.model_file import Adaptation, ModelMetadata
from fedtail.store.run_folder import CARD, MODEL

#: A slope is fitted from this many patients outside the commonest class on.
_CASES_FOR_A_SLOPE = 50
#: With a larger share of rows that trained the model, a slope would make its risks too extreme.
_MOST_TRAINED_ON = 0.1
_FOLDS = 10
_FEWEST_PATIENTS = 2 * FEWEST_PATIENTS
#: No class's share is taken to be nearer than this to 0 or 1.
_LEAST_SHARE = 1e-9


@dataclass(frozen=True)
class Adapted:
    """An adapted model, and what its user is told."""

    served: ServedModel
    #: What changed, in words and in figures.
    findings: list[str]
    tables: list[Table]
    #: What any operating point promises.
    promises: list[str]


def adapt(
    old: ServedModel, dataset: Dataset, labels: Array, aims: Sequence[Aim], trained_on: int
) -> Adapted:
    """Return the model after recalibrating it on these rows, with any operating point.

    `trained_on` is the number of these rows that are known to have trained the model.
    """
    target, metadata = old.target, _as_one_model(old)
    patients = np.arange(len(labels)) if dataset.groups is None else dataset.groups
    _check_enough(target, labels, patients)
    logits = old.logits(dataset).double()
    old_outputs = _plain_rule(metadata)(logits)
    before = LabelledRisks.from_risks(target, old_outputs.risks.numpy(), labels, dataset.groups)

    are_new = trained_on <= _MOST_TRAINED_ON * len(labels)
    has_slope = are_new and _cases(target, labels, patients) >= _CASES_FOR_A_SLOPE
    variances = WEAK_OFFSET_VARIANCE, WEAK_SLOPE_VARIANCE if has_slope else 0.0
    centre = torch.from_numpy(target.odds(np.array(metadata.training_mix))).log()
    change = recalibrate(before, *variances, centre)
    fitted = before.recalibrated(change, centre)
    out_of_fold = _out_of_fold(before, patients, variances, centre)

    prevalence = fitted.risks().mean(dim=0).clamp(_LEAST_SHARE, 1 - _LEAST_SHARE)
    adaptation = Adaptation(
        change=_earlier_change(metadata).then(change),
        prevalence=prevalence.tolist(),
        rows=len(labels),
        aims=[(aim.label, aim.rate, aim.value) for aim in aims],
    )
    changes = {"adaptation": adaptation, "own_offsets": None, "risk_correction": None}
    metadata = metadata.model_copy(update=changes)
    rule = _plain_rule(metadata)
    answers = rule(logits).answers.numpy()
    held_out = _held_out(fitted, out_of_fold, answers, dataset.groups)
    rule, promises = with_promises(rule, held_out, aims, coverage=None)
    served = replace(old, metadata=metadata.model_copy(update={"held_out": held_out}), rule=rule)

    findings = [adaptation_finding(before, out_of_fold, change), *_left_behind(old, aims)]
    if not are_new:
        findings.append(
            "Warning: the model has seen many of these rows, so no slope was fitted, and any "
            "threshold may find fewer new cases than it promises. Adapt on rows that are "
            "new to it."
        )
    if dataset.owners is not None and len(np.unique(dataset.owners)) > 1:
        findings.append("Warning: the rows are from several sites, and were all taken together.")
    decisions = None if aims else (old_outputs.answers.numpy(), answers)
    return Adapted(served, findings, adaptation_tables(before, out_of_fold, decisions), promises)


def _as_one_model(served: ServedModel) -> ModelMetadata:
    """Return the metadata of just the model that was opened, in today's format."""
    metadata, rule = served.metadata, served.rule
    changes: dict[str, object] = {
        "format": migrate.MODEL_FORMAT,
        "global_mix": None,
        "client_mixes": (),
    }
    if not metadata.is_for_one_site:
        changes["class_mix"] = (tuple(rule.assumed.tolist()),)
        changes["training_mix"] = tuple(rule.prevalence.tolist())
    return metadata.model_copy(update=changes)


def _plain_rule(metadata: ModelMetadata) -> OutputRule:
    """Return the rule of one model, without any option that it was opened with."""
    assumed, prevalence = np.array(metadata.class_mix[0]), np.array(metadata.training_mix)
    decision = usual_decision(metadata.target)
    return local_rule(
        OutputRule(metadata.target, assumed, prevalence, prevalence, decision), metadata
    )


def _earlier_change(metadata: ModelMetadata) -> Recalibration:
    change = metadata.risk_correction or Recalibration.none(len(metadata.classes))
    for_a_site = metadata.adaptation or metadata.own_offsets
    return change if for_a_site is None else change.then(for_a_site.change)


def _check_enough(target: Target, labels: Array, patients: Array) -> None:
    """Refuse rows that could not show a site's risks, or that the new file would describe."""
    count = len(np.unique(patients))
    if count < _FEWEST_PATIENTS:
        raise FedtailError(
            f"Adapting needs the rows of at least {_FEWEST_PATIENTS} patients, and the data has "
            f"{count}."
        )
    if not _cases(target, labels, patients):
        present = listing(np.array(target.classes)[target.counts(labels) > 0])
        raise FedtailError(
            f"Every row has the same outcome: {present or 'no label'}. Adapting needs the site's "
            "patients as they come, with both cases and non-cases."
        )


def _cases(target: Target, labels: Array, patients: Array) -> int:
    """Return how many patients have a row with another outcome than the usual one."""
    is_case, is_known = target.membership(labels), target.is_known(labels)
    if target.multi_label:
        is_usually_case = 2 * is_case.sum(axis=0) > is_known.sum(axis=0)
        is_unusual = (is_known & (is_case != is_usually_case)).any(axis=1)
    else:
        is_unusual = ~is_case[:, is_case.sum(axis=0).argmax()]
    return len(np.unique(patients[is_unusual]))


def _out_of_fold(
    rows: LabelledRisks, patients: Array, variances: tuple[float, float], centre: Tensor
) -> LabelledRisks:
    """Return each row as a recalibration on the other folds' patients sees it.

    The folds are not stratified. With the same prevalence in each, the offsets' error would not
    show.
    """
    distinct, patient_of_row = np.unique(patients, return_inverse=True)
    fold_of_patient = generator(0, "adapting").permutation(len(distinct)) % _FOLDS
    folds = torch.from_numpy(fold_of_patient[patient_of_row])
    logits = torch.empty_like(rows.logits)
    for fold in range(_FOLDS):
        change = recalibrate(rows.only(folds != fold), *variances, centre)
        logits[folds == fold] = rows.only(folds == fold).recalibrated(change, centre).logits
    return replace(rows, logits=logits)


def _held_out(
    fitted: LabelledRisks, out_of_fold: LabelledRisks, answers: Array, groups: Array | None
) -> HeldOutScores:
    """Return the scores that thresholds are chosen from, in bins that hide single patients.

    With two classes or several labels, recalibrating keeps the rows' order. A threshold then flags
    the same rows whatever was fitted, so the fitted risks are as good as held-out ones.
    """
    target = fitted.target
    keeps_order = target.multi_label or target.has_two_classes
    risks = (fitted if keeps_order else out_of_fold).risks().numpy()
    unmoved = np.ones(len(target))
    evidence = ScoreEvidence.of(target, fitted.labels.numpy(), answers, risks, unmoved, groups)
    held_out = HeldOutScores.of(evidence, "saved model" if keeps_order else "folds", to_share=True)
    return held_out.model_copy(update={"are_local": True})


def _left_behind(old: ServedModel, aims: Sequence[Aim]) -> list[str]:
    """Return what the old model had or was opened with, and the new one lacks."""
    rule, texts = old.rule, []
    if not aims and (rule.decision.sought_labels or rule.decision.floors is not None):
        texts.append(
            "Warning: the old model's thresholds were for its old risks, so the new model has "
            "none. To choose one on these rows, adapt with --sensitivity, --specificity or "
            "--threshold."
        )
    if rule.class_mix is not None or rule.calibration is not None:
        texts.append("Adapting takes the place of class_mix and calibrated, which are not kept.")
    if old.metadata.held_out is not None:
        texts.append(
            "The old model's held-out scores are not kept. Any threshold or promise of the new "
            "model comes from these rows."
        )
    return texts


def adapted_paths(out: Path) -> tuple[Path, Path]:
    """Return where an adapted model and its card go. A path that is taken is refused."""
    if out.suffix.lower() == ".onnx" or (out.is_file() and out.suffix != Path(MODEL).suffix):
        raise FedtailError(f"--out takes a new folder or a .safetensors file, and got {out}.")
    paths = out / MODEL, out / CARD
    if out.suffix == Path(MODEL).suffix:
        paths = out, out.with_suffix(".md")
    for path in paths:
        if path.exists():
            raise FedtailError(f"{path} exists, and adapt replaces nothing. Choose another --out.")
    return paths


def save_adapted(adapted: Adapted, warnings: Sequence[str], out: Path) -> None:
    """Write the model and its card."""
    served, (model_path, card_path) = adapted.served, adapted_paths(out)
    meaning = meaning_of(served.rule, served.metadata)
    passages = [*warnings, *adapted.findings], adapted.tables, [*meaning, *adapted.promises]
    files.make_folder(model_path.parent)
    files.write(card_path, adaptation_card(served.metadata, *passages))
    model_file.save(model_path, served.metadata, dict(served.model.state_dict()), {})
