"""A site's own report: how the shared model does on that site's rows. It never leaves the site."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedtail.data.dataset import Array
from fedtail.data.split.partition import class_groups
from fedtail.data.targets import Target
from fedtail.report.document import Document, Item, Section
from fedtail.report.tables.confusion_tables import Confusions, balanced_accuracy, outcome_tables
from fedtail.report.tables.evidence_tables import ranking_table
from fedtail.report.tables.table import NOTHING, Table, amount, count, number, span
from fedtail.scoring.confusion import confusion_of, to_stored
from fedtail.scoring.evidence import ScoreEvidence, ranking_scores
from fedtail.scoring.intervals import poisson_interval
from fedtail.scoring.scores import OutcomeCounts, score
from fedtail.store.model_file import ModelMetadata

_STAYS_HERE = (
    "These scores were worked out at this site, and the server has not seen this page. Many, "
    "Medium and Few group the classes by how common they are over all sites."
)
_RANKING = (
    "Each class against the rest. Guessing gives an AUROC of 50, and an AUPRC of the class's "
    "share. A lower Brier score is better, and Constant is that of always stating the share."
)
_USE = (
    "The model is model.safetensors, beside this page. fedtail predict gives its risks for new "
    "rows, and fedtail evaluate scores it on labelled ones."
)


@dataclass(frozen=True)
class OwnPredictions:
    """What a model said of a site's test samples, and what was true."""

    labels: Array
    answers: Array
    risks: Array
    #: Each sample's patient, where some patient has several.
    groups: Array | None = None

    @classmethod
    def joined(cls, folds: list[Self]) -> Self:
        """Return those of several folds together."""
        groups = [fold.groups for fold in folds if fold.groups is not None]
        return cls(
            np.concatenate([fold.labels for fold in folds]),
            np.concatenate([fold.answers for fold in folds]),
            np.concatenate([fold.risks for fold in folds]),
            np.concatenate(groups) if len(groups) == len(folds) else None,
        )


def site_document(
    site: str, metadata: ModelMetadata, tested: OwnPredictions | None, out_of_fold: bool
) -> Document:
    """Return the report, which has no scores if the site held out no samples."""
    title, model = f"The model at {site}", Section("The model", [_USE])
    if tested is None:
        return Document(title, f"{site} held out no samples, so it has no scores.", "", [model])
    confusions = _confusions(metadata, tested, out_of_fold)
    decisions: list[Item] = [*outcome_tables(confusions)]
    ranking = replace(ranking_table(confusions), notes=[_RANKING])
    risks = [_expected_table(metadata.target, tested, confusions), ranking]
    sections = [Section("Decisions", decisions), Section("Risks", risks), model]
    return Document(title, _finding(site, confusions, out_of_fold), _STAYS_HERE, sections)


def _confusions(metadata: ModelMetadata, tested: OwnPredictions, out_of_fold: bool) -> Confusions:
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


def _expected_table(target: Target, tested: OwnPredictions, confusions: Confusions) -> Table:
    """Return each class's observed cases against the sum of its risks."""
    observed = target.membership(tested.labels).sum(axis=0)
    expected = (tested.risks * target.is_known(tested.labels)).sum(axis=0)
    rows = []
    for label in confusions.ranked():
        ratio = interval = NOTHING
        if expected[label] > 0:
            low, high = poisson_interval(observed[label])
            ratio = number(observed[label] / expected[label], 2)
            interval = span(low / expected[label], high / expected[label])
        cases = amount(observed[label]), number(expected[label], 1)
        rows.append([target.classes[label], *cases, ratio, interval])
    header = [confusions.noun.capitalize(), "Observed", "Expected", "O/E", "95% interval"]
    note = (
        "Expected is the sum of the model's risks. Where observed over expected (O/E) is above 1, "
        "the model understates this site's risk. The interval takes cases to be rare and "
        "independent."
    )
    return Table("expected", "Observed and expected cases", header, rows, [note])
