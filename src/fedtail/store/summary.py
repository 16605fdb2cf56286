"""The schema of `summary.json`. Fields that only some kinds of run have are `NotRequired`."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NotRequired

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from fedtail import files, migrate
from fedtail.agreement.patients import Patients
from fedtail.config.schema import Kind
from fedtail.data.split.census import PartitionDescription
from fedtail.errors import FedtailError
from fedtail.privacy.statement import PrivacyRecord
from fedtail.scoring.across_sites import PooledScores, SiteScores
from fedtail.scoring.coefficients import Regression
from fedtail.scoring.confusion import StoredConfusion
from fedtail.scoring.paired import Differences
from fedtail.scoring.sample_size import SampleSize
from fedtail.scoring.scores import (
    ByClass,
    GroupMeans,
    PersonalisedScores,
    RunScores,
    SubgroupCounts,
)
from fedtail.scoring.subgroup_scores import SubgroupScores
from fedtail.scoring.within_sites import WithinSites
from fedtail.store.run_folder import REPORT, SUMMARY, read_record
from fedtail.sums.journal import PartialTotal

Status = Literal["running", "interrupted", "finished", "diverged", "failed"]


class FinalScores(RunScores):
    """The saved model's scores on test data, or with folds those of every sample out of fold."""

    #: As in `RankingScores`. None where the sites did not allow score histograms.
    auc: ByClass | None
    auroc: float | None
    auprc: float | None
    brier: float | None
    #: With several labels: the means of `auroc`, `auprc`, `sensitivity` and `specificity`.
    by_group: NotRequired[dict[str, GroupMeans]]
    #: Recalls after retargeting every model to balanced classes. Only a simulation has them.
    corrected: ByClass | None
    #: When each client retargets the model to its own class mix. Only a simulation has them.
    own_mix: PersonalisedScores | None


class BestScores(RunScores):
    """The scores of the round with the highest balanced accuracy."""

    round: int
    chosen_on: str


class ValidationScores(TypedDict):
    final: RunScores
    settled: RunScores


class ConfusionCounts(TypedDict):
    """As in `scoring/confusion.py`. With personal models, `all` is the mean over those models."""

    all: StoredConfusion
    clients: dict[str, StoredConfusion]


class Traffic(TypedDict):
    up: int
    down: int


class DataDescription(TypedDict):
    fingerprint: str
    split: str
    description: list[str]
    notices: list[str]
    #: The column whose rows were kept together, named or found.
    group_column: str | None
    #: Whether the run began by finding patients and copies, and leaving out text that few have.
    protects_patients: bool
    #: Whether it began with each column's plain mean and deviation, whatever its outliers.
    scaled_with_outliers: bool


class RoundCounts(TypedDict):
    """What one round's scoring counted on one split."""

    #: The fields of `OutcomeCounts`, in order.
    outcomes: list[list[float]]
    #: With personal models, each one's hits by class.
    hits_by_model: dict[str, list[float]]


class FoldScores(TypedDict):
    """One fold of a cross-validation. The rest is in its own run folder."""

    final: FinalScores
    settled: RunScores
    bytes: Traffic
    seconds: float


class Comparator(TypedDict, total=False):
    """How `direct` compares with logistic regression on the same folds. It has one of these."""

    #: In the run of one fold: the `paired_sums` of the two models.
    sums: list[list[float]]
    #: In the whole run: `direct` is the first model, and the regression the second.
    differences: Differences
    #: A sentence that says why there is no comparison.
    skipped: str


class OwnModelLosses(TypedDict):
    """The mean log loss on the test rows of the sites that trained, or out of fold."""

    rows: int
    shared: float
    #: With each row scored by its site's own model.
    own: float
    #: That of the paired difference, with patients kept whole.
    standard_error: float
    #: At most how much of the gain is due to test rows that were drawn class by class.
    optimism: float


class SiteModels(TypedDict):
    """What totals say of the sites' own models. The offsets themselves stay at the sites."""

    #: By class: τ², the variance of its offsets between sites.
    variances: dict[str, float]
    #: None if those sites have no test rows.
    log_loss: OwnModelLosses | None


