"""A saved model's scores on new labelled data."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedtail.config.schema import Data
from fedtail.data import names
from fedtail.data.dataset import TEST, Array, Dataset
from fedtail.data.patients.grouping import with_groups
from fedtail.data.read.reading import unlisted_mark
from fedtail.data.split.assignment import class_warnings
from fedtail.data.split.partition import class_groups
from fedtail.data.subgroups import subgroupings, value_counts
from fedtail.data.targets import Target
from fedtail.errors import FedtailError, listing
from fedtail.events import Notice, texts
from fedtail.scoring.class_mix import odds_ratio, scored_mix
from fedtail.scoring.confusion import confusion_of, to_stored
from fedtail.scoring.evidence import ScoreEvidence, measures_by_group, ranking_scores
from fedtail.scoring.scores import (
    OutcomeCounts,
    by_subgroup,
    ratios,
    score,
)
from fedtail.scoring.subgroup_counts import shared_subgroups
from fedtail.scoring.subgroup_scores import (
    MOST_SUBGROUP_CLASSES,
    subgroup_histograms,
    subgroup_scores,
)
from fedtail.serving.output_rule import OutputRule, Outputs
from fedtail.store.model_file import ModelMetadata


def with_groups_for_intervals(dataset: Dataset, options: Data, known: str | None) -> Dataset:
    """Return the data with its patients and copies as groups. `known` grouped the training rows."""
    grouped = with_groups(replace(dataset, sides=None), options, known)
    notices = list(dataset.notices)
    if dataset.groups is None and grouped.groups is not None:
        column = grouped.group_column
        together = "copies of one sample" if column is None else f"rows that share a {column!r}"
        notices.append(Notice(f"The intervals allow for {together}."))
    return replace(dataset, groups=grouped.groups, notices=notices)


def scored_rows(
    dataset: Dataset, metadata: ModelMetadata, options: Data, to_fit: bool = False
) -> tuple[Array, Array, list[str]]:
    """Return the rows to score, their classes as the model numbers them, and notices.

    Of data with a split of its own they are the test rows, or the others if they are `to_fit` on.
    """
    model_labels = np.array(names.positions(dataset.classes, metadata.classes))
    labels = metadata.target.renumbered(dataset.labels, model_labels, unlisted_mark(options))
    notices = []
    used = np.ones(len(labels), bool)
    if dataset.sides is not None and 0 < (dataset.sides == TEST).sum() < len(labels):
        used = dataset.sides != TEST if to_fit else dataset.sides == TEST
        which = "samples outside the test set" if to_fit else "test samples"
        notices.append(
            f"The data has a split of its own, so only its {used.sum():,} {which} count."
        )
    strange = listing(
        repr(name) for name, label in zip(dataset.classes, model_labels, strict=True) if label < 0
    )
    if metadata.multi_label:
        known = used & (model_labels >= 0).any()
    else:
        known = used & (labels >= 0)
    if not known.any():
        raise FedtailError(
            f"The data has the classes {strange}, and the model has {listing(metadata.classes)}."
        )
    left = used.sum() - known.sum()
    if metadata.multi_label and strange:
        notices.append(f"Left out the labels that the model lacks: {strange}.")
    elif left:
        notices.append(f"Left out {left:,} samples of classes that the model lacks: {strange}.")
    return np.flatnonzero(known), labels[known], notices


def evaluation(
    dataset: Dataset,
    labels: Array,
    outputs: Outputs,
    metadata: ModelMetadata,
    rule: OutputRule,
    options: Data,
) -> dict[str, Any]:
    """Return a run's `final` fields, with the confusion counts, groups, class mix and notices."""
    classes = metadata.classes
    target = metadata.target
    risks, answers = outputs.risks.numpy(), outputs.answers.numpy()
    groups = class_groups(np.array(metadata.training_mix), metadata.group_shares)
    overall = confusion_of(labels, answers, target)
    by_site = {}
    for position, site in enumerate(dataset.sites):
        at_site = np.asarray(dataset.owners) == position
        if at_site.any():
            by_site[site] = to_stored(confusion_of(labels[at_site], answers[at_site], target))
    scores = score(OutcomeCounts.of(target, labels, answers), classes, groups)
    tally = target.tally(labels)
    cases, others = target.cases(tally), target.others(tally)
    judged_at = scored_mix(rule.prevalence, cases, others, target.multi_label)
    if metadata.is_for_one_site:
        judged_at = rule.prevalence
    mix_ratio = odds_ratio(target, rule.prevalence, judged_at)
    evidence = ScoreEvidence.of(target, labels, answers, risks, mix_ratio, dataset.groups)
    ranking = ranking_scores(evidence, scores["per_class"], groups, target.multi_label)
    found = {
        **scores,
        **ranking,
        "groups": {name: [classes[label] for label in group] for name, group in groups.items()},
        "confusion": {"all": to_stored(overall), "clients": by_site},
        "class_mix": dict(zip(classes, rule.output_mix.tolist(), strict=True)),
        "notices": [*texts(dataset.notices), *class_warnings(classes, None, target.counts(labels))],
    }
    if target.multi_label:
        found["by_group"] = measures_by_group(ranking["per_class"], groups)
    if dataset.subgroups:
        found |= _by_subgroup(dataset, target, labels, outputs, evidence, options)
    if outputs.candidates is not None:
        found["candidates"] = _candidate_scores(target, labels, outputs.candidates.numpy())
    return found


def _by_subgroup(
    dataset: Dataset,
    target: Target,
    labels: Array,
    outputs: Outputs,
    evidence: ScoreEvidence,
    options: Data,
) -> dict[str, Any]:
    """Return `subgroups` and any `subgroup_scores`, as a run's summary has them."""
    answers, risks = outputs.answers.numpy(), outputs.risks.numpy()
    columns = subgroupings([value_counts(dataset.subgroups, np.arange(len(labels)))], options)
    outcomes, histograms = {}, {}
    for by in columns:
        members, count = by.positions(dataset.subgroups[by.column]), len(by.titles)
        counts = target.outcomes_by_holder(labels, answers, members, count)
        outcomes[by.column] = by_subgroup(by.titles, counts)
        if len(target) <= MOST_SUBGROUP_CLASSES:
            histograms[by.column] = subgroup_histograms(target, labels, risks, members, count)
    shared = shared_subgroups(outcomes, evidence)
    if not histograms:
        return {"subgroups": shared}
    evidence = replace(evidence, by_subgroup=histograms)
    scores = subgroup_scores(evidence, columns, shared, target.classes)
    return {"subgroups": shared, "subgroup_scores": scores}


def _candidate_scores(target: Target, labels: Array, candidates: Array) -> dict[str, Any]:
    """Return the sets' mean size, the share that has several classes, and each class's coverage."""
    sizes = candidates.sum(axis=1)
    covered = target.counts(labels[candidates[np.arange(len(labels)), labels]])
    coverage = ratios(covered, target.counts(labels))
    return {
        "mean_size": float(sizes.mean()),
        "referred": float((sizes > 1).mean()),
        "coverage": dict(zip(target.classes, coverage, strict=True)),
    }
