"""What an evaluation found, as its `summary.json` holds it."""

from typing import Any, NamedTuple, NotRequired

from typing_extensions import TypedDict

from fedtail.scoring.paired import Differences
from fedtail.scoring.within_sites import WithinSites
from fedtail.store.summary import ConfusionCounts


class RowCounts(NamedTuple):
    """What became of the rows of one site, or of all."""

    #: Rows that are left out: of patients who trained a model, and of classes that it lacks.
    trained: int
    of_other_classes: int
    #: Scored rows that are mostly empty, or far outside the training data.
    unusual: int
    #: Sites with rows to score, with several rows of one patient, and with categories that a model
    #: does not know.
    sites_with_rows: int
    sites_with_groups: int
    sites_with_new_categories: int
    #: Sites that helped to train a model, and recognise none of their rows from then.
    sites_that_cannot_tell: int


class EvaluatedModel(TypedDict):
    """One model, and how it did."""

    #: The name of its folder or file, and the SHA-256 by which the plan names it.
    name: str
    digest: str
    method: str
    #: As in a run's `final`.
    scores: dict[str, Any]
    confusion: ConfusionCounts
    within_sites: dict[str, WithinSites]


class EvaluationSummary(TypedDict):
    """The record of a finished evaluation."""

    format: int
    status: str
    date: str
    #: The hash of the plan that the sites approved.
    plan: str
    sites: list[str]
    secure: bool
    classes: list[str]
    multi_label: bool
    #: Many, Medium and Few, by the first model's training data.
    groups: dict[str, list[str]]
    #: The number that were `scored`, and the fields of `RowCounts`.
    rows: dict[str, int]
    models: list[EvaluatedModel]
    #: With two models: the first's scores less the second's.
    difference: NotRequired[Differences]
    warnings: list[str]
    #: Each item that the sites sent, with its meaning.
    sent: dict[str, str]
