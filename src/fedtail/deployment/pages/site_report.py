"""A site's own report: how the model does on that site's rows. It never leaves the site."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from fedtail import files
from fedtail.data.dataset import Array
from fedtail.data.split.partition import class_groups
from fedtail.report.document import Document, Item, Section
from fedtail.report.tables.confusion_tables import Confusions, balanced_accuracy, outcome_tables
from fedtail.report.tables.evidence_tables import ranking_table
from fedtail.report.tables.recalibration_tables import change_table, own_model_tables
from fedtail.report.tables.risk_tables import calibration_table
from fedtail.report.tables.table import count
from fedtail.scoring.calibration.recalibration import LabelledRisks
from fedtail.scoring.confusion import confusion_of, to_stored
from fedtail.scoring.evidence import ScoreEvidence, ranking_scores
from fedtail.scoring.scores import OutcomeCounts, score
from fedtail.store.model_file import ModelMetadata

#: Where a site has a model of its own, the file that has the shared one.
SHARED_MODEL = "shared_model.safetensors"
_STAYS_HERE = (
    "These scores were worked out at this site, and the server has not seen this page. Many, "
    "Medium and Few group the classes by how common they are over all sites."
)
_USE = (
    "The model is model.safetensors, beside this page. fedtail predict gives its risks for new "
    "rows, and fedtail evaluate scores it on labelled ones."
)
_OWN_MODEL = (
    "model.safetensors is this site's own model: the shared one, with offsets that were fitted on "
    "this site's training rows. It gives other risks and the same predictions. The offsets tell "
    f"how common each class is here, so pass on {SHARED_MODEL} instead. The "
    "other sections score that shared model."
)


@dataclass(frozen=True)
class OwnPredictions:
    """What a model said of a site's test samples, and what was true."""

    labels: Array
    answers: Array
    risks: Array
    #: Each sample's patient, where some patient has several.
    groups: Array | None = None
    #: The risks with the site's offsets, if it has any.
    own_risks: Array | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        """Return what `save` wrote."""
        with np.load(path, allow_pickle=False) as stored:
            return cls(**stored)

    def save(self, path: Path) -> None:
        """Write the exact values to a `.npz` file."""
        arrays = {name: kept for name, kept in vars(self).items() if kept is not None}
        with files.replacing(path) as stream:
            np.savez(stream, **arrays)

    @classmethod
    def joined(cls, folds: list[Self]) -> Self:
        """Return those of several folds together."""
        groups = [fold.groups for fold in folds if fold.groups is not None]
        own_risks = [fold.own_risks for fold in folds if fold.own_risks is not None]
        return cls(
            np.concatenate([fold.labels for fold in folds]),
            np.concatenate([fold.answers for fold in folds]),
            np.concatenate([fold.risks for fold in folds]),
            np.concatenate(groups) if len(groups) == len(folds) else None,
            np.concatenate(own_risks) if len(own_risks) == len(folds) else None,
        )


def site_document(
    site: str, metadata: ModelMetadata, tested: OwnPredictions | None, out_of_fold: bool
) -> Document:
    """Return the report, which has no scores if the site held out no samples."""
    title, model = f"The model at {site}", Section("The model", [_USE])
    own = Section("This site's own model", _own_model_items(metadata, tested))
    if tested is None:
        return Document(
            title, f"{site} held out no samples, so it has no scores.", "", [own, model]
        )
    confusions = own_confusions(metadata, tested, out_of_fold)
    decisions: list[Item] = [*outcome_tables(confusions)]
    risks = [calibration_table(confusions), ranking_table(confusions)]
    sections = [Section("Decisions", decisions), Section("Risks", risks), own, model]
    return Document(title, _finding(site, confusions, out_of_fold), _STAYS_HERE, sections)


def _own_model_items(metadata: ModelMetadata, tested: OwnPredictions | None) -> list[Item]:
    """Return the site's own model beside the shared one, if it has one."""
    if metadata.own_offsets is None:
        return []
    target, change = metadata.target, metadata.own_offsets.change
    items: list[Item] = [_OWN_MODEL]
    if tested is not None and tested.own_risks is not None:
        shared, own = (
            LabelledRisks.from_risks(target, risks, tested.labels, tested.groups)
            for risks in (tested.risks, tested.own_risks)
        )
        items += own_model_tables(shared, own)
    return [*items, change_table(metadata, change)]


def own_confusions(
    metadata: ModelMetadata, tested: OwnPredictions, out_of_fold: bool
) -> Confusions:
    """Return the scores. Risks are judged as they are stated, whatever this site's prevalence."""
    target, classes = metadata.target, metadata.classes
    groups = class_groups(np.array(metadata.training_mix), metadata.group_shares)
    scores = score(OutcomeCounts.of(target, tested.labels, tested.answers), classes, groups)
    unmoved = np.ones(len(classes))
    evidence = ScoreEvidence.of(
        target, tested.labels, tested.answers, tested.risks, unmoved, tested.groups
    )
    ranking = ranking_scores(evidence, scores["per_class"], groups, target.multi_label, out_of_fold)
    confusion = to_stored(confusion_of(tested.labels, tested.answers, target))
    named = {name: [classes[label] for label in group] for name, group in groups.items()}
    return Confusions.of(classes, named, {"all": confusion, "clients": {}}, ranking["per_class"])


def _finding(site: str, confusions: Confusions, out_of_fold: bool) -> str:
    samples = count(round(confusions.overall.samples), "sample")
    which = "each scored out of fold" if out_of_fold else "held out from training"
    text = f"{site} has {samples} that were {which}."
    balanced = balanced_accuracy(confusions.overall)
    if balanced is not None:
        text += f" On those, the model's balanced accuracy is {100 * balanced:.1f}%."
    rarest = confusions.ranked()[-1]
    cases, found = confusions.overall.support[rarest], confusions.overall.hits[rarest]
    name = confusions.classes[rarest]
    if not cases:
        return f"{text} None of them has the rarest {confusions.noun}, {name}."
    return f"{text} Of the rarest {confusions.noun}, {name}, it finds {found:,.0f} of {cases:,.0f}."