@with_config(ConfigDict(extra="allow"))
class Summary(TypedDict):
    """A run's record. The fields that may be None are filled when it finishes."""

    format: int
    status: Status
    error: str | None
    #: The method as the user typed it.
    method: str
    parts: list[str]
    slots: dict[str, str]
    #: Whether there is no global model, so that scores are means over the clients' own.
    personal: bool
    #: Whether personal models are saved, alone or beside a global one.
    personal_models: bool
    #: The sites of each cluster, if the method gives each cluster a model.
    clusters: NotRequired[list[list[str]]]
    #: False for a model that was fitted with no training, whose folder has one round.
    trains_in_rounds: bool
    seed: int
    classes: list[str]
    #: True if a sample may have any number of the classes.
    multi_label: NotRequired[bool]
    #: What a sample is: a table's row, an image or a signal. Filled when the run finishes.
    input_kind: NotRequired[Kind]
    resumed_from: int | None
    bytes: Traffic | None
    samples_trained: int | None
    seconds: dict[str, float] | None
    #: The class mix of the probabilities in `predictions.csv`. None for personal models.
    class_mix: dict[str, float] | None
    #: Whether that mix is the training prevalence, so that the probabilities are risks.
    states_risks: bool
    #: The class mix that the decision aims at. None for personal models, and if not `states_risks`.
    decision_mix: dict[str, float] | None
    final: FinalScores | None
    settled: RunScores | None
    best: BestScores | None
    validation: ValidationScores | None
    #: By split.
    confusion: dict[str, ConfusionCounts] | None
    #: By column, and then by its value or range.
    subgroups: NotRequired[dict[str, dict[str, SubgroupCounts]]]
    #: By column, subgroup and class, wherever there are five cases and five other patients.
    subgroup_scores: NotRequired[dict[str, SubgroupScores]]
    #: By class, where the data has sites of its own.
    within_sites: NotRequired[dict[str, WithinSites]]
    #: With `--folds sites`: by site and then by class, and pooled by class and then by measure.
    sites: NotRequired[dict[str, dict[str, SiteScores]]]
    across_sites: NotRequired[dict[str, dict[str, PooledScores]]]
    #: Where each site has fitted offsets of its own.
    site_models: NotRequired[SiteModels]
    #: In a cross-validated run.
    folds: NotRequired[list[FoldScores]]
    #: In the run of one fold: by round and then by split.
    counts_by_round: NotRequired[dict[str, dict[str, RoundCounts]]]
    #: In a cross-validated run of `direct` on a table.
    comparator: NotRequired[Comparator]
    #: The model, if it is a logistic regression. With a `comparator`, that one's fit to all rows.
    regression: NotRequired[Regression]
    #: What the method's parts warned of.
    warnings: list[str]
    #: Scores that rest on these are in `metrics.csv`, but not in `settled` or `best`.
    partial_totals: list[PartialTotal]
    #: In a secure or private run.
    privacy: NotRequired[PrivacyRecord]
    versions: dict[str, str]
    #: The day on which the run ended, such as 2026-01-31.
    ended: NotRequired[str]
    data: DataDescription
    #: Unless the run is private, is one fold, or some site withheld it.
    patients: NotRequired[Patients]
    #: For a table's own columns, unless the run is private.
    sample_size: NotRequired[SampleSize]
    #: A hash of each part and model that is not fedtail's own.
    code: dict[str, str]
    #: What each part adds to what clients send.
    disclosures: dict[str, list[str]]
    #: Each item that the sites did send, by its name in their files, with its meaning.
    sent: dict[str, str]
    #: The trips to the sites and back, after the schema was agreed.
    exchanges: int | None
    #: The options that the run used, by their dotted names. `option_in` reads any option from them.
    config: dict[str, Any]
    partition: PartitionDescription
    runtime: str
    device: str | None


_SCHEMA = TypeAdapter(Summary)


def scores_own_models(summary: Summary) -> bool:
    """Return whether sites' test samples were scored by their own models, or their clusters'."""
    clusters, confusion = summary.get("clusters", []), summary["confusion"]
    # A site that a fold leaves out is in no cluster of that fold, and gets the shared model.
    if len(clusters) < 2 or confusion is None or "across_sites" in summary:
        return summary["personal"]
    return any(site in confusion["test"]["clients"] for members in clusters for site in members)


def read_summary(folder: Path) -> Summary:
    """Return a run folder's summary, checked against the schema."""
    path = folder / SUMMARY
    if not path.is_file():
        raise FedtailError(f"{folder} is not a run folder: it has no {SUMMARY}.")
    stored = read_record(path, [])
    if "models" in stored:
        raise FedtailError(f"{folder} holds an evaluation, and no run. Open its {REPORT}.")
    with suppress(KeyError, TypeError, AttributeError):  # The schema names what is damaged.
        stored = migrate.summary(stored)
    try:
        return _SCHEMA.validate_python(stored)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        reason = f"it lacks {field}" if problem["type"] == "missing" else f"{field} is not valid"
        raise FedtailError(f"{path} is damaged: {reason}.") from None


def stored_summary(folder: Path) -> Summary | None:
    """Return the summary of the run that a folder holds, or None if none has begun there."""
    return read_summary(folder) if (folder / SUMMARY).is_file() else None


def write_summary(folder: Path, summary: Summary) -> None:
    """Replace a run folder's summary."""
    files.write_json(folder / SUMMARY, summary)
